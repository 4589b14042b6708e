"""Talks to Arm NN, in whichever process and interpreter has pyarmnn."""

import contextlib
import ctypes
import faulthandler
import functools
import io
import json
import os
import platform
import re
import resource
import signal
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_OLDEST_ABI = 33  # Arm NN 23.08
_AT_HWCAP, _HWCAP_ASIMDHP = 16, 1 << 10
_GPU_PROBE_SECONDS = 120
_RUNS_PER_PROFILER = 32
# How the TensorFlow Lite parser puts an operator's number in a layer's name. `_replay` does too.
_NODE_NUMBER = re.compile(r":0:(\d+)")

# It announces its deprecation, and each parser that it lacks, on being imported.
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    import pyarmnn

    if int(pyarmnn.GetMajorVersion()) < _OLDEST_ABI:
        raise ImportError(
            f"pyarmnn {pyarmnn.GetVersion()} is too old: "
            f"hal needs Arm NN 23.08 (pyarmnn {_OLDEST_ABI}) or later"
        )
    # The package itself leaves out newer layers, and its tensors make arrays read-only.
    from pyarmnn._generated import pyarmnn as ann

_TYPES = {"float32": "Float32", "float16": "Float16", "int32": "Signed32"}
Record = dict[str, Any]
_pool = {"threads": 1}  # CpuAcc has one for the process, and loading a network can resize it.


@functools.cache
def _runtime(gpu: bool, gpu_profiling: bool) -> Any:
    options = ann.CreationOptions()
    options.m_EnableGpuProfiling = gpu_profiling
    with contextlib.ExitStack() as stack:
        if libraries := _backend_libraries():
            # It loads all that a folder holds, and GpuAcc can crash where there is no GPU.
            options.m_DynamicBackendsPath = stack.enter_context(tempfile.TemporaryDirectory())
            for library in libraries:
                if gpu or "GpuAcc" not in library.name:
                    Path(options.m_DynamicBackendsPath, library.name).symlink_to(library)
        runtime = ann.IRuntime(options)
    runtime.thisown = False  # Never destroyed: that would unregister the backends for everyone.
    return runtime


def _backend_libraries() -> list[Path]:
    """Debian keeps each backend in a library of its own, in /usr/lib/<triplet>/armnn<ABI>."""
    pattern = f"{platform.machine()}-*/armnn{pyarmnn.GetMajorVersion()}/*.so"
    return list(Path(pyarmnn.__file__).absolute().parent.parent.parent.parent.glob(pattern))


def _backends(gpu: bool) -> set[str]:
    return {str(name) for name in _runtime(gpu, False).GetDeviceSpec().GetSupportedBackends()}


def _shape(sizes: Sequence[int]) -> Any:
    return ann.TensorShape(tuple(sizes))


def _info(layer: Record, constant: bool = False) -> Any:
    kind = getattr(ann, f"DataType_{_TYPES[layer['dtype']]}")
    return ann.TensorInfo(_shape(layer["shape"]), kind, 0.0, 0, constant)


_FIELD_TYPES: dict[str, Callable[[Any], Any]] = {
    "TargetShape": _shape,
    "InputShape": _shape,
    "DimMappings": lambda axes: ann.PermutationVector(tuple(axes)),
    "PadList": lambda pairs: [tuple(pair) for pair in pairs],
}


def _descriptor(kind: str, fields: Record) -> Any:
    if kind == "Concat":
        shapes = [_shape(shape) for shape in fields["Shapes"]]
        return ann.CreateDescriptorForConcatenation(shapes, fields["Axis"])
    descriptor = getattr(ann, f"{kind}Descriptor")()
    for name, value in fields.items():
        if isinstance(value, str):
            value = getattr(ann, value)
        elif name in _FIELD_TYPES:
            value = _FIELD_TYPES[name](value)
        setattr(descriptor, f"m_{name}", value)
    return descriptor


