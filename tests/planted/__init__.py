"""A backend that is ONNX Runtime with a fault planted in the nodes that its options name."""

from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

import hal
from hal.plugin import Backend, BackendOptions, Settings, UnsupportedError, hookimpl

loads = []
"""The number of nodes in each model that was opened."""


class PlantedOptions(BackendOptions):
    node: str = ""
    """The node that goes wrong. Several are joined by commas."""
    fault: str = "scale"
    amount: float = 0.5
    fused_with: str = ""
    """It goes wrong only if this node is in the model too, and its output stays inside.
    Several nodes each have their own, joined by commas."""
    overwrites: str = ""
    """As a model's output, this node's tensor holds what its first reader makes of it."""
    fewest_nodes: int = 0
    """A model with fewer is refused."""
    most_outputs: int = 10_000
    """A model with more is refused."""


def install(site):
    """Make `site` a folder that, on the path, holds this backend's entry point."""
    metadata = site / "planted-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[hal.backends]\nplanted = planted\n")


def _constant(name, value):
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))


def _with_number(op_type, number):
    def nodes(good, bad, amount):
        return [
            _constant(f"{bad} float", np.float32(number(amount))),
            make_node("CastLike", [f"{bad} float", good], [f"{bad} number"]),
            make_node(op_type, [good, f"{bad} number"], [bad]),
        ]

    return nodes


def _last_column(good, bad, amount):
    """As a mistake in padding would, it spoils only the end of the last axis."""
    return [
        _constant(f"{bad} axes", np.int64([-1])),
        _constant(f"{bad} cut", np.int64([0, -1])),
        _constant(f"{bad} pad", np.int64([0, 1])),
        make_node("Pad", [good, f"{bad} cut", "", f"{bad} axes"], [f"{bad} short"]),
        make_node("Pad", [f"{bad} short", f"{bad} pad", "", f"{bad} axes"], [bad]),
    ]


def _half(good, bad, amount):
    return [
        make_node("Cast", [good], [f"{bad} half"], to=onnx.TensorProto.FLOAT16),
        make_node("Cast", [f"{bad} half"], [bad], to=onnx.TensorProto.FLOAT),
    ]


_SPOILERS = {
    "scale": _with_number("Mul", lambda amount: 1 + amount),
    "shift": _with_number("Add", lambda amount: amount),
    "nan": _with_number("Mul", lambda amount: np.nan),
    "edge": _last_column,
}


@hookimpl
def hal_describe():
    driver = Path(__file__).with_name("driver.py")
    return Backend(
        name="planted", api_version=1, driver=driver, module="onnxruntime", options=PlantedOptions
    )


@hookimpl
def hal_configure(request):
    options = request.options.model_dump(exclude={"python"})
    for name in ("threads", "cpu_fp16", *options):
        request.applied(name)
    if request.device.startswith("gpu"):
        request.applied("gpu_fp16")
    return Settings(open={**options, "fp16": request.context.cpu_fp16})


def _victims(graph, settings):
    exposed = {output.name for output in graph.output}
    hidden = {node.name for node in graph.node if exposed.isdisjoint(node.output)}
    names = settings["node"].split(",")
    if settings["fused_with"]:
        partners = zip(names, settings["fused_with"].split(","), strict=True)
        names = [name for name, partner in partners if partner in hidden]
    return {node.name for node in graph.node if node.name} & set(names)


def _overwrite(graph, name):
    """As a fusion does that puts its kernel in the place of its first node."""
    tensor = next((node.output[0] for node in graph.node if name and node.name == name), None)
    reader = next((node for node in graph.node if tensor in node.input), None)
    for output in graph.output:
        if reader and output.name == tensor:
            output.name = f"{tensor} overwritten"
            graph.node.append(make_node("Identity", reader.output[:1], [output.name]))


@hookimpl
def hal_open(model, settings):
    proto = onnx.load(model.path) if model.path else model.proto()
    if not model.path:
        for tensor in proto.graph.initializer:
            if where := next((e.value for e in tensor.external_data if e.key == "location"), None):
                folder = str(model.external_files[where].parent)
                onnx.external_data_helper.load_external_data_for_tensor(tensor, folder)
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
    graph = proto.graph
    if len(graph.output) > settings["most_outputs"]:
        raise UnsupportedError("planted can't give so many outputs")
    if len(graph.node) < settings["fewest_nodes"]:
        raise UnsupportedError("planted can't run so small a model")
    loads.append(len(graph.node))
    victims, nodes = _victims(graph, settings), []
    for node in graph.node:
        spoilers = [_half] * (settings["fp16"] and node.op_type != "Constant")
        if node.name in victims and settings["fault"] in _SPOILERS:
            spoilers.append(_SPOILERS[settings["fault"]])
        names = [node.output[0] + " good" * count for count in range(len(spoilers), -1, -1)]
        node.output[0] = names[0]
        nodes.append(node)
        for spoil, good, bad in zip(spoilers, names, names[1:], strict=False):
            nodes += spoil(good, bad, settings["amount"])
    if next(o.version for o in proto.opset_import if not o.domain) < 15:  # It has no CastLike.
        for node in nodes:
            if node.op_type == "CastLike":
                node.CopyFrom(make_node("Identity", node.input[:1], node.output))
    graph.ClearField("node")
    graph.node.extend(nodes)
    _overwrite(graph, settings["overwrites"])
    return {"model": proto.SerializeToString(), "fault": settings["fault"] if victims else ""}


def side(fp16=False, **options):
    """One side of a comparison."""
    fields = {"cpu_fp16": True} if fp16 else {}
    return "planted", hal.Context(options={"planted": options}, **fields)
