"""From a model of any opset to a draft of the newest, inferred and folded, in one pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir

from hal.errors import ModelError, printable
from hal.graph.building.allowance import Allowance
from hal.graph.building.builder import MALFORMED, Builder
from hal.graph.building.draft import Draft, prune
from hal.graph.building.inference import read_type
from hal.graph.nodes import Origin, dimensions, is_tensor
from hal.graph.reading.reader import Reader, Scope, Weights, in_order, look_up, opset_of
from hal.model import Model
from hal.model.onnx_format import node_name
from hal.tensors import Shapes, TensorSpec


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Whatever goes wrong inside is a ModelError about `what`."""
    try:
        yield
    except ModelError as error:
        raise ModelError(printable(f"{what}: {error}")) from None
    except RecursionError:
        raise ModelError(
            printable(f"{what}: its functions or subgraphs nest without end")
        ) from None
    except MALFORMED as error:
        raise ModelError(printable(f"{what}: it is malformed ({error!r})")) from error


def _input(declared: onnx.ValueInfoProto, spec: TensorSpec, shapes: Shapes | None) -> ir.Value:
    value = ir.Value(name=spec.name, type=read_type(declared.type)[0])
    sizes = (shapes or {}).get(spec.name, spec.shape)
    if sizes is not None and is_tensor(value):
        value.shape = ir.Shape(sizes)
    return value


def _named_sizes(model: Model, shapes: Shapes | None) -> dict[str | None, int | str | None]:
    """What each free dimension of the inputs stands for."""
    return {
        name: size
        for spec in model.description.inputs
        for name, size in zip(
            spec.shape or (None,),
            (shapes or {}).get(spec.name, spec.shape) or (None,),
            strict=False,
        )
        if not isinstance(name, int)
    }


def _trusted(declared: ir.Shape | None, sizes: Mapping[str | None, int | str | None]) -> Any:
    """A declared shape that names none of the free dimensions may predate their being freed."""
    names = [size if isinstance(size, int) else size.value for size in declared or ()]
    if declared is None or (sizes and not any(name and name in sizes for name in names)):
        return None
    return ir.Shape([sizes.get(name) if isinstance(name, str) else name for name in names])


def _describe(node: onnx.NodeProto, scope: Scope) -> str:
    shapes = [dimensions(scope.get(name)) for name in node.input[:4] if name]
    return ", ".join("?" if shape is None else str(list(shape)) for shape in shapes) or "nothing"


def _drop_unused_extras(nodes: list[ir.Node], outputs: set[ir.Value]) -> None:
    """Few runtimes have these operators' further outputs, and exporters name them needlessly."""
    for node in nodes:
        has_extras = node.op_type in ("Dropout", "LayerNormalization", "MaxPool")
        if has_extras and not any(v.uses() or v in outputs for v in node.outputs[1:]):
            node.resize_outputs(1)


def simplify(model: Model, shapes: Shapes | None = None) -> Draft:
    """Raise ModelError if the model is invalid or can't take these shapes.

    A node that can't be brought to the newest form stays, with the reason in `meta["refusal"]`.
    """
    return read(model, model.proto(), shapes)[0]


def read(
    model: Model, proto: onnx.ModelProto, shapes: Shapes | None, *, verbatim: bool = False
) -> tuple[Draft, Scope]:
    """Like `simplify`, and it gives what became of each of the model's values, by name.

    With `verbatim`, nothing is folded.
    """
    graph = proto.graph
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    reader = Reader(opset_of(proto.opset_import, 1), Weights(model.external_files), functions)
    declared = {item.name: item for item in (*graph.value_info, *graph.output, *graph.input)}
    with blaming(model.name):
        inputs = [_input(declared[spec.name], spec, shapes) for spec in model.description.inputs]
        scope = reader.initializers(graph) | {value.name or "": value for value in inputs}
        order = in_order(graph.node)
    sizes = _named_sizes(model, shapes)
    b, origins = Builder(allowance=Allowance(model.size), verbatim=verbatim), {}
    for index in order:
        node = graph.node[index]
        b.origin = Origin(index, node_name(node, index), node.op_type)
        where = f"node {b.origin.name!r} ({node.op_type} of {_describe(node, scope)})"
        with blaming(f"{model.name}, {where}"):
            reader.node(b, node, scope)
            for name in filter(None, node.output):
                value, origins[name] = scope[name], b.origin
                value.name = value.name or name
                if value.type is None and name in declared:
                    value.type, shape = read_type(declared[name].type)
                    value.shape = _trusted(shape, sizes)
    with blaming(model.name):
        outputs = {output.name: look_up(scope, output.name) for output in graph.output}
    nodes = prune(b.nodes, outputs.values())
    _drop_unused_extras(nodes, set(outputs.values()))
    return Draft(inputs, nodes, outputs, origins, b.allowance), scope
