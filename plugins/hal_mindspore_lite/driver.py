"""Talks to MindSpore Lite, in whichever process and interpreter has it. Runs on Python 3.7."""

from __future__ import annotations

import ctypes
import faulthandler
import glob
import json
import operator
import os
import platform
import re
import resource
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Read at import: 1 logs each step, and 3 only errors.
os.environ["GLOG_v"] = "1" if os.environ.get("HAL_VERBOSE") == "1" else "3"  # noqa: SIM112

import mindspore_lite as lite

_UNTRUSTED_FUSIONS = (
    "MulAddFusion",  # After a convolution, it scales the wrong axis.
    # These also change the first node's result for its other users.
    "MatMulActivationFusion",
    "SigmoidMulFusion",
    # These make a GELU, whose kernel approximates erf with a short series.
    "OnnxGeLUFusion",
    "TfGeLUFusion",
    # These make a layer normalisation, whose kernel skips rows.
    "OnnxLayerNormFusion",
    "OnnxLayerNormFusion2",
    "TfNormFusion",
    # These match large patterns loosely, and haven't been seen to be right.
    "EncoderLayerFusion",
    "GroupNormFusion",
    "MultiHeadAttentionFusion",
    "ResizeFusion",
    "TensorDotFusion",
)
# Each pass takes long over a large graph, and these look for what hal never writes.
_NEEDLESS_FUSIONS = """AddConcatActivationFusion AffineActivationFusion AffineFusion
BatchMatMulFusion CastFusion ConvTupleActivationFusion ConvTupleGetItemFusion FullConnectedFusion
FullconnectedAddFusion PReluFusion QuantDtypeCastFusion TfBidirectionGruFusion
TfLstmCellFusion TfliteLstmCellFusion TfliteRelPosMultiHeadAttentionFusion glu_fusion
tf_bidirection_gru_cf_fusion"""
# y = Relu(x) for one float, in ONNX: the least that shows a device to work.
_PROBE_MODEL = (
    b'\x08\x08:7\n\x0c\n\x01x\x12\x01y"\x04Relu\x12\x05graph'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x04\n\x00\x10\r"
)
_DEVICE_FILES = {"gpu": "/dev/nvidia[0-9]*", "npu": "/dev/davinci[0-9]*"}
_KEPT_AFTER_A_RUN = 32 << 20
_POOL_SLACK = 64 << 20
_PR_SET_PDEATHSIG = 1
_CRASHES = (signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP)
_EXHAUSTED = re.compile(
    r"bad_alloc|MemoryError|OSError|Cannot allocate|No space left|Resource temporarily unavailable"
)
_BAD_SHAPES = re.compile(r"infer ?shape", re.IGNORECASE)
# Log, Sqrt, GatherNd and Softmax stop at what a guard would refuse.
_BAD_VALUES = re.compile(r"illegal input!|InitOffset failed|SoftmaxLastAxis failed")
_WORKING_MEMORY = 256 << 20
_LOGGED_ERROR = re.compile(r"^\[(?:ERROR|CRITICAL|EXCEPTION)\] .*?\] (?:\S+\] )?(.+)", re.MULTILINE)


def probe() -> dict[str, Any]:
    """A build accepts the settings of devices that it can't use, so each is tried."""
    devices, absent = ["cpu"], {}
    for kind, pattern in _DEVICE_FILES.items():
        absent[kind] = f"this machine has no {pattern}"
        for number in range(len(glob.glob(pattern))):
            absent[kind] = why_not(kind, {"device_id": number}) or ""
            if absent[kind]:
                break
            devices.append(f"{kind}:{number}")
    on_arm, ascend = platform.machine() == "aarch64", lite.Context().ascend
    return {
        "version": lite.__version__,
        "devices": devices,
        "absent": absent,
        "cores": os.cpu_count() or 1,
        "cpu_fp16": on_arm and not why_not("cpu", {"precision_mode": "preferred_fp16"}),
        "ascend": [name for name in ("provider", "rank_id") if hasattr(ascend, name)],
    }


def why_not(kind: str, settings: dict[str, Any]) -> str | None:
    """Run a tiny network on a device. If fp16 is asked for, it has to show in the result."""
    x, half = np.array([1.1], np.float32), settings.get("precision_mode") == "preferred_fp16"
    device, target = {"kind": kind, "settings": settings}, "y.ms" if kind == "cpu" else "y.mindir"

    def work() -> None:
        os.chdir(folder)
        with open("y.onnx", "wb") as file:
            file.write(_PROBE_MODEL)
        _convert("y.onnx", target, device)
        y = _predict(_build_in_child(target, device), {"x": x})["y"]
        if not np.allclose(y, x, 1e-3) or (half and y == x):
            raise RuntimeError(f"Relu({x}) came out as {y}")

    with tempfile.TemporaryDirectory() as folder:
        failure = _run_in_child(work)
    return failure and str(failure)


def _context(device: dict[str, Any], threads: int, cores: list[int]) -> Any:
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
        return _build(target, False, context)


