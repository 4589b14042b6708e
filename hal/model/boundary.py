"""Between the model's own inputs and outputs and those of a network converted from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hal.errors import InputError, MismatchError
from hal.tensors import Array, Feeds, TensorSpec, cast_exactly


def save_boundary(
    folder: Path,
    network_inputs: Sequence[TensorSpec],
    network_outputs: Sequence[str],
    outputs: Sequence[TensorSpec],
    constants: Mapping[str, Array],
) -> dict[str, Any]:
    """The record that `Boundary` reads. `outputs` are the model's, as far as they are known."""
    texts = {name: array for name, array in constants.items() if array.dtype.kind in "OSU"}
    numbers = {name: array for name, array in constants.items() if name not in texts}
    if numbers:  # As bytes, since the format has no bfloat16 or float8.
        raw = (np.frombuffer(array.tobytes(), np.uint8) for array in numbers.values())
        np.savez(folder / "constant-outputs.npz", *raw)
    return {
        "network_inputs": [spec.to_json() for spec in network_inputs],
        "network_outputs": list(network_outputs),
        "outputs": [spec.to_json() for spec in outputs],
        "constants": [TensorSpec(n, x.dtype, x.shape).to_json() for n, x in numbers.items()],
        "texts": {name: [x.shape, list(map(_text, x.flat))] for name, x in texts.items()},
    }


def _text(item: str | bytes) -> str:
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item


class Boundary:
    """Narrows inputs, and gives outputs the model's dtypes and shapes."""

    def __init__(self, record: Mapping[str, Any], folder: Path, backend: str) -> None:
        self._backend = backend
        self._inputs = [TensorSpec.from_json(spec) for spec in record["network_inputs"]]
        self._network_outputs = record["network_outputs"]
        specs = map(TensorSpec.from_json, record["outputs"])
        self._outputs = [(spec, spec.static_shape) for spec in specs]
        self._constants: dict[str, Array] = {
            name: np.array(items, object).reshape(shape)
            for name, (shape, items) in record["texts"].items()
        }
        if record["constants"]:
            with np.load(folder / "constant-outputs.npz") as saved:
                for fields, raw in zip(record["constants"], saved.values(), strict=True):
                    spec = TensorSpec.from_json(fields)
                    self._constants[spec.name] = raw.view(spec.dtype).reshape(spec.shape)

    def inward(self, feeds: Feeds) -> Feeds:
        narrowed = {}
        for spec in self._inputs:
            array = feeds[spec.name]
            if spec.dtype is not None and array.dtype != spec.dtype:
                why = f"as {self._backend} takes it"
                try:
                    array = cast_exactly(array, spec.dtype, spec.name, why)
                except InputError as error:
                    error.declined = True
                    raise
            narrowed[spec.name] = array
        return narrowed

    def outward(self, results: Sequence[Array]) -> list[Array]:
        by_name = dict(zip(self._network_outputs, results, strict=True))
        by_name |= {name: array.copy() for name, array in self._constants.items()}
        return [self._restored(by_name[spec.name], spec, shape) for spec, shape in self._outputs]

    def _restored(self, array: Array, spec: TensorSpec, shape: tuple[int, ...] | None) -> Array:
        if shape is not None and array.shape != shape:
            # Runtimes add or drop axes of one, most often for a scalar. Nothing else is harmless.
            if array.squeeze().shape != tuple(size for size in shape if size != 1):
                raise MismatchError(
                    f"{self._backend} gave output {spec.name!r} the shape {list(array.shape)}, "
                    f"and the model says {spec}"
                )
            array = array.reshape(shape)
        return array if spec.dtype is None else array.astype(spec.dtype, copy=False)
