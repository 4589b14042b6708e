"""Inputs and outputs as NumPy files."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from hal import files
from hal.errors import InputError
from hal.inputs import dtype_kind
from hal.tensors import Array, TensorSpec

_DAMAGE = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def read_inputs(path: Path, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """An `.npz` with an array for each input or, for a one-input model, any file of one array."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise InputError(f"{path} isn't a NumPy file: write it with numpy.savez")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}") from None
    except (*_DAMAGE, MemoryError) as error:
        raise InputError(f"{path} is damaged, or holds more than plain arrays: {error}") from None
    names = [spec.name for spec in specs]
    if list(arrays) != ["arr_0"] or "arr_0" in names:
        return arrays
    if len(names) != 1:
        raise InputError(
            f"{path} holds one unnamed array, and the model takes {names}: "
            "write an .npz with those names"
        )
    return {names[0]: arrays["arr_0"]}


def flattened(outputs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    """Plain arrays by name. The items of a sequence or a map are named `output/key`."""
    for key, value in outputs.items():
        name = f"{prefix}{key}"
        if isinstance(value, list | dict):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield from flattened(items, f"{name}/")
        elif value is not None:
            array = np.asarray(value)
            if array.dtype.hasobject:
                array = array.astype(str)
            elif array.dtype.isbuiltin == 2:
                # The format has no name for bfloat16 and its like, and these hold them exactly.
                array = array.astype(np.int8 if dtype_kind(array.dtype) == "int" else np.float32)
            yield name, array


def write_arrays(path: Path, outputs: Mapping[str, Any]) -> None:
    # Not numpy.savez, which would take a tensor named "file" for its own argument.
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in flattened(outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
