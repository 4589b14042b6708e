"""A signature of a TensorFlow Lite model, as a model of its own."""

from dataclasses import replace
from typing import Any

import tflite

from hal.errors import ModelError, suggest
from hal.model.skeleton import Operator
from hal.model.source import ModelSource, read_model
from hal.model.tflite_format import items, name_of
from hal.model.tflite_graph import TFLiteGraph
from hal.storage.cache import Cache

# How the kinds of operator that have subgraphs begin. One that is too new for a name may too.
_MAY_CALL = ("CALL", "IF", "REDUCE_WINDOW", "STABLEHLO_", "WHILE", "operator ")


def extract_signature(model: ModelSource, name: str | None = None) -> bytes:
    """A .tflite model that runs this signature, whose inputs and outputs have its names.

    `name` may be left out if the model has only one signature.
    """
    source = read_model(model, Cache(None))
    if source.format != "tflite":
        raise ModelError(f"{source.name} has no signatures, as it isn't a .tflite model")
    with TFLiteGraph.reading(source) as whole:
        root = tflite.Model.GetRootAs(source.read())
        tables = items(root, "SignatureDefs")
        signatures = {(table.SignatureKey() or b"").decode(): table for table in tables}
        if not signatures:
            raise ModelError(f"{source.name} has no signatures: load it as it is")
        if name is None and len(signatures) > 1:
            keys = ", ".join(map(repr, signatures))
            raise ModelError(f"{source.name} has several signatures: name one of {keys}")
        if (signature := signatures.get(next(iter(signatures)) if name is None else name)) is None:
            hint = suggest(str(name), list(signatures))
            raise ModelError(f"{source.name} has no signature {name!r}: {hint}")
        entry_points = {table.SubgraphIndex() for table in signatures.values()}
        graph = TFLiteGraph(whole.with_main(signature.SubgraphIndex(), entry_points))
        if not any(operator.kind.startswith(_MAY_CALL) for operator in graph.operators):
            # Another signature's loops would make Arm NN refuse the model.
            graph = TFLiteGraph(graph.with_main(0, set(range(root.SubgraphsLength()))))
        _rename(graph, signature)
        return graph.serialised()


def _rename(graph: TFLiteGraph, signature: Any) -> None:
    for entry in items(signature, "Inputs"):
        graph.tensors[entry.TensorIndex()].name = name_of(entry)
    graph.outputs = []
    for entry in items(signature, "Outputs"):
        index = entry.TensorIndex()
        tensor = graph.tensors[index]
        # A tensor has one name, and a signature may give it several.
        if index in graph.inputs or index in graph.outputs:
            copy = graph.add_tensor(tensor.shape, index)
            kind = "CONCATENATION" if tensor.shape else "SQUEEZE"
            graph.operators.append(Operator(kind, [index], [copy], (name_of(entry), kind)))
            index = copy
        graph.tensors[index] = replace(tensor, name=name_of(entry))
        graph.outputs.append(index)
