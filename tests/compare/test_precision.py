"""Telling rounding from a fault, and finding where fp16 overflows."""

import numpy as np
import pytest

import graphs
import hal

FP16 = hal.Context(cpu_fp16=True)
X = graphs.random(4, 16)


def named(comparison):
    return comparison.divergence.node, comparison.divergence.cause


def products(*gains, tail="y = Identity(h)"):
    """Products named m0, m1 and so on, each of which multiplies lengths by its gain."""
    rotations = [np.linalg.qr(graphs.random(16, 16, seed=i))[0] for i in range(len(gains))]
    names = ["x", *(f"t{i}" for i in range(1, len(gains))), "h"]
    nodes = "\n".join(
        f"[m{i}] {names[i + 1]} = MatMul({names[i]}, w{i})" for i in range(len(gains))
    )
    return graphs.model(
        f"(float[4, 16] x) => (float[4, 16] y) {{ {nodes} \n {tail} }}",
        **{
            f"w{i}": np.float32(r * gain)
            for i, (r, gain) in enumerate(zip(rotations, gains, strict=True))
        },
        big=np.float32(300),
    )


OVERFLOWING = (*[1] * 6, 300, 1, 300, 1, 0.01, 0.01)


@pytest.mark.parametrize("tail", ["y = Identity(h)", "y = Relu(h)"])
def test_arm_nn_overflows_in_the_node_named(tail):
    comparison = hal.compare(products(*OVERFLOWING, tail=tail), X, ("armnn", FP16))
    assert named(comparison) == ("m8", "overflow")
    assert "fp16 ends at 65504" in comparison.divergence.explanation


def test_the_fp16_side_may_come_first():
    comparison = hal.compare(products(*OVERFLOWING), X, ("armnn", FP16), "armnn")
    assert named(comparison) == ("m8", "overflow")


@pytest.mark.parametrize("order", [1, -1])
def test_an_overflow_into_infinities_is_named(planted, order):
    sides = ["planted", planted.side(fp16=True)][::order]
    comparison = hal.compare(products(*OVERFLOWING), X, *sides)
    assert named(comparison) == ("m8", "overflow")
    assert comparison.outputs["y"].nans[::order] == (0, 64)


def test_an_overflow_that_a_later_node_hides_is_named(planted):
    tail = "[square] s = Mul(h, h) \n [root] r = Sqrt(s) \n y = Div(h, r)"
    comparison = hal.compare(products(1, 300, tail=tail), X, planted.side(fp16=True))
    assert comparison.outputs["y"].nans == comparison.outputs["y"].infinities == (0, 0)
    assert named(comparison) == ("square", "overflow")


def test_rounding_that_builds_up_blames_no_node(planted):
    comparison = hal.compare(products(*[1] * 40), X, planted.side(fp16=True), tolerance=8e-4)
    node, cause = named(comparison)
    assert cause == "rounding"
    assert 3 < int(node.removeprefix("m")) < 39
    assert planted.loads == [41, 41]


@pytest.mark.parametrize("most_outputs", [100, 4])
def test_rounding_that_one_node_magnifies_blames_no_node(planted, most_outputs):
    model = products(*[1] * 6, tail="[up] s = Add(h, big) \n [down] y = Sub(s, big)")
    side = planted.side(fp16=True, most_outputs=most_outputs)
    assert named(hal.compare(model, X, side)) == ("down", "rounding")


def test_a_tolerance_below_fp32_rounding_blames_no_node():
    comparison = hal.compare(products(*[1] * 6), X, "armnn", tolerance=1e-9)
    assert comparison.divergence.cause == "rounding"


def test_a_fault_below_the_tolerance_is_blamed_where_it_grows_past_it(planted):
    model = products(*[1] * 6, tail="[up] s = Mul(h, big) \n [wave] y = Sin(s)")
    comparison = hal.compare(model, X, planted.side(node="m2", amount=2e-4))
    assert named(comparison) == ("m2", "node")
    assert comparison.divergence.nodes == ("m2", "m3", "m4", "m5", "up", "wave")


