"""`hal.InferenceSession` does what ONNX Runtime's own class does."""

import gc
import json
import logging.handlers
import os
import pickle
import queue
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native

import graphs
import hal
from hal import InferenceSession

X = graphs.random(2, 8)
Y = pytest.approx(graphs.mlp_result(X), abs=1e-5)
BACKENDS = pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
CAST = "(int64[n] x, float s) => (float[n] y) { f = Cast <to=1> (x) \n y = Mul(f, s) }"
GAIN = "(float[2] x, float[2] gain = {1, 2}) => (float[2] y) { y = Mul(x, gain) }"
STRINGS = "(string[n] x) => (string[n] y) { y = Identity(x) }"


def options(**attributes):
    made = ort.SessionOptions()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def described(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(x.name, x.type, x.shape) for x in side] for side in sides]


@pytest.mark.parametrize(
    "text",
    [
        "(float[batch, 3] x) => (float[?, stale] y) { y = Concat <axis=1> (x, x) }",
        GAIN,
        "(seq(double[n]) x) => (int64 y) { y = SequenceLength(x) }",
        STRINGS,
    ],
)
def test_it_describes_a_model_as_the_runtime_does(saved, text):
    model = graphs.model(text)
    model.producer_name, model.model_version, model.doc_string = "maker", 7, "What it is for."
    onnx.helper.set_model_props(model, {"alphabet": "a\nb"})
    ours, theirs = InferenceSession(saved(model)), ort.InferenceSession(saved(model))
    assert isinstance(ours, ort.InferenceSession)
    assert described(ours) == described(theirs)
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()


@BACKENDS
def test_outputs_come_in_the_order_asked(saved, backend):
    path = saved("(float[n] x) => (float[n] a, float[n] b) { a = Neg(x) \n b = Abs(x) }")
    session = InferenceSession(Path(path).read_bytes(), backend=backend)
    assert session.session.backend == backend
    feeds = {"x": np.float32([2])}
    assert session.run(None, feeds) == session.run([], feeds) == [-2, 2]
    assert session.run(["b", "a", "b"], feeds) == [2, -2, 2]


def test_outputs_that_are_not_asked_for_are_not_computed(saved):
    text = "(float[n] x, int64 i) => (float[n] a, float b) { a = Neg(x) \n b = Gather(x, i) }"
    session, feeds = InferenceSession(saved(text)), {"x": np.float32([2]), "i": np.array(5)}
    assert session.run(["a"], feeds) == session.run(["a"], feeds, ort.RunOptions()) == [-2]
    with pytest.raises(hal.InputError):
        session.run(["a", "b"], feeds)


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (CAST, {"x": [1, 2], "s": np.float32([3])}),
        (CAST, {"x": ort.OrtValue.ortvalue_from_numpy(np.int64([4])), "s": np.array(2, "f")}),
        (GAIN, {"x": np.float32([3, 4]), "gain": None}),
        (STRINGS, {"x": np.array([b"bytes", b"b"], "S6")}),
        (STRINGS, {"x": np.array([1, "two", b"three"], object)}),
        (STRINGS, {"x": np.array([b"a\0b", b"cde"], np.void)}),
    ],
)
def test_it_takes_the_inputs_that_the_runtime_does(saved, text, feeds):
    (ours,), (theirs,) = (
        kind(saved(text)).run(None, feeds) for kind in (InferenceSession, ort.InferenceSession)
    )
    assert ours.tolist() == theirs.tolist()


@BACKENDS
@pytest.mark.parametrize(
    ("names", "feeds"),
    [(None, {}), (["z"], {"x": X}), (None, {"x": X[0]}), (None, {"x": X, "z": X})],
    ids=["missing", "unknown output", "rank", "unknown input"],
)
def test_a_bad_request_raises_the_runtimes_class_and_hals(mlp, backend, names, feeds):
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        ort.InferenceSession(mlp).run(names, feeds)
    with pytest.raises(theirs.type) as ours:
        InferenceSession(mlp, backend=backend).run(names, feeds)
    copy = pickle.loads(pickle.dumps(ours.value))
    assert isinstance(copy, theirs.type)
    assert isinstance(copy, hal.InputError)


