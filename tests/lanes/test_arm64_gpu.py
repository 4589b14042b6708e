"""Arm NN's GpuAcc under qemu, on Mesa's software OpenCL driver dressed up as a GPU."""

import json
import shlex

import filelock
import numpy as np
import pytest

import hal
from arm64_lane import arm64_python
from graphs import model, random
from hal.progress import silent
from hal.runtime.remote import reuse_workers
from hal_armnn import apt

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

X = random(4, 32)
NETWORK = model(
    "(float[4, 32] x) => (float[4, 32] y) { [product] h = MatMul(x, w)  [size] y = Abs(h) }",
    w=random(32, 32, seed=1),
)
# Mesa takes only work groups that divide the work, so every size is a power of two.
IMAGE = random(1, 1, 16, 16)
CNN = model(
    """(float[1, 1, 16, 16] x) => (float[1, 16] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)
        c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
        d = Conv<pads=[1, 1, 1, 1]>(c, w2)  e = Relu(d)
        f = GlobalAveragePool(e)  g = Flatten(f)  y = Gemm(g, w3)
    }""",
    w1=random(16, 1, 3, 3, seed=1),
    b1=random(16, seed=2),
    w2=random(16, 16, 3, 3, seed=3) / 12,
    w3=random(16, 16, seed=4),
)
SIZES = model("(float[4, 32] x) => (float[4, 32] y) { y = Tanh(x) }")
HEURISTICS = """<header>
gemm-version, [1,2,1]
ip-type,gpu
</header>
<heuristics-table>
0, midgard, 8, f32, best-performance, static, gemm-type, [m,n,k,n]
</heuristics-table>
<heuristic, 0>
l, 0, gemm-type, reshaped-only-rhs
</heuristic>
"""
# The Compute Library refuses a device that claims less than OpenCL 2.0.
AS_GPU = {
    "RUSTICL_ENABLE": "llvmpipe",
    "RUSTICL_DEVICE_TYPE": "gpu",
    "RUSTICL_CL_VERSION": "2.0",
    "RUSTICL_FEATURES": "fp16",
}


@pytest.fixture(scope="module")
def with_mesa(lanes_folder):
    """Gives an interpreter that finds Mesa, with these variables set."""
    folder = lanes_folder / "arm64-opencl"
    root, library = folder / "root", folder / "root/usr/lib/aarch64-linux-gnu/libOpenCL.so"
    with filelock.FileLock(lanes_folder / "arm64-opencl.lock"):
        if not library.exists():
            packages = ["mesa-opencl-icd", "ocl-icd-libopencl1"]
            with apt.downloaded(packages, "arm64", folder, silent) as archives:
                for archive in archives:
                    apt.run_tool(["dpkg-deb", "--extract", archive, root])
            library.symlink_to("libOpenCL.so.1")

    def interpreter(name, variables):
        variables = variables | {
            "QEMU_LD_PREFIX": root,
            "OCL_ICD_VENDORS": root / "etc/OpenCL/vendors/rusticl.icd",
            "MESA_SHADER_CACHE_DIR": folder / "shaders",
        }
        command = ["env", *(f"{k}={v}" for k, v in variables.items()), arm64_python(lanes_folder)]
        with filelock.FileLock(lanes_folder / "arm64-opencl.lock"):
            script, text = folder / name, f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'
            if not script.exists() or script.read_text() != text:
                script.write_text(text)
                script.chmod(0o755)
        return str(script)

    with reuse_workers():
        yield interpreter


@pytest.fixture
def on_gpu(with_mesa):
    def load(network=NETWORK, own=None, **fields):
        options = {"armnn": {"python": with_mesa("python", AS_GPU), **(own or {})}}
        context = hal.Context(devices=["gpu"], strict=True, options=options, **fields)
        return hal.load(network, "armnn", context)

    return load


def error_of(session):
    return np.abs(session.run(X)["y"] - np.abs(X @ random(32, 32, seed=1))).max()


def test_an_opencl_driver_without_a_gpu_harms_nothing(with_mesa):
    context = hal.Context(options={"armnn": {"python": with_mesa("python-without-gpu", {})}})
    with pytest.raises(hal.BackendUnavailableError, match=r"no gpu .* OpenCL driver"):
        hal.load(NETWORK, "armnn", context.replace(devices=["gpu"]))
    with hal.load(NETWORK, "armnn", context.replace(devices=["gpu", "cpu"])) as session:
        assert session.report["devices"].value == ["cpu"]
        assert error_of(session) < 1e-4


def test_fp32_and_fp16(on_gpu):
    with on_gpu(own={"compute": "GpuAcc"}) as exact, on_gpu(gpu_fp16=True) as halved:
        assert {node.device for node in exact.placement} == {"gpu"}
        assert error_of(exact) < 1e-4 < error_of(halved) < 0.1


def test_a_node_that_is_left_to_the_cpu_shows_in_placement(on_gpu):
    text = """(float[1, 1, 5, 5, 5] x) => (float[1, 1, 3, 3, 3] y) {
        [dilated] c = Conv<dilations=[2, 2, 2]>(x, w)  [plain] y = Abs(c)
    }"""
    with on_gpu(model(text, w=random(1, 1, 2, 2, 2)), {"compute": "GpuAcc,CpuRef"}) as session:
        session.run(random(1, 1, 5, 5, 5))
        assert {node.name: node.device for node in session.placement} == {
            "dilated": "cpu",
            "plain": "gpu",
        }


