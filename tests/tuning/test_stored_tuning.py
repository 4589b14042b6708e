"""Tuned files and embedded tuning, written by hand so that no test depends on a timing."""

import errno
import json
import pickle
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import graphs
import hal
from hal.cli import main
from hal.model import read_model
from hal.session.input_ranges import measure_ranges
from hal.storage.cache import Cache
from hal.tuning import tuned_file
from hal.tuning.arena import Arena
from hal.tuning.entry import Hardware, TunedEntry
from hal.tuning.samples import gather
from hal.tuning.trial import OutOfTime
from hal.tuning.tuner import Tuner

X = graphs.random(1, 8)


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp(), "m.onnx")
    (tmp_path / "tuned").mkdir()


def entry(**changes):
    """In format 1, which every later release has to read."""
    return {
        "model": read_model("m.onnx", Cache(None)).identity,
        "model_name": "m.onnx",
        "hardware": Hardware.here().model_dump(),
        "goal": "latency",
        "backend": "onnxruntime",
        "runtime_version": onnxruntime.__version__,
        "context": {"threads": 3},
        "options": {"spinning": False},
        "derived": None,
        "lossy": False,
        "candidate": "onnxruntime, threads=3",
        "speedup": 1.5,
        "budget": {},
        "accuracy": "equal to fp32 within rounding on 16 samples",
    } | changes


def write(*entries):
    with open("tuned/t.json", "w") as file:
        json.dump({"format": 1, "entries": entries}, file)


def with_derived(tmp_path, model=None):
    """An entry whose derived model has other weights, so that its results give it away."""
    onnx.save(model or graphs.mlp(seed=7), "other.onnx")
    derived = tuned_file.name_derived(tmp_path / "tuned/t.json", tmp_path / "other.onnx")
    shutil.copy("other.onnx", f"tuned/{derived.file}")
    return entry(derived=derived.model_dump(), lossy=True)


def load(backend=None, file="tuned/t.json", **fields):
    return hal.load("m.onnx", backend, hal.Context(tuned_file=file, **fields))


def test_the_entry_for_this_machine_applies_under_what_the_caller_set():
    elsewhere = {"instructions": ["aarch64"], "cores": 96}
    write(entry(hardware=elsewhere, context={"threads": 96}), entry())
    with load() as session:
        assert session.report["tuned_file"].status == "emulated"
        for name, value in (("threads", 3), ("onnxruntime.spinning", False)):
            assert (session.report[name].value, session.report[name].source) == (
                value,
                "tuned file",
            )
    with load(threads=1, options={"onnxruntime": {"spinning": True}}) as session:
        for name, value in (("threads", 1), ("onnxruntime.spinning", True)):
            assert (session.report[name].value, session.report[name].source) == (value, "caller")


def test_the_entry_chooses_the_backend_unless_the_caller_does():
    version = next(info.version for info in hal.backends() if info.name == "openvino")
    write(entry(backend="openvino", runtime_version=version, context={}, options={}))
    with load() as session:
        assert session.backend == "openvino"
    with pytest.warns(hal.OptionWarning, match="it chose openvino, not onnxruntime"):
        load("onnxruntime").close()


@pytest.mark.parametrize(
    ("changes", "fields", "reason"),
    [
        ({"model": "0" * 32}, {}, "no entry is for this model"),
        ({"hardware": {"instructions": [], "cores": 999}}, {}, "a CPU that differs"),
        ({"runtime_version": "0.1"}, {}, "is for onnxruntime 0.1"),
        ({"backend": "absent"}, {}, "it needs absent"),
        ({}, {"tuning_goal": "throughput"}, "tuned for latency: set tuning_goal='latency'"),
        ({"lossy": True}, {"fast_math": False}, "conflicts with fast_math=False"),
        ({"context": {"cpu_fp16": True}}, {"cpu_fp16": False}, "conflicts with cpu_fp16=False"),
    ],
)
def test_with_no_matching_entry_it_runs_untuned_and_warns_once(changes, fields, reason):
    write(entry(**changes))
    with pytest.warns(hal.OptionWarning, match=reason) as caught:
        session = load(**fields)
    with session:
        assert (len(caught), session.report["threads"].source) == (1, "default")
        assert reason in session.report["tuned_file"].reason
        np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X), atol=1e-5)


