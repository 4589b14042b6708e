"""The CPU's maxima and minima skip NaN, which would turn it into a plausible answer."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Preparation
from hal.plugin.graph import subgraphs
from hal_onnxruntime.adapt import ORIGIN, editing, infer_types
from hal_onnxruntime.devices.half import SHAPES
from hal_onnxruntime.operators import CHOOSERS, EXTREMES, MAKE_NAN

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_FIRST_WITH_ISNAN = 9


class _Mender:
    def __init__(self, node: Any, number: int) -> None:
        self._node, self._prefix = node, f"hal:nan_{number}"
        self._added: list[ir.Node] = []

    def _op(self, op_type: str, *inputs: Any, attributes: Any = (), name: str = "") -> ir.Value:
        label = f"{self._prefix}_{len(self._added)}"
        node = ir.node(
            op_type, inputs, dict(attributes), outputs=[ir.val(label)], name=name or label
        )
        node.metadata_props[ORIGIN] = self._node.metadata_props[ORIGIN]
        self._added.append(node)
        return node.outputs[0]

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self._op("Cast", value, attributes={"to": int(dtype)})

    def _constant(self, array: Any) -> ir.Value:
        return self._op("Constant", attributes={"value": ir.tensor(np.asarray(array))})

    def _instead(self, op_type: str, *inputs: ir.Value | None) -> None:
        """Give this in place of the node's result, for which None stands among the inputs."""
        node, old = self._node, self._node.outputs[0]
        new = self._op(op_type, *inputs)
        new.name, old.name, new.type, new.shape = old.name, new.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._added[-1].replace_input_with(inputs.index(None), old)
        node.graph.insert_after(node, self._added)

    def pass_it_on(self) -> None:
        node = self._node
        x, *others = node.inputs
        marks = self._cast(self._op("IsNaN", x), ir.DataType.FLOAT)
        met = self._op(
            node.op_type.replace("Min", "Max"), marks, *others, attributes=node.attributes
        )
        where = self._op("Greater", met, self._constant(np.float32(0)))
        self._instead("Where", where, self._constant(np.array(np.nan, x.dtype.numpy())), None)

    def refuse_it(self, name: str) -> None:
        """An index can't be NaN. So NaN pushes one out of range, which is an error of the input."""
        node, x = self._node, self._node.inputs[0]
        total = self._op("ReduceL1", self._cast(x, ir.DataType.FLOAT), attributes={"keepdims": 0})
        index = self._cast(self._op("IsNaN", total), ir.DataType.INT64)
        dtype = x.dtype.numpy() if node.op_type == "Hardmax" else np.int64
        problem = f"{name} got NaN, which {node.op_type} would hide ({self._prefix})"
        self._instead(
            "Add", None, self._op("Gather", self._constant(np.zeros(1, dtype)), index, name=problem)
        )


def _bare(graph: ir.Graph) -> set[ir.Value]:
    """Values that can hold a lone NaN. After a convolution it fills whole windows, and shows."""
    found = set(graph.inputs)
    for node in graph.all_nodes():
        bodies = subgraphs(node)
        found.update(value for body in bodies for value in body.inputs)
        passes = node.op_type not in (*SHAPES, "Conv") and not found.isdisjoint(node.inputs)
        if passes or bodies or node.op_type in MAKE_NAN:
            found.update(node.outputs)
    return found


def _shows_anyway(node: Any) -> bool:
    """As in a Softmax that is spelt out, where the maximum is only taken from its own operand."""
    x, y = node.inputs[0], node.outputs[0]
    users = [(user.op_type, *user.inputs) for user in y.consumers()]
    return not y.is_graph_output() and set(users) == {("Sub", x, y)}


def keep_nan(job: Preparation, adapted: bytes | None) -> bytes | None:
    """The model with its NaNs passed on or refused, or `adapted` if that changes nothing."""
    description = job.model.description
    with editing(job, adapted) as (model, serialise):
        if model.opset_imports.get("", 0) < _FIRST_WITH_ISNAN:
            return adapted
        infer_types(model)
        bare, mended = _bare(model.graph), 0
        for node in list(model.graph.all_nodes()):
            x = node.inputs[0] if node.inputs and not node.domain else None
            if x is None or x.dtype not in _FLOATS or (node.op_type == "MaxPool" and x not in bare):
                continue
            if node.op_type in CHOOSERS:
                name = description.nodes[int(node.metadata_props[ORIGIN])][0]
                _Mender(node, mended := mended + 1).refuse_it(name)
            elif node.op_type in EXTREMES and not _shows_anyway(node):
                _Mender(node, mended := mended + 1).pass_it_on()
        return serialise() if mended else adapted
