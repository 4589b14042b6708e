"""What hal needs to know about a model. It is cached, so that a warm load parses nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from hal.tensors import TensorSpec

_SPECS = ("inputs", "outputs", "overridable")


@dataclass(frozen=True)
class Description:
    """What is known about a model without parsing it again."""

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    overridable: tuple[TensorSpec, ...] = field(default=(), kw_only=True)
    """Inputs that have a default, which is an initializer. They aren't among `inputs`."""
    declared: dict[str, tuple[str, list[int | str | None]]] = field(
        default_factory=dict, kw_only=True
    )
    """The type and shape of each of those three, by name, as ONNX Runtime spells them."""
    properties: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """Who made an ONNX model, and what for, under the names of ONNX Runtime's ModelMetadata."""
    nodes: list[tuple[str, str]] = field(default_factory=list)
    """The name and operator of each top-level node."""
    operators: list[str] = field(default_factory=list)
    """Every operator, including those in subgraphs and functions."""
    external_data: dict[str, int] = field(default_factory=dict)
    """The files that hold weights, each with the size that it must at least have."""
    constant_bytes: int = 0
    """At least the size of the weights, and of all that is seen to be computed from them alone."""
    declares_shapes: bool = False
    """It declares shapes that may be stale, and that a runtime could compute with."""
    divides_integers: bool = False
    """It may divide an integer by -1, which traps on x86 if that is the lowest one."""
    random: bool = False
    control_codes: bool = False
    """Some name in it would act on a terminal, if a runtime's own log quoted it."""
    metadata: dict[str, str | None] = field(default_factory=dict)
    """The model's own. A value that is too long to keep is None."""
    tuning: str | None = None
    """The tuning embedded in the model."""
    digest_without_metadata: str | None = None
    stored_shapes: list[list[int]] = field(default_factory=list)
    """Of a .tflite model's inputs and then its outputs. The file has a size for a free axis too."""
    quantised: bool = False
    """A .tflite model has quantised tensors."""
    stateful: bool = False
    """A .tflite model's results depend on earlier runs, so only one network may serve them."""

    @property
    def quantises(self) -> bool:
        """Whether it rounds activations to integers."""
        return self.quantised or any(
            name.endswith(("QuantizeLinear", "MatMulNBits")) or name.startswith("QLinear")
            for name in self.operators
        )

    @property
    def quantises_dynamically(self) -> bool:
        """Whether it takes a scale from all of a tensor's values, so that each affects the rest."""
        return any("DynamicQuantize" in name for name in self.operators)

    @property
    def has_free_shapes(self) -> bool:
        """Whether its inputs are all plain tensors, and some have no fixed shape."""
        plain = all(spec.kind == "tensor" and not spec.optional for spec in self.inputs)
        return plain and any(spec.static_shape is None for spec in self.inputs)

    def at_stored_shapes(self) -> Self:
        """The model as it runs on a backend that can't resize it."""
        pairs = zip(self.inputs + self.outputs, self.stored_shapes, strict=True)
        specs = tuple(replace(spec, shape=tuple(shape)) for spec, shape in pairs)
        return replace(self, inputs=specs[: len(self.inputs)], outputs=specs[len(self.inputs) :])

    def to_json(self) -> dict[str, Any]:
        specs = {side: [spec.to_json() for spec in getattr(self, side)] for side in _SPECS}
        return vars(self) | specs

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Other keys are ignored, so a driver's `info` will do."""
        known = {name: fields[name] for name in cls.__dataclass_fields__ if name in fields}
        specs: dict[str, Any] = {
            side: tuple(map(TensorSpec.from_json, fields.get(side, ()))) for side in _SPECS
        }
        return cls(**known | specs)
