"""What a model takes and gives."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from hal.errors import InputError, printable

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
"""A NumPy array of any dtype."""
Shapes = dict[str, tuple[int, ...]]
Feeds = dict[str, Any]
"""Checked inputs by name. All are arrays, unless the model takes sequences or maps."""


@dataclass(frozen=True)
class TensorSpec:
    """One input or output.

    A dimension is a size, a name shared with other dimensions, or None when it is free. The shape
    is None when even the rank is unknown. Strings have the dtype `object`. For a sequence, dtype
    and shape describe each item.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    optional: bool = False
    quantisation: tuple[float, int] | None = None
    """In a .tflite model, the scale and zero point: `q` stands for `scale * (q - zero_point)`."""

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every dimension is fixed."""
        sizes = tuple(size for size in self.shape or () if isinstance(size, int))
        return sizes if sizes == self.shape else None

    def __str__(self) -> str:
        dimensions = ", ".join("?" if size is None else str(size) for size in self.shape or ())
        dtype = "any" if self.dtype is None else self.dtype.name.replace("object", "string")
        tensor = f"{dtype}[{'...' if self.shape is None else printable(dimensions)}]"
        return tensor if self.kind == "tensor" else f"{self.kind} of {tensor}"

    def to_json(self) -> dict[str, Any]:
        fields = {**vars(self), "dtype": None if self.dtype is None else self.dtype.name}
        if self.quantisation is None:
            del fields["quantisation"]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        dtype, shape = fields["dtype"], fields["shape"]
        parsed: dict[str, Any] = {
            "dtype": None if dtype is None else _dtype_named(dtype),
            "shape": None if shape is None else tuple(shape),
            "quantisation": tuple(fields.get("quantisation") or ()) or None,
        }
        return cls(**fields | parsed)


def _dtype_named(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 - slow to import, and it registers bfloat16 and its kin
    return np.dtype(name)


def dtype_kind(dtype: np.dtype[Any]) -> str:
    """By name, because NumPy's own `kind` is "V" for bfloat16, float8 and int4."""
    if dtype.kind in "OUT":
        return "string"
    return next((kind for kind in ("float", "int", "complex") if kind in dtype.name), dtype.name)


def _misfit(array: Array, dtype: np.dtype[Any], cast: Array) -> Any:
    """A value of `array` that `cast` doesn't hold, or None."""
    if array.size == 0 or (dtype.kind in "fc" and np.isfinite(cast).all()):
        return None
    info: Any = np
    if dtype.type.__module__ != "numpy":
        import ml_dtypes as info
    if dtype_kind(dtype) == "int":
        limits = info.iinfo(dtype)
        extremes = (int(array.min()), int(array.max()))
        return next((value for value in extremes if not limits.min <= value <= limits.max), None)
    # The smallest float types have no infinity, and saturate instead.
    too_large = np.abs(array) > float(info.finfo(dtype).max)
    lost = array[np.isfinite(array) & (~np.isfinite(cast) if dtype.kind in "fc" else too_large)]
    return lost[0] if lost.size else None


def cast_exactly(array: Array, dtype: np.dtype[Any], name: str, why: str) -> Array:
    """Cast numbers, unless an integer doesn't fit or a float overflows."""
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
        misfit = _misfit(array, dtype, cast)
    if misfit is not None:
        raise InputError(f"input {name!r} holds {misfit}, which doesn't fit {dtype} ({why})")
    return cast