def test_a_small_fault_in_a_fusion_is_named_and_saved_with_what_makes_it_grow(planted, tmp_path):
    model = products(*[1] * 6, tail="[up] s = Mul(h, big) \n [wave] y = Sin(s)")
    side = planted.side(node="m2", fused_with="m1", amount=8e-4)
    comparison = hal.compare(model, X, side, tolerance=0.01, save=tmp_path)
    assert (named(comparison), comparison.divergence.nodes) == (("m2", "fusion"), ("m1", "m2"))
    saved = comparison.saved
    assert not hal.compare(saved.model, np.load(saved.inputs), side, tolerance=0.01, search=False)


def test_in_a_quantised_model_a_step_is_rounding_and_a_few_percent_is_not(planted):
    model = graphs.model(
        """(float[4, 16] x) => (float[4, 16] y) { [a] h = Neg(x)
        [round] q = QuantizeLinear(h, step, zero) \n y = DequantizeLinear(q, step, zero) }""",
        step=np.float32(0.03),
        zero=np.int8(0),
    )
    stepped = planted.side(node="round", fault="shift", amount=1)
    assert hal.compare(model, X, stepped, tolerance=1e-3).divergence.cause == "rounding"
    faulty = planted.side(node="a", amount=0.05)
    assert named(hal.compare(model, X, faulty, tolerance=1e-3)) == ("a", "node")


def test_a_harmless_approximation_is_not_blamed_for_a_later_fusion(planted):
    model = products(*[1] * 6)
    side = planted.side(node="m4", fused_with="m3")
    rough = planted.side(node="m1", amount=2e-4)
    assert named(hal.compare(model, X, rough, side)) == ("m4", "fusion")


def test_an_attention_mask_does_not_hide_a_fault(planted):
    model = graphs.model(
        "(float[4, 16] x) => (float[4, 16] y) { [mask] s = Add(x, m) \n y = Sigmoid(s) }",
        m=np.float32([0] * 6 + [-3e38] * 10),
    )
    comparison = hal.compare(model, X, planted.side(node="mask", fault="shift", amount=0.1))
    assert named(comparison) == ("mask", "node")


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("masked", [1, 15])
def test_what_verification_finds_beside_a_masked_logit_is_found(planted, masked, fp16):
    model = graphs.model(
        "(float[4, 16] x) => (float[4, 16] y) { g = Neg(x) \n [b] h = Tanh(g) \n y = Add(h, m) }",
        m=np.float32([-1e4] * masked + [0] * (16 - masked)),
    )
    side = planted.side(fp16, node="b")
    with hal.load(model, *side) as session, pytest.raises(hal.MismatchError):
        session.run(X)
    comparison = hal.compare(model, X, side)
    assert (comparison.mismatched, named(comparison)) == (("y",), ("b", "node"))


def test_a_fault_in_the_masking_node_is_found_in_fp16(planted):
    model = graphs.model(
        "(float[4, 16] x) => (float[4, 16] y) { [mask] s = Add(x, m) \n y = Sigmoid(s) }",
        m=np.float32([0] * 6 + [-1e4] * 10),
    )
    side = planted.side(fp16=True, node="mask", fault="shift", amount=0.5)
    assert named(hal.compare(model, X, side)) == ("mask", "node")


def test_a_value_on_a_threshold_is_no_mismatch(planted):
    model = graphs.model("(float[4] x) => (float[4] y) { [a] h = Sqrt(x) \n y = Round(h) }")
    x = np.float32([0.5, 2.5, 1, 3]) ** 2
    close = hal.compare(model, x, planted.side(node="a", amount=1.2e-7))
    assert (close.matches, close.outputs["y"].absolute) == (True, 1)
    assert named(hal.compare(model, x, planted.side(node="a", amount=0.01))) == ("a", "node")
