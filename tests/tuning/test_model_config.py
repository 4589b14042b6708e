"""`ort_config` and `tuning_results` in a model's metadata, on the real runtime."""

import json
import os
import pickle
import threading

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import graphs
import hal
from hal.cli import main
from hal.model import read_model
from hal.storage.cache import Cache
from hal.tuning.entry import Hardware, TunedEntry, serialise

VARIABLE = "ORT_LOAD_CONFIG_FROM_MODEL"
SHRINK = "memory.enable_memory_arena_shrinkage"
X = graphs.random(1, 8)
RESULTS = {
    "ep": "CUDAExecutionProvider",
    "validators": {"ORT_VERSION": onnxruntime.__version__},
    "results": {"Gemm": {"NN_8_1_8": 3}},
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(VARIABLE, raising=False)


def with_metadata(**values):
    model = graphs.mlp()
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()}
    onnx.helper.set_model_props(model, texts)
    return model


def configured(**session_options):
    return with_metadata(ort_config={"session_options": session_options})


def load(model, read=True, own=None, **fields):
    options = ({} if read is None else {"read_model_config": read}) | (own or {})
    return hal.load(model, context=hal.Context(options={"onnxruntime": options}, **fields))


def expect_right(session):
    np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X), atol=1e-5)


def threads_started(model, **arguments):
    """Counted, with the calling thread, which computes too."""
    load(graphs.mlp(), threads=1).close()
    before = {thread.id for thread in psutil.Process().threads()}
    with load(model, **arguments) as session:
        expect_right(session)
        started = {thread.id for thread in psutil.Process().threads()} - before
        started -= {thread.native_id for thread in threading.enumerate()}
        return 1 + len(started), session.report


def tuned_file(model, **fields):
    entry = TunedEntry(
        model=read_model(model, Cache(None)).identity,
        hardware=Hardware.here(),
        goal="latency",
        backend="onnxruntime",
        runtime_version=onnxruntime.__version__,
    )
    with open("t.json", "wb") as file:
        file.write(serialise([entry.model_copy(update=fields)]))
    return "t.json"


@pytest.mark.parametrize(
    ("variable", "read", "applies"),
    [
        (None, None, False),
        ("1", None, True),
        ("true", None, False),
        (None, True, True),
        ("1", False, False),
    ],
)
def test_it_applies_only_when_asked_for(monkeypatch, variable, read, applies):
    if variable:
        monkeypatch.setenv(VARIABLE, variable)
    count, report = threads_started(configured(intra_op_num_threads=37), read=read)
    assert (count == 37, report["threads"].source == "model") == (applies, applies)
    assert report["onnxruntime.ort_config"].status == ("emulated" if applies else "unsupported")
    assert applies or "read_model_config" in report["onnxruntime.ort_config"].reason
    assert os.environ.get(VARIABLE) == variable


