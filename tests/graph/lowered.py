"""Lowering a model for an imagined runtime, and running the result on ONNX Runtime."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from hal.graph import lower
from hal.model.source import read_model
from hal.plugin.graph import attribute, constant, non_negative, static_shape

_DATA = {"Concat": 99, "Add": 2, "Sub": 2, "Mul": 2, "Div": 2, "Pow": 2, "Max": 2, "Min": 2}
_DATA |= {"Greater": 2, "Equal": 2, "MatMul": 2, "Gather": 2}
_SMALL_SET = {
    *_DATA,
    *("Cast", "Exp", "Log", "Sqrt", "Floor", "Sin", "Reshape", "Transpose", "Slice"),
    *("ReduceSum", "ReduceMax", "Conv", "MaxPool", "AveragePool"),
}


def small_runtime(node, dtypes=(ir.DataType.FLOAT,)):
    """About the least that a runtime has: floats, four axes, and constant parameters."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    parameters = [value for value in node.inputs[_DATA.get(node.op_type, 1) :] if value is not None]
    shapes = [static_shape(value) for value in values]
    if node.op_type not in _SMALL_SET or len(node.outputs) > 1:
        return "no such operator"
    if None in shapes or 0 in shapes[0] or 0 in shapes[-1]:
        return "shapes must be fixed"
    if any(constant(value) is None for value in parameters):
        return "parameters must be constant"
    if node.op_type in ("Cast", "Reshape"):
        return (
            None if all(value.dtype.numpy().isbuiltin == 1 for value in values) else "no such type"
        )
    refusals = {
        "too many axes": max(map(len, shapes)) > 4,
        "no such type": node.inputs[0].dtype not in dtypes,
        "one type": node.op_type == "Pow" and node.inputs[1].dtype != ir.DataType.FLOAT,
        "negative indices": node.op_type == "Gather" and not non_negative(node.inputs[1]),
        "no steps": node.op_type == "Slice"
        and (constant(node.inputs[-1]) != 1).any()
        and len(node.inputs) == 5,
        "plain windows only": "kernel_shape" in node.attributes
        and (
            len(shapes[0]) != 4
            or attribute(node, "ceil_mode")
            or attribute(node, "group", 1) > 1
            or (node.op_type != "Conv" and max(attribute(node, "dilations")) > 1)
            or (node.op_type != "Conv" and any(attribute(node, "pads")))
        ),
    }
    return next((reason for reason, applies in refusals.items() if applies), None)


def wider_runtime(node):
    return small_runtime(
        node, (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)
    )


def without(*op_types):
    return lambda node: "not here" if node.op_type in op_types else None


def plugin(check=lambda node: None, rewrites=None):
    hook = SimpleNamespace(hal_check_node=check, hal_rewrites=lambda: rewrites)
    return SimpleNamespace(name="fake", hook=hook)


def read(source):
    return read_model(source, SimpleNamespace(folder=None))


def lowered(source, check=lambda node: None, shapes=None, rewrites=None):
    return lower(read(source), plugin(check, rewrites), shapes)


def operators(result):
    return [node.op_type for node in result.model.graph]


def reference(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    results = session.run(None, {item.name: feeds[item.name] for item in session.get_inputs()})
    return {item.name: array for item, array in zip(session.get_outputs(), results, strict=True)}


def run(result, feeds):
    proto = ir.to_proto(result.model)
    # ONNX Runtime lags behind onnx, and the operators that these tests leave haven't changed since.
    proto.opset_import[0].version, proto.ir_version = 27, 11
    outputs = reference(proto, feeds) if proto.graph.output else {}
    for value in result.model.graph.outputs:
        assert static_shape(value) in (None, outputs[value.name].shape)
    for limit in result.limits:
        limit.check((feeds | outputs)[limit.tensor])
    return outputs | result.constants


def assert_same(proto, feeds, check=lambda node: None, rtol=1e-5, atol=1e-5, **arguments):
    result = lowered(proto, check, **arguments)
    assert not any(map(check, result.model.graph))
    got = run(result, feeds)
    for name, expected in reference(proto, feeds).items():
        np.testing.assert_allclose(got[name], expected, rtol, atol, strict=True, err_msg=name)
    return result


def single(op_type, *inputs, outputs=1, opset=23, **attributes):
    """A model of one node, and its feeds. Arrays are inputs, and `Fixed` ones are initializers."""
    names = ["" if item is None else f"in{index}" for index, item in enumerate(inputs)]
    given = {name: item for name, item in zip(names, inputs, strict=True) if name}
    feeds = {name: item for name, item in given.items() if not isinstance(item, Fixed)}
    results = [f"out{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        "single",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x.array, name) for name, x in given.items() if name not in feeds],
    )
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


class Fixed:
    def __init__(self, items, dtype=None):
        self.array = np.asarray(items, dtype)