def _replay(folder: Path, plan: Record) -> tuple[Any, list[int], list[int]]:
    """Build the listed layers. Gives the network and the bindings of its inputs and outputs."""
    network, layers = ann.INetwork(), plan["layers"]
    weights: Any = np.memmap(folder / "weights.bin", mode="r") if plan["weight_bytes"] else None
    slots: list[Any] = []

    def tensor(layer: Record) -> Any:
        return ann.ConstTensor(_info(layer, True), weights.data[layer["offset"] :])

    for number, layer in enumerate(layers):
        kind, sources = layer["kind"], layer["inputs"]
        arguments = [_descriptor(kind, layer["fields"])] if layer["fields"] else []
        if kind == "Input":
            arguments = [number]
        elif kind == "Constant":
            arguments = [tensor(layer)]
        elif kind == "TransposeConvolution2d":  # Its weights are an argument, not an input.
            sources, arguments = sources[:1], [*arguments, tensor(layers[sources[1]]), None]
        name = f"{kind}:0:{layer['node']}" if "node" in layer else kind
        added = getattr(network, f"Add{kind}Layer")(*arguments, name)
        for position, source in enumerate(sources):
            slots[source].Connect(added.GetInputSlot(position))
        slots.append(added.GetOutputSlot(0))
        slots[-1].SetTensorInfo(_info(layer, kind == "Constant"))
    results = [*plan["outputs"], *plan["guards"]]
    for binding, result in enumerate(results):
        slots[result["layer"]].Connect(network.AddOutputLayer(binding).GetInputSlot(0))
    return network, [port["layer"] for port in plan["inputs"]], list(range(len(results)))


def _parse(folder: Path, plan: Record) -> tuple[Any, list[int], list[int]]:
    with open(folder / "model.tflite", "rb") as file:
        try:
            network = pyarmnn.ITfLiteParser().CreateNetworkFromBinaryFile(_path_of(file))
        except RuntimeError as error:
            if re.search("not supported|unsupported|n't support", str(error), re.I):
                raise NotImplementedError(error) from None
            raise
    # Asking the parser would take a name, which tensors needn't have and may share.
    inputs, outputs = (
        [port["tensor"] << 8 for port in ports]
        for ports in (plan["inputs"], [*plan["outputs"], *plan["guards"]])
    )
    return network, inputs, outputs


def _path_of(file: Any) -> str:
    """pyarmnn takes only UTF-8 paths."""
    return f"/dev/fd/{file.fileno()}"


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
        optimised.SerializeToDot(_path_of(drawing))
        pattern = r"LayerName : ([^\\]*)\\lLayerType : (\w+)\\lBackendID : (\w+)"
        return re.findall(pattern, drawing.read())


def _unload(owner: int, runtime: Any, number: int) -> None:
    if os.getpid() == owner:
        runtime.UnloadNetwork(number)


