"""Optimising a network and loading it into the runtime."""

import os
import re
import tempfile
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from .building import parse, replay
from .causes import WHILE_BUILDING, WHILE_LOADING, WHILE_RUNNING, classifying
from .runtime import Record, ann, path_of, shared_runtime

_CACHE_LINE = 64
_pool = {"threads": 1}  # CpuAcc has one for the process, and loading a network can resize it.


def _optimizer_options(backend_options: dict[str, Record], reduce_to_fp16: bool) -> Any:
    options, groups = ann.OptimizerOptions(), []
    for backend, values in backend_options.items():
        groups.append(ann.BackendOptions(ann.BackendId(backend)))
        for name, value in values.items():
            groups[-1].AddOption(ann.BackendOption(name, value))
    options.m_ReduceFp32ToFp16, options.m_ModelOptions = reduce_to_fp16, groups
    return options


def _assignments(optimised: Any) -> list[tuple[str, str, str]]:
    """The name, type and backend of each layer. Only the drawing of the graph has them."""
    with tempfile.TemporaryFile("w+", errors="replace") as drawing:
        optimised.SerializeToDot(path_of(drawing))
        pattern = r"LayerName : ([^\\]*)\\lLayerType : (\w+)\\lBackendID : (\w+)"
        return re.findall(pattern, drawing.read())


def _aligned(array: Any) -> Any:
    """Mali imports only memory that starts on a cache line."""
    if not array.ctypes.data % _CACHE_LINE:
        return array
    room = np.empty(array.nbytes + _CACHE_LINE, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % _CACHE_LINE)
    copy[...] = array
    return copy


def _unload(owner: int, runtime: Any, number: int) -> None:
    if os.getpid() == owner:
        runtime.UnloadNetwork(number)


class LoadedNetwork:
    """A network inside the runtime, which checks nothing."""

    def __init__(
        self,
        folder: Path,
        plan: Record,
        compute: list[str],
        backend_options: dict[str, Record],
        gpu_profiling: bool = False,
        inspect: bool = False,
        in_place: Collection[str] = (),
    ) -> None:
        self._runtime = runtime = shared_runtime("GpuAcc" in compute, gpu_profiling)
        network, inputs, outputs = (replay if "layers" in plan else parse)(folder, plan)
        options = _optimizer_options(backend_options, plan.get("reduce_to_fp16", False))
        options.m_ImportEnabled = imports = "enable_import" in in_place
        options.m_ExportEnabled = exports = "enable_export" in in_place
        self._aligns = bool(in_place) and "GpuAcc" in compute
        sources = (ann.MemorySource_Undefined, ann.MemorySource_Malloc)
        properties = ann.INetworkProperties(False, sources[imports], sources[exports])
        backends = [ann.BackendId(name) for name in compute]
        try:
            with classifying(WHILE_BUILDING):
                spec = runtime.GetDeviceSpec()
                optimised, self.messages = ann.Optimize(network, backends, spec, options)
        except NotImplementedError as error:
            if "assign a backend" in str(error):
                raise NotImplementedError(f"a layer can't run on {' or '.join(compute)}") from None
            raise
        if threads := backend_options.get("CpuAcc", {}).get("NumberOfThreads"):
            _pool["threads"] = threads
        self.layers = _assignments(optimised) if inspect else []
        with classifying(WHILE_LOADING):
            self._number = number = int(runtime.LoadNetwork(optimised, properties)[0])
        self.unload = weakref.finalize(self, _unload, os.getpid(), runtime, number)
        with classifying(WHILE_BUILDING):
            self._inputs = [(at, runtime.GetInputTensorInfo(number, at)) for at in inputs]
        self._outputs = [(at, runtime.GetOutputTensorInfo(number, at)) for at in outputs]
        self._results = plan["outputs"]
        for _, info in self._inputs:
            info.SetConstant(True)
        # Arm NN takes bare pointers, so a buffer of another size would be overrun.
        ports = [*plan["inputs"], *self._results]
        for port, (_, info) in zip(ports, [*self._inputs, *self._outputs], strict=True):
            if info.GetNumBytes() != np.prod(port["shape"]) * np.dtype(port["dtype"]).itemsize:
                raise NotImplementedError(f"it gives {port['name']!r} another size than the model")

    def _open_number(self) -> int:
        if not self.unload.alive:  # Arm NN would crash.
            raise RuntimeError("the network is closed")
        return self._number

    @classifying(WHILE_RUNNING)
    def run(self, arrays: list[Any]) -> list[Any]:
        def bound(tensor: Any, ports: list[Any], buffers: list[Any]) -> list[Any]:
            pairs = zip(ports, buffers, strict=True)
            return [(at, tensor(info, array.data)) for (at, info), array in pairs]

        results = [np.empty(port["shape"], port["dtype"]) for port in self._results]
        if self._aligns:
            arrays, results = list(map(_aligned, arrays)), list(map(_aligned, results))
        self._runtime.EnqueueWorkload(
            self._open_number(),
            bound(ann.ConstTensor, self._inputs, arrays),
            bound(ann.Tensor, self._outputs, results),
        )
        return results

    def profiler(self) -> Any:
        """Don't keep it: it is a bare pointer into the network."""
        return self._runtime.GetProfiler(self._open_number())


def probe_network(backend: str, side: int, dtype: str = "float32", **options: Any) -> LoadedNetwork:
    """A network that multiplies a matrix by itself."""
    matrix = {"name": "matrix", "shape": [1, side, side], "dtype": dtype}
    layers = [
        matrix | {"kind": "Input", "inputs": [], "fields": {}},
        matrix | {"kind": "BatchMatMul", "inputs": [0, 0], "fields": {"TransposeX": False}},
    ]
    ports = {"inputs": [matrix | {"layer": 0}], "outputs": [matrix | {"layer": 1}]}
    plan = {"layers": layers, **ports}
    return LoadedNetwork(
        Path(), plan, [backend], {backend: options} if options else {}, inspect=True
    )


def _stop_threads() -> None:
    """A forked child would wait for ever for threads that it doesn't have."""
    if (threads := _pool["threads"]) > 1:
        probe_network("CpuAcc", 1, NumberOfThreads=1)
        _pool["threads"] = threads


def _restart_threads() -> None:
    if _pool["threads"] > 1:
        probe_network("CpuAcc", 1, NumberOfThreads=_pool["threads"])


os.register_at_fork(before=_stop_threads, after_in_parent=_restart_threads)
