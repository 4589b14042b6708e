"""Checking a caller's inputs against the model, once for every backend."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from hal.errors import InputError, suggest
from hal.model import Description
from hal.tensors import Array, Feeds, TensorSpec, cast_exactly, dtype_kind

_REMEMBERED_SHAPES = 1024
_NEAR = 0.75


class RelaxedFeeds(dict[str, Any]):
    """Inputs that only a copy of the model with other declarations can take."""

    specs: tuple[TensorSpec, ...]
    """The inputs of that copy."""
    doubt: str
    """How they contradict the model's own declarations, for the error if it can't run them."""


def _wrong(spec: TensorSpec, came: str, hint: str = "") -> InputError:
    return InputError(f"input {spec.name!r} got {came}, expected {spec}{hint and ': '}{hint}")


def _shown(array: Array) -> str:
    return f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"


def _is_literal(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return type(value) in (bool, int, float)


def _fits_kind(array: Array, kind: str) -> bool:
    if kind == "bool":
        return bool(((array == 0) | (array == 1)).all())
    whole = array.dtype.kind != "f" or bool((np.isfinite(array) & (array == array.round())).all())
    return not array.size or kind == "float" or (kind == "int" and whole)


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
        for index, item in enumerate(strings.flat):
            if isinstance(item, bytes):
                with contextlib.suppress(UnicodeDecodeError):
                    item = strings.flat[index] = item.decode()
            if not isinstance(item, str):
                raise _wrong(spec, _shown(array), "every item must be a str, or bytes in UTF-8")
        return strings
    if array.dtype == dtype:
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    came, expected = dtype_kind(array.dtype), dtype_kind(dtype)
    # Python's own numbers have no dtype, so they suit any input that can hold their values.
    numeric = array.dtype.kind in "biuf"
    if came != expected and not (numeric and _is_literal(value) and _fits_kind(array, expected)):
        hint = ""
        if (came, expected) == ("int", "float"):
            hint = f"scale it as the model expects, then use .astype('{dtype}')"
        elif came == "float" and spec.quantisation:
            hint = "quantise it, as round(x / {:.9g}) + {}, clipped".format(*spec.quantisation)
        raise _wrong(spec, _shown(array), hint)
    if expected == "bool":
        return array.astype(dtype)
    return cast_exactly(array, dtype, spec.name, f"got {_shown(array)}, expected {spec}")


def _check_shape(spec: TensorSpec, array: Array, relaxed: bool) -> None:
    # ONNX Runtime takes any rank for a scalar, and some exporters declare an unknown rank so.
    if spec.shape is None or (relaxed and not spec.shape):
        return
    if array.ndim != len(spec.shape):
        hint = "is the batch axis missing?" if 0 < array.ndim == len(spec.shape) - 1 else ""
        raise _wrong(spec, _shown(array), hint or f"the rank must be {len(spec.shape)}")
    for axis, (size, expected) in enumerate(zip(array.shape, spec.shape, strict=True)):
        if isinstance(expected, int) and size != expected:
            raise _wrong(spec, _shown(array), f"axis {axis} must be {expected}")


def _value(spec: TensorSpec, value: Any, relaxed: bool) -> Any:
    if value is None and spec.optional:
        return None
    if spec.kind == "tensor":
        array = _tensor(spec, value)
        _check_shape(spec, array, relaxed)
        return array
    if spec.kind == "map" and isinstance(value, Mapping):
        return dict(value)
    if spec.kind == "sequence" and isinstance(value, list | tuple):
        return [item if isinstance(item, dict) else _tensor(spec, item) for item in value]
    raise _wrong(spec, f"a {type(value).__name__}")


def _loosened(specs: Sequence[TensorSpec], feeds: Feeds) -> tuple[list[TensorSpec], str]:
    """The specs without the ranks and dimension names that these inputs contradict, and how."""
    sizes: dict[str, tuple[int, str]] = {}
    ranks: dict[str, int] = {}
    clashing, doubts = set(), []
    for spec in specs:
        if not isinstance(array := feeds[spec.name], np.ndarray) or spec.shape is None:
            continue
        if array.ndim != len(spec.shape):
            ranks[spec.name] = array.ndim
            doubts.append(_wrong(spec, _shown(array), "the rank is 0"))
        for size, name in zip(array.shape, spec.shape, strict=False):
            if (
                isinstance(name, str)
                and (first := sizes.setdefault(name, (size, spec.name)))[0] != size
            ):
                clashing.add(name)
                hint = f"{name!r} is {first[0]} in input {first[1]!r}"
                doubts.append(_wrong(spec, _shown(array), hint))
    if not doubts:
        return list(specs), ""

    def loosened(spec: TensorSpec) -> TensorSpec:
        shape = spec.shape and tuple(None if size in clashing else size for size in spec.shape)
        if spec.name in ranks:
            shape = (None,) * ranks[spec.name]
        return dataclasses.replace(spec, shape=shape)

    return list(map(loosened, specs)), str(doubts[0])


def select_inputs(
    arrays: Feeds, specs: Sequence[TensorSpec], overridable: Sequence[TensorSpec] = ()
) -> tuple[Feeds, str]:
    """The inputs among a file's arrays, where that is unambiguous, and a sentence if any changed.

    Otherwise the arrays come back as they are, for `InputChecker` to say what is wrong.
    """
    known = {spec.name for spec in (*specs, *overridable)}
    extra = [name for name in arrays if name not in known]
    if not extra:
        return arrays, ""
    if len(arrays) == len(specs) == 1:
        note = f"Taking the only array, {extra[0]!r}, for the input {specs[0].name!r}"
        return {specs[0].name: arrays[extra[0]]}, note
    if any(spec.name not in arrays and not spec.optional for spec in specs):
        return arrays, ""
    import difflib

    # A misspelt name must not leave an input at its default.
    absent = list(known - arrays.keys())
    if any(difflib.get_close_matches(name, absent, 1, _NEAR) for name in extra):
        return arrays, ""
    note = f"Ignoring {', '.join(map(repr, extra))}: the model has no such input"
    return {name: value for name, value in arrays.items() if name in known}, note


class InputChecker:
    """Turns what the caller gave into native, C-ordered arrays of the model's own dtypes."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        overridable: Sequence[TensorSpec] = (),
        relaxed: bool = True,
    ) -> None:
        """`relaxed` lets ranks of 0 and dimension names be contradicted, by `RelaxedFeeds`."""
        self._relaxed = relaxed
        self._specs = {spec.name: spec for spec in specs}
        self._overridable = {spec.name: spec for spec in overridable}
        self._dtypes = [(spec.name, spec.dtype) for spec in specs]
        self._all_numeric = all(
            spec.kind == "tensor"
            and not spec.optional
            and spec.dtype is not None
            and not spec.dtype.hasobject
            for spec in specs
        )
        self._accepted: set[tuple[tuple[int, ...], ...]] = set()

    @classmethod
    def for_model(cls, model: Description) -> Self:
        """Only ONNX Runtime's formats, which have `declared`, can be relaxed."""
        return cls(model.inputs, model.overridable, relaxed=bool(model.declared))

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
        specs = self._specs
        if extra := [name for name in inputs if name not in specs]:
            for name in extra:
                if name not in self._overridable:
                    hint = suggest(str(name), [*specs, *self._overridable])
                    raise InputError(f"unknown input {name!r}: {hint}")
            specs = specs | {name: self._overridable[name] for name in sorted(extra)}
        feeds: Feeds = {}
        for name, spec in specs.items():
            if name not in inputs and not spec.optional:
                raise InputError(f"input {name!r} is missing: the model takes {self._expected()}")
            feeds[name] = _value(spec, inputs.get(name), self._relaxed)
        loosened, doubt = _loosened(list(specs.values()), feeds)
        if doubt and not self._relaxed:
            raise InputError(doubt)
        if extra or doubt:
            relaxed = RelaxedFeeds(feeds)
            relaxed.specs, relaxed.doubt = tuple(loosened), doubt
            return relaxed
        if self._all_numeric:
            if len(self._accepted) >= _REMEMBERED_SHAPES:
                self._accepted.clear()
            self._accepted.add(tuple(array.shape for array in feeds.values()))
        return feeds
