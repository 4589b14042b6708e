"""Putting the weights that SessionOptions supply into the model."""

import os
from collections.abc import Mapping
from typing import Any

from hal.compat.options import Translation
from hal.config.report import Status
from hal.errors import ModelError
from hal.model import ModelSource


def _replace(graph: Any, values: Mapping[str, Any], replaced: set[str]) -> None:
    """The runtime also counts Constant nodes as initializers, and looks in subgraphs."""
    from onnx import helper, numpy_helper

    from hal.model.protos import bodies, remove_where

    def tensor_for(name: str) -> Any:
        replaced.add(name)
        return numpy_helper.from_array(values[name].numpy(), name)

    for tensor in graph.initializer:
        if tensor.name in values:
            tensor.CopyFrom(tensor_for(tensor.name))
    sparse = [x.values.name for x in graph.sparse_initializer if x.values.name in values]
    remove_where(graph.sparse_initializer, lambda x: x.values.name in values)
    graph.initializer.extend(map(tensor_for, sparse))
    for node in graph.node:
        if node.op_type == "Constant" and node.output[0] in values:
            node.attribute[0].CopyFrom(helper.make_attribute("value", tensor_for(node.output[0])))
        for body in bodies(node.attribute):
            _replace(body, values, replaced)


def with_weights(model: str | bytes, translation: Translation) -> ModelSource:
    if not (translation.initializers or translation.weights_folder):
        return model
    import onnx

    replaced: set[str] = set()
    try:
        if isinstance(model, bytes):
            proto, folder = onnx.load_from_string(model), translation.weights_folder
        else:
            proto, folder = onnx.load(model, "protobuf", False), os.path.dirname(model)
        _replace(proto.graph, translation.initializers, replaced)
        if folder:
            onnx.load_external_data_for_model(proto, folder)
    except Exception as error:
        raise ModelError(f"the SessionOptions' weights can't go into the model: {error}") from None
    if unknown := sorted(translation.initializers.keys() - replaced):
        reason = "the model has no initializers of these names"
        translation.note("SessionOptions.initializers", unknown, Status.UNSUPPORTED, reason)
    return proto
