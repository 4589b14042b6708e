"""A driver in this process."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hal import cpu, forking
from hal.backend import Backend
from hal.runtime.base import WHILE_LOADING, WHILE_RUNNING, Arguments, Call, closed_error, translated
from hal.tensors import Feeds


@functools.cache
def _load_driver(path: Path, name: str) -> Any:
    # By path, as in a worker, so that a driver behaves the same in both places.
    spec: Any = importlib.util.spec_from_file_location(f"hal_driver_{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class LocalRuntime:
    def __init__(self, backend: Backend, cores: tuple[int, ...] | None = None) -> None:
        self.backend = backend
        self.cores = cores

    def call(self, function: str, /, **arguments: Any) -> Any:
        try:
            driver = _load_driver(self.backend.driver, self.backend.name)
            with cpu.confined(self.cores):
                return getattr(driver, function)(**arguments)
        except Exception as error:
            raise translated(self.backend.name, error, WHILE_LOADING) from error

    def open(self, arguments: Arguments) -> "LocalNetwork":
        return LocalNetwork(self, arguments)

    def close(self) -> None:
        """Networks hold all that there is to free."""


class LocalNetwork:
    def __init__(self, runtime: LocalRuntime, arguments: Arguments) -> None:
        self._runtime = runtime
        self._arguments = arguments
        self._lock = forking.Lock()
        self._closed = False
        self._native = runtime.call("open_network", **arguments())
        self.info: Mapping[str, Any] = getattr(self._native, "info", {})
        self._direct = runtime.backend.thread_safe and not runtime.cores
        forking.watch(self)

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        native = self._native or self._reopen()
        try:
            if self._direct and call is None:
                return native.run(feeds)  # type: ignore[no-any-return]
            settings = call and call.settings.get(self._runtime.backend.name)
            arguments = (feeds, settings) if settings else (feeds,)
            turn = contextlib.nullcontext() if self._runtime.backend.thread_safe else self._lock
            # The calling thread computes too, so binding has to hold for it during the run.
            with turn, cpu.confined(self._runtime.cores):
                return self._reopen().run(*arguments)  # type: ignore[no-any-return]
        except Exception as error:
            raise translated(self._runtime.backend.name, error, WHILE_RUNNING) from error

    def ask(self, method: str) -> Any:
        with self._lock:
            native = self._reopen()
            try:
                return getattr(native, method)() if hasattr(native, method) else None
            except Exception as error:
                raise translated(self._runtime.backend.name, error, WHILE_RUNNING) from error

    def _reopen(self) -> Any:
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._native is None:
                self._native = self._runtime.call("open_network", **self._arguments())
            return self._native

    def close(self) -> None:
        with self._lock:
            native, self._native, self._closed = self._native, None, True
            if hasattr(native, "close"):
                native.close()

    def after_fork(self) -> None:
        import ctypes

        # Its destructor would wait for threads that the child doesn't have, even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._native))
        self._native = None
