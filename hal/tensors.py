"""What a model takes and gives."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from hal.errors import printable
from hal.worker.channel import dtype_named

Array = NDArray[Any]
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
        return {**vars(self), "dtype": None if self.dtype is None else self.dtype.name}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        dtype, shape = fields["dtype"], fields["shape"]
        parsed: dict[str, Any] = {
            "dtype": None if dtype is None else dtype_named(dtype),
            "shape": None if shape is None else tuple(shape),
        }
        return cls(**fields | parsed)
