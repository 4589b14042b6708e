"""Whole searches. The fake backend keeps its own clock, so the winner is never in doubt."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphs
import hal
from hal.cli import main
from hal.tuning.arena import _verdict

SAMPLES = list(graphs.random(40, 5))
FIXED = {"threads": 1, "bind_mode": "no_bind", "tuning_level": "rapid"}


@pytest.fixture
def tune(fake, doubler, tmp_path):
    def tune(samples=SAMPLES, **budget):
        context = hal.Context(**FIXED)
        return hal.tune(
            doubler,
            samples,
            tmp_path / "t.json",
            backend="fake",
            context=context,
            time_limit=500,
            **budget,
        )

    return tune


def verdicts(tuning):
    return {
        attempt.candidate.removeprefix("fake, "): attempt.verdict for attempt in tuning.attempts
    }


@pytest.mark.filterwarnings("ignore:.*threads:hal.OptionWarning")
def test_a_plugins_candidates_take_part_and_a_crash_costs_only_one(tune, doubler, workers):
    tuning = tune()
    assert verdicts(tuning)["reckless"].startswith("crashed")
    assert verdicts(tuning)["hurried"] == "chosen"
    assert "sloppy" not in verdicts(tuning)
    assert not tuning.entry.lossy
    assert not workers()
    with hal.load(doubler, context=hal.Context(tuned_file=tuning.file)) as session:
        assert (session.backend, session.report["fake.hurry"].value) == ("fake", True)


def test_the_budget_decides_on_lossy_candidates_and_a_new_search_replaces_the_old(tune):
    loose = tune(max_error=1)
    assert (verdicts(loose)["sloppy"], loose.entry.lossy) == ("chosen", True)
    assert "on 30 samples unseen by calibration" in loose.entry.accuracy

    strict = tune(max_error=1e-3)
    assert verdicts(strict)["sloppy"] == verdicts(strict)["broken"] == "not within the budget"
    assert any("NaNs" in attempt.accuracy for attempt in strict.attempts)
    assert [e["candidate"] for e in json.loads(strict.file.read_text())["entries"]] == [
        "fake, hurried"
    ]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"samples": SAMPLES[:20], "min_agreement": 0.95}, hal.InputError, "at least 33 .* are 20"),
        ({"samples": [[1.0]] * 99, "max_error": 1}, hal.InputError, "there are 1"),
        ({"min_agreement": 95}, hal.ContextError, "less than 1"),
        ({"max_drop": 0.1}, hal.ContextError, "go together"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_the_search(
    tune, tmp_path, arguments, error, message
):
    with pytest.raises(error, match=message):
        tune(**arguments)
    assert not (tmp_path / "t.json").exists()


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([1.5] * 3, True),
        ([1.5] * 2, None),
        ([0.5], False),
        ([1.02] * 11, False),
        ([1.3, 0.9] * 3, False),
        ([0.9, 0.9] + [1.1] * 9, True),
    ],
)
def test_a_win_inside_the_noise_is_no_win(ratios, verdict):
    assert _verdict(ratios) is verdict


def test_update_mode_tunes_once_on_the_first_real_input(fake, doubler, tmp_path):
    path = tmp_path / "t.json"
    context = hal.Context(tuned_file=path, tuning_mode="update", bind_mode=0)
    with hal.load(doubler, "fake", context) as session:
        session.run([0, 0])
        assert not path.exists()
        assert session.run([1, 2])["y"].tolist() == [2, 4]
        assert session.report["fake.hurry"].source == "tuned file"
        assert session.run([3, 2])["y"].tolist() == [6, 4]
    written = path.stat().st_mtime_ns
    with hal.load(doubler, "fake", context) as session:
        session.run([1, 2])
        assert session.report["fake.hurry"].source == "tuned file"
    assert path.stat().st_mtime_ns == written


def test_tune_and_bench_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp(), "m.onnx")
    np.savez("samples.npz", x=graphs.random(8, 8))
    (tmp_path / "tuned.toml").write_text('tuned_file = "t.json"')

    def command(line):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    assert "the time ran out" in command(
        "tune m.onnx --samples samples.npz -o t.json --time-limit 1"
    )
    rows = json.loads(command("bench m.onnx --versus tuned.toml --seconds 0.1 --json"))
    assert [row["context"] for row in rows] == ["(defaults)", "tuned.toml"]
    for row in rows:
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
        assert row["peak_bytes"] > 10**7


def test_a_named_backend_borrows_the_portable_recipes(tmp_path):
    text = "(float[n, 2, 5, 5] x) => (float[n, 4, 3, 3] y) { y = Conv(x, w) }"
    model = graphs.model(text, w=graphs.random(4, 2, 3, 3))
    steps = []

    def until_int8_runs(step, *position):
        steps.append(step)
        if step == "Trying openvino, static int8":
            raise KeyboardInterrupt

    samples = graphs.random(12, 2, 5, 5)
    with pytest.raises(KeyboardInterrupt):
        hal.tune(
            model,
            samples,
            tmp_path / "t.json",
            backend="openvino",
            max_error=1,
            progress=until_int8_runs,
        )
    assert not any("onnxruntime" in step for step in steps)
    assert not any(tmp_path.iterdir())


def test_lower_precision_cannot_be_what_tuning_compares_with(tmp_path):
    with pytest.raises(hal.ContextError, match="compares with fp32"):
        hal.tune(graphs.mlp(), [], tmp_path / "t.json", context=hal.Context(cpu_fp16=True))


def test_a_recipe_that_misses_the_budget_keeps_its_worst_layers_in_float(tune, monkeypatch):
    monkeypatch.setenv("FAKE_RECIPE", "1")
    tuning = tune(
        metric=lambda _, outputs: -abs(outputs["y"][0]),
        max_drop=0.3,
        samples=[[1.0, n] for n in range(20)],
    )
    assert verdicts(tuning)["rough"] == "not within the budget"
    assert tuning.entry.candidate == "fake, rough, 3 of its layers in float"
    assert [path.name for path in tuning.file.parent.glob("t-*.onnx")] == [
        tuning.entry.derived.file
    ]
