"""Empty inputs on which kernels are known to crash, or to leave their result unset."""

import contextlib
from typing import Any

import numpy as np
import onnx

import hal
from hal_conformance.builder import Sample, from_text
from hal_conformance.case import Target, contract_for_each, raises
from hal_conformance.plain import expect_right

_REFUSALS = (hal.InputError, hal.UnsupportedError)
_ONES = np.ones(2, np.float32)
# The graph, its weights, the shapes of its inputs, and its result if ONNX defines one.
_GRAPHS: dict[str, tuple[str, dict[str, Any], list[tuple[int, ...]], Any]] = {
    "batch_into_einsum": (
        """(float[b, 2, 3, 4] x, float[b, 2, 5, 4] z) => (float[b, 2, 3, 5] y) {
            y = Einsum <equation = "bhqd,bhkd->bhqk"> (x, z) }""",
        {},
        [(0, 2, 3, 4), (0, 2, 5, 4)],
        np.zeros((0, 2, 3, 5), np.float32),
    ),
    "sum_in_einsum": (
        """(float[1, 2, 3, d] x, float[1, 2, 5, d] z) => (float[1, 2, 3, 5] y) {
            y = Einsum <equation = "bhqd,bhkd->bhqk"> (x, z) }""",
        {},
        [(1, 2, 3, 0), (1, 2, 5, 0)],
        np.zeros((1, 2, 3, 5), np.float32),
    ),
    "sum_in_matmul": (
        "(float[3, k] x, float[k, 4] z) => (float[3, 4] y) { y = MatMul(x, z) }",
        {},
        [(3, 0), (0, 4)],
        np.zeros((3, 4), np.float32),
    ),
    "sum_of_integers": (
        "(uint8[3, k] x, uint8[k, 4] z) => (int32[3, 4] y) { y = MatMulInteger(x, z) }",
        {},
        [(3, 0), (0, 4)],
        np.zeros((3, 4), np.int32),
    ),
    "axis_into_reduce_sum": (
        "(float[2, n] x) => (float[2, 1] y) { y = ReduceSum(x, axes) }",
        {"axes": [-1]},
        [(2, 0)],
        np.zeros((2, 1), np.float32),
    ),
    "part_of_concat": (
        "(float[n, 2] x, float[1, 2] z) => (float[m, 2] y) { y = Concat <axis = 0> (x, z) }",
        {},
        [(0, 2), (1, 2)],
        _ONES[None],
    ),
    "misfit_in_concat": (
        "(float[2, n] x, float[2, m] z) => (float[4, m] y) { y = Concat <axis = 0> (x, z) }",
        {},
        [(2, 0), (2, 2)],
        None,
    ),
    "image_into_instance_normalization": (
        "(float[1, 2, n] x) => (float[1, 2, n] y) { y = InstanceNormalization(x, w, w) }",
        {"w": _ONES},
        [(1, 2, 0)],
        np.zeros((1, 2, 0), np.float32),
    ),
    "image_into_conv_transpose": (
        "(float[1, 1, n, 2, 2] x) => (float[1, 1, m, 4, 4] y) { y = ConvTranspose(x, w) }",
        {"w": np.ones((1, 1, 3, 3, 3), np.float32)},
        [(1, 1, 0, 2, 2)],
        np.zeros((1, 1, 2, 4, 4), np.float32),
    ),
    "batch_into_lstm": (
        "(float[3, b, 2] x) => (float[3, 1, b, 2] y) { y = LSTM <hidden_size = 2> (x, w, w) }",
        {"w": np.ones((1, 8, 2), np.float32)},
        [(3, 0, 2)],
        np.zeros((3, 1, 0, 2), np.float32),
    ),
    "rows_into_unique": (
        "(float[3, n] x) => (float[m, n] y) { y = Unique <axis = 0> (x) }",
        {},
        [(3, 0)],
        np.zeros((1, 0), np.float32),
    ),
}


def _ones(model: onnx.ModelProto, shapes: list[tuple[int, ...]]) -> dict[str, Any]:
    dtype_of = onnx.helper.tensor_dtype_to_np_dtype
    return {
        value.name: np.ones(shape, dtype_of(value.type.tensor_type.elem_type))
        for value, shape in zip(model.graph.input, shapes, strict=True)
    }


@contract_for_each("empty_{}", _GRAPHS, quick="batch_into_einsum")
def right_or_refused(name: str, target: Target) -> None:
    text, weights, shapes, expected = _GRAPHS[name]
    model = from_text(text, **weights)
    feeds = _ones(model, shapes)
    with target.load(model) as session:
        if expected is None:
            with raises(_REFUSALS, "inputs that don't fit together"):
                session.run(feeds)
        else:
            with contextlib.suppress(*_REFUSALS):
                expect_right(session, Sample(model, feeds, {"y": expected}))
