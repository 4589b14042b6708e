"""OpenVINO has one class for every failure. hal's class says whose fault it is."""

import subprocess

import numpy as np
import psutil
import pytest

import graphs
import hal
from hal.session import runner

HUGE = [10**6, 10**6]


@pytest.fixture
def small_machine(monkeypatch):
    """Each worker gets 16 GB of address space, whatever the kernel would overcommit."""
    popen = subprocess.Popen.__init__

    def limited(self, *arguments, **keywords):
        popen(self, *arguments, **keywords)
        psutil.Process(self.pid).rlimit(psutil.RLIMIT_AS, (16 << 30, 16 << 30))

    monkeypatch.setattr("subprocess.Popen.__init__", limited)


def load(text, context=None, **weights):
    context = hal.Context(verify=False, **{"threads": 1} | (context or {}))
    return hal.load(graphs.model(text, **weights), "openvino", context)


@pytest.mark.parametrize("context", [{}, {"fallback": "onnxruntime"}])
def test_too_little_memory_at_load_is_the_machines_fault(small_machine, context):
    text = "(float[1] x) => (float[a, b] y) { e = Expand(x, s) y = CumSum(e, zero) }"
    with pytest.raises(hal.BackendUnavailableError, match="out of memory"):
        load(text, context, s=HUGE, zero=0)


@pytest.mark.parametrize("threads", [1, 2])
def test_in_a_run_only_bad_inputs_are_the_requests_fault(small_machine, threads):
    text = "(float[n] x, int64[2] s) => (float[a, b] y) { y = Expand(x, s) }"
    with load(text, {"threads": threads}) as session:
        with pytest.raises(hal.RunError, match="out of memory"):
            session.run({"x": [1], "s": HUGE})
        with pytest.raises(hal.InputError, match="can't take these inputs"):
            session.run({"x": [1, 2], "s": [3, 3]})
        assert session.run({"x": [1, 2], "s": [1, 2]})["y"].tolist() == [[1, 2]]


def test_what_it_cannot_compile_is_unsupported():
    text = "(float[n] x, int64[k] s) => (float[] y) { e = Reshape(x, s) y = Softmax(e) }"
    with pytest.raises(hal.UnsupportedError, match="fallback"):
        load(text)


def test_a_device_that_is_listed_and_dead_is_passed_over(monkeypatch):
    probe = runner.probe

    def with_a_gpu(*arguments):
        facts = probe(*arguments)
        hardware = facts["hardware"] | {"gpu:0": {"native": "GPU.63", "types": ["FP32"]}}
        return facts | {"devices": ["cpu", "gpu:0"], "hardware": hardware}

    monkeypatch.setattr(runner, "probe", with_a_gpu)
    text = "(float[2] x) => (float[2] y) { y = Neg(x) }"
    with pytest.raises(hal.BackendUnavailableError):
        load(text, {"devices": ["gpu"]})
    options = {"openvino": {"properties": {"PERFORMANCE_HINT": "LATENCY"}}}  # Not to blame.
    with load(text, {"devices": ["gpu", "cpu"], "options": options}) as session:
        assert session.run(np.float32([1, 2]))["y"].tolist() == [-1, -2]
        assert "an earlier one failed" in session.report["devices"].reason


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ('Einsum<equation="bhqd,bhkd->bhqk">(x, x)', (0, 4, 2, 2)),
        ("DepthToSpace<blocksize=2>(x)", (0, 1, 4, 4)),
        ("SpaceToDepth<blocksize=2>(x)", (0, 16, 1, 1)),
    ],
)
def test_an_empty_batch_gives_an_empty_batch(run, node, shape):
    text = f"(float[n, 4, 2, 2] x) => (float[n, a, b, c] y) {{ y = {node} }}"
    assert run(text, np.ones((0, 4, 2, 2), np.float32)).shape == shape


@pytest.mark.parametrize(
    "body",
    [
        'y = Resize(x, "", "", sizes)',
        "y = GridSample(x, grid)",
        "y = Conv<pads=[0, 1, 0, 1]>(x, w)",
        "i = ArgMax<axis=3>(x) y = Cast<to=1>(i)",
        "y = Compress<axis=3>(x, chosen)",
        "d = DepthToSpace<blocksize=2>(x) y = ReduceSum(d)",
    ],
)
def test_nothing_is_read_from_an_empty_input(run, body):
    text = f"(float[1, 4, 2, n] x) => (float[a, b, c, d] y) {{ {body} }}"
    weights = {"sizes": [1, 4, 3, 3], "grid": graphs.random(1, 2, 2, 2), "chosen": [True]}
    weights["w"] = graphs.random(1, 4, 1, 1)
    with pytest.raises(hal.InputError, match="empty input"):
        run(text, np.ones((1, 4, 2, 0), np.float32), **weights)
