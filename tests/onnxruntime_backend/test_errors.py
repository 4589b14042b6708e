"""An error's class says whose fault it is. No device fails on demand, so these are its words."""

import onnxruntime
import pytest

import graphs
import hal

IN_A_NODE = (
    "[ONNXRuntimeError] : {} : Non-zero status code returned while running Conv node. "
    "Name:'{}' Status Message: {}"
)
MACHINES = [
    "CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED ; GPU=0",
    "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED ; GPU=0",
    "CUDA failure 700: an illegal memory access was encountered ; GPU=0",
    "CUDA failure 801: operation not supported ; GPU=0",
    "Available memory of 1024 is smaller than requested bytes of 4096",
    "NPU crashed. SSR detected. Caused QNN graph execute error. Error code: 1007",
    "std::bad_alloc",
]


def failing(text):
    def fail(*arguments, **keywords):
        raise RuntimeError(text)

    return fail


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        *((IN_A_NODE.format("1 : FAIL", "conv", cause), hal.RunError) for cause in MACHINES),
        (IN_A_NODE.format("11 : EP_FAIL", "conv", "something new"), hal.RunError),
        (IN_A_NODE.format("1 : FAIL", "out of memory", "Invalid input shape: {1}"), hal.InputError),
    ],
)
def test_in_a_run(monkeypatch, said, kind):
    hal.load(graphs.mlp()).close()  # Which imports the driver.
    monkeypatch.setattr("hal_driver_onnxruntime.network.runner", lambda session: failing(said))
    with hal.load(graphs.mlp()) as session, pytest.raises(kind):
        session.run(graphs.random(1, 8))


@pytest.mark.parametrize("cause", MACHINES)
def test_at_load(monkeypatch, cause):
    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", failing(cause))
    with pytest.raises(hal.BackendUnavailableError):
        hal.load(graphs.mlp())
