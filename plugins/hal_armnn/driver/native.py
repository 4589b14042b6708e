"""What pyarmnn doesn't wrap, through ctypes: Arm NN's log, and GpuAcc's tuner and heuristics.

It calls exported C++ functions, and assumes only the layout of libstdc++'s string and a bound on
the size of two objects. The libraries' versions are fixed here, and `probing` tries the tuner in a
throw-away process first.
"""

import contextlib
import ctypes
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from typing import Any

from .runtime import path_of

_ARM_NN, _COMPUTE_LIBRARY = "libarmnn.so.33", "libarm_compute.so.43"
_STRING = "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_HEURISTICS = "_ZN11arm_compute22CLGEMMHeuristicsHandle"
_OBJECT_WORDS = 512  # A CLTuner takes about 20.
_MODES = {"exhaustive": 0, "normal": 1, "rapid": 2}
_INFO, _FATAL = 2, 5
_scheduler_turn = threading.RLock()  # The Compute Library has one scheduler for the process.


class _String(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t), ("capacity", c_size_t * 2))


def _string(text: str) -> Any:
    data = os.fsencode(text)
    return ctypes.byref(_String(data, len(data), (len(data), 0)))


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name, os.RTLD_NOLOAD)  # Another version isn't loaded under this name.


def _call(symbol: str, *arguments: Any, returns: Any = None) -> Any:
    function = _library(_COMPUTE_LIBRARY)[symbol]
    function.restype = returns
    return function(*arguments)


def _scheduler() -> c_void_p:
    return c_void_p(_call("_ZN11arm_compute11CLScheduler3getEv", returns=c_void_p))


def set_log(on: bool) -> None:
    """For the whole process, to standard output."""
    configure = _library(_ARM_NN)["_ZN5armnn16ConfigureLoggingEbbNS_11LogSeverityE"]
    configure(on, False, _INFO if on else _FATAL)


class Tuner:
    """The Compute Library's CLTuner: a table of work-group sizes, by kernel.

    Arm NN's own serves every network of a runtime, and is saved only when that is destroyed.
    """

    def __init__(self, table: str) -> None:
        """`table` is in the format of its file. It must be valid, or the process aborts."""
        self._this = this = (c_void_p * _OBJECT_WORDS)()
        _call("_ZN11arm_compute7CLTunerC1EbNS_12CLTuningInfoE", this, False, c_size_t(0))
        weakref.finalize(self, _call, "_ZN11arm_compute7CLTunerD1Ev", this).atexit = False
        with tempfile.TemporaryFile("w") as file:
            print(table, end="", file=file, flush=True)
            _call(
                f"_ZN11arm_compute7CLTuner14load_from_file{_STRING}", this, _string(path_of(file))
            )

    def _tune_new_kernels(self, on: bool) -> None:
        _call("_ZN11arm_compute7CLTuner20set_tune_new_kernelsEb", self._this, on)

    @contextlib.contextmanager
    def in_use(self, level: str | None = None) -> Iterator[None]:
        """Kernels take their sizes from the table. With a `level`, new ones are tuned."""
        set_tuner = "_ZN11arm_compute11CLScheduler9set_tunerEPNS_8ICLTunerE"
        set_mode = "_ZN11arm_compute7CLTuner14set_tuner_modeENS_11CLTunerModeE"
        with _scheduler_turn:
            self._tune_new_kernels(level is not None)
            _call(set_mode, self._this, _MODES[level or "rapid"])
            _call(set_tuner, _scheduler(), self._this)
            try:
                yield
            finally:
                _call(set_tuner, _scheduler(), None)

    def table(self) -> str:
        with _scheduler_turn, tempfile.TemporaryFile("r") as file:
            self._tune_new_kernels(True)  # Or it saves nothing.
            save = f"_ZNK11arm_compute7CLTuner12save_to_file{_STRING}"
            _call(save, self._this, _string(path_of(file)))
            return file.read()


class Heuristics:
    """An MLGO file's decision trees, which choose the kernels of matrix products."""

    def __init__(self, path: str) -> None:
        """Some damaged files abort the process."""
        self._this = this = (c_void_p * _OBJECT_WORDS)()
        _call(f"{_HEURISTICS}C1Ev", this)
        weakref.finalize(self, _call, f"{_HEURISTICS}D1Ev", this).atexit = False
        load = f"{_HEURISTICS}16reload_from_file{_STRING}"
        self.valid = bool(_call(load, this, _string(path), returns=c_bool))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """For the networks that are loaded meanwhile."""
        # The scheduler has no setter. Given words that hold their own index, its getter says where.
        numbered = (c_size_t * _OBJECT_WORDS)(*range(_OBJECT_WORDS))
        getter = "_ZNK11arm_compute11CLScheduler15gemm_heuristicsEv"
        at = _call(getter, numbered, returns=c_size_t)
        words = ctypes.cast(_scheduler(), ctypes.POINTER(c_void_p))
        if not 0 < at < _OBJECT_WORDS:
            raise NotImplementedError("this build's scheduler has another layout")
        with _scheduler_turn:
            before, words[at] = words[at], ctypes.addressof(self._this)
            try:
                yield
            finally:
                words[at] = before