@BACKENDS
@pytest.mark.parametrize(
    ("model", "kind"), [("absent.onnx", native.NoSuchFile), (b"junk", native.InvalidProtobuf)]
)
def test_a_bad_model_raises_the_runtimes_class_and_hals(backend, model, kind):
    with pytest.raises(kind) as raised:
        InferenceSession(model, backend=backend)
    assert isinstance(raised.value, hal.ModelError)


def test_the_options_become_a_context_under_the_users(mlp):
    given = options(intra_op_num_threads=1, enable_cpu_mem_arena=False, enable_mem_pattern=False)
    given.add_session_config_entry("session.intra_op.allow_spinning", "0")
    given.add_session_config_entry("session.set_denormal_as_zero", "0")
    given.add_session_config_entry("session.intra_op_thread_affinities", "1")
    with pytest.warns(UserWarning, match="not in available provider"):
        session = InferenceSession(
            mlp, given, ["CUDAExecutionProvider"], context=hal.Context(threads=2)
        )
    report = {name: (x.value, x.status, x.source) for name, x in session.session.report.items()}
    assert report["threads"] == (2, "applied", "caller")
    assert report["allocator"] == ("system", "applied", "application")
    assert report["onnxruntime.spinning"] == (False, "applied", "application")
    assert report["onnxruntime.session.set_denormal_as_zero"] == ("0", "applied", "application")
    for name in (
        "SessionOptions.enable_mem_pattern",
        "SessionOptions.session.intra_op_thread_affinities",
        "providers.CUDAExecutionProvider",
    ):
        assert report[name][1:] == ("unsupported", "application")
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_session_options() is given


