"""From a graph to the ONNX dialect that MindSpore Lite's converter really understands."""

import onnx_ir as ir
from onnx import helper

from hal.plugin import Guard, UnsupportedError
from hal.plugin.graph import constant
from hal_mindspore_lite.dialect import activations, arithmetic, layers, layout, reductions
from hal_mindspore_lite.dialect.batches import batch_axes
from hal_mindspore_lite.dialect.operands import dims, rank
from hal_mindspore_lite.dialect.table import OPERATORS
from hal_mindspore_lite.dialect.writer import COMPUTED_AS, INT32_RANGE, Writer, computed_as
from hal_mindspore_lite.wiring import Wired

__all__ = ["activations", "arithmetic", "layers", "layout", "reductions", "refusal", "translate"]

_MAX_RANK = 7  # The runtime's is 8, and some spellings add an axis.
_MAX_BYTES = 2**31 - 1


def _tensor_refusal(value: ir.Value, node: ir.Node) -> str | None:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        return f"{value.name!r} isn't a tensor of known type and rank"
    if value.dtype not in COMPUTED_AS:
        return f"it doesn't compute in {value.type.dtype.name.lower()}"
    if rank(value) > _MAX_RANK:
        return f"it has no tensors of more than {_MAX_RANK} axes"
    array = constant(value)
    if array is None or (value is node.inputs[0] or node.op_type == "Concat"):
        return "it has no empty tensors" if 0 in dims(value) else _too_wide(value)
    return None if node.op_type == "Slice" else _too_wide(value)


def _too_wide(value: ir.Value) -> str | None:
    array = constant(value)
    if array is None or array.dtype.kind not in "iu" or not array.size:
        return None
    fits = INT32_RANGE.min <= array.min() and array.max() <= INT32_RANGE.max
    return None if fits else f"{value.name!r} doesn't fit its 32-bit integers"


def refusal(node: ir.Node) -> str | None:
    operator = OPERATORS.get(node.op_type)
    if operator is None or node.domain:
        return "it has no kernel for this operator, or none that is right"
    for value in (*filter(None, node.inputs), *node.outputs):
        if reason := _tensor_refusal(value, node):
            return reason
    first = node.inputs[0]
    if first is not None and first.dtype is not None and first.dtype not in operator.types:
        return f"it has no kernel for {first.dtype.name.lower()}"
    return next(filter(None, (check(node) for check in operator.checks)), None)


def _declare_inputs(w: Writer, graph: ir.Graph) -> dict[str, str | None]:
    names = {}
    for value in graph.inputs:
        name = w.names[value] = w.fresh_name()
        w.input_types[name] = computed_as(value)
        shape = [
            f"{name}_{axis}" if size is None else size for axis, size in enumerate(dims(value))
        ]
        if len(shape) == 4:
            # The converter takes such an input for an image, and either transposes it unannounced
            # or gives it a layout label that later transposes act on wrongly.
            shape, w.names[value] = [1, *shape], w.op("Squeeze", name, axes=[0])
        names[name] = value.name
        w.model.graph.input.append(helper.make_tensor_value_info(name, computed_as(value), shape))
    return names


def _declare_output(w: Writer, name: str, dtype: ir.DataType) -> str:
    w.model.graph.output.append(helper.make_tensor_value_info(name, dtype, None))
    return name


def translate(graph: ir.Graph, fp16: bool = False) -> Wired:
    """Write the graph for the converter, and narrow its inputs to match."""
    w = Writer(graph, fp16)
    inputs = _declare_inputs(w, graph)
    for node in graph:
        results = OPERATORS[node.op_type].spell(w, node)
        w.names.update(
            zip(node.outputs, [results] if isinstance(results, str) else results, strict=False)
        )
        w.hazards.note(node)
    # Each through nodes of its own: the converter drops those that change nothing, and with them
    # any output that is then an input or another output.
    outputs = [_declare_output(w, w.copy(value), computed_as(value)) for value in graph.outputs]
    guards = []
    for watch in w.hazards.watches:
        if watch.value.is_graph_input():
            name = watch.value.name or ""
            guards.append(Guard(name, -watch.limit, watch.limit, watch.problem))
        else:
            w.bound(watch.value, watch.limit, watch.problem)
    for name, problem in w.alarms.items():
        guards.append(Guard(len(outputs), 0, 0, problem))
        outputs.append(_declare_output(w, name, ir.DataType.FLOAT))
    for value in graph.inputs:
        value.type = ir.TensorType(computed_as(value))
    if sum(len(tensor.raw_data) for tensor in w.model.graph.initializer) > _MAX_BYTES * 0.99:
        raise UnsupportedError("mindspore-lite can't run a model with 2 GB of weights or more")
    wiring = {"inputs": inputs, "outputs": outputs, "batch_axes": batch_axes(graph)}
    return Wired(w.model.SerializeToString(), wiring, guards)
