"""Old opsets keep their meaning."""

import numpy as np
import pytest

import hal
from graph.lowered import Fixed, assert_same, lowered, run, single
from graphs import random
from hal.plugin.graph import attribute

X = random(2, 4, 4, 6)
CHANNELS = [Fixed(np.abs(random(4, seed=seed))) for seed in range(4)]
NONE = Fixed([], np.float32)


def scales(*factors):
    return Fixed([1, 1, *factors], np.float32)


# ONNX Runtime reads opset 7 and later, so it can say what these meant.
KNOWN_TO_THE_REFERENCE = [
    single("Softmax", X, opset=11),
    single("LogSoftmax", X, opset=7, axis=2),
    single("Hardmax", X, opset=12, axis=-2),
    single("Softmax", X, opset=12, axis=3),
    single("Clip", X, opset=7, min=-0.5),
    single("Pad", X, opset=7, pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0),
    single("Slice", X, opset=9, starts=[1, -3], ends=[99, -1], axes=[1, 3]),
    single("Split", X, opset=11, outputs=2, axis=1, split=[1, 3]),
    single("Split", X, opset=13, outputs=3, axis=3),
    single("Squeeze", X[:1, :1], opset=11, axes=[1]),
    single("Squeeze", X[:1, :1], opset=11),
    single("Unsqueeze", X, opset=11, axes=[-1, 0]),
    single("ReduceSum", X, opset=11, axes=[1], keepdims=0),
    single("ReduceMean", X, opset=17),
    single("ReduceL2", X, opset=13, axes=[-1, 1]),
    single("TopK", X, opset=9, outputs=2, k=2),
    single("Upsample", X, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    single("Upsample", X, scales(2, 2.5), opset=9, mode="linear"),
    single("Resize", X, scales(0.6, 1.7), opset=10),
    single("Resize", X, scales(0.6, 0.7), opset=10),
    single("Resize", X, scales(0.6, 1.7), opset=10, mode="linear"),
    single("Resize", X, NONE, NONE, Fixed([2, 4, 7, 3]), opset=11, mode="linear"),
    single("BatchNormalization", X, *CHANNELS, opset=7),
    single("GroupNormalization", X, Fixed(random(2)), Fixed(random(2)), opset=18, num_groups=2),
    single("Dropout", X, opset=7, ratio=0.3),
    single("Scatter", X, np.zeros((1, 1, 1, 1), int), X[:1, 1:2, :1, :1], opset=9),
    single("GridSample", X, random(2, 3, 3, 2), opset=16),
    single("DFT", X[..., :1], opset=17),
]


@pytest.mark.parametrize("case", KNOWN_TO_THE_REFERENCE, ids=lambda c: c[0].graph.node[0].op_type)
def test_like_onnx_runtime(case):
    assert_same(*case)


def test_an_old_default_is_kept():
    proto, _ = single("RoiAlign", X, np.float32([[0, 0, 3, 2]]), np.array([1]), opset=10)
    (node,) = lowered(proto).model.graph
    assert attribute(node, "coordinate_transformation_mode") == "output_half_pixel"


ROW = random(4, seed=1)
OLDER = [
    (single("Add", X, ROW, opset=6, broadcast=1, axis=1), X + ROW[:, None, None]),
    (single("Mul", X, X[0, 0, 0], opset=1, broadcast=1, consumed_inputs=[0]), X * X[0, 0, 0]),
    (single("PRelu", X, ROW, opset=6), np.where(X > 0, X, X * ROW[:, None, None])),
    (single("Reshape", X, opset=4, shape=[0, -1]), X.reshape(2, -1)),
    (single("Concat", X, X, opset=1), np.concatenate([X, X], 1)),
    (single("Cast", X, opset=1, to="INT32"), X.astype(np.int32)),
    (single("Upsample", X, opset=1, height_scale=2.0, width_scale=1.0), X.repeat(2, 2)),
]


@pytest.mark.parametrize(("case", "expected"), OLDER)
def test_before_opset_7(case, expected):
    proto, feeds = case
    np.testing.assert_allclose(run(lowered(proto), feeds)["out0"], expected, strict=True)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (single("Resize", X, np.float32([1, 1, 2, 2]), opset=10), "rounding"),
        (single("BatchNormalization", X, *CHANNELS, opset=7, spatial=0), "no modern equal"),
        (single("Dropout", X, opset=6), "training mode"),
        (single("Relu", X, opset=999), "opset 999 is newer"),
        (single("Gelu", X, opset=13), "opset 13 of ONNX has no such operator"),
    ],
)
def test_what_has_no_equal_is_refused(case, reason):
    with pytest.raises(hal.UnsupportedError, match=reason):
        lowered(case[0])


def of_unknown_rank(*arguments, **keywords):
    """ONNX Runtime checks at load only the ranks that it can see. Its kernels ask for less."""
    proto, feeds = single(*arguments, **keywords)
    for item in proto.graph.input:
        item.type.tensor_type.ClearField("shape")
    return proto, feeds, {name: array.shape for name, array in feeds.items()}


LOOSE_RANKS = [
    of_unknown_rank("STFT", random(1, 40), Fixed(4), Fixed(random(8)), Fixed(8), opset=17),
    of_unknown_rank("Expand", X[..., :1], np.array(3)),
    of_unknown_rank("ConstantOfShape", np.array([[2, 3]])),
    of_unknown_rank("Dropout", X, np.float32([0.5])),
    of_unknown_rank("Pad", X[0, 0], np.array([[1, 0, 0, 2]])),
    of_unknown_rank("Resize", X, None, None, np.array([[2, 4, 8, 3]])),
]


@pytest.mark.parametrize("case", LOOSE_RANKS, ids=lambda c: c[0].graph.node[0].op_type)
def test_a_rank_that_onnx_runtime_allows_is_no_model_error(case):
    proto, feeds, shapes = case
    assert_same(proto, feeds, shapes=shapes)


def test_any_other_doubtful_rank_is_refused_by_name():
    scale, bias = random(1, 4), random(4)
    proto, _, shapes = of_unknown_rank("GroupNormalization", X, scale, bias, num_groups=2)
    with pytest.raises(hal.UnsupportedError, match=r"GroupNormalization_0.*rank"):
        lowered(proto, shapes=shapes)


def test_a_window_must_fit_its_padded_input():
    signal, window = random(1, 1, 7), Fixed(random(2, 1, 8))
    assert_same(*single("Conv", signal, window, strides=[4], pads=[0, 1]))
    with pytest.raises(hal.ModelError, match="needs 8 items"):
        lowered(single("Conv", signal, window, strides=[4])[0])
