"""The CUDA and TensorRT providers. `make cuda` runs these on a machine with an NVIDIA GPU."""

import copy
import ctypes.util

import numpy as np
import pytest

import device_cases as cases
import graphs
import hal
from provider_lanes import Lane

pytestmark = pytest.mark.cuda
RESULTS = "onnxruntime.tuning_results"


@pytest.fixture
def lane():
    return Lane("cuda", "gpu")


class TestOnCuda(cases.OnAGpu):
    pass


def test_a_gpu_means_cuda():
    with hal.load(graphs.mlp(), context=hal.Context(devices="gpu", vendor="nvidia")) as session:
        assert session.report["onnxruntime.provider"].value == "cuda"
        assert session.report["devices"].status == "applied"
        assert set(cases.devices_of(session).values()) == {"gpu"}


def test_tf32_is_used_only_with_fast_math(lane):
    """It takes an Ampere GPU or a later one."""
    with lane.load(graphs.mlp(cases.WIDTH), fast_math=True) as session:
        assert 2e-5 < cases.error_of(session, 1024) < 1e-2
    with lane.load(graphs.mlp(cases.WIDTH)) as session:
        assert cases.error_of(session, 1024) < 5e-6


@pytest.mark.parametrize("search", [0, 1, 2])
def test_each_search_finds_an_exact_convolution(lane, search):
    text = "(float[4, 64, 16, 16] x) => (float[4, 64, 14, 14] y) { y = Conv(x, w) }"
    model, x = graphs.model(text, w=graphs.random(64, 64, 3, 3)), graphs.random(4, 64, 16, 16)
    with lane.load(model, {"cudnn_conv_algo_search": search}) as session, hal.load(model) as cpu:
        expected = cpu.run(x)["y"]
        assert abs(session.run(x)["y"] - expected).max() < 5e-5 * abs(expected).max()


def test_the_gpus_arena_shrinks(lane):
    options = cases.run_options(**{"memory.enable_memory_arena_shrinkage": "cpu:0;gpu:0"})
    with lane.load(graphs.mlp(cases.WIDTH), strict=True) as session:
        assert cases.error_of(session, 4096, options=options) < 5e-6
    with lane.load(graphs.mlp(cases.WIDTH), allocator="system", strict=True) as session:
        assert cases.error_of(session, 4096) < 5e-6


def test_tuning_results_make_a_round_trip(lane):
    model = graphs.mlp(cases.WIDTH)
    with lane.load(model, {"tune_ops": True}) as session:
        assert session.get_tuning_results() == []
        cases.error_of(session)
        results = session.get_tuning_results()
    assert [result["ep"] for result in results] == ["CUDAExecutionProvider"]
    with lane.load(model) as session:
        session.set_tuning_results(results)
        assert session.report[RESULTS].status == "applied"
        assert session.get_tuning_results() == results
        assert cases.error_of(session) < 5e-6
    foreign = copy.deepcopy(results)
    foreign[0]["validators"]["ORT_VERSION"] = "0.0.1"
    with lane.load(model) as session:
        with pytest.warns(hal.OptionWarning, match="skipped"):
            session.set_tuning_results(foreign)
        assert session.get_tuning_results() == []


@pytest.mark.skipif(not ctypes.util.find_library("nvinfer"), reason="TensorRT isn't installed")
class TestOnTensorRt:
    """In workers, since true fp32 on TensorRT bars TF32 from its whole process."""

    def load(self, model, **fields):
        return Lane("trt", "gpu").load(model, {"trt_min_subgraph_size": 1}, isolate=True, **fields)

    def test_it_is_true_fp32_unless_asked(self):
        with self.load(cases.fixed_mlp()) as session:
            assert {(node.device, node.reason) for node in session.placement} == {("gpu", "")}
            assert cases.error_of(session) < 5e-6
        with self.load(cases.fixed_mlp(), gpu_fp16=True) as session:
            assert cases.error_of(session) < 1e-2

    def test_models_that_differ_in_weights_alone_share_no_engine(self, tmp_path):
        x = graphs.random(4, 8)
        for seed in (0, 1, 0):
            with self.load(graphs.mlp(seed=seed), cache_dir=tmp_path, verify=False) as session:
                np.testing.assert_allclose(
                    session.run(x)["y"], graphs.mlp_result(x, seed), atol=1e-4
                )
        assert len(list(tmp_path.rglob("*.engine"))) == 2

    def test_a_damaged_engine_is_built_again(self, tmp_path):
        self.load(cases.fixed_mlp(), cache_dir=tmp_path).close()
        (engine,) = tmp_path.rglob("*.engine")
        engine.write_bytes(engine.read_bytes()[:100])
        with self.load(cases.fixed_mlp(), cache_dir=tmp_path) as session:
            assert cases.error_of(session) < 5e-6