def _file_size(path: str) -> int:
    return sum(size for _, _, size in _ranges(path))


def _build(path: str, mindir: bool, context: Any) -> Any:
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
            return _build(link, mindir, context)
    model, mask = lite.Model(), os.sched_getaffinity(0)
    try:
        kind = lite.ModelType.MINDIR if mindir else lite.ModelType.MINDIR_LITE
        model.build_from_file(path, kind, context)
    finally:
        os.sched_setaffinity(0, mask)  # It pins its caller too.
    return model


def _build_in_child(path: str, device: dict[str, Any], mindir: bool = False) -> Any:
    """For a forked child. Idle thread pools are reused by their settings, and inherited ones have
    no threads. No served network lists more cores than threads, so this gets a pool of its own."""
    allowed = sorted(os.sched_getaffinity(0))
    context = _context(device, 1, [allowed[os.getpid() % len(allowed)]] * 2)
    return _build(path, mindir or path.endswith(".mindir"), context)


def _spec(tensor: Any) -> dict[str, Any]:
    shape = [size if size >= 0 else None for size in tensor.shape]
    return {"name": tensor.name, "dtype": tensor.dtype.name.lower(), "shape": shape}


def _predict(model: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    inputs = model.get_inputs()  # Anew, as a tensor that was given data no longer follows resizes.
    for tensor in inputs:
        tensor.set_data_from_numpy(np.ascontiguousarray(arrays[tensor.name]))  # It ignores strides.
    return {tensor.name: tensor.get_data_to_numpy() for tensor in model.predict(inputs)}


class _Failure(NamedTuple):
    """How a child process ended, and what it wrote."""

    status: int
    log: str

    @property
    def signal_number(self) -> int:
        """The signal that ended it, or 0."""
        return os.WTERMSIG(self.status) if os.WIFSIGNALED(self.status) else 0

    @property
    def is_environment_fault(self) -> bool:
        return self.signal_number not in (0, *_CRASHES) or bool(_EXHAUSTED.search(self.log))

    def __str__(self) -> str:
        how = "ran out of memory or disk space on" if self.is_environment_fault else "refused"
        if self.signal_number:
            name = signal.Signals(self.signal_number).name
            how = f"{'crashed' if self.signal_number in _CRASHES else 'was killed'} ({name}) on"
        words = list(dict.fromkeys(_LOGGED_ERROR.findall(self.log)))[:4]
        return "\n".join([f"{how} the model", *words])


def _run_in_child(work: Callable[[], None]) -> _Failure | None:
    """Do the work in a process that takes crashes, state and memory with it."""
    reading, writing = os.pipe()  # Not a file, as the disk may be full.
    with open(reading, "rb") as output:
        with open(writing, "wb"):
            child = os.fork()
            if child == 0:
                _work_and_exit(work, writing)
        try:
            log = output.read().decode(errors="replace")
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = os.waitpid(child, 0)[1]
    if os.environ.get("HAL_VERBOSE") == "1":
        sys.stderr.write(log)
    return _Failure(status, log) if status else None


def _work_and_exit(work: Callable[[], None], output: int) -> None:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        os.dup2(output, 1)
        os.dup2(output, 2)
        work()
        os._exit(0)
    except Exception as error:
        kind = "OSError" if isinstance(error, OSError) else type(error).__name__
        os.write(2, f"\n[ERROR] [Python] {kind}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(1)


def _require_memory(model: str) -> None:
    """The runtime seldom says that an allocation failed, so try one of the size that it needs."""
    try:
        np.empty(4 * _file_size(model) + _WORKING_MEMORY, np.uint8)
    except MemoryError:
        raise MemoryError("there isn't enough memory for this model") from None


def _require_disk_space(model: str) -> None:
    with tempfile.TemporaryFile(dir=os.path.dirname(model)) as file:
        os.posix_fallocate(file.fileno(), 0, 2 * os.path.getsize(model) + (1 << 20))


def _convert(source: str, target: str, device: dict[str, Any]) -> None:
    converter, (name, extension) = lite.Converter(), os.path.splitext(target)
    from_onnx = source.endswith(".onnx")
    converter.save_type = getattr(lite.ModelType, "MINDIR_LITE" if extension == ".ms" else "MINDIR")
    skipped = [*_UNTRUSTED_FUSIONS, *(_NEEDLESS_FUSIONS.split() if from_onnx else ())]
    converter.set_config_info("registry", {"fusion_blacklists": ",".join(skipped)})
    if device["kind"] == "npu":  # The network is compiled now, so this is when precision counts.
        converter.optimize = "ascend_oriented"
        settings = {key: str(value) for key, value in device["settings"].items()}
        settings.pop("rank_id", None)
        converter.set_config_info("ascend_context", settings)
    converter.convert(lite.FmkType.ONNX if from_onnx else lite.FmkType.TFLITE, source, name)


def convert(folder: str, source: str, target: str, device: dict[str, Any], run: bool) -> None:
    """Convert `source`, an ONNX or TFLite file, to the file `target`, both in `folder`."""

    def work() -> None:
        os.chdir(folder)  # The converter can't take every path, and this keeps its files here.
        _convert(source, target, device)
        if device["kind"] != "cpu":  # The parent may hold it, and its driver survives no fork.
            return
        # Many networks convert and then have no kernel, which is better learnt now than later.
        model = _build_in_child(target, device)
        if run:
            specs = map(_spec, model.get_inputs())
            _predict(model, {x["name"]: np.zeros(x["shape"], x["dtype"]) for x in specs})

    failure = _run_in_child(work)
    # A crash is the model's fault only if it happens again.
    if failure and failure.signal_number in _CRASHES:
        failure = _run_in_child(work)
    if not failure:
        return
    if failure.is_environment_fault:
        raise OSError(f"the converter {failure}")
    _require_disk_space(os.path.join(folder, source))
    _require_memory(os.path.join(folder, source))
    raise NotImplementedError(f"the converter {failure}")


def _private_memory() -> int:
    with open("/proc/self/statm") as file:
        resident, shared = map(int, file.read().split()[1:3])
    return (resident - shared) * resource.getpagesize()


class _Instance:
    """A built model, which follows the shapes of its inputs.

    Its memory pool never frees a block, and reuses one only for a tensor that fits. So each shape
    that is larger than all before it adds its own working memory to theirs.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._shapes = {tensor.name: tuple(tensor.shape) for tensor in model.get_inputs()}
        self._largest: list[list[int]] = []  # The sizes that no other run's have covered.
        self._pool = self._most_for_a_run = 0

    def _covers(self, arrays: dict[str, Any]) -> bool:
        sizes = _sizes(arrays)
        return any(all(map(operator.le, sizes, seen)) for seen in self._largest)

    def is_bloated_for(self, arrays: dict[str, Any], slack: int) -> bool:
        """Whether the pool would have to grow, though most of it is left over from other shapes."""
        left_over = self._pool - self._most_for_a_run
        return left_over > max(slack, self._most_for_a_run) and not self._covers(arrays)

    def compute(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """The results are views that the next run overwrites."""
        shapes = {  # The network may take an input with an extra leading axis.
            name: (1,) * (len(shape) - arrays[name].ndim) + arrays[name].shape
            for name, shape in self._shapes.items()
        }
        if shapes == self._shapes and self._largest:
            return _predict(self.model, arrays)
        before = _private_memory()
        if shapes != self._shapes:
            self.model.resize(self.model.get_inputs(), list(map(list, shapes.values())))
            self._shapes = shapes
        views = _predict(self.model, arrays)
        growth = _private_memory() - before
        self._pool += growth
        self._most_for_a_run = max(self._most_for_a_run, growth)
        if not self._covers(arrays):
            sizes = _sizes(arrays)
            self._largest = [x for x in self._largest if not all(map(operator.le, x, sizes))]
            self._largest.append(sizes)
        return views


def _sizes(arrays: dict[str, Any]) -> list[int]:
    return [size for array in arrays.values() for size in array.shape]


class Network:
    """hal lets one thread in at a time, and gives arrays of the right shape and dtype."""

    def __init__(
        self, path: str, mindir: bool, wiring: dict[str, Any], release: bool, **context: Any
    ) -> None:
        """`wiring` is described in wiring.py. `release` frees memory after each run."""
        self._path, self._mindir, self._releases, self._context = path, mindir, release, context
        self._instances: dict[object, _Instance] = {}
        self._unused: _Instance | None = self._open()
        self._slack = _POOL_SLACK + 2 * _file_size(path)  # A large model is slow to build.
        self._wiring = wiring
        if "inputs" not in wiring:
            self._wiring = self._own_wiring(self._unused.model, **wiring)

    def _open(self) -> _Instance:
        try:
            model = _build(self._path, self._mindir, _context(**self._context))
        except RuntimeError as error:
            _require_memory(self._path)
            kind = self._context["device"]["kind"]
            if kind != "cpu":
                raise OSError(f"the {kind} failed to take the model: {error}") from None
            raise
        self._memory_at_rest = _private_memory()
        return _Instance(model)

    def _own_wiring(self, model: Any, names: list[str], added: int) -> dict[str, Any]:
        """For a model that came converted. Its last outputs were `added` for guards."""
        if hasattr(model, "get_outputs"):
            tensors = model.get_outputs()
        else:  # 2.0 has it only on the binding.
            tensors = map(lite.Tensor, model._model.get_outputs())
        inputs, outputs = list(map(_spec, model.get_inputs())), list(map(_spec, tensors))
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

    def _instance_for(self, feeds: dict[str, Any], arrays: dict[str, Any]) -> _Instance:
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
            _Instance(_build_in_child(self._path, device, self._mindir)).compute(arrays)

        failure = _run_in_child(work) if device["kind"] == "cpu" else None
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
        if _private_memory() - in_results > self._memory_at_rest + _KEPT_AFTER_A_RUN:
            self.close()

    def close(self) -> None:
        self._instances, self._unused = {}, None


open_network = Network