def test_a_derived_model_runs_also_after_its_folder_is_moved(tmp_path):
    write(with_derived(tmp_path))
    shutil.move("tuned", "moved")
    with load(file="moved/t.json") as session, pickle.loads(pickle.dumps(session)) as copy:
        for each in (session, copy):
            np.testing.assert_allclose(each.run(X)["y"], graphs.mlp_result(X, 7), atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8_never_turns_a_nan_into_an_answer(tmp_path, value):
    text = """(float[batch, 8] x) => (float[batch, 8] y) {
        q = QuantizeLinear(x, step) \n y = DequantizeLinear(q, step) }"""
    write(with_derived(tmp_path, graphs.model(text, step=np.float32(1))))
    with load() as session:
        assert session.run(np.full((1, 8), 2.2))["y"].tolist() == [[2] * 8]
        with pytest.raises(hal.InputError, match="NaN or infinity"):
            session.run(np.full((1, 8), value))


def test_a_derived_model_that_changed_or_is_missing_is_an_error(tmp_path):
    write(with_derived(tmp_path))
    (derived,) = (tmp_path / "tuned").glob("*.onnx")
    onnx.save(graphs.mlp(seed=8), derived)
    with pytest.raises(hal.ContextError, match="has changed"):
        load()
    derived.unlink()
    with pytest.raises(hal.ContextError, match="needs the derived model"):
        load()
    derived.symlink_to(tmp_path / "other.onnx")
    with pytest.raises(hal.ContextError, match="a link to somewhere else"):
        load()


@pytest.mark.parametrize(
    "changes",
    [
        {"context": {"cache_dir": "/anywhere"}},
        {"context": {"verify": False}},
        {"context": {"threads": 0}},
        {"options": {"python": "/bin/sh"}},
        {"options": {"unheard_of": 1}},
        {"options": {"session.disable_prepacking": 1}},
        {"options": {"raw": {"session.disable_prepacking": 1}}},
        {"options": {"provider_options.use_ep_level_unified_stream": 1}},
        {"options": {"trt_dump_subgraphs": True}},
        {"options": {"trt_fp16_enable": True}},
        {"options": {"read_model_config": True}},
        {"tuning_results": [{"ep": "CUDAExecutionProvider"}]},
        {"derived": {"file": "../other.onnx", "checksum": ""}},
    ],
    ids=str,
)
def test_an_entry_can_set_only_what_tuning_does(changes):
    write(entry(**changes))
    with pytest.raises(hal.ContextError, match="damaged"):
        load()


@pytest.mark.parametrize(
    "content", [b"", b'{"format": 1, "entr', b"[]", b'{"format": 2}', b"[" * 10**5], ids=range(5)
)
def test_a_damaged_file_is_an_error_and_is_never_overwritten(tmp_path, content):
    (tmp_path / "tuned/t.json").write_bytes(content)
    with pytest.raises(hal.ContextError, match="damaged"):
        load(tuning_mode="update")
    with pytest.raises(hal.ContextError, match="damaged"):
        hal.tune("m.onnx", X, "tuned/t.json")
    assert (tmp_path / "tuned/t.json").read_bytes() == content


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_after_other_tools_have_saved_it(tmp_path, encoding):
    document = {"format": 1.0, "entries": [entry(context={"threads": 3.0}, model_name="模型")]}
    text = json.dumps(document, indent="\t", ensure_ascii=False)
    (tmp_path / "tuned/t.json").write_text(text, encoding, newline="\r\n")
    with load() as session:
        assert session.report["threads"].value == 3


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"latency"', '"Latency"', r"entries\.0\.goal: should be 'latency'.* it is \"Latency\""),
        ("1.5", "NaN", r"entries\.0\.speedup: should be a finite number"),
        ("}]}", '}], "entries": []}', "'entries' is given twice"),
    ],
)
def test_a_bad_edit_is_refused_with_its_place(tmp_path, old, new, cause):
    text = json.dumps({"format": 1, "entries": [entry()]})
    (tmp_path / "tuned/t.json").write_text(text.replace(old, new))
    with pytest.raises(hal.ContextError, match=cause):
        load()


