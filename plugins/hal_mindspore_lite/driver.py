"""Talks to MindSpore Lite, in whichever process and interpreter has it. Runs on Python 3.7."""

from __future__ import annotations

import ctypes
import faulthandler
import os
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
_PR_SET_PDEATHSIG = 1
_LOGGED_ERROR = re.compile(r"^\[(?:ERROR|CRITICAL|EXCEPTION)\] .*?\] (?:\S+\] )?(.+)", re.MULTILINE)


def probe() -> dict[str, Any]:
    return {"version": lite.__version__, "devices": ["cpu"], "cores": os.cpu_count() or 1}


def _build(path: str, mindir: bool, threads: int, cores: list[int]) -> Any:
    if any("\ud800" <= character <= "\udfff" for character in path):  # It takes only UTF-8.
        with tempfile.TemporaryDirectory() as folder:
            link = os.path.join(folder, "model.mindir" if mindir else "model.ms")
            os.symlink(os.path.abspath(path), link)
            return _build(link, mindir, threads, cores)
    context = lite.Context()
    context.cpu.precision_mode = "enforce_fp32"
    context.cpu.thread_num = threads
    # Only by core list: the runtime's bind modes leave the inherited mask.
    context.cpu.thread_affinity_mode = 0
    context.cpu.thread_affinity_core_list = cores
    model, mask = lite.Model(), os.sched_getaffinity(0)
    try:
        kind = lite.ModelType.MINDIR if mindir else lite.ModelType.MINDIR_LITE
        model.build_from_file(path, kind, context)
    finally:
        os.sched_setaffinity(0, mask)  # It pins its caller too.
    return model


def _spec(tensor: Any) -> dict[str, Any]:
    shape = [size if size >= 0 else None for size in tensor.shape]
    return {"name": tensor.name, "dtype": tensor.dtype.name.lower(), "shape": shape}


def _predict(model: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    inputs = model.get_inputs()  # Anew, as a tensor that was given data no longer follows resizes.
    for tensor in inputs:
        tensor.set_data_from_numpy(np.ascontiguousarray(arrays[tensor.name]))  # It ignores strides.
    return {tensor.name: tensor.get_data_to_numpy() for tensor in model.predict(inputs)}


def _try_out(path: str, run: bool) -> None:
    """Many networks convert and then have no kernel, which is better learnt now than later."""
    # Idle thread pools are reused by their settings, and inherited ones have no threads. No
    # served network lists more cores than threads, so this gets a pool of its own.
    allowed = sorted(os.sched_getaffinity(0))
    model = _build(path, False, 1, [allowed[os.getpid() % len(allowed)]] * 2)
    if run:
        specs = map(_spec, model.get_inputs())
        _predict(model, {spec["name"]: np.zeros(spec["shape"], spec["dtype"]) for spec in specs})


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


def convert(folder: str, source: str, target: str, run: bool) -> None:
    """Convert `source`, an ONNX or TFLite file, to the `.ms` file `target`, both in `folder`."""

    def work() -> None:
        os.chdir(folder)  # The converter can't take every path, and this keeps its files here.
        converter = lite.Converter()
        converter.save_type = lite.ModelType.MINDIR_LITE
        kind = lite.FmkType.ONNX if source.endswith(".onnx") else lite.FmkType.TFLITE
        converter.set_config_info("registry", {"fusion_blacklists": ",".join(_UNTRUSTED_FUSIONS)})
        converter.convert(kind, source, os.path.splitext(target)[0])
        _try_out(target, run)

    status, log = _in_child(work)
    if os.environ.get("HAL_VERBOSE") == "1":
        sys.stderr.write(log)
    if status:
        crashed = os.WIFSIGNALED(status)
        ending = (
            f"crashed ({signal.Signals(os.WTERMSIG(status)).name}) on" if crashed else "refused"
        )
        words = list(dict.fromkeys(_LOGGED_ERROR.findall(log)))[:4]
        raise NotImplementedError("\n".join([f"the converter {ending} the model", *words]))


class Network:
    """hal lets one thread in at a time, and gives arrays of the right shape and dtype."""

    def __init__(self, build: Callable[[], Any], wiring: dict[str, Any]) -> None:
        self._build = build
        self._model: Any = None
        self._open()
        self._wiring = wiring or self._own_wiring()

    def _open(self) -> None:
        self._model = self._build()
        self._shapes = {tensor.name: tuple(tensor.shape) for tensor in self._model.get_inputs()}

    def _own_wiring(self) -> dict[str, Any]:
        """For a model that came converted, whose inputs and outputs only the runtime knows."""
        if hasattr(self._model, "get_outputs"):
            outputs = self._model.get_outputs()
        else:  # 2.0 has it only on the binding.
            outputs = map(lite.Tensor, self._model._model.get_outputs())
        self.info = {
            "inputs": [_spec(tensor) for tensor in self._model.get_inputs()],
            "outputs": [_spec(tensor) for tensor in outputs],
        }
        if any(None in spec["shape"] for spec in self.info["inputs"]):
            for spec in self.info["outputs"]:
                spec["shape"] = None
        return {
            "inputs": {name: name for name in self._shapes},
            "outputs": [spec["name"] for spec in self.info["outputs"]],
            "finite": list(self._shapes),
            "alarms": {},
        }

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        wiring = self._wiring
        for name, array in feeds.items():
            if not array.size:
                raise NotImplementedError(f"input {name!r} is empty, and it has no empty tensors")
            if name in wiring["finite"] and not np.isfinite(array).all():
                raise NotImplementedError(
                    f"input {name!r} holds NaN or infinity, which this network's kernels would "
                    "turn into ordinary numbers"
                )
        if self._model is None:
            self._open()
        try:
            results = self._compute({name: feeds[wiring["inputs"][name]] for name in self._shapes})
        except Exception:
            self.close()  # A failure leaves it half resized, so the next run starts afresh.
            raise
        for name, (exception, message) in wiring["alarms"].items():
            if results[name].any():
                raise (ValueError if exception == "input" else NotImplementedError)(message)
        return [results[name].copy() for name in wiring["outputs"]]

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
    path: str, mindir: bool, threads: int, cores: list[int], wiring: dict[str, Any]
) -> Network:
    """`wiring` is empty, or relates the converted network's tensors to the model's.

    Its `inputs` map the network's names to the model's, `outputs` are the network's names in the
    model's order, `finite` names the inputs that must be, and `alarms` are outputs that must be 0.
    """
    return Network(lambda: _build(path, mindir, threads, cores), wiring)
