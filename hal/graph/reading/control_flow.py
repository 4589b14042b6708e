"""Subgraphs and sequences: unrolled where the path through them is fixed, else kept whole."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from hal.errors import ModelError
from hal.graph.building.builder import Builder, NotApplicableError
from hal.graph.building.draft import copy_of, prune
from hal.graph.building.inference import read_type
from hal.graph.nodes import constant, dimensions, integers, is_tensor
from hal.graph.reading.upgrades import NodeSpec

ReadGraph = Callable[[Builder, onnx.GraphProto, Sequence[ir.Value]], list[ir.Value]]
MAX_UNROLLED_NODES = 20_000


def _stack(b: Builder, items: Sequence[ir.Value], axis: int) -> ir.Value:
    return b.Concat(*(b.Unsqueeze(item, [axis]) for item in items), axis=axis)


def _is_short(b: Builder, steps: Any, body: onnx.GraphProto) -> bool:
    if not (isinstance(steps, int) and 0 < steps * (len(body.node) + 1) <= MAX_UNROLLED_NODES):
        return False
    b.allowance.nodes -= steps
    # Each step gets its own copy of the body's weights.
    return b.allowance.nodes > 0 and b.allowance.spend(steps * body.ByteSize())


def _is_out_of_room(b: Builder, start: int) -> bool:
    return len(b.nodes) > start + MAX_UNROLLED_NODES or b.allowance.nodes <= 0


def _if(b: Builder, spec: NodeSpec, read_graph: ReadGraph) -> list[ir.Value] | None:
    if (condition := integers(spec.inputs[0])) is None:
        return None
    return read_graph(b, spec.attrs["then_branch" if condition[0] else "else_branch"], ())


def _loop(b: Builder, spec: NodeSpec, read_graph: ReadGraph) -> list[ir.Value] | None:
    limit, condition, *state = spec.inputs
    (steps,) = integers(limit) or [0]
    going = b.constant(True) if condition is None else condition
    if integers(going) != [1] or not _is_short(b, steps, spec.attrs["body"]):
        return None
    rows, start = [], len(b.nodes)
    for step in range(steps):
        if constant(going) is None or _is_out_of_room(b, start):
            return None
        if integers(going) == [0]:
            break
        going, *results = read_graph(b, spec.attrs["body"], [b.constant(step), going, *state])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state + [_stack(b, column, 0) for column in zip(*rows, strict=True)]


def _scan(b: Builder, spec: NodeSpec, read_graph: ReadGraph) -> list[ir.Value] | None:
    count = spec.attrs["num_scan_inputs"]
    state, scanned = spec.inputs[:-count], spec.inputs[-count:]
    in_axes, in_reversed, out_axes, out_reversed = (
        spec.attrs.get(f"scan_{name}", [0] * (count + spec.outputs))
        for name in ("input_axes", "input_directions", "output_axes", "output_directions")
    )
    sizes = dimensions(scanned[0])
    steps: Any = sizes and sizes[in_axes[0]]
    if not _is_short(b, steps, spec.attrs["body"]):
        return None
    rows, start = [], len(b.nodes)
    for step in range(steps):
        if _is_out_of_room(b, start):
            return None
        items = [
            b.Gather(x, steps - 1 - step if in_reversed[i] else step, axis=in_axes[i])
            for i, x in enumerate(scanned)
        ]
        results = read_graph(b, spec.attrs["body"], state + items)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state + [
        _stack(b, column[::-1] if out_reversed[i] else column, out_axes[i])
        for i, column in enumerate(zip(*rows, strict=True))
    ]


def _formal(declared: onnx.ValueInfoProto) -> ir.Value:
    """With its rank only: declared sizes may be stale, and what a loop carries may grow."""
    kind, shape = read_type(declared.type)
    sizes = None if shape is None else ir.Shape([None] * len(shape))
    return ir.Value(name=declared.name, type=kind, shape=sizes)


def _subgraph(b: Builder, proto: onnx.GraphProto, read_graph: ReadGraph) -> ir.Graph:
    inner = Builder(b.origin, b.memo, b.allowance)
    inputs = [_formal(item) for item in proto.input]
    outputs = [copy_of(inner, value) for value in read_graph(inner, proto, inputs)]
    for value, declared in zip(outputs, proto.output, strict=True):
        value.type = value.type or read_type(declared.type)[0]
    return ir.Graph(inputs, outputs, nodes=prune(inner.nodes, outputs), name=proto.name)


def _whole(b: Builder, spec: NodeSpec, read_graph: ReadGraph) -> list[ir.Value]:
    protos = {k: v for k, v in spec.attrs.items() if isinstance(v, onnx.GraphProto)}
    try:
        graphs = {name: _subgraph(b, proto, read_graph) for name, proto in protos.items()}
    except ModelError as error:  # The run may never go that way, so the model may still be good.
        raise NotApplicableError(f"one of its subgraphs can't take these inputs: {error}") from None
    node = b.make(spec.op_type, spec.outputs, spec.inputs, spec.attrs | graphs)
    skipped = int(spec.op_type == "Loop")  # Its body's first output is the condition.
    branches = [graph.outputs[skipped:] for graph in graphs.values()]
    for output, first, *others in zip(node.outputs, *branches, strict=False):
        output.type = first.type
        if spec.op_type == "SequenceMap" and first.type:
            output.type = ir.SequenceType(first.type)
        if others and all(dimensions(other) == dimensions(first) for other in others):
            output.shape = first.shape
    return b.add(node)


_UNROLLERS = {"If": _if, "Loop": _loop, "Scan": _scan}


def read(b: Builder, spec: NodeSpec, read_graph: ReadGraph) -> list[ir.Value]:
    unroll = _UNROLLERS.get(spec.op_type)
    return (unroll and unroll(b, spec, read_graph)) or _whole(b, spec, read_graph)


def _items(b: Builder, sequence: ir.Value) -> list[Any] | None:
    """The tensors in a sequence, where their number is fixed."""
    if "items" not in sequence.meta:
        node = sequence.producer()
        rule = node and not node.domain and _SEQUENCE_MAKERS.get(node.op_type)
        sequence.meta["items"] = rule(b, node, *node.inputs) if rule and node else None
    items: list[Any] | None = sequence.meta["items"]
    return items


def _split(b: Builder, node: ir.Node, x: ir.Value, split: ir.Value | None = None) -> Any:
    axis, sizes = node.attributes["axis"].value, dimensions(x)
    lengths = np.array(1) if split is None else constant(split)
    if lengths is None or sizes is None or not isinstance(size := sizes[axis], int) or not size:
        return None
    if (lengths.size if lengths.ndim else size // int(lengths)) > MAX_UNROLLED_NODES:
        return None
    if lengths.ndim == 0:
        lengths = np.diff([*range(0, size, int(lengths)), size])
    parts = b.ops("Split", len(lengths), x, lengths.astype(np.int64), axis=axis)
    squeezed = split is None and not node.attributes["keepdims"].value
    return [b.Squeeze(part, [axis]) for part in parts] if squeezed else parts


def _insert(b: Builder, node: ir.Node, sequence: ir.Value, item: Any, at: Any = None) -> Any:
    items = _items(b, sequence)
    if items is None or (position := [len(items)] if at is None else integers(at)) is None:
        return None
    return [*items[: position[0]], item, *items[position[0] :]]


_SEQUENCE_MAKERS: dict[str, Callable[..., Any]] = {
    "SequenceConstruct": lambda b, node, *items: list(items),
    "SequenceEmpty": lambda b, node: [],
    "SequenceInsert": _insert,
    "SplitToSequence": _split,
}


def from_sequence(b: Builder, spec: NodeSpec) -> list[ir.Value] | None:
    """The result of reading from a sequence, without the sequence."""
    if spec.op_type not in ("ConcatFromSequence", "SequenceAt", "SequenceLength"):
        return None
    if is_tensor(spec.inputs[0]) or not (items := _items(b, spec.inputs[0])):
        return None
    if spec.op_type == "SequenceLength":
        return [b.constant(len(items))]
    if spec.op_type == "ConcatFromSequence":
        axis = spec.attrs["axis"]
        return [_stack(b, items, axis) if spec.attrs["new_axis"] else b.Concat(*items, axis=axis)]
    if (position := integers(spec.inputs[1])) is None:
        return None
    if not -len(items) <= position[0] < len(items):
        raise ModelError(f"a sequence of {len(items)} has no item {position[0]}")
    return [items[position[0]]]
