import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphs
import hal
from hal.system import cpu

HERE = hal.Context(isolate=False, verify=False)


def test_fast_math_changes_numbers_exactly_where_it_is_reported(recwarn):
    x = graphs.random(8, 256)
    with hal.load(graphs.mlp(256), "openvino", HERE.replace(fast_math=True)) as session:
        error = np.abs(session.run(x)["y"] - graphs.mlp_result(x)).max()
        applied = session.report["fast_math"].status == "applied"
    assert applied == (error > 1e-3) == (not recwarn.list)
    assert applied or not cpu.features() & {"avx512_bf16", "amx_bf16"}


@pytest.mark.parametrize(("static", "networks"), [(False, 1), (True, 2)])
def test_static_shapes_prepares_a_network_for_each_shape(static, networks, tmp_path):
    options = {"openvino": {"static_shapes": static}}
    context = HERE.replace(options=options, cache_dir=tmp_path)
    with hal.load(graphs.mlp(), "openvino", context) as session:
        for batch in (1, 3, 1):
            x = graphs.random(batch, 8)
            np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)
    assert len(list(tmp_path.glob("*/model.onnx"))) == networks


def test_quantized_models_run_in_integers(tmp_path):
    model = graphs.model(
        """(float[n, 16, 8, 8] x) => (float[n, 16, 6, 6] y) {
            q = QuantizeLinear(x, scale, middle)
            d = DequantizeLinear(q, scale, middle)
            w = DequantizeLinear(weights, scale)
            y = Conv(d, w) }""",
        scale=np.float32(0.05),
        middle=np.uint8(128),
        weights=(graphs.random(16, 16, 3, 3) * 10).astype(np.int8),
    )
    with hal.load(model, "openvino", hal.Context(isolate=False, cache_dir=tmp_path)) as session:
        session.run(graphs.random(1, 16, 8, 8))
    import openvino

    (prepared,) = tmp_path.glob("*/model.onnx")
    layers = openvino.Core().compile_model(prepared, "CPU").get_runtime_model().get_ops()
    (convolution,) = [x.rt_info for x in layers if x.rt_info["layerType"] == "Convolution"]
    assert convolution["runtimePrecision"].astype(str) in ("u8", "i8")


def test_threads_share_a_session_in_this_process():
    inputs = [graphs.random(1 + seed % 3, 8, seed=seed) for seed in range(200)]
    with hal.load(graphs.mlp(), "openvino", HERE) as session, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(session.run, inputs))
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result["y"], graphs.mlp_result(x), atol=1e-5)


def test_binding_in_this_process_is_not_promised():
    with pytest.raises(hal.UnsupportedError, match="cores"):
        hal.load(graphs.mlp(), "openvino", HERE.replace(cores=cpu.allowed_cores(), strict=True))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_moves_to_a_worker_and_does_not_hang():
    def in_child():
        x = graphs.random(1, 8)
        np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)

    with hal.load(graphs.mlp(), "openvino", HERE) as session:
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(120)
    assert child.exitcode == 0


def test_a_cache_folder_need_not_be_utf8(tmp_path):
    context = hal.Context(cache_dir=tmp_path / os.fsdecode(b"\xff"))
    with hal.load(graphs.mlp(64), "openvino", context) as session:
        x = graphs.random(1, 64)
        np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-4)


def has_private_network():
    command = ["unshare", "--map-root-user", "--net", "true"]
    return shutil.which("unshare") and not subprocess.run(command, capture_output=True).returncode


def test_there_is_no_telemetry(tmp_path):
    if not has_private_network():
        pytest.skip("this needs a network namespace, so that nothing could get out")
    script = """if True:
        import sys
        sys.addaudithook(lambda event, _: event.startswith(("socket.", "urllib.")) and print(event))
        import graphs, hal
        hal.load(graphs.mlp(), "openvino", hal.Context(isolate=False)).run(graphs.random(1, 8))"""
    # Nothing else, as telemetry is also off where it finds the variables of a CI service.
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.path.dirname(graphs.__file__)}
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("threads", [1, 2])
def test_closing_ends_a_run_in_this_process_at_the_next_node(threads):
    steps = "\n".join(f"v{index + 1} = MatMul(v{index}, v0)" for index in range(400))
    model = graphs.model(f"(float[n, n] v0) => (float[n, n] v400) {{ {steps} }}")
    with hal.load(model, "openvino", HERE.replace(threads=threads)) as session:
        threading.Timer(1, session.close).start()
        with pytest.raises(hal.RunError, match="closed"):
            session.run(np.eye(2500, dtype=np.float32))  # Minutes of work.
