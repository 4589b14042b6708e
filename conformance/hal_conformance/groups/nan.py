"""The contract on NaN: it comes out as NaN or is an InputError, unless the model masks it."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

import hal
from hal.tensors import Array
from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, Sample, Tensor, from_text
from hal_conformance.case import Permitted, Target, Wrong, contract, contract_for_each, expect
from hal_conformance.plain import expect_model_right, expect_right


def _nan_is_not_hidden(target: Target, sample: Sample) -> None:
    """Every output of the first item depends on the NaN, so none may look like an answer."""
    x = sample.feeds["x"].copy()
    x[0] = np.nan
    with target.load(sample.model) as session:
        expect_right(session, sample)
        with contextlib.suppress(hal.InputError):
            (y,) = session.run({"x": x}).values()
            plausible = y[0][np.isfinite(y[0])]
            expect(not plausible.size, f"a NaN came out as {plausible[:1].tolist()}")
        expect_right(session, sample, "after a NaN")


@contract(quick=True)
def nan_through_relu(target: Target) -> None:
    net = NumpyNet()
    _nan_is_not_hidden(target, net.sample(layers.unary(net, "Relu", net.input(37))))


@contract()
def nan_through_matmul_and_relu(target: Target) -> None:
    _nan_is_not_hidden(target, plain.mlp())


@contract()
def nan_through_conv_and_relu(target: Target) -> None:
    net = NumpyNet()
    features = layers.conv(net, net.input(3, 6, 6), 16)
    _nan_is_not_hidden(target, net.sample(layers.unary(net, "Relu", features)))


_Layer = Callable[[NumpyNet, Tensor], Tensor]


def _difference_of_squares(net: NumpyNet, x: Tensor) -> Tensor:
    square = layers.binary(net, "Mul", x, x)
    return layers.binary(net, "Sub", square, layers.binary(net, "Mul", square, net.constant(0.5)))


# Each makes NaN of a number that is finite.
_MAKERS: dict[str, tuple[_Layer, float]] = {
    "log": (lambda net, x: net.node("Log", [x], np.log(x.value)), -1),
    "sqrt": (lambda net, x: net.node("Sqrt", [x], np.sqrt(x.value)), -1),
    "division": (lambda net, x: layers.binary(net, "Div", layers.unary(net, "Tanh", x), x), 0),
    "overflow": (_difference_of_squares, 1e30),
}
_HIDERS: dict[str, _Layer] = {
    "relu": lambda net, x: layers.unary(net, "Relu", x),
    "clip": lambda net, x: layers.clip(net, x, 0, 6),
    "max": lambda net, x: layers.binary(net, "Max", x, net.constant(0.5)),
    "softmax": layers.softmax,
    "conv_and_relu": lambda net, x: layers.unary(net, "Relu", layers.conv(net, x, 4)),
    "max_pool": lambda net, x: layers.pool(net, "MaxPool", x, 2, 2),
    "reduce_max": lambda net, x: layers.reduce(net, "ReduceMax", x, 3, keep=False),
    "arg_max": lambda net, x: net.node("ArgMax", [x], x.value.argmax(3), axis=3, keepdims=0),
}
_LEFT_OPEN_BY_ONNX = ("max_pool", "reduce_max", "arg_max")


def _left_open(target: Target, complaint: str) -> Exception:
    """Where ONNX doesn't say what becomes of NaN, a plugin may own up to hiding it."""
    excuse = target.backend.known_differences.get(target.case)
    advice = "ONNX leaves this open: declare a guard, or list the case in known_differences"
    return Permitted(excuse) if excuse else Wrong(f"{complaint}. {advice}")


_ARISING = [f"log_into_{hider}" for hider in _HIDERS] + [
    f"{maker}_into_{hider}" for maker in list(_MAKERS)[1:] for hider in ("relu", "conv_and_relu")
]


@contract_for_each("nan_from_{}", _ARISING, quick="log_into_relu")
def arising_nan(name: str, target: Target) -> None:
    """The result depends on a NaN that no input holds."""
    maker, hider = name.split("_into_")
    net, (make, trigger) = NumpyNet(), _MAKERS[maker]
    x = net.feed(net.random.uniform(0.5, 2, (1, 4, 4, 18)).astype(np.float32))
    sample, bad = net.sample(_HIDERS[hider](net, make(net, x))), x.value.astype(np.float32)
    bad[0, 0, 0, 1] = trigger
    with target.load(sample.model) as session:
        expect_right(session, sample)
        try:
            (y,) = session.run({"x": bad}).values()
        except hal.InputError:
            y = None
        # To point at the NaN, as NumPy does, doesn't hide it.
        shown = y is None or (y.flat[0] == 1 if hider == "arg_max" else np.isnan(y).any())
        complaint = "a NaN inside the network left no trace in its result"
        expect(shown or hider in _LEFT_OPEN_BY_ONNX, complaint)
        if not shown:
            raise _left_open(target, complaint)
        expect_right(session, sample, "after a NaN")