def test_a_provider_is_asked_for_and_the_cpu_stands_in_for_its_device(mlp, monkeypatch):
    providers = [
        ("CUDAExecutionProvider", {"device_id": 1, "gpu_mem_limit": 9}),
        "CPUExecutionProvider",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(
            ort, "get_available_providers", lambda: ["CUDAExecutionProvider", providers[1]]
        )
        session = InferenceSession(mlp, providers=providers)
        assert session.get_providers() == providers[1:]
    asked = session.session.context.options["onnxruntime"]
    assert asked == {"provider": "cuda", "device_id": 1, "provider_options": {"gpu_mem_limit": "9"}}
    assert session.session.report["devices"].reason == "there is no gpu here"
    assert session.run(None, {"x": X})[0] == Y


def test_strict_refuses_an_option_that_hal_lacks(mlp):
    with pytest.raises(hal.UnsupportedError, match="enable_mem_pattern"):
        InferenceSession(mlp, options(enable_mem_pattern=False), context=hal.Context(strict=True))


def test_overridden_dimensions_show_and_the_optimised_model_is_written(mlp, tmp_path):
    given = options(optimized_model_filepath=str(tmp_path / "optimised.onnx"))
    given.add_free_dimension_override_by_name("batch", 2)
    session = InferenceSession(mlp, given, backend="openvino")
    assert ort.InferenceSession(tmp_path / "optimised.onnx").run(None, {"x": X})[0] == Y
    assert [x.shape for x in session.get_inputs() + session.get_outputs()] == [[2, 8], [2, 8]]


@BACKENDS
def test_added_initializers_replace_the_models(mlp, backend):
    weights, given = np.eye(8, dtype=np.float32), options()
    value = ort.OrtValue.ortvalue_from_numpy(weights)
    given.add_initializer("w", value)
    given.add_initializer("W", value)
    session = InferenceSession(mlp, given, backend=backend)
    unknown = session.session.report["SessionOptions.initializers"]
    assert (unknown.value, unknown.status) == (["W"], "unsupported")
    (y,) = session.run(None, {"x": X})
    assert y == pytest.approx(np.maximum(X + graphs.random(8, seed=2), 0))


@pytest.mark.parametrize(
    "body",
    [
        "w = Constant <value_floats = [1.0, 2.0]> () \n y = Mul(x, w)",
        """y = If <then_branch = t () => (float[2] a) <float[2] w = {1, 2}> { a = Mul(x, w) },
                  else_branch = e () => (float[2] b) { b = Neg(x) }> (c)""",
    ],
    ids=["Constant", "subgraph"],
)
def test_added_initializers_reach_wherever_the_runtimes_do(saved, body):
    path, given = saved(f"(bool c, float[2] x) => (float[2] y) {{ {body} }}"), options()
    value = ort.OrtValue.ortvalue_from_numpy(np.float32([5, 6]))
    given.add_initializer("w", value)
    for kind in (ort.InferenceSession, InferenceSession):
        (y,) = kind(path, given).run(None, {"c": np.array(True), "x": np.float32([1, 2])})
        assert y.tolist() == [5, 12]


def test_passes_are_disabled_by_the_entry_and_the_keyword_together(mlp):
    given, key = options(), "optimization.disable_specified_optimizers"
    given.add_session_config_entry(key, "ConstantFolding")
    session = InferenceSession(mlp, given, disabled_optimizers={"GemmActivationFusion"}).session
    assert session.report[f"onnxruntime.{key}"].value == "ConstantFolding;GemmActivationFusion"


def test_options_made_before_hal_could_watch_are_never_ignored(mlp):
    program = f"""
import numpy as np, onnxruntime as ort, hal
given, other = ort.SessionOptions(), ort.SessionOptions()
other.add_free_dimension_override_by_name("batch", 3)
other.add_session_config_entry("session.intra_op.allow_spinning", "0")
other.add_session_config_entry("session.disable_qdq_constant_folding", "1")
zeros = np.zeros((8, 8), "f")
session = hal.InferenceSession({mlp!r}, other)
report = session.session.report
print(session.get_inputs()[0].shape, report["onnxruntime.spinning"].value)
print(report["onnxruntime.session.disable_qdq_constant_folding"].value)
print(report["SessionOptions"].status)
given.add_initializer("w", value := ort.OrtValue.ortvalue_from_numpy(zeros))
(y,) = hal.InferenceSession({mlp!r}, given).run(None, {{"x": np.eye(8, dtype="f")}})
print((y == y[0]).all())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[3, 8] False", "1", "emulated", "True"], done.stderr
    assert "runs on plain ONNX Runtime" in done.stderr


def test_what_hal_lacks_runs_on_the_plain_runtime_unless_another_is_named(tmp_path, capsys):
    path = tmp_path / "model.onnx"
    onnx.save(graphs.mlp(), path, save_as_external_data=True, location="w", size_threshold=0)
    given, weights = options(), (tmp_path / "w").read_bytes()
    given.add_external_initializers_from_files_in_memory(["w"], [weights], [len(weights)])
    with pytest.warns(hal.BackendWarning, match="plain ONNX Runtime.*files_in_memory"):
        session = InferenceSession(path.read_bytes(), given)
    assert (session.session, session.run(None, {"x": X})[0]) == (None, Y)
    assert described(session) == described(ort.InferenceSession(path))
    with hal.patch(), pytest.warns(hal.BackendWarning):
        ort.InferenceSession(path, given)
    assert f"hal: {path} runs on plain ONNX Runtime, not tuned\n" in capsys.readouterr().err
    with pytest.raises(hal.UnsupportedError, match="files_in_memory"):
        InferenceSession(path, given, backend="openvino")


@BACKENDS
def test_the_file_may_go_once_it_is_loaded(mlp, backend):
    session = InferenceSession(mlp, backend=backend)
    os.remove(mlp)
    assert session.run(None, {"x": X})[0] == Y
    assert session.get_outputs()[0].shape == ["batch", 8]


def test_profiling_ends_in_a_trace(mlp, tmp_path):
    given = options(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    session = InferenceSession(mlp, given)
    session.run(None, {"x": X})
    path = Path(session.end_profiling())
    assert list(tmp_path.glob("trace*")) == [path]
    assert "node" in {event["cat"] for event in json.loads(path.read_text())}


def test_run_options_reach_the_report(mlp):
    run_options = ort.RunOptions()
    for arenas in ("gpu:0", "cpu:0"):
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arenas)
    session = InferenceSession(mlp)
    assert session.run(None, {"x": X}, run_options)[0] == Y
    report = session.session.report
    assert report["run.onnxruntime.memory.enable_memory_arena_shrinkage"].status == "applied"
    without_arena = InferenceSession(mlp, context=hal.Context(allocator="system"))
    assert without_arena.run(None, {"x": X}, run_options)[0] == Y
    assert without_arena.session.report["RunOptions"].status == "unsupported"


def test_run_options_that_another_backend_lacks_are_reported_or_refused(mlp):
    run_options = ort.RunOptions()
    run_options.log_verbosity_level = 3
    session = InferenceSession(mlp, backend="openvino")
    assert session.run(None, {"x": X}, run_options)[0] == Y
    assert session.session.report["RunOptions.log_verbosity_level"].status == "unsupported"
    strict = InferenceSession(mlp, backend="openvino", context=hal.Context(strict=True))
    assert strict.run(None, {"x": X}, ort.RunOptions())[0] == Y
    with pytest.raises(hal.UnsupportedError, match="log_verbosity_level"):
        strict.run(None, {"x": X}, run_options)


def test_terminate_ends_a_run_that_is_under_way(saved):
    body = "b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {d = Identity(c) w = Sin(v)}"
    path = saved(f'(int64 n, float[1] x) => (float[1] y) {{ y = Loop <body = {body}> (n, "", x) }}')
    session, run_options = InferenceSession(path), ort.RunOptions()
    threading.Timer(0.2, setattr, (run_options, "terminate", True)).start()
    with pytest.raises(native.Fail, match="terminate flag"):
        session.run(None, {"n": np.array(2**40), "x": np.float32([1])}, run_options)
    run_options.terminate = False
    assert session.run(None, {"n": np.array(1), "x": np.float32([0])}, run_options) == [0]


def test_run_async_calls_back_with_results_or_the_error(mlp):
    session, calls = InferenceSession(mlp), queue.Queue()
    session.run_async(None, {"x": X}, lambda *call: calls.put(call), "mine")
    (y,), data, problem = calls.get(timeout=60)
    assert (y, data, problem) == (Y, "mine", "")
    session.run_async(None, {"x": X[0]}, lambda *call: calls.put(call), None)
    assert "batch axis" in calls.get(timeout=60)[2]


def test_an_error_in_the_callback_is_logged(mlp, monkeypatch):
    records = queue.Queue()
    logger = logging.getLogger("concurrent.futures")
    monkeypatch.setattr(logger, "handlers", [logging.handlers.QueueHandler(records)])
    InferenceSession(mlp).run_async(None, {"x": X}, lambda *_: 1 / 0, None)
    assert "ZeroDivisionError" in records.get(timeout=60).getMessage()


@BACKENDS
def test_bindings_read_and_write_the_callers_memory(mlp, backend):
    session, x, y = InferenceSession(mlp, backend=backend), np.zeros_like(X), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "CPU", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x[...] = X
    session.run_with_iobinding(binding)
    assert y == Y

    value = ort.OrtValue.ortvalue_from_numpy(X)
    unused = session.io_binding()
    unused.bind_ortvalue_output("y", value)
    assert unused.get_outputs() == [value]
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0] == Y
    assert binding.get_outputs()[0].numpy() == Y
    assert binding._iobinding.get_outputs()[0].numpy() == Y
    assert session.run_with_ort_values(["y"], {"x": value})[0].numpy() == Y

    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y[:1]))
    with pytest.raises(native.InvalidArgument, match=r"float32\[2, 8\].*float32\[1, 8\]"):
        session.run_with_iobinding(binding)


def test_a_refusal_names_the_model(saved):
    path = saved("(double[2] x) => (double[2] y) { y = Neg(x) }")
    with pytest.raises(hal.UnsupportedError) as caught:
        InferenceSession(path, backend="openvino")
    assert str(caught.value).count(path) == 1


def test_it_pickles_and_is_freed_when_dropped(mlp):
    session = pickle.loads(pickle.dumps(InferenceSession(mlp, backend="openvino")))
    assert (session.session.backend, session.run(None, {"x": X})[0]) == ("openvino", Y)
    behind = weakref.ref(session.session)
    gc.disable()
    try:
        del session
        assert behind() is None
    finally:
        gc.enable()