class Loaded:
    """A network inside the runtime, which checks nothing."""

    def __init__(
        self,
        folder: Path,
        plan: Record,
        compute: list[str],
        backend_options: dict[str, Record],
        gpu_profiling: bool = False,
        inspect: bool = False,
    ) -> None:
        self._runtime = runtime = _runtime("GpuAcc" in compute, gpu_profiling)
        network, inputs, outputs = (_replay if "layers" in plan else _parse)(folder, plan)
        options = _optimizer_options(backend_options, plan.get("reduce_to_fp16", False))
        backends = [ann.BackendId(name) for name in compute]
        try:
            optimised, self.messages = ann.Optimize(
                network, backends, runtime.GetDeviceSpec(), options
            )
        except RuntimeError as error:
            if "assign a backend" in str(error):
                raise NotImplementedError(f"a layer can't run on {' or '.join(compute)}") from None
            raise
        if threads := backend_options.get("CpuAcc", {}).get("NumberOfThreads"):
            _pool["threads"] = threads
        self.layers = _assignments(optimised) if inspect else []
        self._number = number = int(runtime.LoadNetwork(optimised)[0])
        self.unload = weakref.finalize(self, _unload, os.getpid(), runtime, number)
        self._inputs = [(at, runtime.GetInputTensorInfo(number, at)) for at in inputs]
        self._outputs = [(at, runtime.GetOutputTensorInfo(number, at)) for at in outputs]
        self._results = [*plan["outputs"], *plan["guards"]]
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

    def run(self, arrays: list[Any]) -> list[Any]:
        """Gives the outputs and then the guards."""

        def bound(tensor: Any, ports: list[Any], buffers: list[Any]) -> list[Any]:
            pairs = zip(ports, buffers, strict=True)
            return [(at, tensor(info, array.data)) for (at, info), array in pairs]

        results = [np.empty(port["shape"], port["dtype"]) for port in self._results]
        self._runtime.EnqueueWorkload(
            self._open_number(),
            bound(ann.ConstTensor, self._inputs, arrays),
            bound(ann.Tensor, self._outputs, results),
        )
        return results

    def profiler(self) -> Any:
        """Don't keep it: it is a bare pointer into the network."""
        return self._runtime.GetProfiler(self._open_number())


def _squaring(backend: str, side: int, dtype: str = "float32", **options: Any) -> Loaded:
    """A network that multiplies a matrix by itself."""
    matrix = {"name": "matrix", "shape": [1, side, side], "dtype": dtype}
    layers = [
        matrix | {"kind": "Input", "inputs": [], "fields": {}},
        matrix | {"kind": "BatchMatMul", "inputs": [0, 0], "fields": {"TransposeX": False}},
    ]
    ports = {"inputs": [matrix | {"layer": 0}], "outputs": [matrix | {"layer": 1}], "guards": []}
    plan = {"layers": layers, "weight_bytes": 0, **ports}
    return Loaded(Path(), plan, [backend], {backend: options} if options else {}, inspect=True)


def _stop_threads() -> None:
    """A forked child would wait for ever for threads that it doesn't have."""
    if (threads := _pool["threads"]) > 1:
        _squaring("CpuAcc", 1, NumberOfThreads=1)
        _pool["threads"] = threads


def _restart_threads() -> None:
    if _pool["threads"] > 1:
        _squaring("CpuAcc", 1, NumberOfThreads=_pool["threads"])


os.register_at_fork(before=_stop_threads, after_in_parent=_restart_threads)


def _has_fp16_kernels(backend: str) -> bool:
    """Without them, Arm NN converts to fp32 and back around each layer."""
    try:
        layers = _squaring(backend, 4, "float16").layers
    except NotImplementedError:
        return False
    return not any(kind.startswith("Convert") for _, kind, _ in layers)


def _has_fp32_shortcuts() -> bool:
    """That takes bf16 instructions, and a build of the Compute Library that uses them."""
    x = np.sin(np.arange(64 * 64, dtype=np.float32))
    exact, fast = (
        _squaring("CpuAcc", 64, FastMathEnabled=on, NumberOfThreads=1).run([x])
        for on in (False, True)
    )
    return not np.array_equal(exact, fast)


def _try_gpu() -> Record:
    if "GpuAcc" not in _backends(gpu=True):
        return {"no_gpu": "GpuAcc found no OpenCL driver with a GPU"}
    (square,) = _squaring("GpuAcc", 4).run([np.ones(16, np.float32)])
    if (square != 4).any():
        return {"no_gpu": "GpuAcc got a small product wrong"}
    return {"gpu_fp16_kernels": _has_fp16_kernels("GpuAcc")}


