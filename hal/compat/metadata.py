"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from hal.session.session import Session
from hal.tensors import TensorSpec

Shape = list[int | str | None]
_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class NodeArg:
    """An input or an output."""

    def __init__(self, name: str, type: str, shape: Callable[[], Shape]) -> None:
        self.name, self.type, self._shape = name, type, shape

    @property
    def shape(self) -> Shape:
        return list(self._shape())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def _spelt(spec: TensorSpec) -> tuple[str, Shape]:
    """For a model that isn't ONNX."""
    dtype = "undefined" if spec.dtype is None else spec.dtype.name
    return f"tensor({_TYPE_NAMES.get(dtype, dtype)})", list(spec.shape or ())


def shapes_in(loaded: Any) -> dict[str, Shape]:
    """`loaded` is the native object behind one of the runtime's sessions."""
    return {x.name: x.shape for x in (*loaded.inputs_meta, *loaded.outputs_meta)}


def node_args(
    session: Session, load: Callable[[], Any], overridden: bool
) -> Iterable[list[NodeArg]]:
    """The inputs, the outputs and the overridable initializers.

    The runtime adds to the declared shapes what it infers, and any `overridden` dimensions. Only
    a `load` tells those, so that waits until such a shape is read.
    """

    @functools.cache
    def inferred() -> dict[str, Shape]:
        with contextlib.suppress(Exception):  # The file may be gone, or one that only hal reads.
            return shapes_in(load())
        return {}

    def node_arg(spec: TensorSpec, may_differ: bool) -> NodeArg:
        kind, shape = declared.get(spec.name) or _spelt(spec)
        name = spec.name
        if may_differ and spec.static_shape is None:
            return NodeArg(name, kind, lambda: inferred().get(name, shape))
        return NodeArg(name, kind, lambda: shape)

    declared = session.description.declared
    return (
        [node_arg(spec, overridden) for spec in session.inputs],
        [node_arg(spec, True) for spec in session.outputs],
        [node_arg(spec, False) for spec in session.overridable_inputs],
    )
