"""Passing the types that NumPy lacks, which the runtime's own `run` can't convert."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

Run = Callable[[dict[str, Any], Any], list[Any]]
"""From the feeds and the runtime's RunOptions to the outputs."""

# ONNX's number for each, its name in ml_dtypes and its bits.
NARROW_TYPES = {
    "bfloat16": (16, "bfloat16", 16),
    "float8e4m3fn": (17, "float8_e4m3fn", 8),
    "float8e4m3fnuz": (18, "float8_e4m3fnuz", 8),
    "float8e5m2": (19, "float8_e5m2", 8),
    "float8e5m2fnuz": (20, "float8_e5m2fnuz", 8),
    "uint4": (21, "uint4", 4),
    "int4": (22, "int4", 4),
    "float4e2m1": (23, "float4_e2m1fn", 4),
    "float8e8m0": (24, "float8_e8m0fnu", 8),
    "uint2": (25, "uint2", 2),
    "int2": (26, "int2", 2),
}


def _narrow_type(value: Any) -> tuple[int, str, int] | None:
    return NARROW_TYPES.get(value.type.lower().rpartition("(")[2].rstrip(")"))


def _to_value(array: Any, narrow: tuple[int, str, int] | None) -> Any:
    if narrow is None:
        return ort.OrtValue.ortvalue_from_numpy(array)
    number, _, bits = narrow
    data = array.reshape(-1).view(np.uint8)
    if bits < 8:  # NumPy gives each value a byte, and ONNX packs them, lowest bits first.
        rows = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
        data = np.packbits(rows, bitorder="little")
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, number)
    if data.size:
        ctypes.memmove(value.data_ptr(), data.ctypes.data, data.size)
    return value


def _from_value(value: Any, narrow: tuple[int, str, int] | None) -> Any:
    if narrow is None:
        return value.numpy().copy()
    import ml_dtypes  # Only it has these types, and only models that give them need it.

    _, name, bits = narrow
    count = math.prod(value.shape())
    data = np.empty(-(-count * bits // 8), np.uint8)
    if count:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    if bits < 8:
        rows = np.unpackbits(data, count=count * bits, bitorder="little").reshape(count, bits)
        data = np.packbits(rows, axis=1, bitorder="little")
    return data.view(getattr(ml_dtypes, name)).reshape(value.shape())


def runner(session: Any) -> Run:
    """The session's own `run`, unless the model has types that it can't convert."""
    inputs, outputs = session.get_inputs(), session.get_outputs()
    names = [value.name for value in outputs]
    given = {x.name: _narrow_type(x) for x in (*inputs, *session.get_overridable_initializers())}
    wanted = [_narrow_type(value) for value in outputs]
    if not any([*given.values(), *wanted]):
        return functools.partial(session.run, names)
    for value in (*inputs, *outputs):
        plain = value.type.startswith("tensor(") and value.type != "tensor(string)"
        if not plain and (any(wanted) or _narrow_type(value)):
            raise NotImplementedError(
                f"it can't pass {value.name!r}, a {value.type}, together with bfloat16, float8 "
                "or smaller types: cast those inside the model"
            )

    def run(feeds: dict[str, Any], options: Any) -> list[Any]:
        values = {
            name: _to_value(array, given[name]) if given[name] or any(wanted) else array
            for name, array in feeds.items()
        }
        if not any(wanted):
            return list(session.run(names, values, options))
        return list(map(_from_value, session.run_with_ort_values(names, values, options), wanted))

    return run


def has_plain_tensors(session: Any) -> bool:
    """Whether all that goes in and out is an array of numbers, as binding needs."""
    return all(
        value.type.startswith("tensor(") and "string" not in value.type and not _narrow_type(value)
        for value in (*session.get_inputs(), *session.get_outputs())
    )