def _probe_gpu() -> Record:
    """In a process of its own, since GpuAcc can crash or hang on an OpenCL driver."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_GPU_PROBE_SECONDS)
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os.write(writer, json.dumps(_try_gpu()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    with contextlib.suppress(ChildProcessError):  # The application may reap children itself.
        os.waitpid(child, 0)
    return json.loads(answer) if answer else {"no_gpu": "GpuAcc failed on this OpenCL driver"}


def probe() -> Record:
    libraries = [library.name for library in _backend_libraries()]
    absent = libraries and not any("GpuAcc" in name for name in libraries)
    # First, because a child has none of the threads that CpuAcc starts.
    gpu = {"no_gpu": "GpuAcc isn't installed, and exists only for Arm"} if absent else _probe_gpu()
    compute = [name for name in ("CpuAcc", "CpuRef") if name in _backends(gpu=False)]
    if not compute:
        raise ImportError("Arm NN has neither of its CPU backends, CpuAcc and CpuRef")
    accelerated, has_gpu = "CpuAcc" in compute, "no_gpu" not in gpu
    arm = platform.machine() == "aarch64"
    return gpu | {
        "version": pyarmnn.GetVersion(),
        "devices": ["cpu", "gpu"] if has_gpu else ["cpu"],
        "compute": ["GpuAcc", *compute] if has_gpu else compute,
        "fp16_instructions": arm and bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDHP),
        "fp16_kernels": accelerated and _has_fp16_kernels("CpuAcc"),
        "fp32_shortcuts": accelerated and _has_fp32_shortcuts(),
    }


def _wall_times(profiler: Any) -> Iterator[tuple[str, float, float]]:
    """The label, start and duration of the last run's events, in microseconds."""
    table = profiler.event_log().partition("Event Stats")[0]
    last_run = table[table.rindex("EnqueueWorkload") :]
    # Its columns run together once the machine has been up for some days.
    for label, duration, start in re.findall(r"(\S+) +(\d+\.\d{6}) *(\d+\.\d{6})", last_run):
        yield label, float(start), float(duration)


def _kernel_times(profiler: Any) -> Iterator[tuple[str, float, float]]:
    """The same from the GPU's own clock, which only the much slower JSON report has."""

    def children(event: Record, prefix: str) -> list[Any]:
        return [child for label, child in event.items() if label.startswith(prefix)]

    def last(event: Record, prefix: str) -> float:
        return float(sum(measured["raw"][-1] for measured in children(event, prefix)))

    (run,) = children(json.loads(profiler.as_json())["ArmNN"], "inference_measurements")
    for label, event in [("", run), *children(run, "Execute")[0].items()]:
        if isinstance(event, dict) and event["type"] == "Event":
            duration = last(event, "OpenClKernelTimer") or last(event, "Wall clock time_")
            yield label, last(event, "Wall clock time (Start)"), duration


@functools.cache
def _idler(backend: str) -> Loaded:
    return _squaring(backend, 1)


def _give_memory_back(backend: str) -> None:
    """Arm NN frees a network's working memory when the thread goes on to run another."""
    _idler(backend).run([np.ones(1, np.float32)])
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def _kernel_cache(path: str, save: bool) -> Iterator[Record]:
    """GpuAcc's options for its file of compiled kernels, which is replaced only when whole."""
    if not save:
        with open(path, "rb") as file:
            yield {"CachedNetworkFilePath": _path_of(file)}
        return
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        with open(Path(folder, "network"), "wb") as unfinished:
            yield {"CachedNetworkFilePath": _path_of(unfinished), "SaveCachedNetwork": True}
        os.replace(unfinished.name, path)


def _problem(values: Any, port: Record) -> tuple[Any, str] | None:
    """A value that one of the port's checks doesn't allow, and why. None allows NaN."""
    for check in port.get("checks", ()):
        low, high = check["range"]
        checked = values[..., check["column"]] if "column" in check else values
        for value in (checked.min(), checked.max()):
            if not low <= value.item() <= high:
                return value, check["problem"]
    return None


