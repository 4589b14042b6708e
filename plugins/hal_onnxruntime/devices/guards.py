"""Making errors of what a device would hide: a bad index, NaN, and an overflow of fp16.

Inputs are checked by the driver. A computed value is summed by the graph itself, into one more
output. Few need that, as trouble that is sure to reach an output shows there.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from hal_onnxruntime.devices.half import PRODUCTS, SHAPES
from hal_onnxruntime.devices.weights import Weights


def _named(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _named("Expand Flatten Identity Reshape Squeeze Tile Transpose Unsqueeze")
# NaN or infinity in an operand leaves one of them in the result. A divisor is the exception.
_PASS_ON = PRODUCTS | _RESHAPES
_PASS_ON |= _named("""Abs Add AveragePool BatchNormalization Cast Concat Div Gelu GlobalAveragePool
InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax Mul Neg PRelu Pad ReduceMean
ReduceSum Softmax Sqrt Sub""")
_SELECT = _named("Gather GatherElements GatherND Slice Split")
_HIDE_NAN = _named("""ArgMax ArgMin Celu Clip Elu Erf GlobalMaxPool HardSigmoid HardSwish Hardmax
Max MaxPool Min ReduceMax ReduceMin Relu Selu Sigmoid Sign Softplus Tanh ThresholdedRelu TopK""")
_MAKE_NAN = _named("Acos Acosh Asin Atanh Div Log Mod Pow Sqrt")
_GROW = PRODUCTS | _named("""Add AveragePool Div GlobalAveragePool LayerNormalization Mul PRelu
Sub""")
_INDEXERS = _named("Gather GatherElements GatherND ScatterElements ScatterND")
_OUTPUT = "hal:watched"


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _hidden(
    graph: ir.Graph,
    arises: Callable[[ir.Value], bool],
    hides: Callable[[ir.Node, int], bool],
    shows: Callable[[ir.Node, int], bool],
) -> Iterator[tuple[ir.Value, ir.Node]]:
    """The last values in which trouble that arises can still be seen, each with what hides it."""
    seen = {value for value in graph.outputs if _is_float(value)}
    hiders: dict[ir.Value, ir.Node] = {}
    for value in (*(value for node in reversed(graph) for value in node.outputs), *graph.inputs):
        uses = [(node, place) for node, place in value.uses() if node.op_type not in SHAPES]
        if any(shows(node, place) and node.outputs[0] in seen for node, place in uses):
            seen.add(value)
        if value in seen or not _is_float(value) or any(x.op_type == "IsNaN" for x, _ in uses):
            continue
        later = (hiders[x] for node, _ in uses for x in node.outputs if x in hiders)
        hider = next((node for node, place in uses if hides(node, place)), next(later, None))
        if hider is not None and arises(value):
            seen.add(value)
            yield value, hider
        elif hider is not None:
            hiders[value] = hider


def _source(value: Any) -> Any:
    while (node := value.producer()) is not None and node.op_type in _RESHAPES:
        value = node.inputs[0]
    return value


class Guards:
    """`names` has the model's name for each node's."""

    def __init__(self, graph: ir.Graph, weights: Weights, names: Mapping[str, str]) -> None:
        self._graph = graph
        self._weights = weights
        self._names = names
        self._added: list[ir.Node] = []
        self._watched: list[tuple[ir.Value, str, str]] = []
        self._plan: dict[str, list[Any]] = {"ranges": [], "numbers": [], "watches": []}

    def _called(self, node: ir.Node) -> str:
        return f"node {self._names.get(node.name or '', node.name)!r} ({node.op_type})"

    def _add(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = f"hal:guard_{len(self._added)}"
        node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
        self._added.append(node)
        return node.outputs[0]

    def _constant(self, numbers: Any, dtype: Any = np.float32) -> ir.Value:
        return self._add("Constant", value=ir.tensor(np.array(numbers, dtype)))

    def _floats(self, value: ir.Value) -> ir.Value:
        is_wide = value.dtype == ir.DataType.FLOAT
        return value if is_wide else self._add("Cast", value, to=int(ir.DataType.FLOAT))

    def _makes_nan(self, value: ir.Value) -> bool:
        if (node := value.producer()) is None:
            return value.const_value is None
        if (
            node.op_type in ("Div", "Pow")
            and (by := self._weights.array(node.inputs[1])) is not None
        ):
            return bool((by == 0).any() if node.op_type == "Div" else (by % 1).any())
        return node.op_type in _MAKE_NAN

    def against_nan(self) -> None:
        for value, hider in _hidden(
            self._graph,
            self._makes_nan,
            lambda node, _: node.op_type in _HIDE_NAN,
            lambda node, _: node.op_type in _PASS_ON,
        ):
            maker = value.producer()
            where = f"{self._called(maker)} gave" if maker else f"{value.name!r} holds"
            problem = f"{where} NaN, which {self._called(hider)} would hide on this device"
            if maker:
                self._watched.append((value, "nan", problem))
            else:
                self._plan["numbers"].append([value.name, problem])

    def against_overflow(self, halved: set[ir.Node]) -> None:
        def grows(value: ir.Value) -> bool:
            node = value.producer()
            if node is None or node not in halved:
                return False
            by = self._weights.array(node.inputs[1]) if node.op_type == "Div" else None
            return node.op_type in _GROW and (by is None or bool((abs(by) < 1).any()))

        def shows(node: ir.Node, place: int) -> bool:
            if node.op_type == "Relu":
                return node in halved  # It is replaced by a form that does.
            divides = node.op_type == "Div" and place == 1
            return node.op_type in _PASS_ON and not divides and _is_float(node.outputs[0])

        def hides(node: ir.Node, place: int) -> bool:
            return not shows(node, place) and node.op_type not in _SELECT

        self._watched += [(x, "overflow", "") for x, _ in _hidden(self._graph, grows, hides, shows)]

    def _indexed_axes(self, node: Any) -> list[int]:
        if not node.op_type.endswith("ND"):
            return [node.attributes.get_int("axis", 0)]
        first, shape = node.attributes.get_int("batch_dims", 0), node.inputs[1].shape
        depth = shape[-1] if shape else None
        return list(range(first, first + depth)) if isinstance(depth, int) else []

    def _guard_indices(self, node: Any, axes: list[int]) -> None:
        data, indices = node.inputs[:2]
        problem = f"an index is out of range for {self._called(node)}"
        known = data.shape is not None and all(
            -len(data.shape) <= x < len(data.shape) for x in axes
        )
        sizes = [data.shape[axis] for axis in axes] if known else [None]
        fixed = all(isinstance(size, int) for size in sizes)
        if (array := self._weights.array(indices)) is not None:
            bounds = np.array(sizes if fixed else 1)  # Only an empty axis lacks both of its ends.
            if ((-bounds <= array) & (array < bounds)).all():
                return
        elif fixed and len(set(sizes)) == 1 and (source := _source(indices)).is_graph_input():
            problem = f"{source.name!r} is wrong: {problem}, {-sizes[0]} to {sizes[0] - 1}"
            self._plan["ranges"].append([source.name, sizes[0], problem])
            return
        if fixed:
            limits = self._constant(sizes)
        else:
            lengths = self._add("Gather", self._add("Shape", data), self._constant(axes, np.int64))
            limits = self._floats(lengths)
        # From -size to size - 1 is within the size of minus a half.
        distance = self._add("Abs", self._add("Add", self._floats(indices), self._constant(0.5)))
        excess = self._add("Relu", self._add("Sub", distance, limits))
        excess.dtype = ir.DataType.FLOAT
        self._watched.append((excess, "index", problem))

    def against_bad_indices(self) -> None:
        for node in self._graph:
            if node.op_type in _INDEXERS and not node.domain and (axes := self._indexed_axes(node)):
                self._guard_indices(node, axes)

    def finish(self) -> dict[str, list[Any]]:
        """Add the output, and give the arguments of the driver's `Guards`."""
        totals = []
        for value, kind, problem in self._watched:
            flat = self._add("Reshape", self._floats(value), self._constant([-1], np.int64))
            totals.append(self._add("ReduceSum", self._add("Abs", flat)))
            self._plan["watches"].append([kind, problem])
        if totals:
            output = self._add("Concat", *totals, axis=0)
            output.name, output.dtype = _OUTPUT, ir.DataType.FLOAT
            output.shape = ir.Shape([len(totals)])
            self._graph.extend(self._added)
            self._graph.outputs.append(output)
        return self._plan