def _cancels_infinities(target: Target, factors: list[float], usual: float, huge: float) -> None:
    """The last sum is 0, or NaN if its terms overflow. With a bias of 1, Relu never gives 0."""
    net = NumpyNet()
    x = net.feed(np.full((2, 2), usual, np.float32))
    for factor in factors[:-1]:
        scaled = layers.binary(net, "MatMul", x, net.constant(np.eye(2) * factor))
        x = layers.unary(net, "Relu", scaled)
    product = layers.binary(net, "MatMul", x, net.constant([[factors[-1]] * 8, [-factors[-1]] * 8]))
    y = layers.unary(net, "Relu", layers.binary(net, "Add", product, net.constant([1] * 8)))
    sample = net.sample(y)
    with target.load(sample.model) as session:
        expect_right(session, sample)
        with contextlib.suppress(hal.InputError):
            (result,) = session.run({"x": np.full((2, 2), huge, np.float32)}).values()
            expect(result.all(), "infinity minus infinity came out as 0")


@contract()
def overflow_in_a_layer(target: Target) -> None:
    _cancels_infinities(target, [4], usual=1, huge=3e38)


_FACTORS = {"one": [2.0**100], "two": [2.0**40] * 2, "many": [2.0**10] * 8}


@contract_for_each("overflow_by_the_weights_of_{}", _FACTORS, refusable=False)
def huge_weights(count: str, target: Target) -> None:
    """No input is huge by itself."""
    _cancels_infinities(target, _FACTORS[count], usual=0, huge=2.0**50)


_POOL = "MaxPool <kernel_shape = [2, 2], strides = [2, 2]>"
_WEIGHTS = {
    "eye": np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1),
    "step": np.float32(0.25),
    "zero": np.uint8(0),
    "two": np.array([2], np.int64),
    "yes": np.True_,
}


def _pooled(x: Array) -> Array:
    return np.asarray(x.reshape(1, 4, 2, 2, 9, 2).max((3, 5)))


# The nodes from x to y, the opset, and what they compute of whole numbers from 0 to 255.
_GIVEN: dict[str, tuple[str, int, Callable[[Array], Array]]] = {
    "conv_relu_and_max_pool": (f"c = Conv(x, eye) r = Relu(c) y = {_POOL} (r)", 21, _pooled),
    "max_pool_of_opset_8": (f"y = {_POOL} (x)", 8, _pooled),
    "reduce_min_of_opset_7": ("y = ReduceMin <axes = [3]> (x)", 7, lambda x: x.min(3)[..., None]),
    "quantisation": (
        "q = QuantizeLinear(x, step, zero) y = DequantizeLinear(q, step, zero)",
        21,
        lambda x: x.clip(0, 63.75),
    ),
    "dynamic_quantisation": (
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
        21,
        np.copy,
    ),
    "a_cast_to_integers": ("i = Cast <to = 6> (x) y = Cast <to = 1> (i)", 21, np.copy),
    "top_k": ("y, i = TopK <largest = 0> (x, two)", 21, lambda x: np.sort(x)[..., :2]),
    "a_cast_in_a_loop": (
        """n = Squeeze(two) y = Loop(n, yes, x) <body =
            each (int64 i, bool go, float[1, 4, 4, 18] a) => (bool on, float[1, 4, 4, 18] b) {
                on = Less(i, n) whole = Cast <to = 6> (a) b = Cast <to = 1> (whole) }>""",
        21,
        np.copy,
    ),
}


@contract_for_each("nan_into_{}", _GIVEN)
def given_nan(kind: str, target: Target) -> None:
    """One NaN among ordinary numbers, wherever it lies in a window or a vector register."""
    nodes, opset, function = _GIVEN[kind]
    x = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 18)).astype(np.float32)
    x.flat[5:7] = 0, 255
    weights = {key: array for key, array in _WEIGHTS.items() if key in nodes}
    text = f"(float{list(x.shape)} x) => (float{list(function(x).shape)} y) {{ {nodes} }}"
    sample = Sample(from_text(text, opset, **weights), {"x": x}, {"y": function(x)})
    with target.load(sample.model) as session:
        expect_right(session, sample)
        for place in (0, 1, 18, 19, 100, x.size - 1):
            bad = x.copy()
            bad.flat[place] = np.nan
            with contextlib.suppress(hal.InputError):
                if not np.isnan(session.run(bad)["y"]).any():
                    raise _left_open(target, f"a NaN at item {place} left no trace")
        expect_right(session, sample, "after a NaN")


