"""ONNX Runtime's WebGPU provider on lavapipe, Mesa's Vulkan adapter in software."""

import json

import numpy as np
import pytest

import device_cases as cases
import graphs
import hal
import provider_lanes
import published
from production.test_network import connections, strace  # noqa: F401


@pytest.fixture(scope="module")
def lane(lanes_folder, tmp_path_factory):
    return provider_lanes.webgpu(lanes_folder, tmp_path_factory.mktemp("webgpu"))


def test_smoke(lane):
    with lane.load(graphs.mlp(cases.WIDTH), {"graph_capture": True}, gpu_fp16=True) as session:
        assert set(cases.devices_of(session).values()) == {"gpu"}
        assert session.report["devices"].status == "emulated"
        assert "llvmpipe" in session.report["devices"].reason
        for seed, number in enumerate([1, 1, 1, -1, 1, 2, 2, 2]):
            options = cases.run_options(gpu_graph_id=number)
            assert 5e-5 < cases.error_of(session, 32, seed, options) < 1e-2
    with pytest.raises(hal.BackendUnavailableError, match="a software adapter, only by name"):
        lane.load(graphs.mlp(), {"provider": None})


@pytest.mark.full
class TestOnWebGpu(cases.OnAGpu):
    def test_it_is_listed_as_emulated(self, lane):
        listed = json.loads(lane.command("-m", "hal", "backends", "--json").stdout)
        (info,) = (item for item in listed if item["name"] == "onnxruntime")
        assert (info["devices"], info["emulated_devices"]) == (["cpu"], ["gpu"])

    def test_without_a_vulkan_driver_only_a_listed_cpu_stands_in(self, lane):
        lane.script("""
            import os, pytest
            os.environ["VK_ICD_FILENAMES"] = os.devnull
            with pytest.raises(hal.BackendUnavailableError, match="Vulkan"):
                load(graphs.mlp())
            with pytest.warns(hal.OptionWarning, match="CPU stands in"):
                session = load(graphs.mlp(), devices=["gpu", "cpu"])
            assert "Vulkan" in session.report["devices"].reason
        """)

    def test_provider_options_reach_the_provider(self, lane):
        own = {"provider_options": {"forceCpuNodeNames": "first"}}
        text = "(float[2] x) => (float[2] y) { [first] r = Abs(x) \n [second] y = Neg(r) }"
        with lane.load(graphs.model(text), own) as session:
            assert cases.devices_of(session) == {"first": "cpu", "second": "gpu"}

    @pytest.mark.parametrize("capture", [False, True])
    @pytest.mark.parametrize("product", ["MatMul", "Gemm<transA=1>"])
    def test_a_sum_of_no_terms_is_an_error_and_others_are_captured(self, lane, product, capture):
        text = f"(float[p, q] a, float[k, m] b) => (float[n, m] y) {{ y = {product}(a, b) }}"
        own, rng = {"graph_capture": capture}, np.random.default_rng(0)
        with lane.load(graphs.model(text), own, verify=False, strict=True) as session:

            def check(rows, terms):
                a, b = rng.random((rows, terms), "f"), rng.random((terms, 2), "f")
                y = session.run({"a": a if product == "MatMul" else a.T, "b": b})["y"]
                np.testing.assert_allclose(y, a @ b, atol=1e-5)

            for sizes in [(2, 3)] * 4 + [(0, 3), (1, 5)]:
                check(*sizes)
            with pytest.raises(hal.InputError, match=r"^onnxruntime: \w+ [a-z' ]+ empty \w+$"):
                check(2, 0)
            check(2, 3)

    @pytest.mark.parametrize(("opset", "fp16"), [(10, False), (18, False), (18, True)])
    def test_channels_that_come_in_threes(self, lane, opset, fp16):
        text = "(float[1, 9, 5, 5] x) => (float[1, 8, 3, 3] y) { y = Conv(x, w) }"
        model, x = graphs.model(text, w=graphs.random(8, 9, 3, 3) / 9), graphs.random(1, 9, 5, 5)
        model.opset_import[0].version = opset
        with lane.load(model, gpu_fp16=fp16, verify=False) as session, hal.load(model) as cpu:
            assert set(cases.devices_of(session).values()) == {"gpu"}
            np.testing.assert_allclose(session.run(x)["y"], cpu.run(x)["y"], atol=3e-2)

    @pytest.mark.parametrize("name", ["silero", "whisper-vad"])
    def test_voice_detectors(self, lane, name):
        with lane.load(published.path(name), verify=False) as session:
            for feeds in published.inputs(name):
                results = session.run(feeds)
                for output, expected in published.reference(name, feeds).items():
                    np.testing.assert_allclose(results[output], expected, atol=1e-3)

    def test_it_opens_no_network_connection(self, lane, connections):  # noqa: F811
        assert lane.traced(connections) == []

    @pytest.mark.timeout(3600)
    @pytest.mark.parametrize("group", ["contract", "options"])
    def test_conformance(self, lane, group, tmp_path):
        due = {"contract": "contract.true_fp32", "options": "options.gpu_fp16.lowers_precision"}
        assert due[group] in lane.conform(tmp_path, group)
