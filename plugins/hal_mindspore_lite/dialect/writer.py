"""Collects the nodes of the file for the converter, under plain names and in its three types."""

import itertools
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from hal.plugin import Array, UnsupportedError
from hal.plugin.graph import Hazards, constant

FLOAT, INT32, BOOL = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.BOOL
_INTEGERS = ("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64")
COMPUTED_AS = {FLOAT: FLOAT, ir.DataType.FLOAT16: FLOAT, BOOL: BOOL}
COMPUTED_AS |= {ir.DataType[name]: INT32 for name in _INTEGERS}
INT32_RANGE = np.iinfo(np.int32)
_VIEWS = {"Reshape", "Slice", "Squeeze", "Unsqueeze"}

Operand = str | ir.Value | Array | float | list[int] | None
"""A tensor written before, a value of the source graph, a constant, or an input left out."""


def shape_arithmetic(value: ir.Value) -> bool:
    """Whether the value follows from the inputs' shapes alone."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None and constant(value) is None:
            return False
        if node is not None and node.op_type != "Shape":
            fresh = set(filter(None, node.inputs)) - seen
            seen |= fresh
            pending += fresh
    return True


def computed_as(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return COMPUTED_AS[value.dtype]


class Writer:
    def __init__(self, graph: ir.Graph, fp16: bool) -> None:
        self.model = helper.make_model(
            onnx.GraphProto(name="network"),
            ir_version=8,
            opset_imports=[helper.make_opsetid("", 13)],
        )
        self.names: dict[ir.Value, str] = {}
        self.input_types: dict[str, ir.DataType] = {}
        self.fp16 = fp16
        self.hazards = Hazards(graph, fp16)
        self.alarms: dict[str, str] = {}
        """The message for each tensor that must be zero."""
        self._numbers = itertools.count()

    def fresh_name(self) -> str:
        return f"t{next(self._numbers)}"

    def name(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, ir.Value) and operand in self.names:
            return self.names[operand]
        array = np.asarray(constant(operand) if isinstance(operand, ir.Value) else operand)
        if array.dtype.kind in "iu":  # Only the bounds of a slice get here out of range.
            array = array.astype(np.int64).clip(INT32_RANGE.min, INT32_RANGE.max).astype(np.int32)
        elif array.dtype.kind == "f":
            array = array.astype(np.float32, copy=False)
        # One copy for each use, because the converter changes weights in place as it fuses.
        name = self.fresh_name()
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def many(self, count: int, op: str, *operands: Operand, **attributes: Any) -> list[str]:
        inputs = [self.name(operand) for operand in operands]
        if op in _VIEWS and inputs[0] in self.input_types:
            # A view of an input keeps the caller's buffer, and the next resize frees it.
            same = "And" if self.input_types[inputs[0]] == BOOL else "Max"
            inputs[0] = self.op(same, inputs[0], inputs[0])
        outputs = [self.fresh_name() for _ in range(count)]
        node = helper.make_node(op, inputs, outputs, f"{op}_{outputs[0]}", **attributes)
        self.model.graph.node.append(node)
        return outputs

    def op(self, op: str, *operands: Operand, **attributes: Any) -> str:
        return self.many(1, op, *operands, **attributes)[0]

    def cast(self, operand: Operand, to: ir.DataType) -> str:
        return self.op("Cast", operand, to=int(to))

    def reshape(self, x: Operand, shape: Operand) -> str:
        """The runtime deletes a Transpose right before a Reshape if it leaves the sizes as they
        were, and the converter adds Transposes of its own. So two nodes stand between."""
        return self.op("Reshape", self.copy(x), shape)

    def copy(self, x: Operand) -> str:
        """Nodes that change nothing, and that the converter neither drops nor looks through."""
        return self.op("Squeeze", self.op("Unsqueeze", x, axes=[0]), axes=[0])

    def number(self, value: ir.Value) -> Operand:
        """Many kernels have no form for bool. `like` undoes this."""
        if value.dtype != BOOL:
            return value
        array = constant(value)
        return self.cast(value, INT32) if array is None else array.astype(np.int32)

    def like(self, value: ir.Value, number: str) -> str:
        return self.op("Greater", number, 0) if value.dtype == BOOL else number

    def needs_exact_form(self, node: ir.Node, value: ir.Value) -> bool:
        """For a kernel that is right only for finite numbers. If not, it is sure to get those."""
        if not (doubtful := self.hazards.doubtful(value)):
            self.hazards.rely_on(value, node)
        return doubtful

    def keeping_nan(self, x: Operand, result: str) -> str:
        return self.op("Where", self.op("Equal", x, x), result, x)

    def bound(self, x: Operand, limit: float, message: str) -> None:
        """Have a run fail if this float tensor holds NaN, or a number of a size over the limit."""
        outside = self.op("Not", self.op("LessOrEqual", self.op("Abs", x), limit))
        self.alarm(self.cast(outside, FLOAT), message)

    def alarm(self, bad: str, message: str) -> None:
        """Have a run fail unless this float tensor is all zeros. It may hold no negative value."""
        total = self.op("ReduceSum", self.op("Reshape", bad, [-1]), axes=[0], keepdims=1)
        self.alarms[total] = message

    def integer_alarm(self, bad: str, message: str) -> None:
        """`bad` is a bool tensor, from comparing integers as floats."""
        if self.fp16:
            raise UnsupportedError(f"in fp16, mindspore-lite couldn't tell if {message}: use fp32")
        self.alarm(self.cast(bad, FLOAT), message)