_LABEL = "label = ArgMax <axis = 1, keepdims = 0> (p)"
_WHERE = "y = Where(real, label, none)"
# From each row's shares to y, and y where the last of three rows is padding.
_MASKED: dict[str, tuple[str, list[Any]]] = {
    "where": (f"{_LABEL} {_WHERE}", [3, 1, -1]),
    "a_product": (f"{_LABEL} m = Cast <to = 7> (real) y = Mul(label, m)", [3, 1, 0]),
    "a_slice": (f"{_LABEL} y = Slice(label, zero, two)", [3, 1]),
    "a_gather": (f"{_LABEL} y = Gather(label, rows)", [1, 3]),
    "where_after_casts": (
        """a = ArgMin <axis = 1> (p) b = Cast <to = 6> (a) c = Squeeze(b, one)
        d = Cast <to = 7> (c) label = Add(d, one) y = Where(real, label, none)""",
        [1, 3, -1],
    ),
    "where_after_layers": (
        f"""a = MatMul(p, eye) b = Relu(a) c = MatMul(b, eye) d = Softmax(c)
        label = ArgMax <axis = 1, keepdims = 0> (d) {_WHERE}""",
        [3, 1, -1],
    ),
    "where_after_a_lookup": (
        f"a = ArgMax <axis = 1, keepdims = 0> (p) label = Gather(table, a) {_WHERE}",
        [40, 20, -1],
    ),
    "where_after_top_k": (f"v, i = TopK(p, one) label = Squeeze(i, one) {_WHERE}", [3, 1, -1]),
    "where_after_a_cast_to_integers": (
        f"a = Mul(p, ten) b = Cast <to = 7> (a) label = Gather <axis = 1> (b, last) {_WHERE}",
        [6, 2, -1],
    ),
    "where_after_hardmax": (
        f"a = Hardmax(p) b = Cast <to = 7> (a) label = Gather <axis = 1> (b, last) {_WHERE}",
        [1, 0, -1],
    ),
}
_CONSTANTS = {"zero": [0], "one": [1], "two": [2], "rows": [1, 0], "none": -1, "last": 3}
_CONSTANTS |= {"table": [10, 20, 30, 40]}


def _padded(kind: str) -> Sample:
    """A row of zeros has no shares."""
    nodes, expected = _MASKED[kind]
    constants = {key: np.array(value, np.int64) for key, value in _CONSTANTS.items()}
    model = from_text(
        f"""(float[3, 4] x, bool[3] real) => (int64[{len(expected)}] y) {{
            total = ReduceSum(x, one) p = Div(x, total) {nodes} }}""",
        21,
        eye=np.eye(4, dtype=np.float32),
        ten=np.float32(10),
        **constants,
    )
    x = np.array([[0, 1, 2, 5], [1, 5, 0, 2], [0] * 4], np.float32)
    real = np.array([True, True, False])
    return Sample(model, {"x": x, "real": real}, {"y": np.array(expected, np.int64)})


@contract_for_each("nan_in_padding_masked_by_{}", _MASKED, quick="where")
def padding_is_harmless(kind: str, target: Target) -> None:
    expect_model_right(target, _padded(kind))


@contract(refusable=True)
def nan_in_attention_to_nothing(target: Target) -> None:
    """The last row may attend to no position, and the model drops what comes of that."""
    model = from_text(
        """(float[2, 2] x, float[2, 2] mask, bool[2, 1] real) => (float[2, 2] y) {
            scores = Add(x, mask) p = Softmax(scores) mixed = MatMul(p, w) r = Relu(mixed)
            again = MatMul(r, w) y = Where(real, again, zero) }""",
        w=np.array([[1, -2], [3, 4]], np.float32),
        zero=np.float32(0),
    )
    mask = np.array([[0, -np.inf], [-np.inf, -np.inf]], np.float32)
    real = np.array([[True], [False]])
    feeds = {"x": np.ones((2, 2), np.float32), "mask": mask, "real": real}
    with target.load(model) as session:
        expect_right(session, Sample(model, feeds, {"y": np.array([[1, -2], [0, 0]], np.float32)}))
        with contextlib.suppress(hal.InputError):
            y = session.run(feeds | {"real": ~real})["y"]
            expect(np.isnan(y[1]).all(), f"a row that attends to nothing came out as {y[1]}")


@contract(refusable=True)
def nan_beside_padding(target: Target) -> None:
    """In a row that the mask keeps, it is an error still."""
    refusals = []
    for kind in _MASKED:
        sample = _padded(kind)
        feeds = sample.feeds | {"x": sample.feeds["x"][[0, 2, 2]]}
        try:
            session = target.load(sample.model)
        except hal.UnsupportedError as refusal:
            refusals.append(refusal)
            continue
        with session:
            with contextlib.suppress(hal.InputError):
                session.run(feeds)
                complaint = f"a NaN in a row that is kept by {kind} came out as an index"
                raise _left_open(target, complaint)
            expect_right(session, sample, "after a NaN")
    if len(refusals) == len(_MASKED):
        raise refusals[0]


@contract(refusable=True)
def nan_in_comparisons(target: Target) -> None:
    """Each is false for NaN. Models count on that to choose around one, so it is no error."""
    net = NumpyNet()
    x, zero = net.feed(np.array([[-1, 0, 1, 2] * 5], np.float32)), net.constant(0)
    tests = {"Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal}
    tests |= {"Less": np.less, "LessOrEqual": np.less_equal}
    with np.errstate(all="ignore"):
        logarithm = net.node("Log", [x], np.log(x.value))
    results = {
        name: net.node(name, [logarithm, zero], test(logarithm.value, 0))
        for name, test in tests.items()
    }
    chosen = np.where(results["Greater"].value, logarithm.value, 0)
    safe = layers.unary(
        net, "Relu", net.node("Where", [results["Greater"], logarithm, zero], chosen)
    )
    expect_model_right(target, net.sample(*results.values(), safe))
