"""Which sizes in a graph are equal, where ONNX's shape inference gives each a new name."""

import math
from collections import Counter
from typing import Any

import onnx_ir as ir

from hal.graph.nodes import dimensions

ELEMENTWISE = frozenset(
    {"Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish"}
    | {"Identity", "IsNaN", "LeakyRelu", "Log", "Max", "Min", "Mul", "Neg", "Pow", "Reciprocal"}
    | {"Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where"}
)


class Dims:
    """Free sizes that are broadcast together count as equal, as they do for the exporters."""

    def __init__(self, graph: ir.Graph) -> None:
        self._same: dict[Any, Any] = {}
        for node in graph:
            if node.op_type in ELEMENTWISE or node.op_type == "MatMul":
                self._broadcast(node, own_axes=2 if node.op_type == "MatMul" else 0)
            elif node.op_type == "Reshape":
                self._reshape(node)

    def __call__(self, value: ir.Value | None) -> tuple[Any, ...] | None:
        """The shape, with a number or a name for each size."""
        sizes = dimensions(value)
        if sizes is None:
            return None
        return tuple(self._find((value, i) if x is None else x) for i, x in enumerate(sizes))

    def _find(self, size: Any) -> Any:
        while size in self._same:
            size = self._same[size]
        return size

    def _join(self, one: Any, other: Any) -> None:
        one, other = sorted(map(self._find, (one, other)), key=lambda x: isinstance(x, int))
        if one != other and not isinstance(one, int):
            self._same[one] = other

    def _broadcast(self, node: ir.Node, own_axes: int) -> None:
        result = self(node.outputs[0]) or ()
        for sizes in filter(None, map(self, node.inputs)):
            for size, total in list(zip(sizes[::-1], result[::-1], strict=False))[own_axes:]:
                if size != 1:
                    self._join(size, total)

    def _reshape(self, node: ir.Node) -> None:
        """The number of items stays, which gives one size if the others are known."""
        before, after = self(node.inputs[0]), self(node.outputs[0])
        if before is None or after is None:
            return
        old, new = (Counter(x for x in xs if not isinstance(x, int)) for xs in (before, after))
        gone, come = list((old - new).elements()), list((new - old).elements())
        have, want = (math.prod(x for x in xs if isinstance(x, int)) for xs in (before, after))
        if len(come) == 1 and not gone and want and have % want == 0:
            self._join(come[0], have // want)
        elif len(come) == len(gone) == 1 and have == want:
            self._join(come[0], gone[0])
