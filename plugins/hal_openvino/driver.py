"""Talks to OpenVINO, in whichever process and interpreter has it."""

import contextlib
import functools
import os
import sys
import threading
from pathlib import Path
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Importing it would report the import.

import numpy as np
import openvino as ov

_CORE = ov.Core()
# Its first use makes a C++ static, which deadlocks with the GIL if two threads get there at once.
_ = ov.Tensor(ov.Type.f32, [1]).data
_OWNER = os.getpid()
_LARGE_RUN = 16 << 20
_RUNS_PER_COUNTER = 100
_CRASH_IF_EMPTY = ("DeformableConvolution", "DepthToSpace", "SpaceToDepth")
_MISSHAPEN_IF_EMPTY = ("ConvolutionBackpropData", "GroupConvolutionBackpropData", "Unique")
_READ_IF_EMPTY = {"AvgPool", "Convolution", "Gather", "GridSample", "GroupConvolution", "MaxPool"}
_READ_IF_EMPTY |= {"Interpolate", "ROIAlign", "ReduceMean", "TensorIterator", "TopK"}


def probe() -> dict[str, Any]:
    hardware: dict[str, Any] = {}
    names = {}
    for native in _CORE.available_devices:  # CPU, GPU or GPU.0, GPU.1, and NPU.
        kind = native.lower().partition(".")[0]
        if kind in ("cpu", "gpu", "npu"):
            count = sum(name.startswith(kind) for name in hardware)
            device = "cpu" if kind == "cpu" else f"{kind}:{count}"
            names[device] = _CORE.get_property(native, "FULL_DEVICE_NAME")
            hardware[device] = {
                "native": native,
                "types": _CORE.get_property(native, "OPTIMIZATION_CAPABILITIES"),
                "properties": list(_CORE.get_property(native, "SUPPORTED_PROPERTIES")),
            }
    devices = {"devices": list(hardware), "device_names": names, "hardware": hardware}
    return {"version": ov.__version__, **devices}


class ContextError(Exception):
    """hal raises its own class of this name."""


def check_properties(device: str, properties: dict[str, str]) -> None:
    x = ov.op.Parameter(ov.Type.f32, ov.Shape([1]))
    for entry in ({}, *({name: value} for name, value in properties.items())):
        try:
            _CORE.query_model(ov.Model([x], [x]), device, entry)
        except (RuntimeError, TypeError, ValueError) as error:
            if not entry:  # The device itself fails, and opening a network will say so.
                return
            raise ContextError(f"bad entry {entry!r:.200} in properties: {error}") from None


def _is_empty(port: Any, start: int = 0) -> bool:
    shape = port.get_partial_shape()
    return shape.rank.is_static and 0 in list(shape.get_max_shape())[start:]


def _check_shapes(model: Any, outputs: int, *shapes: tuple[int, ...]) -> list[Any] | None:
    """Refuse the shapes for which its kernels would go out of bounds.

    If the outputs are all empty nothing has to run, and this gives each result's shape and dtype.
    """
    try:
        for parameter, shape in zip(model.get_parameters(), shapes, strict=True):
            parameter.set_partial_shape(ov.PartialShape(shape))
        model.validate_nodes_and_infer_types()  # `reshape` takes ten times as long.
    except RuntimeError as error:
        raise RuntimeError(f"with their shapes, {error}") from None
    if not any(0 in shape for shape in shapes):
        return None
    static = all(port.get_partial_shape().is_static for port in model.outputs)
    idle = static and all(map(_is_empty, model.outputs[:outputs]))
    for node in model.get_ops():
        kind = node.get_type_name()
        if kind in _MISSHAPEN_IF_EMPTY:
            fails = _is_empty(node.input(0), start=1)
        else:
            reads = kind in _READ_IF_EMPTY and not _is_empty(node.output(0))
            fails = not idle and (reads or kind in _CRASH_IF_EMPTY) and _is_empty(node.input(0))
        if fails:
            raise ValueError(f"the {kind} in {node.friendly_name!r} can't take an empty input")
    return [(tuple(x.shape), x.element_type.to_dtype()) for x in model.outputs] if idle else None


def _layers(compiled: Any) -> dict[str, dict[str, str]]:
    """What it made of the model, in the order in which it runs."""
    return {
        layer.friendly_name: {key: value.astype(str) for key, value in layer.rt_info.items()}
        for layer in compiled.get_runtime_model().get_ordered_ops()
    }


