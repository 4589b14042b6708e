import multiprocessing
import operator
import pickle
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphs
import hal

TWO_OUTPUTS = "(float[n] x) => (float[n] z, float[n] a) { [first] z = Neg(x) \n a = Abs(x) }"


def test_a_session_describes_the_model():
    with hal.load(graphs.model(TWO_OUTPUTS).SerializeToString(), "ONNXRuntime") as session:
        assert session.backend == "onnxruntime"
        assert session.inputs == (hal.TensorSpec("x", np.dtype("float32"), ("n",)),)
        assert [output.name for output in session.outputs] == ["z", "a"]
        assert session.placement == (
            hal.Placement("first", "Neg", "onnxruntime", "cpu"),
            hal.Placement("Abs_1", "Abs", "onnxruntime", "cpu"),
        )


def test_outputs_come_in_the_models_order_or_as_selected():
    with hal.load(graphs.model(TWO_OUTPUTS)) as session:
        assert [(k, v.tolist()) for k, v in session.run([2]).items()] == [("z", [-2]), ("a", [2])]
        assert list(session.run([2], outputs=["a"])) == ["a"]
        with pytest.raises(hal.InputError, match="unknown output 'b'"):
            session.run([2], outputs=["b"])
    with pytest.raises(hal.RunError, match="closed"):
        session.run([2])


def test_an_unknown_backend_gets_the_nearest_name():
    with pytest.raises(hal.BackendUnavailableError, match="did you mean 'mindspore-lite'"):
        hal.load(graphs.mlp(), "mindspore")


def test_the_cpu_stands_in_for_a_device_only_when_listed(load_fake):
    with pytest.raises(hal.BackendUnavailableError, match=r"no gpu here.*\['gpu', 'cpu'\]"):
        load_fake(devices=["gpu"])
    with pytest.raises(hal.BackendUnavailableError, match="no npu:1"):
        load_fake(devices=["npu:1"])
    outcome = load_fake(devices=["gpu", "cpu"]).report["devices"]
    assert (outcome.value, outcome.reason) == (["cpu"], "there is no gpu here")
    assert load_fake(devices=["npu", "cpu"]).placement[0].device == "npu:0"


def test_options_that_a_plugin_ignores_give_one_warning(load_fake):
    with pytest.warns(hal.OptionWarning, match="threads.*cpu_fp16") as caught:
        report = load_fake(threads=1, cpu_fp16=True, fast_math=False).report
    assert len(caught) == 1
    assert caught[0].filename.endswith("conftest.py")
    assert (report["cpu_fp16"].status, report["cpu_fp16"].value) == ("unsupported", False)
    assert report["cpu_fp16"].source == "caller"
    assert report["fast_math"].status == "applied"


def test_strict_raises_instead_and_leaves_nothing_behind(load_fake, workers):
    with pytest.raises(hal.UnsupportedError, match="cpu_fp16"):
        load_fake(cpu_fp16=True, strict=True, isolate=True)
    assert not workers()


def test_another_backends_options_are_reported_without_a_warning(load_fake):
    report = load_fake(strict=True, options={"onnxruntime": {"spinning": False}}).report
    assert report["onnxruntime.spinning"].status == "unsupported"
    assert {"threads", "devices"} <= set(report)


@pytest.mark.parametrize("isolate", [False, True])
def test_threads_never_get_each_others_results(load_fake, isolate):
    session = load_fake(isolate=isolate)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: session.run([n] * (n % 7 + 1))["y"], range(500)))
    assert [y.tolist() for y in results] == [[2 * n] * (n % 7 + 1) for n in range(500)]


def test_a_session_pickles_into_a_spawned_process():
    x = graphs.random(2, 8)
    with (
        hal.load(graphs.mlp(), context=hal.Context(threads=2)) as session,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        result = pool.submit(operator.methodcaller("run", x), session).result()
    np.testing.assert_allclose(result["y"], graphs.mlp_result(x), atol=1e-5)


def test_a_pickle_is_a_recipe_for_that_very_model(tmp_path):
    onnx.save(graphs.mlp(width=256), tmp_path / "m.onnx")
    with hal.load(tmp_path / "m.onnx") as session:
        recipe = pickle.dumps(session)
    assert len(recipe) < 5000
    onnx.save(graphs.mlp(width=256, seed=9), tmp_path / "m.onnx")
    with pytest.raises(hal.ModelError, match="has changed"):
        pickle.loads(recipe)


FORK = """
import os, sys, hal
session = hal.load(sys.argv[1], context=hal.Context(threads=2, isolate=sys.argv[2]))
assert session.run([1])["y"] == 2
if os.fork() == 0:
    assert session.run([2])["y"] == 4
    sys.exit(0)
assert os.wait()[1] == 0
assert session.run([3])["y"] == 6
"""


@pytest.mark.parametrize("isolate", ["false", "true"])
def test_a_session_works_on_both_sides_of_a_fork(doubler, isolate):
    subprocess.run([sys.executable, "-c", FORK, doubler, isolate], check=True, timeout=120)


def imported_by(code, *arguments):
    command = [sys.executable, "-c", f"import sys, hal; {code}; print(*sys.modules)", *arguments]
    return set(subprocess.check_output(command, text=True).split())


def test_importing_hal_imports_no_runtime_or_plugin():
    assert not {"onnxruntime", "hal_onnxruntime", "onnx"} & imported_by("hal.Context(); hal.load")


def test_a_warm_load_does_not_import_onnx(doubler):
    code = "hal.load(sys.argv[1]).run([1])"
    assert "onnx" in imported_by(code + "; import onnx", doubler)
    assert not {"onnx", "onnx_ir", "rich", "hal_armnn"} & imported_by(code, doubler)


def test_closing_ends_a_run_that_had_yet_to_begin(load_fake):
    session = load_fake("slow to start", verify=False)
    future = session.submit([1])
    time.sleep(0.2)
    session.close()
    with pytest.raises(hal.RunError, match="closed"):
        future.result()
