"""Models that magnify rounding. Verification must find a backend's results for them right."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx

from hal.tensors import Array
from hal_conformance.builder import from_text
from hal_conformance.case import Target, contract_for_each, expect


class Sensitive(NamedTuple):
    model: onnx.ModelProto
    """Its node `source` makes the rounding that the rest magnifies."""
    draw: Callable[[int], Array]


def _normal(seed: int, *shape: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _image(ending: str, result: str = "float[1, 8, 64, 64]") -> Sensitive:
    model = from_text(
        f"""(float[1, 3, 64, 64] x) => ({result} y) {{
            c = Conv<pads = [1, 1, 1, 1]>(x, w)
            [source] s = Sigmoid(c)
            p = Mul(s, full)
            {ending} }}""",
        w=_normal(9, 8, 3, 3, 3) / 4,
        full=np.float32(255),
    )
    return Sensitive(model, lambda seed: _normal(seed, 1, 3, 64, 64))


def _top_five(ending: str, gain: int = 1, ordered: bool = True) -> Sensitive:
    outputs = "float[16, 5] y" if ending else "float[16, 5] v, int64[16, 5] i"
    model = from_text(
        f"""(float[16, 32] x) => ({outputs}) {{
            [source] h = MatMul(x, w)
            b = Add(h, bias)
            s = Sigmoid(b)
            v, i = TopK<sorted = {int(ordered)}>(s, k)
            {ending} }}""",
        w=_normal(9, 32, 200) * (gain / 6),
        bias=_normal(8, 200) * gain,
        k=np.array([5]),
        rare=(np.arange(200) % 12 == 7).astype(np.float32),
    )
    return Sensitive(model, lambda seed: _normal(seed, 16, 32))


def _hardmax() -> Sensitive:
    model = from_text(
        """(float[400, 16] x) => (float[400, 50] y) {
            [source] h = MatMul(x, w)
            s = Sigmoid(h)
            y = Hardmax(s) }""",
        w=_normal(9, 16, 50) * 3,
    )
    return Sensitive(model, lambda seed: _normal(seed, 400, 16))


def _edges() -> Sensitive:
    """Filters that sum to nearly zero, on whole numbers that are nearly all the same."""
    filters = _normal(9, 4, 3, 5, 5) * 10
    model = from_text(
        "(float[1, 3, 16, 16] x) => (float[1, 4, 12, 12] y) { [source] y = Conv(x, w) }",
        w=filters - filters.mean((1, 2, 3), keepdims=True),
    )
    return Sensitive(model, lambda seed: (_normal(seed, 1, 3, 16, 16) > 2.7) + np.float32(254))


def _distance(ending: str) -> Sensitive:
    """To points that the inputs are nearly at, as x·x - 2 x·p + p·p."""
    points = _normal(9, 4, 256) * 10
    model = from_text(
        f"""(float[4, 256] x) => (float[4, 1] y) {{
            xx = Mul(x, x)
            a = ReduceSum(xx, last)
            xp = Mul(x, points)
            [source] b = ReduceSum(xp, last)
            twice = Add(b, b)
            c = Add(a, squares)
            d = Sub(c, twice)
            {ending} }}""",
        points=points,
        squares=(points * points).sum(1, keepdims=True),
        last=np.array([1]),
    )
    return Sensitive(model, lambda seed: points + _normal(seed, 4, 256) * 1e-4)


SENSITIVE: dict[str, Callable[[], Sensitive]] = {
    "rounded_image": functools.partial(_image, "y = Round(p)"),
    "rounded_inside": functools.partial(_image, "r = Round(p) y = Sub(r, p)"),
    "pixels": functools.partial(_image, "r = Floor(p) y = Cast<to = 2>(r)", "uint8[1, 8, 64, 64]"),
    "unsorted_top_k": functools.partial(_top_five, "", ordered=False),
    "unsorted_top_k_inside": functools.partial(_top_five, "y = Gather(bias, i)", ordered=False),
    "saturated_top_k": functools.partial(_top_five, "", gain=10),
    "saturated_top_k_inside": functools.partial(_top_five, "y = Gather(rare, i)", gain=10),
    "saturated_hardmax": _hardmax,
    "flat_image": _edges,
    "squared_distance": functools.partial(_distance, "y = Identity(d)"),
    "distance": functools.partial(_distance, "m = Relu(d) y = Sqrt(m)"),
}


@contract_for_each("verified_{}", SENSITIVE, quick="rounded_image")
def is_accepted(name: str, target: Target) -> None:
    model, draw = SENSITIVE[name]()
    with target.load(model, verify=True) as session:
        for seed in range(3):
            session.run(draw(seed))
        outcome = session.report["verify"]
    expect(outcome.status != "unsupported", f"the runs couldn't be verified: {outcome.reason}")
    expect("switched off" not in outcome.reason, f"an optimiser is blamed: {outcome.reason}")