def test_the_caller_comes_first_and_then_the_tuned_file(monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    model = configured(intra_op_num_threads=7, graph_optimization_level=1)
    path = tuned_file(model, context={"threads": 5})
    for fields, threads, source in (
        ({}, 7, "model"),
        ({"tuned_file": path}, 5, "tuned file"),
        ({"tuned_file": path, "threads": 3}, 3, "caller"),
    ):
        count, report = threads_started(model, read=None, **fields)
        assert (count, report["threads"].source) == (threads, source)
        assert report["onnxruntime.graph_optimization_level"].source == "model"


def test_parallel_execution_starts_the_models_second_pool():
    model = configured(intra_op_num_threads=1, inter_op_num_threads=6, execution_mode=1)
    assert threads_started(model)[0] == 6
    assert threads_started(model, own={"inter_op_threads": 3})[0] == 3


def test_the_models_optimisation_level_decides_what_is_fused():
    def operators(model):
        with load(model, profiling=True) as session:
            expect_right(session)
            return {event.op_type for event in session.profile().runs[-1].events}

    assert "MatMul" in operators(configured(graph_optimization_level=0))
    assert "MatMul" not in operators(configured(graph_optimization_level=99))


def test_run_options_are_the_sessions_defaults():
    model = with_metadata(ort_config={"run_options": {SHRINK: "cpu:0"}})
    name = f"run.onnxruntime.{SHRINK}"
    with load(model) as session, pickle.loads(pickle.dumps(session)) as copy:
        for each in (session, copy):
            expect_right(each)
            assert (each.report[name].status, each.report[name].source) == ("applied", "model")
    with load(model, run_options={"onnxruntime": {SHRINK: None}}) as session:
        assert session.context.run_options["onnxruntime"] == {"shrink_arenas": None}


def test_a_run_option_that_the_callers_settings_rule_out_gives_way():
    model = with_metadata(ort_config={"run_options": {SHRINK: "cpu:0"}})
    with pytest.warns(hal.OptionWarning, match=SHRINK):
        session = load(model, allocator="system")
    with session:
        expect_right(session)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("session_options", "enable_profiling", 1),
        ("session_options", "optimized_model_filepath", "out.onnx"),
        ("session_options", "mlas.enable_gemm_fastmath_arm64_bfloat16", "1"),
        ("session_options", "python", "./other"),
        ("run_options", "qnn.lora_config", "file"),
        ("run_options", "raw", {"qnn.lora_config": "file"}),
    ],
)
def test_what_a_model_may_not_set_is_reported_and_not_done(
    tmp_path, monkeypatch, section, key, value
):
    monkeypatch.setenv(VARIABLE, "1")
    model, name = with_metadata(ort_config={section: {key: value}}), f"ort_config.{section}.{key}"
    with pytest.warns(hal.OptionWarning, match=name):
        session = hal.load(model)
    with session:
        expect_right(session)
        assert session.report[f"onnxruntime.{name}"].status == "unsupported"
        assert session.context == hal.Context()
    assert not any(tmp_path.iterdir())
    with pytest.raises(hal.UnsupportedError, match=name):
        load(model, strict=True)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{", "Invalid JSON"),
        ("[]", "object"),
        ('{"a":' * 5000, "recursion"),
        (" " * 10**5 + "{}", "over 64 KiB"),
        (" " * (5 << 20), "over 64 KiB"),
        ({"session_options": []}, "session_options"),
        ({"session_options": {"intra_op_num_threads": 10**6}}, "intra_op_num_threads.*1024"),
        ({"session_options": {"inter_op_num_threads": -1}}, "inter_op_num_threads"),
        ({"session_options": {"intra_op_num_threads": "2"}}, "integer"),
        ({"session_options": {"execution_mode": True}}, "execution_mode"),
        ({"session_options": {"graph_optimization_level": 4}}, "graph_optimization_level"),
        ({"run_options": {"gpu_graph_id": 0}}, "reserved"),
        ({"run_options": {"gpu_graph_id": {"a": "b"}}}, "gpu_graph_id"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_config_is_an_error_only_when_it_is_read(config, cause):
    model = with_metadata(ort_config=config)
    with pytest.raises(hal.ModelError, match=f"'ort_config'.*{cause}"):
        load(model)
    with load(model, read=None, strict=True) as session:
        expect_right(session)


@pytest.mark.parametrize(
    "results",
    [
        "{",
        "{}",
        "[" * 10**5,
        " " * (5 << 20),
        [{"ep": "x"}],
        [RESULTS] * 1025,
        [RESULTS | {"results": {"a": {"b": 2**40}}}],
    ],
    ids=range(7),
)
def test_malformed_tuning_results_name_the_key_and_can_be_removed(results):
    onnx.save(with_metadata(tuning_results=results), "m.onnx")
    with pytest.raises(hal.ModelError, match=r"'tuning_results'.*hal embed --remove"):
        hal.load("m.onnx")
    assert CliRunner().invoke(main, ["embed", "m.onnx", "--remove"]).exit_code == 0
    assert onnx.load("m.onnx") == graphs.mlp()


KEYS = st.sampled_from(
    [
        *("session_options", "run_options", "intra_op_num_threads", "execution_mode", SHRINK),
        *("graph_optimization_level", "gpu_graph_id", "ep", "validators", "results", "\x1b[2J"),
    ]
)
VALUES = st.none() | st.integers(-1, 3) | st.floats() | st.text(max_size=3) | st.just("cpu:0")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.sampled_from(["ort_config", "tuning_results"]),
    st.recursive(
        VALUES, lambda x: st.dictionaries(KEYS, x) | st.lists(x, max_size=2), max_leaves=4
    ),
)
@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
def test_any_metadata_gives_the_right_answer_or_an_error_that_names_the_key(key, value):
    try:
        session = load(with_metadata(**{key: json.dumps(value)}))
    except hal.ModelError as error:
        cause = str(error)
    else:
        with session:
            expect_right(session)
            cause = repr(key) + "".join(session.report)
    assert repr(key) in cause
    assert "\x1b" not in cause


def test_embedded_results_are_in_the_runtimes_own_format():
    from onnxruntime.tools import offline_tuning

    onnx.save(graphs.mlp(), "m.onnx")
    gpu = Hardware(device="gpu", identity="a card that isn't here")
    path = tuned_file("m.onnx", hardware=gpu, tuning_results=[RESULTS])
    assert CliRunner().invoke(main, ["embed", "m.onnx", path]).exit_code == 0

    onnx.checker.check_model("m.onnx")
    assert offline_tuning.extract(onnx.load("m.onnx")) == [RESULTS]
    plain = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(plain.run(None, {"x": X})[0], graphs.mlp_result(X), atol=1e-5)

    with load("m.onnx", read=None, strict=True) as session:
        expect_right(session)
        outcome = session.report["onnxruntime.tuning_results"]
        assert (outcome.status, "CPU provider" in outcome.reason) == ("unsupported", True)
    with load("m.onnx", read=None, embedded_tuning="off") as session:
        assert "onnxruntime.tuning_results" not in session.report
