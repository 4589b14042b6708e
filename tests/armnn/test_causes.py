"""Arm NN's own words for what went wrong, and whose fault each makes it."""

import runpy

import pytest

import hal
from hal.config import registry
from hal.runtime.base import WHILE_LOADING, WHILE_RUNNING, translated

# By its path, since the package would import pyarmnn.
CAUSES = runpy.run_path(str(registry.plugin("armnn").backend.driver.with_name("causes.py")))
WORKLOADS = "An error occurred when preparing the network workloads: "


@pytest.mark.parametrize(
    ("step", "words", "error"),
    [
        ("PARSING", "Failed to parse operator #0: std::bad_alloc", hal.BackendUnavailableError),
        ("PARSING", "Operator not supported. opcode:8 / FLOOR", hal.UnsupportedError),
        ("PARSING", "Buffer #0 has 0 bytes. For tensor: [3]", hal.ModelError),
        (
            "BUILDING",
            "None of the preferred backends [GpuAcc ] are supported.",
            hal.BackendUnavailableError,
        ),
        ("BUILDING", "TensorShape set on OutputSlot[0] does not match", hal.UnsupportedError),
        ("LOADING", WORKLOADS + "CL error: clBuildProgram", hal.BackendUnavailableError),
        ("LOADING", WORKLOADS + "something new", hal.BackendUnavailableError),
        ("LOADING", WORKLOADS + "PadQueueDescriptor: rank 5", hal.UnsupportedError),
        ("RUNNING", "CL error: clEnqueueNDRangeKernel. Error code: -5", hal.RunError),
        ("RUNNING", "Failed to enqueue workload for network.", hal.RunError),
    ],
)
def test_whose_fault_it_is(step, words, error):
    with pytest.raises(Exception) as raised, CAUSES["classifying"](CAUSES[f"WHILE_{step}"]):  # noqa: PT011
        raise RuntimeError(words)
    meanings = WHILE_RUNNING if step == "RUNNING" else WHILE_LOADING
    assert type(translated("armnn", raised.value, meanings)) is error