class _Profiler:
    """Each run's times, from counters that only give their mean so far in whole microseconds."""

    def __init__(self, compiled: Any) -> None:
        self.runs = 0
        self._totals: dict[str, float] = {}
        self._layers = _layers(compiled)

    def events(self, request: Any) -> list[dict[str, Any]]:
        self.runs += 1
        events = []
        for layer in request.profiling_info:
            if layer.status != layer.EXECUTED:
                continue
            key = layer.node_name
            before = self._totals.get(key, 0.0)
            duration = max(0.0, layer.real_time.total_seconds() * self.runs - before)
            self._totals[key] = before + duration
            fused = self._layers.get(key, {}).get("originalLayersNames", "").split(",")
            names = {"name": key, "op_type": layer.node_type, "nodes": [*fused, key]}
            events.append({**names, "duration": duration})
        return events


def _stamps(cache: dict[str, str]) -> object:
    with contextlib.suppress(OSError):
        return {x: x.stat().st_ctime_ns for each in cache.values() for x in Path(each).iterdir()}
    return object()


class _Compiled:
    """A compiled model, with all that must be let go together with it."""

    def __init__(self, model: Any, device: str, config: Any) -> None:
        self.model = _CORE.compile_model(model, device, config)
        self.idle: list[Any] = []
        self.profiler = _Profiler(self.model) if config["PERF_COUNT"] else None


class Network:
    def __init__(
        self, model: Any, device: str, config: Any, release: bool, outputs: int, cache: Any
    ) -> None:
        self.compiled: Any = _Compiled(model, device, config | cache)
        checked = _stamps(cache)  # hal checks the files only before a network is opened.
        self._compile: Any = lambda: _Compiled(
            model, device, config | (cache if _stamps(cache) == checked else {})
        )
        self._releases = release
        self._busy: dict[Any, bool] = {}  # Each request under way, and whether it is interrupted.
        self._events: list[dict[str, Any]] = []
        check = functools.partial(_check_shapes, model.clone(), outputs)
        self._check_shapes, self._checking = functools.lru_cache(4096)(check), threading.Lock()

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        arrays = list(feeds.values())
        with self._checking:
            empty = self._check_shapes(*(array.shape for array in arrays))
        if empty:
            return [np.zeros(*each) for each in empty]
        results = self._infer(arrays)
        if self._releases:
            self._release(sum(array.nbytes for array in (*arrays, *results)))
        return results

    def _infer(self, arrays: list[Any]) -> list[Any]:
        compiled = self.compiled = self.compiled or self._compile()
        try:
            request = compiled.idle.pop()
        except IndexError:  # A request serves one thread at a time.
            request = compiled.model.create_infer_request()
        # By position, because OpenVINO merges the names of tensors that it finds equal.
        for array, tensor in zip(arrays, request.input_tensors, strict=True):
            tensor.shape = array.shape
            tensor.data[...] = array
        self._busy[request] = False
        try:
            request.infer(share_outputs=True)
            if self._busy[request]:  # A cancelled run can return as usual, with stale outputs.
                raise InterruptedError
        except (RuntimeError, MemoryError):
            self.compiled = None  # It is left with some of its shapes and counters updated.
            if self._busy[request]:
                raise InterruptedError from None
            raise
        finally:
            del self._busy[request]
        results = [tensor.data.copy() for tensor in request.output_tensors]
        if compiled.profiler:
            self._events = compiled.profiler.events(request)
            if compiled.profiler.runs == _RUNS_PER_COUNTER:  # The rounding grows with each run.
                self.compiled = None
        if not self._releases:
            compiled.idle.append(request)
        return results

    def _release(self, used: int) -> None:
        if used > _LARGE_RUN:  # It holds the buffers of inputs and outputs until its own end.
            self.compiled = None
        elif compiled := self.compiled:
            with contextlib.suppress(RuntimeError):  # Another thread is in it, and will do this.
                compiled.model.release_memory()

    def profile(self) -> list[dict[str, Any]]:
        return self._events

    def interrupt(self) -> None:
        for request in list(self._busy):
            self._busy[request] = True
            request.cancel()


def open_network(path: str, verbose: bool, **arguments: Any) -> Network:
    """`release` frees memory after each run, and `outputs` counts those that aren't guards."""
    if os.getpid() != _OWNER:
        raise ChildProcessError("its threads don't survive a fork")
    model = _CORE.read_model(Path(path))
    for operation in model.get_ops():
        if operation.get_type_name() == "TopK" and operation.get_attributes()["sort"] != "none":
            operation.set_attribute("stable", True)  # ONNX wants ties in their first order.
    network = Network(model, **arguments)
    for name, facts in _layers(network.compiled.model).items() if verbose else ():
        if (kind := facts.get("layerType", "")) != "Const":
            print("openvino:", ascii(name), kind, facts.get("primitiveType", ""), file=sys.stderr)
    return network
