"""Reading a model into onnx_ir for editing, tracing its nodes back, and writing it again."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from hal.plugin import Error, Model, ModelError, Refusal
from hal.plugin.graph import Origin, all_tensors, subgraphs, unsupported
from hal_onnxruntime.declarations import without_shapes

OLDEST_OPSET = 7  # The runtime has few kernels for earlier ones.
RESULTS = "tuning_results"
"""hal loads these itself. The runtime would fail on malformed ones, and switch operators on."""
_ORIGIN = "hal.origin"
_FUSED_INTO_CONV = {"Add", "BatchNormalization", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu"}
_FUSED_INTO_CONV |= {"Mul", "Relu", "Sigmoid", "Tanh"}


def _read(proto: onnx.ModelProto, nodes: list[tuple[str, str]], refused: bool) -> ir.Model:
    """Each node is tagged with its index, which passes on to whatever is made from it."""
    for item in proto.opset_import:
        item.domain = "" if item.domain == "ai.onnx" else item.domain
    opset = max((item.version for item in proto.opset_import if not item.domain), default=0)
    if refused and (opset > onnx.defs.onnx_opset_version() or proto.ir_version > onnx.IR_VERSION):
        reason = (
            f"opset {opset} with IR version {proto.ir_version} is newer than the installed "
            "onnxruntime and onnx know: upgrade both, or export the model for an older opset"
        )
        raise unsupported("onnxruntime", [Refusal(*node, reason) for node in nodes])
    makers = {name: index for index, node in enumerate(proto.graph.node) for name in node.output}
    if refused and 0 < opset < OLDEST_OPSET:
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            proto = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    model = ir.from_proto(proto)
    index = 0
    for node in reversed(model.graph):  # A node that the converter added serves the next one.
        index = next((makers[v.name] for v in node.outputs if v.name and v.name in makers), index)
        graphs = subgraphs(node)
        for inner in (node, *(inner for graph in graphs for inner in graph.all_nodes())):
            inner.metadata_props[_ORIGIN] = str(index)
    model.graph.sort()
    return InlinePass()(model).model if model.functions else model


@contextlib.contextmanager
def editing(
    source: Model, adapted: bytes | None = None, refused: bool = False
) -> Iterator[tuple[ir.Model, Callable[[], bytes]]]:
    """The model, or an edited copy, and a function that gives its bytes as it then is."""
    proto = onnx.ModelProto.FromString(adapted) if adapted else without_shapes(source)
    sparse = onnx.GraphProto(sparse_initializer=proto.graph.sparse_initializer)
    proto.graph.ClearField("sparse_initializer")  # onnx_ir would drop them.
    maps = {}  # And it can't read these.
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField(
            "map_type"
        ):
            maps[value.name] = copy.deepcopy(value.type)
            value.ClearField("type")

    def serialise() -> bytes:
        if model.ir_version < 4:  # There, new initializers would have to be inputs too.
            model.ir_version = 4
            for graph in model.graphs():  # Now that would make them defaults.
                for value in [value for value in graph.inputs if value.is_initializer()]:
                    graph.inputs.remove(value)
        edited = ir.to_proto(model)
        edited.graph.MergeFrom(sparse)
        for value in (*edited.graph.input, *edited.graph.output):
            if value.name in maps:
                value.type.CopyFrom(maps[value.name])
        return bytes(edited.SerializeToString())

    try:
        model = ir.from_proto(proto) if adapted else _read(proto, source.description.nodes, refused)
        model.metadata_props.pop(RESULTS, None)
        yield model, serialise
    except (Error, OSError):
        raise
    except Exception as error:  # onnx and onnx_ir have no one type of error for a bad graph.
        raise ModelError(f"{source.name} isn't a valid model: {str(error)!r}") from error


def origin_index(node: ir.Node) -> int:
    """The position of the model's own node that this one was made from."""
    return int(node.metadata_props.get(_ORIGIN, 0))


def infer_types(model: ir.Model) -> None:
    """The nodes that make maps go unrecognised meanwhile, as onnx_ir can't read their types."""
    zips = [node for node in model.graph if node.op_type == "ZipMap"]
    for node in zips:
        node.op_type = "Unknown"
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in zips:
        node.op_type = "ZipMap"


def annotate(model: ir.Model, source: Model) -> None:
    """Give the graph what a lowered one has: types, origins, and the values of constants."""
    infer_types(model)
    constants = [value for graph in model.graphs() for value in graph.initializers.values()]
    for node in model.graph.all_nodes():
        index = origin_index(node)
        node.meta["origin"] = Origin(index, source.description.nodes[index][0], node.op_type)
        if node.op_type == "Constant":
            with contextlib.suppress(ValueError):  # It is sparse.
                node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])
            constants += node.outputs
    for value in constants:
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            tensor.meta["path"] = source.external_files[str(tensor.location)]


def stored(value: ir.Value | None) -> Any:
    """A constant's array, or None. An input with a default is constant, as hal never feeds it."""
    tensor = None if value is None else value.const_value
    if not isinstance(tensor, ir.ExternalTensor):
        return None if tensor is None else tensor.numpy()
    path, offset = tensor.meta["path"], tensor.offset or 0
    flat = np.fromfile(path, tensor.dtype.numpy(), tensor.size, offset=offset)
    return flat.reshape(tensor.shape.numpy())


def relocate(content: bytes, locations: Mapping[str, str]) -> bytes:
    """Point an edited copy at other files for its external data."""
    model = onnx.ModelProto.FromString(content)
    for entry in (entry for tensor in all_tensors(model) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = locations.get(entry.value, entry.value)
    return bytes(model.SerializeToString())


def own_check(node: ir.Node) -> str | None:
    """The problem that a Gather from `crashes.fail_if` stands for, which is in its name."""
    found = re.match(r"hal: (.*?)\.", node.name or "")
    return found[1] if found and node.op_type == "Gather" else None


def name_nodes(graph: ir.Graph, nodes: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Gives the model's name for each name that the runtime may start from.

    `nodes` are those of the model's description, and the graph is from `editing`.
    """
    names: dict[str, str] = {}
    for number, node in enumerate(graph):
        own, op_type = nodes[origin_index(node)]
        if not own_check(node):  # Only the node itself has the plain name, and no helper of it.
            is_helper = own in names or node.op_type != op_type
            node.name = f"{own}/{node.op_type}_{number}" if is_helper else own
        names[node.name or ""] = own
    return names


def value_names(graph: ir.Graph, names: dict[str, str]) -> dict[str, str]:
    """The CPU's blocked layout names a convolution after the last value that it was fused up to."""
    heads: dict[ir.Value | None, str] = {}
    found = {}
    for node in graph:
        own = names[node.name or ""]
        head = heads.get(node.inputs[0]) if node.op_type in _FUSED_INTO_CONV else None
        for value in node.outputs:
            if (node.op_type == "Conv" or head) and len(value.uses()) == 1:
                heads[value] = head or own
            found[f"{value.name}_nchwc"] = head or own
    return found
