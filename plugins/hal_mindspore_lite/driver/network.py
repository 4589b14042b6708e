"""An open network: its runs, their errors and its memory."""

from __future__ import annotations

import ctypes
import re
from typing import Any

from .child import run_in_child
from .instance import Instance, private_memory
from .models import build, build_in_child, file_size, make_context, require_memory, spec_of
from .runtime import lite

_KEPT_AFTER_A_RUN = 32 << 20
_POOL_SLACK = 64 << 20
_BAD_SHAPES = re.compile(r"infer ?shape", re.IGNORECASE)
# Log, Sqrt, GatherNd and Softmax stop at what a guard would refuse.
_BAD_VALUES = re.compile(r"illegal input!|InitOffset failed|SoftmaxLastAxis failed")


class Network:
    """hal lets one thread in at a time, and gives arrays of the right shape and dtype."""

    def __init__(
        self, path: str, mindir: bool, wiring: dict[str, Any], release: bool, **context: Any
    ) -> None:
        """`wiring` is described in wiring.py. `release` frees memory after each run."""
        self._path, self._mindir, self._releases, self._context = path, mindir, release, context
        self._instances: dict[object, Instance] = {}
        self._unused: Instance | None = self._open()
        self._slack = _POOL_SLACK + 2 * file_size(path)  # A large model is slow to build.
        self._wiring = wiring
        if "inputs" not in wiring:
            self._wiring = self._own_wiring(self._unused.model, **wiring)

    def _open(self) -> Instance:
        try:
            model = build(self._path, self._mindir, make_context(**self._context))
        except RuntimeError as error:
            require_memory(self._path)
            kind = self._context["device"]["kind"]
            if kind != "cpu":
                raise OSError(f"the {kind} failed to take the model: {error}") from None
            raise
        self._memory_at_rest = private_memory()
        return Instance(model)

    def _own_wiring(self, model: Any, names: list[str], added: int) -> dict[str, Any]:
        """For a model that came converted. Its last outputs were `added` for guards."""
        if hasattr(model, "get_outputs"):
            tensors = model.get_outputs()
        else:  # 2.0 has it only on the binding.
            tensors = map(lite.Tensor, model._model.get_outputs())
        inputs, outputs = list(map(spec_of, model.get_inputs())), list(map(spec_of, tensors))
        if any(None in spec["shape"] for spec in inputs):
            for spec in outputs:
                spec["shape"] = None
        named = [{**spec, "name": names[at]} for at, spec in enumerate(inputs)]
        self.info = {"inputs": named, "outputs": outputs[: len(outputs) - added]}
        return {
            "inputs": {spec["name"]: names[at] for at, spec in enumerate(inputs)},
            "outputs": [spec["name"] for spec in outputs],
            "batch_axes": [(spec["name"], 0) for spec in named if spec["shape"][:1] == [None]],
        }

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        for name, array in feeds.items():
            if not array.size:
                raise NotImplementedError(f"input {name!r} is empty, and it has no empty tensors")
        arrays = {name: feeds[given] for name, given in self._wiring["inputs"].items()}
        instance = self._instance_for(feeds, arrays)
        try:
            views = instance.compute(arrays)
        except Exception as error:
            del instance
            self.close()  # A failure leaves it half resized, so the next run starts afresh.
            if isinstance(error, RuntimeError):
                raise self._classified(error, arrays) from None
            raise
        results = [views[name].copy() for name in self._wiring["outputs"]]
        del instance, views
        if self._releases:
            self._free_memory(sum(array.nbytes for array in results))
        return results

    def _instance_for(self, feeds: dict[str, Any], arrays: dict[str, Any]) -> Instance:
        """A convolution that has once used fewer threads, for a small image, computes only part
        of any later batch that the threads divide evenly. So those get an instance of their own."""
        threads, axes = self._context["threads"], self._wiring.get("batch_axes", ())
        key: object = None
        if threads > 1 and axes is None:
            key = tuple(array.shape for array in feeds.values())
        elif threads > 1:
            key = tuple(feeds[name].shape[axis] % threads == 0 for name, axis in axes)
        instance = self._instances.pop(key, None)
        if instance and instance.is_bloated_for(arrays, self._slack):
            instance = None
            ctypes.CDLL(None).malloc_trim(0)  # Or the new pool's growth wouldn't show.
        if instance is None:
            if len(self._instances) > 1:
                del self._instances[next(iter(self._instances))]
            instance, self._unused = self._unused or self._open(), None
        self._instances[key] = instance
        return instance

    def _classified(self, error: RuntimeError, arrays: dict[str, Any]) -> Exception:
        """All failures raise the same words. The log of a child that tries tells them apart."""
        device = self._context["device"]

        def work() -> None:
            Instance(build_in_child(self._path, device, self._mindir)).compute(arrays)

        failure = run_in_child(work) if device["kind"] == "cpu" else None
        if not failure:
            return error
        if not failure.is_environment_fault and _BAD_VALUES.search(failure.log):
            return ValueError(
                "a node got an index out of range, or a number for which its result is NaN or "
                "infinite"
            )
        if failure.is_environment_fault or not _BAD_SHAPES.search(failure.log):
            return RuntimeError(f"the runtime {failure}")
        sizes = [list(array.shape) for array in arrays.values()]
        return ValueError(f"inputs of the shapes {sizes} don't fit, or make an empty tensor")

    def _free_memory(self, in_results: int) -> None:
        """Its pool only grows, and goes back to the system only with the model."""
        if private_memory() - in_results > self._memory_at_rest + _KEPT_AFTER_A_RUN:
            self.close()

    def close(self) -> None:
        self._instances, self._unused = {}, None
