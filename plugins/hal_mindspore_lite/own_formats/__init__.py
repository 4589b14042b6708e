"""Guarding a `.ms` or `.mindir` file, which otherwise runs as it is."""

import struct

from google.protobuf.message import DecodeError

from hal.plugin import Model, ModelError
from hal_mindspore_lite.own_formats.mindir import MindIRGraph
from hal_mindspore_lite.own_formats.ms import MsGraph
from hal_mindspore_lite.wiring import Wired, guards_of


def with_checks(model: Model) -> Wired:
    """Only the runtime can name the outputs, so the wiring just counts those that were added."""
    content = model.read()
    try:
        graph = MsGraph(content) if model.format == "ms" else MindIRGraph(content)
        own = len(graph.outputs)
        guards = guards_of(graph, from_end=True)
        added = graph.outputs[own:]
        wiring = {"names": [graph.tensors[x].name for x in graph.inputs], "added": len(added)}
        return Wired(graph.with_outputs(added) if added else content, wiring, guards)
    except (AttributeError, DecodeError, LookupError, TypeError, ValueError, struct.error):
        raise ModelError(f"{model.name} is damaged, or no .{model.format} model") from None
