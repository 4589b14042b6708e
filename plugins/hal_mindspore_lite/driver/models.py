"""Building and running one of the runtime's models."""

from __future__ import annotations

import json
import os
import tempfile
from typing import Any

import numpy as np

from .runtime import lite

_WORKING_MEMORY = 256 << 20


def make_context(device: dict[str, Any], threads: int, cores: list[int]) -> Any:
    context, kind = lite.Context(), device["kind"]
    context.cpu.precision_mode = "enforce_fp32"
    context.cpu.thread_num = threads
    # Only by core list: the runtime's bind modes leave the inherited mask.
    context.cpu.thread_affinity_mode = 0
    context.cpu.thread_affinity_core_list = cores
    target = "ascend" if kind == "npu" else kind
    context.target = [target]
    for name, value in device["settings"].items():
        setattr(getattr(context, target), name, value)
    if kind == "gpu":  # TensorRT would round to TF32, and the runtime has no switch for that.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    return context


def _ranges(path: str) -> list[tuple[str, int, int]]:
    """The file, offset and length of each part of a model. One that shares weights has several."""
    if not path.endswith(".ranges"):
        return [(path, 0, os.path.getsize(path))]
    with open(path) as file:
        listed = json.load(file)
    return [(os.path.join(os.path.dirname(path), name), at, size) for name, at, size in listed]


def _build_joined(listing: str, context: Any, parent: str | None) -> Any:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        target = os.path.join(folder, "model.ms")
        with open(target, "wb") as whole:
            for path, offset, size in _ranges(listing):
                with open(path, "rb") as part:
                    part.seek(offset)
                    whole.write(part.read(size))
        return build(target, False, context)


def file_size(path: str) -> int:
    return sum(size for _, _, size in _ranges(path))


def build(path: str, mindir: bool, context: Any) -> Any:
    # It takes only a whole file, with a name in UTF-8.
    if path.endswith(".ranges"):
        try:  # In its cache entry, so that what a killed worker leaves is removed with that.
            return _build_joined(path, context, os.path.dirname(path))
        except OSError:  # The cache is read-only or full.
            return _build_joined(path, context, None)
    if any("\ud800" <= character <= "\udfff" for character in path):
        with tempfile.TemporaryDirectory() as folder:
            link = os.path.join(folder, "model.mindir" if mindir else "model.ms")
            os.symlink(os.path.abspath(path), link)
            return build(link, mindir, context)
    model, mask = lite.Model(), os.sched_getaffinity(0)
    try:
        kind = lite.ModelType.MINDIR if mindir else lite.ModelType.MINDIR_LITE
        model.build_from_file(path, kind, context)
    finally:
        os.sched_setaffinity(0, mask)  # It pins its caller too.
    return model


def build_in_child(path: str, device: dict[str, Any], mindir: bool = False) -> Any:
    """For a forked child. Idle thread pools are reused by their settings, and inherited ones have
    no threads. No served network lists more cores than threads, so this gets a pool of its own."""
    allowed = sorted(os.sched_getaffinity(0))
    context = make_context(device, 1, [allowed[os.getpid() % len(allowed)]] * 2)
    return build(path, mindir or path.endswith(".mindir"), context)


def spec_of(tensor: Any) -> dict[str, Any]:
    shape = [size if size >= 0 else None for size in tensor.shape]
    return {"name": tensor.name, "dtype": tensor.dtype.name.lower(), "shape": shape}


def predict(model: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    inputs = model.get_inputs()  # Anew, as a tensor that was given data no longer follows resizes.
    for tensor in inputs:
        tensor.set_data_from_numpy(np.ascontiguousarray(arrays[tensor.name]))  # It ignores strides.
    return {tensor.name: tensor.get_data_to_numpy() for tensor in model.predict(inputs)}


def require_memory(model: str) -> None:
    """The runtime seldom says that an allocation failed, so try one of the size that it needs."""
    try:
        np.empty(4 * file_size(model) + _WORKING_MEMORY, np.uint8)
    except MemoryError:
        raise MemoryError("there isn't enough memory for this model") from None
