"""Checking a caller's inputs against the model, once for every backend."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hal.errors import InputError, suggest
from hal.tensors import Array, Feeds, TensorSpec, cast_exactly, dtype_kind

_REMEMBERED_SHAPES = 1024


def _wrong(spec: TensorSpec, came: str, hint: str = "") -> InputError:
    return InputError(f"input {spec.name!r} got {came}, expected {spec}{hint and ': '}{hint}")


def _shown(array: Array) -> str:
    return f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"


def _only_python_ints(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_only_python_ints, value))
    return type(value) is int


def _as_array(spec: TensorSpec, value: Any) -> Array:
    if value is None:
        raise _wrong(spec, "None")
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise _wrong(spec, "a masked array", "fill the masked values first")
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except Exception as error:
        raise _wrong(spec, f"a {type(value).__name__} that NumPy can't read ({error})") from None


def _tensor(spec: TensorSpec, value: Any) -> Array:
    array = _as_array(spec, value)
    dtype = array.dtype.newbyteorder("=") if spec.dtype is None else spec.dtype
    if dtype.hasobject:
        # From the original, since NumPy would turn the numbers in a mixed list into text.
        strings = np.array(value, dtype=object, order="C")
        if not all(isinstance(item, str) for item in strings.flat):
            raise _wrong(spec, _shown(array), "every item must be a str")
        return strings
    if array.dtype == dtype:
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    came, expected = dtype_kind(array.dtype), dtype_kind(dtype)
    # Python's own literals have no dtype: [] suits any input, and [1, 2] suits a float one.
    literal = _only_python_ints(value) and (not array.size or (came, expected) == ("int", "float"))
    if came != expected and not literal:
        hint = ""
        if (came, expected) == ("int", "float"):
            hint = f"scale it as the model expects, then use .astype('{dtype}')"
        raise _wrong(spec, _shown(array), hint)
    return cast_exactly(array, dtype, spec.name, f"got {_shown(array)}, expected {spec}")


def _check_shape(spec: TensorSpec, array: Array, sizes: dict[str, tuple[int, str]]) -> None:
    if spec.shape is None:
        return
    if array.ndim != len(spec.shape):
        hint = "is the batch axis missing?" if 0 < array.ndim == len(spec.shape) - 1 else ""
        raise _wrong(spec, _shown(array), hint or f"the rank must be {len(spec.shape)}")
    for axis, (size, expected) in enumerate(zip(array.shape, spec.shape, strict=True)):
        if isinstance(expected, str):
            agreed, first = sizes.setdefault(expected, (size, spec.name))
            if size != agreed:
                raise _wrong(spec, _shown(array), f"{expected!r} is {agreed} in input {first!r}")
        elif expected is not None and size != expected:
            raise _wrong(spec, _shown(array), f"axis {axis} must be {expected}")


def _value(spec: TensorSpec, value: Any, sizes: dict[str, tuple[int, str]]) -> Any:
    if value is None and spec.optional:
        return None
    if spec.kind == "tensor":
        array = _tensor(spec, value)
        _check_shape(spec, array, sizes)
        return array
    if spec.kind == "map" and isinstance(value, Mapping):
        return dict(value)
    if spec.kind == "sequence" and isinstance(value, list | tuple):
        return [item if isinstance(item, dict) else _tensor(spec, item) for item in value]
    raise _wrong(spec, f"a {type(value).__name__}")


class InputChecker:
    """Turns what the caller gave into native, C-ordered arrays of the model's own dtypes."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._dtypes = [(spec.name, spec.dtype) for spec in specs]
        self._all_numeric = all(
            spec.kind == "tensor"
            and not spec.optional
            and spec.dtype is not None
            and not spec.dtype.hasobject
            for spec in specs
        )
        self._accepted: set[tuple[tuple[int, ...], ...]] = set()

    def check(self, inputs: Any) -> Feeds:
        if type(inputs) is not dict:
            inputs = self._by_name(inputs)
        # The usual call repeats shapes that have passed, and must cost about a microsecond.
        shapes: tuple[tuple[int, ...], ...] = ()
        for name, dtype in self._dtypes:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype or not array.flags.carray:
                break
            shapes += (array.shape,)
        else:
            if shapes in self._accepted and len(inputs) == len(shapes):
                return inputs  # type: ignore[no-any-return, unused-ignore]
        return self._check_fully(inputs)

    def _by_name(self, inputs: Any) -> Feeds:
        if type(inputs) is not np.ndarray and isinstance(inputs, Mapping):
            return dict(inputs)
        if len(self._dtypes) != 1:
            raise InputError(f"pass a mapping by name, as the model takes {self._expected()}")
        return {self._dtypes[0][0]: inputs}

    def _expected(self) -> str:
        return ", ".join(f"{name!r} ({spec})" for name, spec in self._specs.items()) or "no inputs"

    def _check_fully(self, inputs: Feeds) -> Feeds:
        for name in inputs:
            if name not in self._specs:
                raise InputError(f"unknown input {name!r}: {suggest(str(name), self._specs)}")
        feeds: Feeds = {}
        sizes: dict[str, tuple[int, str]] = {}
        for name, spec in self._specs.items():
            if name not in inputs and not spec.optional:
                raise InputError(f"input {name!r} is missing: the model takes {self._expected()}")
            feeds[name] = _value(spec, inputs.get(name), sizes)
        if self._all_numeric:
            if len(self._accepted) >= _REMEMBERED_SHAPES:
                self._accepted.clear()
            self._accepted.add(tuple(array.shape for array in feeds.values()))
        return feeds
