"""Arm NN's GpuAcc under qemu, on Mesa's software OpenCL driver dressed up as a GPU."""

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
    with pytest.raises(hal.ModelError, match="ClContext"):
        on_gpu(own={"cached_network_file": path})
