"""Whole searches. The fake backend keeps its own clock, so the winner is never in doubt."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphs
import hal
from core.test_padding import encoder, padded
from hal.cli import main
from hal.graph.noise import save_with_fixed_noise
from hal.tuning.arena import Arena, _verdict
from hal.tuning.trial import OutOfTime
from hal.tuning.tuner import Tuner

SAMPLES = list(graphs.random(40, 5))
FIXED = {"threads": 1, "bind_mode": "no_bind", "tuning_level": "rapid"}


@pytest.fixture
def tune(fake, doubler, tmp_path):
    def tune(samples=SAMPLES, time_limit=500, **budget):
        context = hal.Context(**FIXED)
        return hal.tune(
            doubler,
            samples,
            tmp_path / "t.json",
            backend="fake",
            context=context,
            time_limit=time_limit,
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


def test_the_budget_decides_on_lossy_candidates_and_a_new_search_replaces_the_old(
    tune, monkeypatch
):
    monkeypatch.setenv("FAKE_LOSSY_IS_QUICKER", "1")
    loose = tune(max_error=1)
    assert (verdicts(loose)["hurried, sloppy"], loose.entry.lossy) == ("chosen", True)
    assert "on 30 samples unseen by calibration" in loose.entry.accuracy

    strict = tune(max_error=1e-3)
    for name in ("hurried, sloppy (in the file)", "hurried, broken"):
        assert verdicts(strict)[name] == "not within the budget"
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
        if re.fullmatch("Trying openvino, .*fused int8", step):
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


def test_a_recipes_relatives_are_tried_when_no_layers_in_float_will_do(tune, monkeypatch):
    monkeypatch.setenv("FAKE_RECIPE", "1")
    monkeypatch.setenv("FAKE_RELATIVE", "1")
    assert tune(max_error=1e-3).entry.candidate == "fake, fine"


def test_a_search_that_runs_out_of_time_keeps_the_better_entry_and_says_so(tune, monkeypatch):
    monkeypatch.setenv("FAKE_RECIPE", "1")
    assert Tuner._needs_ranges(*Path(__file__).with_name("format1").glob("int8*.onnx"))
    monkeypatch.setattr(Tuner, "_needs_ranges", lambda *_: True)
    first = tune(max_error=100)
    assert first.entry.input_ranges["x"][:2] == (np.min(SAMPLES), np.max(SAMPLES))
    assert (first.entry.candidate, first.entry.complete) == ("fake, rough", True)

    again = tune(max_error=200, time_limit=0.01)
    assert (again.entry.derived, again.entry.speedup) == (first.entry.derived, 5)
    assert (again.entry.lossy, again.entry.complete) == (True, False)
    assert (again.file.parent / again.entry.derived.file).exists()
    assert re.search(r"incomplete.*need at least \d+ s more", again.notes[0])

    other_budget = tune(min_cosine=0.5, time_limit=0.01).entry
    assert (other_budget.derived, other_budget.budget) == (first.entry.derived, {"min_cosine": 0.5})
    assert other_budget.accuracy.startswith("cosine")

    stricter = tune(max_error=1e-3, time_limit=0.01)
    assert (stricter.entry.derived, stricter.entry.lossy) == (None, False)
    assert "It replaces fake, rough (5.00x" in stricter.notes[-1]


@pytest.mark.filterwarnings("ignore:.*on fake:hal.OptionWarning")
def test_an_unfinished_search_neither_hides_nor_drops_another_backends_entry(
    tune, doubler, monkeypatch
):
    def backend_after_a_search(backend):
        context = hal.Context(**FIXED)
        hal.tune(doubler, SAMPLES, file, backend=backend, context=context, time_limit=0.01)
        with hal.load(doubler, context=hal.Context(tuned_file=file)) as session:
            return session.backend

    file = tune().file
    assert backend_after_a_search("onnxruntime") == "fake"
    document = json.loads(file.read_text())
    file.write_text(json.dumps(document | {"entries": document["entries"][::-1]}))
    ratios = {"fake": 2, "onnxruntime": 0.5}  # The fake's clock is its own.
    monkeypatch.setattr(Arena, "race", lambda _, one, *rest: (ratios[one.candidate.backend], True))
    assert backend_after_a_search(None) == "fake"


def test_a_judgement_that_is_cut_short_passes_no_lossy_candidate(tune, monkeypatch):
    def one_sample(arena, contender, baseline, judge, samples, enough):
        judge_all(arena, contender, baseline, judge, samples[:1], enough)
        raise OutOfTime

    judge_all = Arena.judge
    monkeypatch.setattr(Arena, "judge", one_sample)
    monkeypatch.setenv("FAKE_LOSSY_IS_QUICKER", "1")
    tuning = tune(min_cosine=0.5)
    assert "hurried, sloppy" in verdicts(tuning)
    assert not tuning.entry.lossy


def test_other_work_on_the_cores_is_noted(tune, monkeypatch):
    for busy in (0, 100):
        load = [busy] * (max(os.sched_getaffinity(0)) + 1)
        monkeypatch.setattr("psutil.cpu_percent", lambda *_, load=load, **__: load)
        assert any("disturbed" in note for note in tune(time_limit=0.01).notes) == bool(busy)


def command(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout + result.stderr * bool(status)


@pytest.mark.filterwarnings("ignore:.*threads:hal.OptionWarning")
@pytest.mark.parametrize(("in_memory", "mode"), [(True, 0o600), (False, 0o640)])
def test_a_derived_model_is_as_private_as_the_recorded_one(
    fake, doubler, tmp_path, monkeypatch, in_memory, mode
):
    monkeypatch.setenv("FAKE_RECIPE", "1")
    os.chmod(doubler, 0o640)
    model = Path(doubler).read_bytes() if in_memory else doubler
    with hal.load(model, "fake", hal.Context(record_dir=tmp_path / "r")) as session:
        for x in SAMPLES:
            session.run(x)
    umask = os.umask(0o022)
    try:
        context = hal.Context(**FIXED)
        hal.tune(tmp_path / "r", output=tmp_path / "t.json", context=context, max_error=100)
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("t-*.onnx")] == [mode]


@pytest.mark.filterwarnings("ignore:.*threads:hal.OptionWarning")
def test_every_model_in_a_recording_is_tuned_under_the_applications_options(
    fake, doubler, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FAKE_RECIPE", "1")
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "my_scores.py").write_text("def flat(position, outputs): return 1")
    in_memory = graphs.model("(float[n] x) => (float[n] y) { y = Sum(x, x) }").SerializeToString()
    context = hal.Context(record_dir="r", threads=1, bind_mode=0)
    for model, count in ((doubler, 12), (in_memory, 3), (graphs.mlp(), 0)):
        with hal.load(model, "fake" if count else None, context) as session:
            for x in SAMPLES[:count]:
                session.run(x)

    output = command("tune r -o t.json --metric my_scores:flat --max-drop 0 --outputs y")
    lines = sorted(line.partition(": ")[2] for line in output.splitlines()[-3:])
    assert lines[0] == "1.00x, as nothing beat the defaults of fake"
    assert lines[1].startswith("5.00x with fake, rough; metric drop 0")
    assert lines[2] == "not tuned: the application never ran it"
    assert "Only lossless candidates were tried: this budget needs at least 10" in output
    assert re.search("Unsupported here .*fake, cpu_fp16", output)
    assert "unsupported on" not in output
    for model in (doubler, in_memory):
        with hal.load(model, context=hal.Context(tuned_file="t.json")) as session:
            assert (session.backend, session.report["threads"].source) == ("fake", "tuned file")

    assert "unknown output 'Y'" in command("tune r -o t.json --outputs Y", 2)
    assert "can't import absent:f" in command("tune r -o t.json --metric absent:f", 2)
    assert "--samples" in command(f"tune {doubler} -o t.json", 2)


@pytest.mark.parametrize(
    ("body", "independent"), [("y = Relu(x)", True), ("y = Softmax<axis = 0>(x)", False)]
)
def test_the_rows_of_a_batch_count_as_samples_if_they_are_independent(tmp_path, body, independent):
    model = graphs.model(f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}")
    context = hal.Context(tuned_file=tmp_path / "t.json", verify=False)
    refusal = pytest.raises(hal.InputError, match=r"at least 33 .* there are 1:")
    with contextlib.nullcontext() if independent else refusal:
        samples, budget = [graphs.random(64, 4)], {"min_agreement": 0.95, "time_limit": 0.01}
        hal.tune(model, samples, backend="onnxruntime", context=context, **budget)
    assert (tmp_path / "t.json").exists() == independent


def test_fixed_noise_is_the_same_on_every_run_and_backend_and_keeps_its_distribution(tmp_path):
    text = """(float[n, m] x) => (float[n, m] a, float[300, 300] b, float[n, m] c) {
        a = RandomNormalLike<mean = 5.0, scale = 2.0>(x)
        b = RandomUniform<shape = [300, 300], low = -3.0>()
        c = Bernoulli(x) }"""
    onnx.save(graphs.model(text), tmp_path / "random.onnx")
    save_with_fixed_noise(tmp_path / "random.onnx", tmp_path / "fixed.onnx")
    x, results = np.full((70, 1000), 0.25, np.float32), []
    for backend in ("onnxruntime", "openvino"):
        with hal.load(tmp_path / "fixed.onnx", backend) as session:
            results += [session.run(x), session.run(x)]
    for other in results[1:]:
        np.testing.assert_equal(other, results[0])
    a, b, c = results[0].values()
    assert [a.mean(), a.std(), b.mean(), c.mean()] == pytest.approx([5, 2, -1, 0.25], abs=0.03)


@pytest.mark.parametrize(
    ("output", "budget", "trims", "lossy"),
    [("pooled", {}, True, False), ("y", {}, False, False), ("y", {"max_error": 1e-4}, True, True)],
)
def test_padding_is_trimmed_with_no_budget_only_if_no_output_shows_it(
    tmp_path, monkeypatch, output, budget, trims, lossy
):
    declared = {"y": "float[n, length, 4] y", "pooled": "float[n, 4] pooled"}[output]
    text = f"""(int64[n, length] ids, int64[n, length] attention_mask) => ({declared}) {{
        e = Gather(table, ids) \n k = Transpose<perm = [0, 2, 1]>(e) \n raw = MatMul(e, k)
        u = Unsqueeze(attention_mask, one) \n seen = Cast<to = 9>(u) \n s = Where(seen, raw, low)
        p = Softmax(s) \n y = MatMul(p, e) \n pooled = Gather<axis = 1>(y, first) }}"""
    weights = {"one": np.int64([1]), "low": np.float32(-1e9), "first": np.int64(0)}
    model = graphs.model(text, table=graphs.random(50, 4), **weights)
    masks = [np.int64(np.arange(n + 3) < [[n + 3], [2], [n]]) for n in range(3, 11)]
    ids = [np.random.default_rng(mask.size).integers(50, size=mask.shape) for mask in masks]
    samples = [{"ids": x, "attention_mask": mask} for x, mask in zip(ids, masks, strict=True)]

    def race(_, challenger, *others):
        return (2, True) if challenger.candidate.name.endswith("trim_padding") else (0.5, False)

    monkeypatch.setattr("hal.tuning.arena.Arena.race", race)
    monkeypatch.setattr("hal.tuning.search.Search._precisions", lambda *_: [])
    context = hal.Context(**FIXED, verify=False, options={"onnxruntime": {"spinning": True}})
    settings = {"backend": "onnxruntime", "context": context, "embeddable": True, "time_limit": 500}
    tuning = hal.tune(model, samples, tmp_path / "t.json", **settings, **budget)
    assert ("trim_padding" in tuning.entry.context, tuning.entry.lossy) == (trims, lossy)
    with hal.load(model, context=hal.Context(tuned_file=tuning.file)) as session:
        assert session.run(samples[0])[output][1, 2:].any() != lossy


def test_groups_are_tried_in_parallel_once_padding_is_trimmed(tmp_path, monkeypatch):
    def race(_, challenger, *others):
        wins = challenger.candidate.name.endswith(("trim_padding", "parallel_groups=2"))
        return (2, True) if wins else (0.5, False)

    monkeypatch.setattr("hal.tuning.arena.Arena.race", race)
    monkeypatch.setattr("hal.tuning.search.Search._precisions", lambda *_: [])
    samples = [padded(*[25 + n, 50 + n, 25] * 16) for n in range(12)]
    context = hal.Context(**FIXED | {"threads": 2}, options={"onnxruntime": {"spinning": True}})
    settings = {"backend": "onnxruntime", "context": context, "embeddable": True, "time_limit": 500}
    tuning = hal.tune(encoder(), samples, tmp_path / "t.json", max_error=1e-2, **settings)
    with hal.load(encoder(), context=hal.Context(tuned_file=tuning.file)) as session:
        assert session.report["parallel_groups"].value == 2
    untrimmed = hal.Context(tuned_file=tuning.file, trim_padding=False, strict=True)
    with hal.load(encoder(), context=untrimmed) as session:
        assert session.run(samples[0])["y"][0, -1].any()


@pytest.mark.parametrize(("lengths", "winner"), [(2, "fake, hurried"), (32, "fake")])
@pytest.mark.parametrize("slice_seconds", [0.05, 3], ids=["slow model", "quick model"])
def test_compiling_for_each_shape_counts_where_shapes_seldom_recur(
    tune, monkeypatch, lengths, winner, slice_seconds
):
    monkeypatch.setattr("hal.tuning.arena._SLICE_SECONDS", slice_seconds)
    monkeypatch.setenv("FAKE_HURRY_COMPILES", "1")
    samples = [graphs.random(50 + n % lengths, seed=n) for n in range(32)]
    assert tune(samples).entry.candidate == winner
