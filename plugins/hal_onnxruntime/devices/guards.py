"""Making errors of what a device would hide: a bad index, NaN, and an overflow of fp16.

Inputs are checked by the driver. A computed value is summed by the graph itself, into one more
output. Few need that, as trouble that is sure to reach an output shows there.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from hal_onnxruntime.devices import flow
from hal_onnxruntime.devices.half import SHAPES
from hal_onnxruntime.devices.weights import Weights
from hal_onnxruntime.operators import MAKE_NAN

_OUTPUT = "hal:watched"


class Guards:
    """`names` has the model's name for each node's."""

    def __init__(
        self, graph: ir.Graph, weights: Weights, names: Mapping[str, str], provider: str
    ) -> None:
        self._graph = graph
        self._weights = weights
        self._names = names
        self._pass_on = flow.PASS_ON | flow.SOFTMAXES if provider == "cuda" else flow.PASS_ON
        self._hide_nan = (flow.HIDE_NAN | flow.SOFTMAXES) - self._pass_on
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

    def _makes_nan(self, node: ir.Node) -> bool:
        if (
            node.op_type in ("Div", "Pow")
            and (by := self._weights.array(node.inputs[1])) is not None
        ):
            return bool((by == 0).any() if node.op_type == "Div" else (by % 1).any())
        return node.op_type in MAKE_NAN

    def _sources_of_nan(self) -> set[ir.Value]:
        """A Where counts as one, so that a NaN which the model itself chooses around is let be."""
        sources = {x for x in self._graph.inputs if flow.is_float(x)}
        tainted = set(sources)
        for node in self._graph:
            inherits = not tainted.isdisjoint(node.inputs) and node.op_type not in SHAPES
            if self._makes_nan(node) or (inherits and node.op_type == "Where"):
                sources.update(node.outputs)
            if inherits or not sources.isdisjoint(node.outputs):
                tainted.update(filter(flow.is_float, node.outputs))
        return sources

    def against_nan(self) -> None:
        for value, hider in flow.hidden(
            self._graph,
            self._sources_of_nan().__contains__,
            lambda node, _: node.op_type in self._hide_nan,
            lambda node, _: node.op_type in self._pass_on,
        ):
            maker = value.producer()
            where = f"{self._called(maker)} gave" if maker else f"{value.name!r} holds"
            problem = f"{where} NaN, which {self._called(hider)} would hide on this device"
            if maker:
                self._watched.append((value, "nan", problem))
            else:
                self._plan["numbers"].append([value.name, flow.is_magnified(value), problem])

    def against_bad_operands(self) -> None:
        """For a device that makes no NaN at all, but some number."""
        for value in filter(flow.is_float, self._graph.inputs):
            problem = f"{value.name!r} holds NaN, which this device would hide"
            self._plan["numbers"].append([value.name, flow.is_magnified(value), problem])
        for node in self._graph:
            if node.op_type not in ("Div", "Log", "Sqrt") or not self._makes_nan(node):
                continue
            operand: Any = node.inputs[-1]
            if not flow.is_float(operand) or flow.is_spread(operand, self._weights):
                continue
            if node.op_type == "Div":  # The least of the sizes, which is checked for zero.
                least = self._add("ReduceMin", self._add("Abs", self._floats(operand)))
                watched, kind, what = least, "zero", "a zero divisor"
            else:
                watched = self._add("Relu", self._add("Neg", self._floats(operand)))
                kind, what = "any", "a negative number"
            watched.dtype = ir.DataType.FLOAT
            problem = f"{self._called(node)} has {what}, for which this device makes up a result"
            self._watched.append((watched, kind, problem))

    def against_wide_integers(self) -> None:
        for value in self._graph.inputs:
            if value.dtype in (ir.DataType.INT64, ir.DataType.UINT64):
                problem = f"{value.name!r} holds a number beyond the 32 bits that this device has"
                self._plan["ranges"].append([value.name, 2**31, problem])

    def against_overflow(self, halved: set[ir.Node]) -> None:
        def grows(value: ir.Value) -> bool:
            node = value.producer()
            if node is None or node not in halved:
                return False
            by = self._weights.array(node.inputs[1]) if node.op_type == "Div" else None
            return node.op_type in flow.GROW and (by is None or bool((abs(by) < 1).any()))

        def shows(node: ir.Node, place: int) -> bool:
            if node.op_type == "Relu":
                return node in halved  # It is replaced by a form that does.
            divides = node.op_type == "Div" and place == 1
            return node.op_type in self._pass_on and not divides and flow.is_float(node.outputs[0])

        def hides(node: ir.Node, place: int) -> bool:
            return not shows(node, place) and node.op_type not in flow.SELECT

        self._watched += [
            (x, "overflow", "") for x, _ in flow.hidden(self._graph, grows, hides, shows)
        ]

    def _indexed_axes(self, node: Any) -> list[int]:
        if not node.op_type.endswith("ND"):
            return [node.attributes.get_int("axis", 0)]
        first, shape = node.attributes.get_int("batch_dims", 0), node.inputs[1].shape
        depth = shape[-1] if shape else None
        return list(range(first, first + depth)) if isinstance(depth, int) else []

    def _guard_indices(self, node: Any, axes: list[int]) -> None:
        data, indices = node.inputs[:2]
        if (maker := data.producer()) and maker.op_type in SHAPES:
            return  # The runtime keeps arithmetic on shapes on the CPU, which checks for itself.
        problem = f"an index is out of range for {self._called(node)}"
        known = data.shape is not None and all(
            -len(data.shape) <= x < len(data.shape) for x in axes
        )
        sizes: list[Any] = [data.shape[axis] for axis in axes] if known else [None]
        fixed = all(isinstance(size, int) for size in sizes)
        if (array := self._weights.array(indices)) is not None:
            bounds = np.array(sizes if fixed else 1)  # Only an empty axis lacks both of its ends.
            if ((-bounds <= array) & (array < bounds)).all():
                return
        elif (
            fixed and len(set(sizes)) == 1 and (source := flow.unreshaped(indices)).is_graph_input()
        ):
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
        self._watched.append((excess, "any", problem))

    def against_bad_indices(self) -> None:
        for node in self._graph:
            if (
                node.op_type in flow.INDEXERS
                and not node.domain
                and (axes := self._indexed_axes(node))
            ):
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
