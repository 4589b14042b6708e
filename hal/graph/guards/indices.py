"""Bounds checks for indices. Runtimes read out of bounds rather than check them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.errors import ModelError, printable
from hal.graph.building.builder import Builder, NotApplicableError
from hal.graph.building.draft import Draft, Names
from hal.graph.nodes import RESHAPES, attribute, constant, dimensions, integers, operand, origin
from hal.model.guards import Guard

_Range = tuple[ir.Value, int, int]


def _range(b: Builder, indices: Any, data: ir.Value, axis: int, from_end: bool = True) -> _Range:
    sizes = dimensions(data)
    if sizes and isinstance(size := sizes[axis], int):
        return indices, -size if from_end else 0, size - 1
    # Only the run knows the size, so the graph itself turns each good index into 0.
    length = b.Cast(b.Gather(b.Shape(data), axis), to=indices.dtype)
    below = b.Less(indices, b.Neg(length) if from_end else 0)
    outside = b.Or(below, b.GreaterOrEqual(indices, length))
    return b.Mul(indices, b.Cast(outside, to=indices.dtype)), 0, 0


def _along_axis(b: Builder, node: Any) -> Iterator[_Range]:
    data, indices = node.inputs[:2]
    axis, sizes = attribute(node, "axis"), dimensions(data)
    # Only an empty axis lacks a first and a last item.
    if integers(indices) not in ([0], [-1]) or (sizes and sizes[axis] == 0):
        yield _range(b, indices, data, axis)


def _per_column(b: Builder, node: Any) -> Iterator[_Range]:
    data, indices = node.inputs[:2]
    first, depth = attribute(node, "batch_dims", 0), (dimensions(indices) or [None])[-1]
    if not isinstance(depth, int):
        raise NotApplicableError
    if (
        len(sizes := set((dimensions(data) or ())[first : first + depth])) == 1
        and None not in sizes
    ):
        yield _range(b, indices, data, first)
    else:
        for column in range(depth):
            yield _range(b, b.Slice(indices, [column], [column + 1], [-1]), data, first + column)


def _classes(b: Builder, node: Any) -> Iterator[_Range]:
    scores, labels = node.inputs[:2]
    if (ignored := attribute(node, "ignore_index")) is not None:
        labels = b.Where(b.Equal(labels, ignored), 0, labels)
    yield _range(b, labels, scores, 1, from_end=False)


def _positions(b: Builder, node: Any) -> Iterator[_Range]:
    if (positions := operand(node, 3)) is not None:
        yield _range(b, positions, node.inputs[1], 0, from_end=False)


_RANGES: dict[str, Callable[[Builder, Any], Iterator[_Range]]] = {
    **dict.fromkeys(("Gather", "GatherElements", "ScatterElements"), _along_axis),
    **dict.fromkeys(("GatherND", "ScatterND"), _per_column),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), _classes),
    "RotaryEmbedding": _positions,
}


def index_ranges(b: Builder, node: ir.Node) -> list[_Range]:
    """Each value that shows whether the node's indices are good, with its allowed range."""
    if node.op_type in _RANGES and "refusal" not in node.meta and node.outputs[0].type is not None:
        try:
            return list(_RANGES[node.op_type](b, node))
        except NotApplicableError:
            node.meta["refusal"] = "its indices can't be checked while their shape is unknown"
    return []


def _keeps_values(node: Any) -> bool:
    if node.domain:
        return False
    if node.op_type == "Cast":
        whole = node.inputs[0].dtype is not None and node.inputs[0].dtype.is_integer()
        return whole and attribute(node, "to") in (ir.DataType.INT32, ir.DataType.INT64)
    return node.op_type in (*RESHAPES, "Expand", "Tile", "Transpose")


def _source(value: Any) -> ir.Value:
    while (node := value.producer()) is not None and _keeps_values(node):
        value = node.inputs[0]
    source: ir.Value = value
    return source


def _needs_watching(value: ir.Value, low: int, high: int, name: str) -> bool:
    if (array := constant(value)) is not None:
        if array.size and not low <= array.min() <= array.max() <= high:
            raise ModelError(printable(f"node {name!r} has an index outside {low} to {high}"))
        return False
    if (producer := value.producer()) and producer.op_type in ("ArgMax", "ArgMin"):
        sizes = dimensions(producer.inputs[0])
        return not sizes or sizes[attribute(producer, "axis")] != high + 1
    return True


def _confine(b: Builder, node: Any) -> None:
    """Computed indices are checked after the run, so the runtime must survive bad ones."""
    data, indices = node.inputs[:2]
    sizes: Any = dimensions(data)
    if sizes is None or not node.op_type.startswith(("Gather", "Scatter")):
        return
    if node.op_type.endswith("ND"):
        first = attribute(node, "batch_dims", 0)
        lengths = np.array(sizes[first : first + indices.shape[-1]])
    else:
        lengths = np.array(sizes[attribute(node, "axis")])
    if lengths.dtype.kind == "i":
        floored = b.Max(indices, (-lengths).tolist())
        node.replace_input_with(1, b.Min(floored, (lengths - 1).tolist()))
    elif not node.op_type.endswith("ND"):
        length = b.Cast(b.Gather(b.Shape(data), attribute(node, "axis")), to=indices.dtype)
        lowest, highest = b.Neg(length), b.Sub(length, 1)
        node.replace_input_with(1, b.Min(b.Max(indices, lowest), highest))
    else:
        return
    for guard in b.nodes[-2:]:
        guard.meta["dispensable"] = True


def _guard(tensor: str, low: int, high: int, node: str) -> Guard:
    # A range of just 0 marks a tensor that the graph fills with its own offenders.
    allowed = f" ({low} to {high})" if low or high else ""
    problem = f"{tensor!r} holds the index {{value}}, which is out of range for node {node!r}"
    return Guard(tensor, low, high, problem + allowed)


def add_limits(draft: Draft) -> list[Guard]:
    """Guard the inputs that are indices, and make outputs of the indices that are computed.

    Each guard goes by the name of that input or output.
    """
    names = Names([*draft.outputs, *(value.name for value in draft.inputs)])
    watched = {value: name for name, value in draft.outputs.items()}
    watched |= {value: value.name or "" for value in draft.inputs}
    limits, b = [], Builder()
    for node in draft.nodes:
        b.origin = source = origin(node)
        late = False
        for indices, low, high in index_ranges(b, node):
            value = _source(indices)
            if not _needs_watching(value, low, high, source.name):
                continue
            if value not in watched:
                watched[value] = names.fresh(value.name or f"{source.name}_indices")
                draft.outputs[watched[value]], draft.origins[watched[value]] = value, source
            limits.append(_guard(watched[value], low, high, source.name))
            late = late or value.producer() is not None
        if late:
            _confine(b, node)
        b.add(node)
    draft.nodes = b.nodes
    return limits
