"""`--dump`, `--failed`, merging with `--from`, and failures grouped by cause."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphs
from hal.cli import main
from hal.config import registry
from hal_conformance import plain, recorder
from hal_conformance.case import Target
from hal_conformance.results import GROUPS, Result, Run, read_runs


def hal(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments)])
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result


def dumped(backend, case, folder, *more):
    """The case's folder, and the arguments of the command in it."""
    done = hal("conformance", backend, "-k", case, "--jobs", 1, "--dump", folder, "--json", *more)
    result = json.loads(done.stdout)["results"][0]
    place = folder / backend / result["id"].replace(":", ".")
    *comments, command = (place / "reproduce.sh").read_text().splitlines()
    assert command == result["command"]
    assert all(line.startswith("# ") for line in comments)
    return place, shlex.split(command)[1:]


def test_a_dump_has_the_models_the_arrays_and_a_command_that_names_the_node(faulty, tmp_path):
    place, command = dumped(faulty("ConvertingOffByOne"), "test_softsign", tmp_path / "a b")
    operators = [
        {node.op_type for node in onnx.load(place / name).graph.node}
        for name in ("model.onnx", "rewritten.onnx")
    ]
    assert operators[0] == {"Softsign"}
    assert "Abs" in operators[1]
    x = np.load(place / "inputs.npz")["x"]
    np.testing.assert_allclose(np.load(place / "expected.npz")["y"], x / (1 + abs(x)))
    np.testing.assert_allclose(np.load(place / "actual.npz")["y"], x / (1 + abs(x)) + 1, atol=1e-6)
    again = hal(*command)
    assert (command[0], again.exit_code) == ("compare", 1)
    assert "First node to diverge" in again.stdout


@pytest.mark.parametrize(
    ("fault", "case", "shown", "flag"),
    [
        ("IgnoresAlpha", "declared.Gemm", "Mismatch between", None),
        ("HidesNan", "contract.nan_from_log_into_relu", "NaNs or infinities in other", None),
        ("CrashesOnAbs", "test_abs", "signal 11", None),
        ("FailsToLoad", "graphs.lenet", "the converter gave up", None),
        ("SlightlyOff", "contract.true_fp32", "Mismatch between", "--tolerance"),
    ],
)
def test_the_command_fails_as_the_case_did_until_the_fault_is_gone(
    faulty, tmp_path, fault, case, shown, flag
):
    backend = faulty(fault)
    place, command = dumped(backend, case, tmp_path)
    again = hal(*command, "--no-search")
    assert (command[0], again.exit_code) == ("compare", 1)
    assert shown in again.output
    assert (flag in command) if flag else "--expected" not in command
    assert (place / "expected.npz").exists() == (fault != "HidesNan")
    command[command.index(backend)] = faulty("Sound")
    assert hal(*command).exit_code == 0


def test_the_command_needs_no_reference_that_can_run_the_case(faulty, tmp_path):
    _, command = dumped(faulty("EchoesItsInput"), "test_adagrad", tmp_path)
    assert "--expected" in command
    again = hal(*command)
    assert again.exit_code == 1
    assert "echoesitsinput" in again.stdout


def test_a_failure_that_no_comparison_shows_gets_the_suites_own_command(faulty, tmp_path):
    (tmp_path / "context.json").write_text('{"devices": ["cpu"]}')
    context = ["--context", tmp_path / "context.json"]
    _, command = dumped(faulty("BreaksAfterFork"), "contract.fork", tmp_path, *context)
    again = hal(*command)
    assert (command[0], command[-2], again.exit_code) == ("conformance", "--context", 1)
    assert "in the child process" in again.stdout


def test_a_converted_model_is_saved_as_the_backend_got_it(tmp_path):
    target = Target(registry.plugin("litert").backend, "case", False, tmp_path, {}, "tflite")
    sample = plain.mlp()
    with recorder.recording(tmp_path, "litert"):
        plain.expect_model_right(target, sample)
    files = [tmp_path / name for name in ("model.tflite", "inputs.npz", "expected.npz")]
    assert files[0].read_bytes() == target.content(sample.model)
    assert hal("compare", *files[:2], "-b", "litert", "--expected", files[2]).exit_code == 0


def test_only_the_failures_run_again_and_update_the_earlier_results(faulty, tmp_path):
    path, backend = tmp_path / "results.json", faulty("Sound")
    hal("conformance", backend, "-k", "test_abs", "-k", "test_add", "--jobs", 1, "--save", path)
    saved = json.loads(path.read_text())
    saved["results"][2]["outcome"] = "wrong"
    saved["results"].append(vars(Result("declared.Gone", "operators", "wrong")))
    path.write_text(json.dumps(saved))
    rerun = json.loads(hal("conformance", "--failed", path, "--jobs", 1, "--json").stdout)
    assert [result["id"] for result in rerun["results"]] == ["test_add", "test_add:constant"]
    assert hal("conformance", "--from", path, "--failed", path, "--save", path).exit_code == 0
    assert [result.outcome for result in read_runs(path)[0].results] == ["pass"] * 3
    nothing = hal("conformance", "--failed", path, "--json")
    assert (nothing.exit_code, json.loads(nothing.stdout)["results"]) == (0, [])
    assert (
        "has no results of onnxruntime"
        in hal("conformance", "onnxruntime", "--failed", path).stderr
    )