def test_a_full_disk_fails_tuning_but_no_run(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("hal.storage.npz.write_arrays", full)
    with pytest.raises(hal.RunError, match=r"No space left.*TMPDIR"):
        hal.tune("m.onnx", X, "tuned/t.json", backend="onnxruntime")
    with load("onnxruntime", tuning_mode="update") as session:
        with pytest.warns(hal.OptionWarning, match="couldn't be updated"):
            result = session.run(X)["y"]
        np.testing.assert_allclose(result, graphs.mlp_result(X), atol=1e-5)


@settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from(sorted(TunedEntry.model_fields)),
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text(max_size=4),
        lambda inner: st.dictionaries(st.sampled_from(["threads", "spinning", "file"]), inner),
        max_leaves=3,
    ),
)
@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
def test_any_entry_gives_the_right_answer_or_a_context_error(field, value):
    write(entry(**{field: value}))
    try:
        session = load()
    except hal.ContextError:
        return
    with session:
        np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X), atol=1e-5)


def test_writers_at_the_same_time_keep_each_others_entries(tmp_path):
    path, entries = (
        tmp_path / "tuned/t.json",
        [TunedEntry(**entry(model=str(n))) for n in range(16)],
    )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda new: tuned_file.update(path, lambda old: [*old, new]), entries))
    assert sorted(int(e.model) for e in tuned_file.read_entries(path)) == list(range(16))


def test_a_derived_model_goes_with_the_last_entry_that_uses_it(tmp_path):
    path = tmp_path / "tuned/t.json"
    for backed_up in (True, False):
        write(with_derived(tmp_path))
        (tmp_path / "tuned/backup.json").write_bytes(path.read_bytes() if backed_up else b"")
        tuned_file.update(path, lambda entries: [])
        assert any((tmp_path / "tuned").glob("*.onnx")) == backed_up


def embed(line):
    return CliRunner().invoke(main, ["embed", *line.split()], catch_exceptions=False)


def test_embedded_tuning_applies_on_load_and_comes_out_again(tmp_path):
    original = (tmp_path / "m.onnx").read_bytes()
    stored = TunedEntry(**entry()).model_dump()
    write(entry(), entry(model="another"))
    assert embed("m.onnx tuned/t.json").exit_code == embed("m.onnx tuned/t.json").exit_code == 0
    assert json.loads(embed("m.onnx --json").stdout)["entries"] == [stored]
    plain = onnxruntime.InferenceSession("m.onnx").run(None, {"x": X})[0]
    np.testing.assert_allclose(plain, graphs.mlp_result(X), atol=1e-5)

    for source in ("m.onnx", onnx.load("m.onnx")):
        with hal.load(source) as session:
            assert (session.report["threads"].value, session.report["threads"].source) == (
                3,
                "model",
            )
    with hal.load("m.onnx", context=hal.Context(embedded_tuning="off")) as session:
        assert session.report["threads"].source == "default"
    with load() as session:
        assert session.report["threads"].source == "tuned file"

    assert embed("m.onnx --extract out.json --remove").exit_code == 0
    assert json.loads((tmp_path / "out.json").read_text())["entries"] == [stored]
    assert (tmp_path / "m.onnx").read_bytes() == original


@pytest.mark.parametrize(
    "changes", [{"lossy": True}, {"context": {"threads": 3, "fast_math": True}}]
)
@pytest.mark.filterwarnings("ignore:.*fast_math:hal.OptionWarning")
def test_lossy_embedded_tuning_applies_only_when_the_caller_opts_in(changes):
    write(entry(**changes))
    embed("m.onnx tuned/t.json")
    with hal.load("m.onnx") as session:
        assert session.report["threads"].source == "default"
        assert "embedded_tuning='all'" in session.report["embedded_tuning"].reason
    with hal.load("m.onnx", context=hal.Context(embedded_tuning="all")) as session:
        assert session.report["threads"].source == "model"


def test_an_entry_with_a_derived_model_cannot_be_embedded(tmp_path):
    original = (tmp_path / "m.onnx").read_bytes()
    write(with_derived(tmp_path))
    result = embed("m.onnx tuned/t.json")
    assert (result.exit_code, "needs the derived model" in result.stderr) == (1, True)
    assert (tmp_path / "m.onnx").read_bytes() == original


