"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from hal.session.session import Session
from hal.tensors import TensorSpec

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def _copied(arguments: Iterable[Any]) -> list[NodeArg]:
    return [NodeArg(argument.name, argument.type, argument.shape) for argument in arguments]


def _of_spec(spec: TensorSpec) -> NodeArg:
    dtype = "undefined" if spec.dtype is None else spec.dtype.name
    text = f"tensor({_TYPE_NAMES.get(dtype, dtype.replace('_', ''))})"
    text = f"seq({text})" if spec.kind == "sequence" else text
    return NodeArg(spec.name, f"optional({text})" if spec.optional else text, [*(spec.shape or ())])


@dataclass(frozen=True)
class Signature:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    metadata: ModelMetadata

    @classmethod
    def of_native(cls, loaded: Any) -> Self:
        """Copies, because the runtime's own objects would keep its whole session in memory."""
        fields = {name: getattr(loaded.model_meta, name) for name in vars(ModelMetadata())}
        sides = (loaded.inputs_meta, loaded.outputs_meta, loaded.overridable_initializers)
        inputs, outputs, overridable = map(_copied, sides)
        return cls(inputs, outputs, overridable, ModelMetadata(**fields))

    @classmethod
    def of_session(cls, session: Session) -> Self:
        """For a model that the runtime itself can't read."""
        inputs, outputs = ([*map(_of_spec, side)] for side in (session.inputs, session.outputs))
        metadata = dict(getattr(session, "metadata", {}))
        return cls(inputs, outputs, [], ModelMetadata(custom_metadata_map=metadata))
