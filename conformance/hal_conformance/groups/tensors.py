"""The contract on tensors: names, shapes, layout and ownership."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import hal
from hal.tensors import Array
from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, Sample, from_text
from hal_conformance.case import Target, contract, contract_for_each, expect, raises
from hal_conformance.plain import expect_model_right, expect_outputs, expect_right

_REFUSALS = (hal.InputError, hal.UnsupportedError)
_ONES = np.ones(2, np.float32)
# Empty inputs on which kernels are known to crash, or to leave their result unset.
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


def _three_outputs(names: dict[str, str]) -> Sample:
    """All of one shape, and in neither the nodes' order nor the alphabet's."""
    net = NumpyNet()
    a, b = net.input(3, name="z"), net.input(3, name="a")
    square = layers.binary(net, "Mul", a, a)
    total = layers.binary(net, "Add", square, b)
    sample = net.sample(square, layers.unary(net, "Relu", total), total)
    graph = sample.model.graph
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    feeds, expected = (
        {names.get(name, name): array for name, array in arrays.items()}
        for arrays in (sample.feeds, sample.expected)
    )
    return Sample(sample.model, feeds, expected)


@contract(quick=True)
def names_and_order(target: Target) -> None:
    sample = _three_outputs({})
    with target.load(sample.model) as session:
        for specs, arrays in ((session.inputs, sample.feeds), (session.outputs, sample.expected)):
            found = [(spec.name, spec.dtype, spec.shape) for spec in specs]
            wanted = [(name, array.dtype, array.shape) for name, array in arrays.items()]
            expect(found == wanted, f"the session describes {found}, expected {wanted}")
        expect_right(session, sample)
        expect_outputs(session.run(dict(reversed(sample.feeds.items()))), sample, "fed backwards")
        chosen = dict(list(sample.expected.items())[:0:-1])
        outputs = session.run(sample.feeds, outputs=chosen)
        expect_outputs(outputs, Sample(sample.model, sample.feeds, chosen), "with outputs chosen")


@contract(quick=True)
def awkward_names(target: Target) -> None:
    names = {"z": "input:0", "a": "../a b,c;d", "mul0": "输出", "add1": "0", "relu2": "input"}
    expect_model_right(target, _three_outputs(names))


@contract(quick=True)
def channels_first(target: Target) -> None:
    # In a cube, a swapped layout has the right shape.
    expect_model_right(target, plain.cnn(4, 4, 4))
    expect_model_right(target, plain.cnn(3, 5, 7))


@contract(quick=True)
def scalars(target: Target) -> None:
    net = NumpyNet()
    x = net.feed(np.float32(1.5))
    expect_model_right(target, net.sample(layers.binary(net, "Add", x, net.constant(2))))


@contract()
def broadcasting(target: Target) -> None:
    net = NumpyNet()
    x, row = net.input(1, 4), net.feed(np.array([[1], [2], [3]], np.float32), "column")
    scaled = layers.binary(net, "Mul", layers.binary(net, "Add", x, row), net.constant(3))
    expect_model_right(target, net.sample(scaled))


@contract(refusable=True)
def empty_tensor(target: Target) -> None:
    expect_model_right(target, plain.mlp(batch=0))


@contract(refusable=True, quick=True)
def empty_batch(target: Target) -> None:
    empty, full = (plain.mlp(batch=batch, dynamic=True) for batch in (0, 2))
    with target.load(full.model) as session:
        expect_right(session, full)
        try:
            expect_right(session, empty, "for an empty batch")
        except hal.UnsupportedError:
            expect_right(session, full, "after refusing an empty batch")
            raise
        expect_right(session, full, "after an empty batch")


@contract(quick=True)
def dynamic_batch(target: Target) -> None:
    batches = enumerate((2, 5, 1, 2))
    expect_model_right(target, *(plain.mlp(batch=n, draw=i, dynamic=True) for i, n in batches))


@contract()
def dynamic_image_size(target: Target) -> None:
    # The first two have as many elements as each other, and there are more than hal keeps open.
    sizes = [(4, 6), (6, 4), *((n, 3) for n in range(1, 10)), (4, 6)]
    samples = [plain.cnn(2, *size, dynamic=True) for size in sizes]
    graph = samples[0].model.graph
    for value in (*graph.input, *graph.output):
        dimensions = value.type.tensor_type.shape.dim
        dimensions[2].dim_param, dimensions[3].dim_param = "height", "width"
    expect_model_right(target, *samples)


def _read_only(array: Array) -> Array:
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _unaligned(array: Array) -> Array:
    return np.frombuffer(bytearray(1) + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


_LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "Fortran-order": np.asfortranarray,
    "strided": lambda array: array.repeat(2, -1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "big-endian": lambda array: array.astype(">f4"),
    "float64": lambda array: array.astype(np.float64),
    "read-only": _read_only,
    "unaligned": _unaligned,
}


@contract(quick=True)
def memory_layouts(target: Target) -> None:
    sample = plain.cnn(3, 5, 7)
    with target.load(sample.model) as session:
        for name, arranged in _LAYOUTS.items():
            expect_outputs(session.run(arranged(sample.feeds["x"])), sample, f"for a {name} input")


@contract(quick=True)
def inputs_are_left_alone(target: Target) -> None:
    net = NumpyNet()  # A lone Relu invites a runtime to work in place.
    sample = net.sample(layers.unary(net, "Relu", net.input(64)))
    with target.load(sample.model) as session:
        for _ in range(2):  # A repeated shape takes a shorter way through hal's checks.
            x = sample.feeds["x"].copy()
            outputs = session.run({"x": x})
            expect(np.array_equal(x, sample.feeds["x"]), "the run changed the caller's input")
            expect(x.flags.writeable, "the run left the caller's input read-only")
            x.fill(7)
            expect_outputs(outputs, sample, "once the caller had reused its input")


@contract(quick=True)
def refilled_input(target: Target) -> None:
    samples = [plain.mlp(draw=draw) for draw in range(3)]
    x = np.empty_like(samples[0].feeds["x"])
    with target.load(samples[0].model) as session:
        for sample in samples:
            x[...] = sample.feeds["x"]
            expect_outputs(session.run({"x": x}), sample, "with new values in the same array")


@contract(quick=True)
def outputs_belong_to_the_caller(target: Target) -> None:
    samples = [plain.mlp(draw=draw) for draw in range(5)]
    with target.load(samples[0].model) as session:
        kept = [expect_right(session, sample) for sample in samples]
        for outputs, sample in zip(kept, samples, strict=True):
            expect_outputs(outputs, sample, "after later runs had overwritten it")
        for array in kept.pop().values():
            expect(array.flags.writeable, "an output is read-only")
            array.fill(7)
        expect_right(session, samples.pop(), "after the caller had changed an earlier output")
    expect_model_right(target, plain.mlp(seed=1))
    for outputs, sample in zip(kept, samples, strict=True):
        expect_outputs(outputs, sample, "after the session had closed")


@contract(refusable=True, quick=True)
def outputs_that_need_no_work(target: Target) -> None:
    net = NumpyNet()
    x = net.input(3)
    y = layers.unary(net, "Relu", x)
    fixed = layers.binary(net, "Add", net.weight(3), net.weight(3))
    sample = net.sample(y, x, layers.unary(net, "Identity", y), fixed)
    with target.load(sample.model) as session:
        for _ in range(2):
            feeds = {"x": sample.feeds["x"].copy()}
            outputs = session.run(feeds)
            expect_outputs(outputs, sample)
            pairs = itertools.combinations([feeds["x"], *outputs.values()], 2)
            shared = any(np.shares_memory(*pair) for pair in pairs)
            expect(not shared, "an output shares memory with another, or with the input")
            for array in outputs.values():
                array.fill(7)


@contract()
def unused_input(target: Target) -> None:
    net = NumpyNet()
    net.input(3, name="unused")
    expect_model_right(target, net.sample(layers.unary(net, "Relu", net.input(3))))


@contract(quick=True)
def bad_inputs(target: Target) -> None:
    sample = plain.mlp()
    x = sample.feeds["x"]
    mistakes = {
        "a missing input": {},
        "an unknown input": {"x": x, "other": x},
        "a wrong shape of the right size": {"x": x.reshape(x.shape[::-1])},
        "a wrong rank": {"x": x[None]},
        "uint8 for a float input": {"x": np.ones(x.shape, np.uint8)},
    }
    with target.load(sample.model) as session:
        for what, feeds in mistakes.items():
            with raises(hal.InputError, what):
                session.run(feeds)
            expect_right(session, sample, f"after {what}")


@contract()
def shapes_that_do_not_fit(target: Target) -> None:
    """Only the runtime, or shape inference, can tell that two free dimensions have to agree."""
    net = NumpyNet()
    sample = net.sample(layers.binary(net, "Add", net.input(3), net.input(3, name="y")))
    graph = sample.model.graph
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[1].dim_param = f"width_of_{value.name}"
    with target.load(sample.model) as session:
        with raises((hal.InputError, hal.RunError), "adding [2, 3] to [2, 4]"):
            session.run(sample.feeds | {"y": np.ones((2, 4), np.float32)})
        expect_right(session, sample, "after shapes that didn't fit")


@contract(quick=True)
def unknown_operator(target: Target) -> None:
    sample = plain.mlp()
    node = sample.model.graph.node[-1]
    node.op_type, node.domain = "Unheard", "org.example"
    sample.model.opset_import.add(domain=node.domain, version=1)
    with raises(hal.UnsupportedError, "an unknown operator"), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(target.load(sample.model)).run(sample.feeds)
        except hal.UnsupportedError as error:
            expect(node.op_type in str(error), f"the refusal doesn't name the operator: {error}")
            raise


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
