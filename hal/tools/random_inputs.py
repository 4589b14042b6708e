"""Seeded inputs, for trying a model when there are no real ones."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from hal.errors import InputError, suggest
from hal.tensors import Array, TensorSpec, dtype_kind

MAX_VALUES = 1 << 30


def _named_shape(spec: TensorSpec) -> list[int | str]:
    """A free axis with no name, as all are in a .tflite model, is called INPUT:AXIS."""
    axes = enumerate(spec.shape or ())
    return [size if isinstance(size, int) else size or f"{spec.name}:{at}" for at, size in axes]


def random_inputs(
    specs: Sequence[TensorSpec], seed: int = 0, dimensions: Mapping[str, int] | None = None
) -> dict[str, Array]:
    """Free dimensions are 1 unless `dimensions` names them."""
    sizes = dict(dimensions or {})
    named = {size for spec in specs for size in _named_shape(spec) if isinstance(size, str)}
    for name in sizes.keys() - named:
        raise InputError(f"the model has no dimension {name!r}: {suggest(name, named)}")
    generator = np.random.default_rng(seed)
    arrays: dict[str, Array] = {}
    for spec in specs:
        if spec.kind != "tensor" or spec.dtype is None or spec.shape is None:
            raise InputError(f"can't make up input {spec.name!r} ({spec}): give real inputs")
        shape = [n if isinstance(n, int) else sizes.get(n, 1) for n in _named_shape(spec)]
        if math.prod(shape) > MAX_VALUES:
            raise InputError(f"input {spec.name!r} ({spec}) is too large to make up: {shape}")
        kind = dtype_kind(spec.dtype)
        if kind in ("float", "complex"):
            values: Array = generator.standard_normal(shape, dtype=np.float32)
        elif kind == "int" and spec.dtype.name in ("int8", "uint8"):
            values = generator.integers(0, 256, shape, dtype=np.uint8)
        else:
            values = generator.integers(0, 2, shape)  # Valid as token ids, masks and flags alike.
        arrays[spec.name] = np.asarray(values.astype(str) if kind == "string" else values).astype(
            spec.dtype
        )
    return arrays