def test_the_profile_has_the_gpus_own_times(on_gpu):
    with on_gpu(own={"gpu_profiling": True}, profiling=True) as session:
        for _ in range(3):
            assert error_of(session) < 1e-4
        for run in session.profile().runs:
            ((piece, nodes),) = run.pieces()
            assert [node.name for node in nodes] == ["product", "size"]
            assert all(0 < node.duration < piece.duration for node in nodes)


def test_the_cached_network_is_written_and_read(on_gpu, tmp_path):
    path = tmp_path / "kernels"
    on_gpu(own={"cached_network_file": path, "save_cached_network": True}).close()
    assert list(tmp_path.iterdir()) == [path]
    assert b"elementwise_unary" in path.read_bytes()
    with on_gpu(own={"cached_network_file": path}) as session:
        assert error_of(session) < 1e-4
    path.write_bytes(b"not a cached network")
    with pytest.raises(hal.BackendUnavailableError, match="ClContext"):
        on_gpu(own={"cached_network_file": path})


def test_a_small_cnn(on_gpu):
    with on_gpu(CNN, {"compute": "GpuAcc"}, verify=False) as session, hal.load(CNN) as reference:
        np.testing.assert_allclose(session.run(IMAGE)["y"], reference.run(IMAGE)["y"], atol=1e-4)


def test_update_mode_adds_kernels_and_use_mode_reads_them(on_gpu, tmp_path):
    path = tmp_path / "parameters"
    path.write_text("another_models_kernel;1;2;4\n")
    own = {"cl_tuned_parameters_file": path}
    with on_gpu(SIZES, own | {"cl_tuned_parameters_mode": "update"}) as session:
        written = path.read_text()
        np.testing.assert_allclose(session.run(X)["y"], np.tanh(X), atol=1e-5)
    kernels = [line.partition(";")[0] for line in written.splitlines()[1:]]
    assert "another_models_kernel" in kernels
    assert any(kernel.startswith("activation_layer_f32") for kernel in kernels)
    with on_gpu(SIZES, own) as session:
        np.testing.assert_allclose(session.run(X)["y"], np.tanh(X), atol=1e-5)
    assert path.read_text() == written
    # Mesa refuses this size, which shows that it reaches the kernel, and only in that session.
    path.write_text("".join(f"{kernel};3;1;1\n" for kernel in kernels))
    with on_gpu(SIZES, own) as spoilt, on_gpu(SIZES) as plain:
        with pytest.raises(hal.RunError, match="enqueue"):
            spoilt.run(X)
        np.testing.assert_allclose(plain.run(X)["y"], np.tanh(X), atol=1e-5)


def test_a_tuned_file_carries_the_work_groups(with_mesa, tmp_path):
    path, own = tmp_path / "tuned.json", {"python": with_mesa("python", AS_GPU)}
    context = hal.Context(devices=["gpu"], tuning_level="rapid", options={"armnn": own})
    entry = hal.tune(SIZES, [{"x": X}] * 4, path, backend="armnn", context=context).entry
    assert "activation_layer_f32" in json.dumps(entry.tuning_results)
    with hal.load(
        SIZES, "armnn", context.without("tuning_level").replace(tuned_file=path)
    ) as session:
        assert session.report["armnn.tuning_results"].status == "applied"
        np.testing.assert_allclose(session.run(X)["y"], np.tanh(X), atol=1e-5)


def test_mlgo_heuristics_choose_the_products_kernel(on_gpu, tmp_path):
    heuristics, kernels = tmp_path / "gemm.mlgo", tmp_path / "kernels"
    heuristics.write_text(HEURISTICS)
    saving = {"cached_network_file": kernels, "save_cached_network": True}
    for own in ({"mlgo_cl_tuned_parameters_file": heuristics}, {}):
        with on_gpu(own=own | saving) as session:
            assert error_of(session) < 1e-4
        assert (b"-DRESHAPE_LHS" in kernels.read_bytes()) == (not own)
    heuristics.write_text(HEURISTICS[:-30])
    with pytest.raises(hal.ContextError, match=r"gemm\.mlgo is damaged"):
        on_gpu(own={"mlgo_cl_tuned_parameters_file": heuristics})


def test_import_and_export_say_why_they_fail_and_harm_nothing(with_mesa):
    python = with_mesa("python-for-import", AS_GPU)  # So that no worker is reused.
    own = {"python": python, "enable_import": True, "enable_export": True}
    context = hal.Context(devices=["gpu"], options={"armnn": own})
    for causes in (("cl_arm_import_memory", "aborts"), ("first network",) * 2):
        with pytest.warns(hal.OptionWarning, match="enable_"):
            session = hal.load(NETWORK, "armnn", context)
        with session:
            assert causes[0] in session.report["armnn.enable_import"].reason
            assert causes[1] in session.report["armnn.enable_export"].reason
            assert error_of(session) < 1e-4
