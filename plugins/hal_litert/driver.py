"""Talks to LiteRT's Interpreter, in whichever process and interpreter has it."""

import contextlib
import functools
import os
import re
import tempfile
import threading
import time
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_BANNER = rb"INFO: Created TensorFlow Lite XNNPACK delegate for CPU\.\r?\n"
_REFUSAL = (
    r"(?i)unresolved custom op|Select TensorFlow op|Didn't find op|builtin_code out of range"
    r"|unsupported|not (currently |yet )?supported|n[o']t support|only supports?|not implemented"
)
_NO_MEMORY = r"(?i)(failed|unable) to allocate|bad_alloc|out of memory"
_FAILURES = (RuntimeError, ValueError)
_first_load = threading.Lock()


def probe() -> dict[str, Any]:
    return {"version": ai_edge_litert.__version__, "devices": ["cpu"]}


def _swallow_banner(one_node: bytes) -> None:
    """XNNPACK's first use in a process prints one, and no setting stops that."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            _interpreter(one_node, 1, True).allocate_tensors()
        finally:
            os.dup2(stderr.fileno(), 2)
        held.seek(0)  # What other threads wrote meanwhile is passed on.
        stderr.write(re.sub(_BANNER, b"", held.read()))


def _classified(error: str, otherwise: type[Exception], lead: str = "") -> Exception:
    cause = re.sub(r"See instructions: \S+|\S+\.(cc|h)\b(:\d+)?|(?=Node number)", " ", error)
    if re.search(_NO_MEMORY, cause := " ".join(cause.split())):
        return MemoryError(cause)
    return NotImplementedError(cause) if re.search(_REFUSAL, cause) else otherwise(lead + cause)


def _interpreter(model: bytes, threads: int, xnnpack: bool) -> Any:
    kind = OpResolverType["BUILTIN" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
    return Interpreter(model_content=model, num_threads=threads, experimental_op_resolver_type=kind)


class Network:
    def __init__(self, model: bytes, threads: int, xnnpack: bool, wiring: Any) -> None:
        self.info = {"times_nodes": False}
        self._new = functools.partial(_interpreter, model, threads)
        self._xnnpack, self._resets = xnnpack, wiring["variables"]
        self._inputs, self._outputs = wiring["inputs"], wiring["outputs"]
        self._lock, self._errors = threading.Lock(), ""
        self._interpreter: Any = None
        self._stateful = wiring["stateful"]
        try:
            self._allocate({name: tuple(shape) for name, shape in wiring["shapes"].items()})
        except _FAILURES as error:
            verdict = _classified(str(error), RuntimeError)
            if type(verdict) is not RuntimeError or not wiring["may_not_fit"]:
                raise verdict from None

    def _allocate(self, shapes: dict[str, Any]) -> None:
        """After a failure it takes a new interpreter, unless the old one holds a state."""

        def resize(interpreter: Any) -> None:
            for name, shape in shapes.items():
                interpreter.resize_tensor_input(self._inputs[name], shape)
            interpreter.allocate_tensors()
            self._interpreter, self._shapes = interpreter, list(shapes.items())

        self._shapes = [(name, None) for name in shapes]
        if self._interpreter:
            with contextlib.suppress(*() if self._stateful else _FAILURES):
                return resize(self._interpreter)
        self._interpreter = None
        if self._xnnpack:  # If it fails, the built-in kernels can do it, or say why not.
            with contextlib.suppress(*_FAILURES):
                return resize(self._new(True))
        return resize(self._new(False))

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        # Plain loops and no further calls, as the smallest models take 3 microseconds.
        with self._lock:
            try:
                for name, shape in self._shapes:
                    if feeds[name].shape != shape:
                        self._allocate({name: feeds[name].shape for name in self._inputs})
                        break
                interpreter = self._interpreter
                if self._resets:  # Or an LSTM would start from the state of the last request.
                    interpreter.reset_all_variables()
                for name, index in self._inputs.items():
                    interpreter.set_tensor(index, feeds[name])
                interpreter.invoke()
                return list(map(np.asarray, map(interpreter.get_tensor, self._outputs)))
            except _FAILURES as error:  # An interpreter repeats all its earlier errors first.
                cause, self._errors = str(error).removeprefix(self._errors), str(error)
                cause = cause or self._errors
                raise _classified(cause, ValueError, "it can't take these inputs: ") from None


class ProfiledNetwork(Network):
    """The Python API has no profiler, so each operator is a subgraph that is timed by itself."""

    def __init__(self, apart: bytes, model: bytes, threads: int, xnnpack: bool, wiring: Any):
        super().__init__(model, threads, xnnpack, wiring)
        self._steps, self._events = wiring["steps"], list[dict[str, Any]]()
        with contextlib.suppress(*_FAILURES):
            self._apart = _interpreter(apart, threads, xnnpack)
            self._apart.allocate_tensors()
            self.info["times_nodes"] = hasattr(self._apart, "_interpreter")

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        with self._lock:
            if self.info["times_nodes"]:  # Another version may have changed the private calls.
                with contextlib.suppress(*_FAILURES, AttributeError, TypeError):
                    return self._run_apart({at: feeds[name] for name, at in self._inputs.items()})
            self._events = []
        return super().run(feeds)  # It has the answer, or the error in the model's own terms.

    def _run_apart(self, values: dict[int, Any]) -> list[Any]:
        began = time.perf_counter()
        # The public way to run a subgraph would add the copying of its tensors to its time.
        native, self._events = self._apart._interpreter, []
        for number, step in enumerate(self._steps):
            arrays = [values[index] for index in step["inputs"]]
            for at, array in enumerate(arrays):
                native.ResizeInputTensor(at, np.array(array.shape, np.int32), False, number)
            native.AllocateTensors(number)
            for at, array in enumerate(arrays):
                native.SetTensor(at, array, number)
            start = time.perf_counter()
            native.Invoke(number)
            times = {"start": start - began, "duration": time.perf_counter() - start}
            self._events.append({"name": step["node"][0], "op_type": step["node"][1], **times})
            for at, index in enumerate(step["outputs"], len(arrays)):
                values[index] = np.asarray(native.GetTensor(at, number))
        return [values[index].copy() for index in self._outputs]

    def profile(self) -> list[dict[str, Any]]:
        return self._events


def open_network(one_node: bytes, apart: bytes = b"", **arguments: Any) -> Network:
    if arguments["xnnpack"] and _first_load.acquire(blocking=False):
        with contextlib.suppress(OSError):
            _swallow_banner(one_node)
    return ProfiledNetwork(apart, **arguments) if apart else Network(**arguments)