def merged(tmp_path, *runs):
    arguments = []
    for index, run in enumerate(runs):
        (path := tmp_path / f"{index}.json").write_text(json.dumps(run.to_json()))
        arguments += ["--from", path]
    return hal("conformance", *arguments, "--json")


def partial(*results, version="1", verify=True):
    sizes = {result.group: 2 for result in results}
    return Run("one", version, "1", verify, False, 1.0, results, sizes=sizes)


def test_partial_runs_add_up_to_a_whole_one(tmp_path):
    runs = [partial(Result(f"{g}.{n}", g, "pass")) for g in GROUPS for n in "ab"]
    assert not json.loads(merged(tmp_path, *runs[1:]).stdout)["whole"]
    last = partial(Result("graphs.a", "graphs", "wrong"), verify=False)
    found = json.loads(merged(tmp_path, *runs, last).stdout)
    assert [found[key] for key in ("whole", "verify", "wrong")] == [True, False, 1]
    assert found["pass"] == len(runs) - 1


@pytest.mark.parametrize(("float32", "outcome"), [(True, "wrong"), (False, "pass")])
def test_a_later_failure_overturns_a_declared_operator(tmp_path, float32, outcome):
    promise = partial(Result("declared.Add", "operators", "pass"))
    later = partial(Result("test_a", "operators", "wrong", "", "shipped", "Add", float32=float32))
    assert json.loads(merged(tmp_path, promise, later).stdout)["results"][0]["outcome"] == outcome


def test_runs_of_two_versions_are_not_mixed(tmp_path):
    runs = (partial(Result(name, "graphs", "pass"), version=name) for name in "ab")
    result = merged(tmp_path, *runs)
    assert result.exit_code == 1
    assert "can't merge a partial run of one b" in result.stderr


def test_the_results_of_the_last_release_are_read(tmp_path):
    path = Path(__file__).with_name("released_results.json")
    found = json.loads(hal("conformance", "--from", path, "--json").stdout)
    before = json.loads(path.read_text())
    assert all(
        old.items() <= new.items()
        for old, new in zip(before["results"], found["results"], strict=True)
    )
    kinds = {result["id"]: result["float32"] for result in found["results"]}
    assert (kinds["test_add"], kinds["test_add_int8"]) == (True, False)


def test_one_error_is_shown_once_with_the_cases_that_share_it(faulty):
    cases = ["-k", "test_abs", "-k", "test_add", "-k", "test_relu"]
    printed = hal("conformance", faulty("FailsToLoad"), *cases, "--jobs", 1).stdout
    assert printed.count("the converter gave up") == 1
    assert "3 more with this cause: test_add, test_add:constant, test_relu" in printed
    assert "4 failed, with 1 cause." in printed


def traceback(last):
    return f'Traceback (most recent call last):\n  File "a.py", line 3, in f\n    g()\n{last}\n'


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        (
            "can't open /tmp/a1/m.bin at 0x7f for 'x'",
            "can't open /tmp/b/m.bin at 0x1c for 'y'",
            True,
        ),
        ("no float32[2, 3] in test_a", "no int8[] in test_b", True),
        ("type = uint4 is not supported", "type = float8_e5m2 is not supported", True),
        ("no kernel for Gemm", "no kernel for Conv", False),
        ("it failed:\n  no memory", "it failed:\n  no kernel", False),
        ("it died\nIts last words:\nno axis", "it died\nIts last words:\nno pad", False),
        ("ended by signal 11", "ended by signal 6", False),
        (traceback("KeyError: 'a'"), traceback("KeyError: 'b'"), True),
        (traceback("KeyError: 'a'"), traceback("TypeError: 'a'"), False),
    ],
)
def test_what_counts_as_one_cause(first, second, alike):
    causes = {Result("a", "graphs", "crash", reason).cause for reason in (first, second)}
    assert (len(causes) == 1) == alike


def test_wrong_values_of_two_operators_are_two_causes():
    reason = "output 'y' differs in {0} of 9 values: at [{0}] it is {0}.5, expected nan"
    results = [
        Result(str(n), "operators", "wrong", reason.format(n), "shipped", operator)
        for n, operator in enumerate(["Abs", "Add", "Add"])
    ]
    assert [[r.id for r in found] for found in partial(*results).causes.values()] == [
        ["1", "2"],
        ["0"],
    ]


@pytest.mark.parametrize("command", ["run", "compare"])
def test_a_runtimes_banner_stays_out_of_json(faulty, tmp_path, command):
    onnx.save(graphs.mlp(), tmp_path / "model.onnx")
    arguments = [command, "model.onnx", "-b", faulty("HasABanner"), "--no-isolate", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "hal", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert json.loads(done.stdout)["outputs"][0]["name"] == "y"
    assert done.stderr.count(" banner\n") == 3
