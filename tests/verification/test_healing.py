"""When ONNX Runtime's optimiser is at fault, the session goes on without the pass to blame."""

import concurrent.futures
import contextlib
import pickle
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import graphs
import hal
from hal.session import runner

# The optimiser makes 10 / x of (1 / x) * 10, which differs for integers.
RECIPROCAL = graphs.model(
    "(int32[n] x) => (int32[n] y) { d = Div(one, x) \n y = Mul(d, ten) }",
    one=np.int32(1),
    ten=np.int32(10),
)
X, Y = np.int32([1, 2, 3]), [10, 0, 0]


@pytest.fixture(autouse=True)
def _unknown_faults(monkeypatch):
    """The plugin avoids the passes that it knows to be at fault."""
    monkeypatch.setattr("hal_onnxruntime.source._UNFAITHFUL", ())


def test_the_runtime_itself_gets_it_wrong():
    raw = onnxruntime.InferenceSession(RECIPROCAL.SerializeToString())
    assert raw.run(None, {"x": X})[0].tolist() != Y


@pytest.mark.parametrize("isolate", [False, True])
def test_the_caller_gets_the_right_answer_and_the_report_names_the_pass(isolate):
    with hal.load(RECIPROCAL, context=hal.Context(isolate=isolate)) as session:
        for size in (3, 3, 2, 1):
            assert session.run(X[:size])["y"].tolist() == Y[:size]
        assert "pass DivMulFusion is switched off" in session.report["verify"].reason
        with pickle.loads(pickle.dumps(session)) as copy:
            assert copy.run(X)["y"].tolist() == Y


def test_a_later_session_starts_without_the_pass(tmp_path):
    onnx.save(RECIPROCAL, path := tmp_path / "model.onnx")
    context = hal.Context(cache_dir=tmp_path / "cache", strict=True)
    for known in (False, True):
        with hal.load(path, context=context) as session:
            assert ("DivMulFusion" in session.report["verify"].reason) == known
            assert session.run(X)["y"].tolist() == Y


def test_every_thread_and_stream_gets_the_right_answer():
    requests = [np.int32([1, 2 + shift, 3]) for shift in range(20)]
    with hal.load(RECIPROCAL) as session, concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert [result["y"].tolist() for result in pool.map(session.run, requests)] == [Y] * 20
    with hal.load(RECIPROCAL, context=hal.Context(streams=2)) as session:
        assert [result["y"].tolist() for result in session.map(requests)] == [Y] * 20
        assert "DivMulFusion" in session.report["verify"].reason
        assert session.run(X, options=hal.RunOptions(timeout=60))["y"].tolist() == Y


def test_a_fault_that_a_later_check_finds_is_mended_and_warned_of():
    with hal.load(RECIPROCAL) as session:
        for large in (11, 12, 13):
            assert session.run(np.int32([1, large]))["y"].tolist() == [10, 0]
        session.run(X)
        for thread in threading.enumerate():
            if thread.name == "hal-verify":
                thread.join()
        with pytest.warns(hal.BackendWarning, match="an earlier result .* DivMulFusion"):
            assert session.run(X)["y"].tolist() == Y


def test_a_fault_that_two_passes_can_each_make():
    """The means are taken along rows and subtracted along columns, unlike in a layer norm."""
    text = """(float[4, 4] x) => (float[4, 4] y) {
        m = ReduceMean<axes = [-1], keepdims = 0>(x) \n d = Sub(x, m) \n p = Pow(d, two)
        v = ReduceMean<axes = [-1], keepdims = 0>(p) \n e = Add(v, eps) \n s = Sqrt(e)
        n = Div(d, s) \n g = Mul(n, w) \n y = Add(g, w) }"""
    x, w = graphs.random(4, 4), graphs.random(4, seed=1)
    model = graphs.model(text, opset=17, two=np.float32(2), eps=np.float32(1e-5), w=w)
    d = x - x.mean(-1)
    with hal.load(model) as session:
        y = session.run(x)["y"]
        assert (
            "pass LayerNormFusionL1 + SimplifiedLayerNormFusion is"
            in session.report["verify"].reason
        )
    np.testing.assert_allclose(y, d / np.sqrt((d * d).mean(-1) + 1e-5) * w + w, atol=1e-5)


@pytest.mark.filterwarnings("ignore::hal.BackendWarning")
@pytest.mark.parametrize(
    "fields", [{}, {"fallback": "onnxruntime", "force_unsupported": "Div,Mul"}]
)
def test_another_backend_is_not_blamed_for_it(fields):
    with hal.load(RECIPROCAL, "openvino", hal.Context(**fields)) as session:
        assert session.run(X)["y"].tolist() == Y
        assert ("DivMulFusion" in session.report["verify"].reason) == bool(fields)


@pytest.mark.parametrize("networks", [1, 2, 3, 5])
def test_a_wrong_result_is_not_handed_out_when_memory_runs_out_on_the_way(monkeypatch, networks):
    open_runner, left = runner.open_runner, iter(range(networks))

    def starved(plan):
        if next(left, None) is None:
            raise hal.BackendUnavailableError("onnxruntime: Failed to allocate memory")
        return open_runner(plan)

    monkeypatch.setattr(runner, "open_runner", starved)
    with hal.load(RECIPROCAL) as session:
        with contextlib.suppress(hal.RunError):
            assert session.run(X)["y"].tolist() == Y
        left = iter(range(100))
        assert session.run(X)["y"].tolist() == Y
