"""Errors that are tiny where they arise, in a published model that amplifies them."""

import numpy as np
import onnx
import pytest

import graphs
import hal
import published
import resnet


@pytest.fixture(scope="module")
def recogniser():
    return published.path("ocr-rec"), published.inputs("ocr-rec")[1]


def test_many_slightly_rough_gelu_kernels_are_blamed_and_saved(planted, recogniser, tmp_path):
    """Exposing the tensors unfuses them, and none of them passes the tolerance alone."""
    nodes = onnx.load(recogniser[0]).graph.node
    erfs = [at for at, node in enumerate(nodes) if node.op_type == "Erf"]
    ends = [[node for node in nodes[at:] if node.op_type == "Mul"][1].name for at in erfs]
    fusions = {"node": ",".join(ends), "fused_with": ",".join(nodes[at].name for at in erfs)}
    side = planted.side(**fusions, fault="shift", amount=4e-6)
    whole = hal.compare(*recogniser, side, search=False).outputs["fetch_name_0"].needs
    planted.loads.clear()
    comparison = hal.compare(*recogniser, side, tolerance=0.99 * whole, save=tmp_path)
    found, saved = comparison.divergence, comparison.saved
    assert (found.op_type, found.cause, len(found.nodes)) == ("Erf", "fusion", 4)
    assert found.nodes[-1] in ends
    assert sum(planted.loads) < 5 * len(nodes)
    tolerance = float(saved.command.split()[-1])
    assert not hal.compare(saved.model, np.load(saved.inputs), side, tolerance=tolerance)


@pytest.mark.full
def test_a_node_that_errs_by_a_few_millionths_is_named(planted, recogniser):
    side = planted.side(node="Erf.18", fault="shift", amount=1e-5)
    found = hal.compare(*recogniser, side).divergence
    assert (found.node, found.cause) == ("Erf.18", "node")


def test_a_tensor_that_only_exposure_spoils_is_not_blamed(planted):
    model = graphs.model(
        """(float[64] x) => (float[64] y) { [gate] g = Sigmoid(x) \n [swish] s = Mul(x, g)
        [rough] r = Tanh(s) \n u = Mul(r, big) \n y = Sin(u) }""",
        big=np.float32(1000),
    )
    side = planted.side(node="rough", amount=1e-5, overwrites="gate")
    found = hal.compare(model, graphs.random(64), side).divergence
    assert (found.node, found.cause) == ("rough", "node")


def test_a_fusion_that_spoils_a_tensor_which_is_used_again_is_named(planted):
    model = graphs.model(
        """(float[64] x) => (float[64] y) { h = Neg(x) \n [gate] g = Sigmoid(h)
        [swish] s = Mul(h, g) \n t = Abs(s) \n y = Add(t, x) }"""
    )
    model.graph.output.append(onnx.helper.make_tensor_value_info("g", 1, [64]))
    found = hal.compare(model, graphs.random(64), planted.side(overwrites="gate")).divergence
    assert (found.nodes, found.cause) == (("gate", "swish"), "fusion")


def test_a_mask_does_not_make_a_fault_look_like_rounding(planted):
    model = graphs.model(
        """(float[64] x, float[64] mask) => (float[64] y) { gaps = Sub(one, mask)
        bias = Mul(gaps, low) \n [rough] h = Tanh(x) \n s = Add(h, bias) \n y = Softmax(s) }""",
        one=np.float32(1),
        low=np.float32(-1e4),
    )
    inputs = {"x": graphs.random(64), "mask": np.float32(np.arange(64) < 50)}
    side = planted.side(node="rough", amount=4e-5)
    found = hal.compare(model, inputs, side, tolerance=1e-6).divergence
    assert (found.node, found.cause) == ("rough", "node")


def test_the_reference_is_the_model_as_written(planted):
    """The planted backend computes just that. The optimiser rounds otherwise."""
    model, pixels = resnet.resnet18(width=8, side=32), graphs.random(1, 3, 32, 32)
    assert hal.compare(model, pixels, "planted", tolerance=0)
    optimised = hal.compare(model, pixels, "onnxruntime", tolerance=0)
    assert (optimised.expected, optimised.actual) == ("unoptimised onnxruntime", "onnxruntime")
    assert optimised.divergence.cause == "rounding"


def test_a_fusion_of_onnx_runtime_that_goes_wrong_is_named():
    """With `fast_math` it rounds x to 8 bits, which leaves nothing of the ones."""
    model = graphs.model(
        """(float[1, 32] x) => (float[1, 1] y) { h = Abs(x)
        [weights] v = DequantizeLinear(w, one) \n [product] p = MatMul(h, v) \n y = Neg(p) }""",
        w=np.int8([[0]] + [[1]] * 31),
        one=np.float32(1),
    )
    found = hal.compare(model, np.float32([[1000] + [1] * 31]), hal.Context(fast_math=True))
    assert (found.divergence.nodes, found.divergence.cause) == (("weights", "product"), "fusion")
