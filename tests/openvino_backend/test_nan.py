"""Softmax gives zeros for NaN and infinity, and attention masks hold minus infinity on purpose."""

import numpy as np
import pytest

import graphs
import hal

INF = np.float32(np.inf)
MASKS = {
    "added": ("float", "m = Add(s, mask)", np.float32([[0, 0, -INF, -INF]] * 4)),
    "chosen": ("bool", "m = Where(mask, s, never)", np.tri(4, dtype=bool)),
}


def attention(kind, ending):
    dtype, masking, mask = MASKS[kind]
    text = f"""(float[4, 4] x, {dtype}[4, 4] mask) => (float[4, 4] y) {{
        s = MatMul(x, x) \n {masking} \n p = Softmax(m) \n {ending}
        v = MatMul(q, x) \n y = Relu(v) }}"""
    model = graphs.model(text, never=-INF, zero=np.float32(0))
    return model, {"x": graphs.random(4, 4), "mask": mask.copy()}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("mended", [False, True])
def test_attention(kind, mended):
    ending = "n = IsNaN(p) \n q = Where(n, zero, p)" if mended else "q = Identity(p)"
    model, feeds = attention(kind, ending)
    with hal.load(model, "openvino", hal.Context(verify=False)) as session, hal.load(model) as ort:
        np.testing.assert_allclose(session.run(feeds)["y"], ort.run(feeds)["y"], atol=1e-5)
        with pytest.raises(hal.InputError, match="NaN"):
            session.run(feeds | {"x": feeds["x"] * INF})
        for bad in (np.nan, INF) if kind == "added" else ():
            with pytest.raises(hal.InputError, match="Softmax"):
                session.run(feeds | {"mask": np.where(np.eye(4), np.float32(bad), feeds["mask"])})
        feeds["mask"][2] = -INF if kind == "added" else False
        if mended:
            np.testing.assert_allclose(session.run(feeds)["y"], ort.run(feeds)["y"], atol=1e-5)
        else:
            with pytest.raises(hal.InputError, match="masked whole"):
                session.run(feeds)


def branching(body):
    text = f"""(float[2] x, bool c) => (float[2] y) {{ y = If(c) <
        then_branch = a () => (float[2] r) {{ {body} }},
        else_branch = b () => (float[2] n) {{ n = Neg(x) }}> }}"""
    return hal.load(graphs.model(text), "openvino", hal.Context(verify=False))


def test_a_nan_that_arises_in_a_branch_comes_out():
    with branching("l = Log(x) \n m = Max(l, x) \n r = Relu(m)") as session:
        np.testing.assert_array_equal(session.run({"x": [2, -1], "c": True})["y"], [2, np.nan])


def test_a_nan_that_a_branch_would_hide_is_an_error():
    with branching("r = Softmax(x)") as session, pytest.raises(hal.InputError, match="NaN"):
        session.run({"x": [1, np.nan], "c": True})


@pytest.mark.parametrize("bad", [np.nan, INF])
def test_quantising_hides_nothing(bad):
    text = "(float[2] x) => (uint8[2] y) { y = QuantizeLinear(x, scale) }"
    model = graphs.model(text, scale=np.float32(1))
    with hal.load(model, "openvino") as session, pytest.raises(hal.InputError, match="infinity"):
        session.run(np.float32([1, bad]))


def test_a_model_may_choose_around_a_row_that_is_masked_whole():
    model = graphs.model(
        """(float[3, 2] x, bool[3, 1] skip) => (float[3, 2] y) {
            p = Softmax(x)  y = Where(skip, seven, p) }""",
        seven=np.float32(7),
    )
    feeds = {"x": [[0, 0], [-np.inf] * 2, [-np.inf] * 2], "skip": [[False], [True], [False]]}
    with hal.load(model, "openvino", hal.Context(verify=False)) as session:
        np.testing.assert_array_equal(session.run(feeds)["y"], [[0.5] * 2, [7] * 2, [np.nan] * 2])
