"""Single nodes with the attributes and shapes that ONNX's own cases leave out."""

import itertools

import numpy as np

from graph.lowered import Fixed, single
from graphs import random

SPECIAL = np.float32([-np.inf, -3e38, -2.5, -1, -0.5, 0, 1e-30, 0.5, 1.5, 2, 3e38, np.inf, np.nan])


def whole(*shape, low=-9, high=9, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


def flags(*shape, seed=0):
    return random(*shape, seed=seed) > 0


def windows():
    rng = np.random.default_rng(0)
    for count in (1, 2, 3) * 4:
        kernel = rng.integers(2, 4, count).tolist()
        x = random(2, 4, *rng.integers(6, 9, count))
        shared = {
            "strides": rng.integers(1, 4, count).tolist(),
            "dilations": rng.integers(1, 3, count).tolist(),
            "pads": rng.integers(0, 2, 2 * count).tolist(),
        }
        group, ceil = int(rng.choice([1, 2, 4])), int(rng.integers(2))
        w = random(8, 4 // group, *kernel)
        yield single("Conv", x, Fixed(w), random(8), group=group, **shared)
        yield single("Conv", x, w, group=group, **shared)
        extra = [int(rng.integers(stride)) for stride in shared["strides"]]
        w, bias = Fixed(random(4, 3, *kernel)), Fixed(random(3 * group))
        yield single("ConvTranspose", x, w, bias, group=group, output_padding=extra, **shared)
        pool = shared | {"kernel_shape": kernel, "ceil_mode": ceil}
        yield single("MaxPool", x - 5, **pool)
        yield single("MaxPool", x, outputs=2, storage_order=int(rng.integers(2)), **pool)
        yield single("LpPool", x, p=3, **pool)
        yield single("AveragePool", x, **pool)
        yield single("AveragePool", x, count_include_pad=1, **pool | {"dilations": [1] * count})
    for mode, stride in itertools.product(("SAME_UPPER", "SAME_LOWER", "VALID"), (1, 2, 3)):
        x, settings = random(1, 2, 7, 8), {"auto_pad": mode, "strides": [stride, 2]}
        yield single("Conv", x, Fixed(random(2, 2, 4, 3)), **settings)
        yield single("ConvTranspose", x, Fixed(random(2, 2, 4, 3)), **settings)
        yield single("AveragePool", x, kernel_shape=[4, 3], **settings)
    for target in ([14, 17], [15, 16], [13, 15]):
        w = Fixed(random(2, 2, 3, 3))
        yield single("ConvTranspose", random(1, 2, 7, 8), w, strides=[2, 2], output_shape=target)


def resizes():
    x = random(1, 2, 6, 7)
    transforms = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    modes = [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1}]
    modes += [
        {"nearest_mode": name}
        for name in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ]
    for transform, mode in itertools.product(transforms, modes):
        settings = mode | {"coordinate_transformation_mode": transform}
        yield single("Resize", x, None, None, Fixed([1, 2, 4, 21]), **settings)
        yield single("Resize", x, None, Fixed([1, 1, 1.7, 0.6], np.float32), **settings)
    for mode, padding, corners in itertools.product(
        ("linear", "nearest"), ("zeros", "border", "reflection"), (0, 1)
    ):
        settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield single("GridSample", random(2, 3, 4, 5), 2 * random(2, 3, 3, 2), **settings)


def layouts():
    x, big = random(2, 3, 4, 5), random(2, 3, 1, 2, 3, 2)
    for start, end, step in itertools.product(
        (-99, -2, 1, 99), (-(2**63), -1, 0, 3, 2**63 - 2), (1, 2, -1, -2)
    ):
        if len(range(5)[start:end:step]):
            yield single("Slice", x, *(Fixed([n]) for n in (start, end, -1, step)))
    yield single("Slice", big, *map(Fixed, ([1, -1], [9, -9], [1, 4], [1, -1])))
    for perm in ([5, 3, 0, 2, 4, 1], [0, 1, 4, 5, 2, 3], [2, 0, 1, 3, 4, 5]):
        yield single("Transpose", big, perm=perm)
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield single("Pad", x, Fixed([0, 0, 1, 2, 0, 0, 2, 1]), mode=mode)
        yield single("Pad", x, Fixed([2, 1]), None, Fixed([-1]), mode=mode)
    yield single("Pad", x, Fixed([0, 1, -1, 2, 0, 0, 2, -2]), np.array(7, np.float32))
    yield single("Concat", big, big + 1, big + 2, axis=-2)
    yield single("Tile", x, Fixed([1, 5, 2, 1]))
    yield single("Expand", flags(3, 1), Fixed([2, 1, 4]))
    yield single("Add", big, random(3, 1, 1, 1, 2))
    yield single("Exp", big)
    yield single("Trilu", SPECIAL[1:].reshape(3, 4), np.array(1), upper=0)
    for axis in (0, 2, -1):
        yield single("Gather", x, whole(2, 3, low=-2, high=1, dtype=np.int64), axis=axis)
        yield single("Gather", x, Fixed([[1, 0], [-1, 0]]), axis=axis)
        yield single("GatherElements", x, whole(2, 2, 3, 2, low=-2, high=1), axis=axis)
        yield single("CumSum", x, Fixed(axis), exclusive=axis % 2, reverse=int(axis == 2))
        yield single("TopK", np.round(x), Fixed([2]), outputs=2, axis=axis, largest=axis % 2)
        yield single("ArgMin", np.round(x), axis=axis, select_last_index=axis % 2)
    yield single("GatherND", x, whole(2, 4, 2, low=-3, high=2, dtype=np.int64), batch_dims=1)
    yield single("ScatterND", x, np.array([[1, -1], [0, 1]]), random(2, 4, 5, seed=1))
    yield single("OneHot", np.array([0, -1, 4, -5, 2]), Fixed(4), np.float32([-1, 3]), axis=0)


def products():
    pairs = [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((2, 1, 2, 3, 4), (3, 1, 4, 2))]
    for left, right in pairs:
        yield single("MatMul", random(*left), random(*right, seed=1))
    equations = {
        "bhid,bhjd->bhij": [(2, 3, 4, 5), (2, 3, 2, 5)],
        "ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)],
        "...ij,...jk": [(2, 1, 3, 4), (1, 5, 4, 2)],
        "iij->ji": [(3, 3, 2)],
        "i,j->ij": [(3,), (4,)],
        "ij,ij->": [(3, 1), (3, 4)],
    }
    for equation, shapes in equations.items():
        yield single("Einsum", *(random(*shape) for shape in shapes), equation=equation)
    for (op_type, gates), direction in itertools.product(
        {"RNN": 1, "GRU": 3, "LSTM": 4}.items(), ("reverse", "bidirectional")
    ):
        count = 1 + (direction == "bidirectional")
        shapes = (count, gates * 3, 2), (count, gates * 3, 3), (count, gates * 6)
        inputs = [random(4, 2, 2), *(Fixed(random(*s, seed=i)) for i, s in enumerate(shapes))]
        inputs += [np.int32([4, 2]), random(count, 2, 3)]
        settings = {"linear_before_reset": count - 1} if op_type == "GRU" else {}
        if op_type == "LSTM":
            inputs += [random(count, 2, 3, seed=1), Fixed(random(count, 9))]
        outputs = 2 + (op_type == "LSTM")
        yield single(
            op_type,
            *inputs,
            outputs=outputs,
            hidden_size=3,
            direction=direction,
            clip=1.5,
            **settings,
        )


def elementwise():
    column = SPECIAL[:, None]
    yield single("Where", flags(13, 13), column, SPECIAL)
    yield single("Where", flags(13), Fixed(np.finfo(np.float32).min), Fixed(1e-3, np.float32))
    yield single("Where", flags(13), Fixed(-np.inf, np.float32), SPECIAL)
    for op_type in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"):
        yield single(op_type, column, SPECIAL)
        yield single(op_type, np.int32([-(2**31), -1, 3, 4, 2**31 - 1]), Fixed(3, np.int32))
    for op_type in ("Abs", "Ceil", "Floor", "IsInf", "IsNaN", "Neg", "Round", "Sign"):
        yield single(op_type, SPECIAL)
    yield single("Max", SPECIAL, Fixed(0, np.float32))
    yield single("Sign", whole(9))
    yield single("Pow", np.float32([[-2], [-1], [0], [0.5], [1], [3]]), np.float32([-3, 0, 0.5, 2]))
    yield single("Pow", Fixed(3, np.float32), random(5))
    for power in (-2, 0.5, 3):
        yield single("Pow", np.abs(random(5)), Fixed([[power]], np.float32))
    for dtype in (np.int8, np.uint8, np.int16, np.uint16):
        limits = np.iinfo(dtype)
        x, y = (
            whole(200, low=limits.min + 1, high=limits.max, dtype=dtype, seed=s) for s in (0, 1)
        )
        for op_type in ("Add", "Sub", "Mul", "Div", "Mod"):
            yield single(op_type, x, np.where(y == 0, 1, y) // 3 | 1)
        for to in (1, 2, 3, 4, 6, 7, 9, 10):
            yield single("Cast", x // 2, to=to)
    yield single("Cast", SPECIAL, to=9)
    yield single("Cast", flags(5), to=7)
    yield single("ReduceLogSumExp", np.float32([[1000, 999], [-1000, -np.inf]]), Fixed([1]))
    yield single("ReduceProd", random(3, 5, 2), Fixed([1, -1]), keepdims=0)


FAMILIES = [windows, resizes, layouts, products, elementwise]