def _taken(array: Any, port: Record) -> Any:
    if list(array.shape) != port["shape"]:
        raise ValueError(f"{port['name']!r} must be {port['shape']}, not {list(array.shape)}")
    if found := _problem(array, port):
        raise ValueError(f"input {port['name']!r} holds {found[0]}, and {found[1]}")
    return np.require(array, port["dtype"], ["C_CONTIGUOUS", "ALIGNED"])


class Network:
    def __init__(self, folder: Path, settings: Record) -> None:
        self._folder, self._settings = folder, settings
        self._plan = json.loads((folder / "plan.json").read_text())
        self._profiled_runs = 0
        self._loaded = self._load()
        for message in self._loaded.messages:
            self._log(message)
        used: dict[str, set[str]] = {}
        for name, kind, backend in self._loaded.layers:
            nodes = [node for node, _ in self._nodes(name)]
            self._log(f"{kind} runs on {backend}" + "".join(f", for {node!a}" for node in nodes))
            for node in nodes if not kind.startswith(("Mem", "Convert")) else ():
                used.setdefault(node, set()).add(backend)
        self.info = {"backends": {node: sorted(backends) for node, backends in used.items()}}

    def _load(self) -> Loaded:
        settings = self._settings
        options = {name: dict(values) for name, values in settings["backend_options"].items()}
        with contextlib.ExitStack() as stack:
            if cached := settings["cached_network"]:
                options["GpuAcc"] |= stack.enter_context(_kernel_cache(**cached))
            compute, inspect = settings["compute"], settings["verbose"]
            inspect = inspect or len(compute) > 1
            return Loaded(
                self._folder, self._plan, compute, options, settings["gpu_profiling"], inspect
            )

    def _nodes(self, label: str) -> list[list[str]]:
        """The name and type of the model's nodes that a layer was made from, the main one last."""
        return [self._plan["nodes"][int(number)] for number in _NODE_NUMBER.findall(label)]

    def _log(self, message: str) -> None:
        if self._settings["verbose"]:
            print(f"Arm NN: {message}", file=sys.stderr)

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        arrays = [_taken(feeds[port["name"]], port) for port in self._plan["inputs"]]
        if self._settings["profiling"]:
            self._start_profiling(arrays)
        started = time.perf_counter()
        try:
            results = self._loaded.run(arrays)
        finally:
            if self._settings["give_memory_back"]:
                _give_memory_back(self._settings["compute"][-1])
        self._log(f"the run took {(time.perf_counter() - started) * 1e3:.3f} ms")
        outputs, guards = self._plan["outputs"], self._plan["guards"]
        # Guards first, as they are nearer to the cause.
        for port, values in zip(
            [*guards, *outputs], [*results[len(outputs) :], *results[: len(outputs)]], strict=True
        ):
            if found := _problem(values, port):
                raise ArithmeticError(found[1])
        return results[: len(outputs)]

    def _start_profiling(self, arrays: list[Any]) -> None:
        """A profiler keeps every event and can't be emptied, so it is replaced with its network."""
        if self._profiled_runs == _RUNS_PER_PROFILER and self._loaded.unload.alive:
            self._loaded, self._profiled_runs = self._load(), 0
            self._loaded.run(arrays)  # The first run also packs the weights.
        self._loaded.profiler().EnableProfiling(True)
        self._profiled_runs += 1

    def profile(self) -> list[Record]:
        read = _kernel_times if self._settings["gpu_profiling"] else _wall_times
        (_, began, _), *timed = read(self._loaded.profiler())
        events: dict[str, Record] = {}  # A node's layers count as one event.
        for label, start, duration in timed:
            for name, op_type in self._nodes(label)[-1:]:
                first = {"name": name, "op_type": op_type, "start": (start - began) / 1e6}
                events.setdefault(name, first | {"duration": 0.0})["duration"] += duration / 1e6
        return list(events.values())

    def close(self) -> None:
        self._loaded.unload()


def open_network(folder: str, settings: Record) -> Network:
    return Network(Path(folder), settings)
