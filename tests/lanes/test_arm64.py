"""Arm NN's CpuAcc, for real but under qemu."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hal
from arm64_lane import arm64_python
from graphs import model, random
from hal.plugin import BackendWarning
from hal_conformance.suite import Suite

X = random(1, 16, 24, 24)
CONVOLUTION = model(
    """(float[1, 16, 24, 24] x) => (float[1, 16, 24, 24] y) {
        [convolution] c = Conv<pads=[2, 2, 2, 2]>(x, w)  [activation] y = Relu(c)
    }""",
    w=random(16, 16, 5, 5, seed=1) / 20,
)


@pytest.fixture
def on_arm(lanes_folder):
    def context(cpu="python", own=None, **fields):
        options = {"python": arm64_python(lanes_folder, cpu), **(own or {})}
        return hal.Context(options={"armnn": options}, **fields)

    return context


def error_of(session):
    with hal.load(CONVOLUTION) as reference:
        return np.abs(session.run(X)["y"] - reference.run(X)["y"]).max()


def test_cpuacc_computes_a_convolution_and_keeps_nan_through_relu(on_arm):
    context = on_arm(own={"compute": "CpuAcc"}, profiling=True, strict=True, verify=False)
    with hal.load(CONVOLUTION, "armnn", context) as session:
        assert session.report["armnn.compute"].value == ("CpuAcc",)
        assert error_of(session) < 1e-4
        ((_, nodes),) = session.profile().runs[0].pieces()
        assert [node.name for node in nodes] == ["convolution", "activation"]
        assert np.isnan(session.run(X * np.nan)["y"]).all()


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads=[2, 2, 2, 2]>(x, w)",
        "a, b = Split<axis=1, num_outputs=2>(x)  y = Concat<axis=1>(b, a)",
        "y = Add(x, x)",
        "y = Softmax(x)",
        "y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)",
    ],
)
def test_import_and_export(on_arm, body):
    text = f"(float[1, 16, 24, 24] x) => (float[1, 16, 24, 24] y) {{ {body} }}"
    network = model(text, w=random(16, 16, 5, 5) / 20)
    context = on_arm(own={"enable_import": True, "enable_export": True}, verify=False)
    with hal.load(network, "armnn", context) as session, hal.load(network) as reference:
        results = [session.run(x)["y"] for x in (X, -X)]
        np.testing.assert_allclose(results, [reference.run(x)["y"] for x in (X, -X)], atol=1e-4)
        assert session.report["armnn.enable_import"].status == "applied"


@pytest.mark.full
def test_that_many_threads_work(on_arm, workers):
    counts = {}
    for threads in (1, 2, 5):
        with hal.load(CONVOLUTION, "armnn", on_arm(threads=threads)) as session:
            (worker,) = workers()
            before = {thread.id: sum(thread[1:]) for thread in worker.threads()}
            for _ in range(30):
                session.run(X)
            spent = [sum(thread[1:]) - before.get(thread.id, 0) for thread in worker.threads()]
            counts[threads] = sum(seconds > sum(spent) / threads / 4 for seconds in spent)
    assert counts == {1: 1, 2: 2, 5: 5}


@pytest.mark.full
def test_fp16_changes_the_numbers_and_its_overflow_is_an_error(on_arm):
    with hal.load(CONVOLUTION, "armnn", on_arm(cpu_fp16=True, strict=True)) as session:
        assert 1e-4 < error_of(session) < 2e-2
        with pytest.raises(hal.InputError, match="overflows fp16"):
            session.run(np.sign(X) * 60000)


@pytest.mark.full
def test_fp16_is_unsupported_on_a_cpu_without_it(on_arm):
    with pytest.warns(hal.OptionWarning, match="no fp16 instructions"):
        session = hal.load(CONVOLUTION, "armnn", on_arm("python-without-fp16", cpu_fp16=True))
    with session:
        assert session.report["cpu_fp16"].status == "unsupported"
        assert error_of(session) < 1e-4


@pytest.mark.full
def test_debians_build_is_reported_as_having_no_fp16_or_bf16_kernels(on_arm):
    with pytest.warns(hal.OptionWarning, match="fast_math .*no bf16 kernels"):
        session = hal.load(CONVOLUTION, "armnn", on_arm(fast_math=True, cpu_fp16=True))
    with session:
        assert "only imitates by rounding" in session.report["cpu_fp16"].reason


@pytest.mark.full
def test_a_layer_that_cpuacc_lacks_shows_in_placement_or_is_refused(on_arm):
    text = """(float[1, 2, 5, 5, 5] x) => (float[1, 2, 3, 3, 3] y) {
        [dilated] c = Conv<dilations=[2, 2, 2]>(x, w)  [plain] y = Abs(c)
    }"""
    network = model(text, w=random(2, 2, 2, 2, 2))
    with pytest.warns(BackendWarning, match="slow reference, and it runs node 'dilated'"):
        session = hal.load(network, "armnn", on_arm())
    with session:
        session.run(random(1, 2, 5, 5, 5))
        reasons = {node.name: node.reason for node in session.placement}
    assert reasons == {"dilated": "CpuAcc leaves part of it to CpuRef", "plain": ""}
    with pytest.raises(hal.UnsupportedError, match="can't run on CpuAcc"):
        hal.load(network, "armnn", on_arm(own={"compute": "CpuAcc"}))


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("group", "quick", "least"),
    [
        ("contract", False, 30),
        ("options", False, 25),
        ("operators", True, 20),
        ("graphs", False, 100),
    ],
)
def test_conformance(on_arm, group, quick, least):
    run = Suite("armnn", groups=[group], quick=quick, timeout=600, context=on_arm()).run()
    assert not run.failures
    assert sum(result.outcome == "pass" for result in run.results) >= least


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", ["driver", "lowering", "options", "tflite", "tflite_values"])
def test_the_plugins_own_tests_pass_on_cpuacc(lanes_folder, name):
    tests = Path(__file__).parent.parent / "armnn" / f"test_{name}.py"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests],
        env=os.environ | {"HAL_ARMNN_PYTHON": arm64_python(lanes_folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]
