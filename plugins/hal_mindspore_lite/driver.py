"""Talks to MindSpore Lite, in whichever process and interpreter has it. Runs on Python 3.7."""

from __future__ import annotations

import ctypes
import faulthandler
import glob
import os
import platform
import re
import resource
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

# Read at import: 1 logs each step, and 3 only errors.
os.environ["GLOG_v"] = "1" if os.environ.get("HAL_VERBOSE") == "1" else "3"  # noqa: SIM112

import mindspore_lite as lite

_UNTRUSTED_FUSIONS = (
    "MulAddFusion",  # After a convolution, it scales the wrong axis.
    "MatMulActivationFusion",  # It also changes the product for its other users.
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
FullconnectedAddFusion PReluFusion QuantDtypeCastFusion TfBidirectionGruFusion TfGeLUFusion
TfLstmCellFusion TfliteLstmCellFusion TfliteRelPosMultiHeadAttentionFusion glu_fusion
tf_bidirection_gru_cf_fusion"""
# y = Relu(x) for one float, in ONNX: the least that shows a device to work.
_TRIAL = (
    b'\x08\x08:7\n\x0c\n\x01x\x12\x01y"\x04Relu\x12\x05graph'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x04\n\x00\x10\r"
)
_DEVICE_FILES = {"gpu": "/dev/nvidia[0-9]*", "npu": "/dev/davinci[0-9]*"}
_KEPT_AFTER_A_RUN = 32 << 20
_PR_SET_PDEATHSIG = 1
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
            file.write(_TRIAL)
        _convert("y.onnx", target, device)
        y = _predict(_build_alone(target, device), {"x": x})["y"]
        if not np.allclose(y, x, 1e-3) or (half and y == x):
            raise RuntimeError(f"Relu({x}) came out as {y}")

    with tempfile.TemporaryDirectory() as folder:
        return _failure(work)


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


def _build(path: str, mindir: bool, context: Any) -> Any:
    if any("\ud800" <= character <= "\udfff" for character in path):  # It takes only UTF-8.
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


def _build_alone(path: str, device: dict[str, Any]) -> Any:
    """For a forked child. Idle thread pools are reused by their settings, and inherited ones have
    no threads. No served network lists more cores than threads, so this gets a pool of its own."""
    allowed = sorted(os.sched_getaffinity(0))
    context = _context(device, 1, [allowed[os.getpid() % len(allowed)]] * 2)
    return _build(path, path.endswith(".mindir"), context)


def _spec(tensor: Any) -> dict[str, Any]:
    shape = [size if size >= 0 else None for size in tensor.shape]
    return {"name": tensor.name, "dtype": tensor.dtype.name.lower(), "shape": shape}


def _predict(model: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    inputs = model.get_inputs()  # Anew, as a tensor that was given data no longer follows resizes.
    for tensor in inputs:
        tensor.set_data_from_numpy(np.ascontiguousarray(arrays[tensor.name]))  # It ignores strides.
    return {tensor.name: tensor.get_data_to_numpy() for tensor in model.predict(inputs)}


def _in_child(work: Callable[[], None]) -> tuple[int, str]:
    """The wait status and output of a process that takes crashes, state and memory with it."""
    with tempfile.TemporaryFile() as log:
        child = os.fork()
        if child == 0:
            try:
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                faulthandler.disable()
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                work()
                os._exit(0)
            except Exception as error:
                os.write(2, f"\n[ERROR] [Python] {error}\n".encode(errors="replace"))
            finally:
                os._exit(1)
        try:
            status = os.waitpid(child, 0)[1]
        except BaseException:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        log.seek(0)
        return status, log.read().decode(errors="replace")


def _failure(work: Callable[[], None]) -> str | None:
    """What went wrong with the work, which is done in a process of its own."""
    status, log = _in_child(work)
    if os.environ.get("HAL_VERBOSE") == "1":
        sys.stderr.write(log)
    if not status:
        return None
    crashed = os.WIFSIGNALED(status)
    ending = f"crashed ({signal.Signals(os.WTERMSIG(status)).name}) on" if crashed else "refused"
    words = list(dict.fromkeys(_LOGGED_ERROR.findall(log)))[:4]
    return "\n".join([f"{ending} the model", *words])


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
        model = _build_alone(target, device)
        if run:
            specs = map(_spec, model.get_inputs())
            _predict(model, {x["name"]: np.zeros(x["shape"], x["dtype"]) for x in specs})

    failure = _failure(work)
    if failure:
        raise NotImplementedError(f"the converter {failure}")


def _private_memory() -> int:
    with open("/proc/self/statm") as file:
        resident, shared = map(int, file.read().split()[1:3])
    return (resident - shared) * resource.getpagesize()


class Network:
    """hal lets one thread in at a time, and gives arrays of the right shape and dtype."""

    def __init__(self, build: Callable[[], Any], wiring: dict[str, Any], frugal: bool) -> None:
        self._build, self._frugal = build, frugal
        self._model: Any = None
        self._open()
        self._wiring = wiring if "inputs" in wiring else self._own_wiring(**wiring)

    def _open(self) -> None:
        self._model = self._build()
        self._shapes = {tensor.name: tuple(tensor.shape) for tensor in self._model.get_inputs()}
        self._memory_at_rest = _private_memory()

    def _own_wiring(self, names: list[str], added: int) -> dict[str, Any]:
        """For a model that came converted. Its last outputs were `added` for guards."""
        if hasattr(self._model, "get_outputs"):
            tensors = self._model.get_outputs()
        else:  # 2.0 has it only on the binding.
            tensors = map(lite.Tensor, self._model._model.get_outputs())
        inputs, outputs = list(map(_spec, self._model.get_inputs())), list(map(_spec, tensors))
        if any(None in spec["shape"] for spec in inputs):
            for spec in outputs:
                spec["shape"] = None
        named = [{**spec, "name": names[at]} for at, spec in enumerate(inputs)]
        self.info = {"inputs": named, "outputs": outputs[: len(outputs) - added]}
        return {
            "inputs": {spec["name"]: names[at] for at, spec in enumerate(inputs)},
            "outputs": [spec["name"] for spec in outputs],
        }

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        for name, array in feeds.items():
            if not array.size:
                raise NotImplementedError(f"input {name!r} is empty, and it has no empty tensors")
        if self._model is None:
            self._open()
        results = self._results(feeds)
        if self._frugal:
            self._free_memory(sum(array.nbytes for array in results))
        return results

    def _results(self, feeds: dict[str, Any]) -> list[Any]:
        wiring = self._wiring
        try:
            results = self._compute({name: feeds[wiring["inputs"][name]] for name in self._shapes})
        except Exception:
            self.close()  # A failure leaves it half resized, so the next run starts afresh.
            raise
        return [results[name].copy() for name in wiring["outputs"]]

    def _free_memory(self, in_results: int) -> None:
        """Its pool only grows, and goes back to the system only with the model."""
        if _private_memory() - in_results > self._memory_at_rest + _KEPT_AFTER_A_RUN:
            self.close()
            ctypes.CDLL(None).malloc_trim(0)

    def _compute(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """The results are views that the next run overwrites."""
        shapes = {  # The network may take an input with an extra leading axis.
            name: (1,) * (len(self._shapes[name]) - array.ndim) + array.shape
            for name, array in arrays.items()
        }
        if shapes == self._shapes:
            return _predict(self._model, arrays)
        try:
            self._model.resize(self._model.get_inputs(), list(map(list, shapes.values())))
            self._shapes = shapes
            return _predict(self._model, arrays)  # Some shapes are worked out only now.
        except RuntimeError:
            sizes = [list(array.shape) for array in arrays.values()]
            raise ValueError(f"the model failed on inputs of the shapes {sizes}") from None

    def close(self) -> None:
        self._model = None


def open_network(
    path: str, mindir: bool, wiring: dict[str, Any], frugal: bool, **context: Any
) -> Network:
    """`wiring` is described in wiring.py. If `frugal`, memory goes back after each run."""
    return Network(lambda: _build(path, mindir, _context(**context)), wiring, frugal)