def test_embedding_leaves_the_target_of_a_link_alone(tmp_path):
    original = (tmp_path / "m.onnx").read_bytes()
    (tmp_path / "link.onnx").symlink_to("m.onnx")
    write(entry())
    assert embed("link.onnx tuned/t.json").exit_code == 0
    assert (tmp_path / "m.onnx").read_bytes() == original


def test_damaged_embedded_tuning_names_the_key_and_the_fix():
    model = graphs.mlp()
    onnx.helper.set_model_props(model, {"hal.tuning": "{"})
    with pytest.raises(hal.ModelError, match=r"'hal\.tuning'.*hal embed --remove"):
        hal.load(model)


def batched_dynamic_int8(tmp_path):
    text = """(float[batch, 8] x) => (float[batch, 8] y) {
        q, step, zero = DynamicQuantizeLinear(x) \n y = DequantizeLinear(q, step, zero) }"""
    return with_derived(tmp_path, graphs.model(text)) | {"context": {"max_batch": 2}}


def test_an_entry_outlasts_a_batch_size_and_a_challenger_that_no_longer_hold(tmp_path, monkeypatch):
    def race(arena, challenger, champion, rounds=1):
        ratio = 1 if rounds > 3 else next(ratios, None)  # The last timing shows no gain.
        if ratio is None:
            raise OutOfTime
        return ratio, ratio > 1

    ratios = iter([2, 1.5])  # The entry's, and a challenger's.
    monkeypatch.setattr(Arena, "race", race)
    onnx.save(graphs.model("(float[batch, 8] x) => (float[batch, 8] y) { y = Abs(x) }"), "m.onnx")
    old = batched_dynamic_int8(tmp_path) | {"budget": {"max_error": 100}}
    write(old)
    samples = graphs.random(12, 8)
    tuning = hal.tune("m.onnx", samples, "tuned/t.json", backend="onnxruntime", max_error=100)
    assert (tuning.entry.derived.model_dump(), tuning.entry.context) == (old["derived"], {})
    assert any("timed again" in attempt.verdict for attempt in tuning.attempts)


@pytest.mark.filterwarnings("ignore:.*max_batch:hal.OptionWarning")
def test_dynamic_int8_is_never_joined(tmp_path):
    write(batched_dynamic_int8(tmp_path))
    with load() as session:
        first, _ = session.map([X, X * 1000])
        assert np.allclose(first["y"], X, atol=0.05)
        assert "scales" in session.report["max_batch"].reason


def test_on_other_cores_the_entry_keeps_its_model_and_the_settings_that_hold(tmp_path):
    here = Hardware.here()
    more = here.model_dump() | {"cores": here.cores + 8}
    tuned = {"hardware": more, "context": {"threads": here.cores + 4, "bind_mode": "higher_cpu"}}
    write(with_derived(tmp_path) | tuned)
    with load() as session:
        np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X, 7), atol=1e-5)
        assert (session.report["threads"].value, session.context.bind_mode) == (here.cores, 0)
        assert session.report["onnxruntime.spinning"].source == "tuned file"
        assert f"on {here.cores + 8} cores" in session.report["tuned_file"].reason
    write(entry(hardware=more, context={"threads": 1}), entry())
    with load() as session:
        assert session.report["threads"].value == 3


def test_a_file_for_several_models_need_not_cover_each():
    write(entry(model="a", model_name="a.onnx"), entry(model="b", model_name="b.onnx"))
    with warnings.catch_warnings(action="error"), load(strict=True) as session:
        np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X), atol=1e-5)
        assert session.report["tuned_file"].status == "unsupported"
    write(entry(model="a", model_name="a.onnx"), entry(model="before it was retrained"))
    with pytest.warns(hal.OptionWarning, match="no entry is for this model"):
        load().close()


@pytest.mark.parametrize("scale", [255, 1 / 255])
def test_requests_far_outside_the_calibrated_range_run_on_the_original_model(tmp_path, scale):
    ranges = measure_ranges({"x": graphs.random(1, 8, seed=seed)} for seed in range(20))
    write(with_derived(tmp_path) | {"input_ranges": ranges})
    far = X * np.float32(scale)
    with load(streams=2) as session:
        with pytest.warns(hal.BackendWarning, match="'x'") as caught:
            results = [session.run(far), *session.map([X, far, X * 1.1])]
        assert "2 requests outside the calibrated range" in session.report["tuned_file"].reason
    assert len(caught) == 1
    for result, x, seed in zip(results, [far, X, far, X * 1.1], [0, 7, 0, 7], strict=True):
        np.testing.assert_allclose(result["y"], graphs.mlp_result(x, seed), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*calibrated:hal.BackendWarning")
def test_a_request_outside_the_range_takes_no_other_out_of_its_batch(tmp_path):
    ranges = measure_ranges({"x": graphs.random(1, 8, seed=seed)} for seed in range(20))
    write(with_derived(tmp_path) | {"input_ranges": ranges})
    requests = [X * 255, X * 300, X, X * 1.1]
    with load(max_batch=4) as session:
        results = session._batcher.run_all(session.run, [{"x": x} for x in requests])
        assert "2 requests outside the calibrated range" in session.report["tuned_file"].reason
        assert session.report["max_batch"].status == "emulated"
    for result, x, seed in zip(results, requests, [0, 0, 7, 7], strict=True):
        np.testing.assert_allclose(result["y"], graphs.mlp_result(x, seed), rtol=1e-4, atol=1e-5)


def test_dynamic_int8_lets_no_row_spoil_the_rest_of_its_request(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic("m.onnx", "int8.onnx")
    assert Tuner._needs_ranges(Path("int8.onnx"))
    batch = graphs.random(4, 8)
    ranges = measure_ranges([{"x": batch}])
    write(with_derived(tmp_path, onnx.load("int8.onnx")) | {"input_ranges": ranges})
    uneven = batch * np.float32([[255], [1], [1], [1]])
    with load() as session:
        for x in (batch, uneven[:1]):
            assert not np.allclose(session.run(x)["y"], graphs.mlp_result(x), 1e-4, 1e-4)
        with pytest.warns(hal.BackendWarning, match="'x' spans"):
            result = session.run(uneven)["y"]
    np.testing.assert_allclose(result, graphs.mlp_result(uneven), rtol=1e-4, atol=1e-4)


def test_the_agreement_of_format_1_is_read_as_that_of_positions():
    write(entry(budget={"min_agreement": 0.99, "min_cosine": 0.9}))
    (read,) = tuned_file.read_entries(Path("tuned/t.json"))
    assert read.budget == {"min_position_agreement": 0.99, "min_cosine": 0.9}


def test_files_that_the_first_release_wrote_open_and_apply(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format1"), "old")
    (stored,) = json.loads(Path("old/int8.json").read_text())["entries"]
    assert "smep" in stored["hardware"]["instructions"]
    # As on the machine that wrote them, but for one feature that isn't an instruction set.
    features = frozenset(stored["hardware"]["instructions"]) - {"smep"}
    monkeypatch.setattr("hal.tuning.entry.cpu.features", lambda: features)
    monkeypatch.setattr("hal.tuning.selection._other_runtime", lambda entry, target: "")
    exact = graphs.mlp_result(X)
    with hal.load("old/mlp.onnx", context=hal.Context(tuned_file="old/int8.json")) as session:
        assert 1e-5 < np.abs(session.run(X)["y"] - exact).max() < 0.1 * np.abs(exact).max()
        assert session.report["threads"].source == "tuned file"
        with pytest.warns(hal.BackendWarning, match="calibrated on -2.99 to 2.42"):
            scaled = session.run(X * 255)["y"]
        np.testing.assert_allclose(scaled, graphs.mlp_result(X * 255), atol=1e-2)
    with hal.load("old/embedded.onnx") as session:
        np.testing.assert_allclose(session.run(X)["y"], exact, atol=1e-5)
        assert session.report["onnxruntime.spinning"].source == "model"
    samples = gather("old/dumps", read_model("old/mlp.onnx", Cache(None)).description, 9, tmp_path)
    assert sorted(sample.read()["x"].tolist() for sample in samples) == sorted(
        graphs.random(1, 8, seed=seed).tolist() for seed in range(2)
    )
