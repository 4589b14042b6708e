"""A driver in this process."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hal.config.backend import Backend
from hal.runtime.base import (
    WHILE_LOADING,
    WHILE_RUNNING,
    Arguments,
    Call,
    Network,
    Runtime,
    closed_error,
    translated,
)
from hal.runtime.worker import heap
from hal.system import cpu, forking
from hal.tensors import Feeds

_importing = forking.Lock()
_calls: list[tuple[Path, int]] = []
"""The driver and the process id of each call under way."""


@functools.cache
def _load_driver(path: Path, name: str) -> Any:
    # By path, as in a worker, so that a driver behaves the same in both places.
    spec: Any = importlib.util.spec_from_file_location(f"hal_driver_{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class LocalRuntime:
    def __init__(
        self,
        backend: Backend,
        cores: tuple[int, ...] | None = None,
        in_worker: Callable[[], Runtime] | None = None,
        keep_memory: bool = True,
    ) -> None:
        """`in_worker` gives the runtime for a forked child where the driver can't start again."""
        self.backend = backend
        self.cores = cores
        self.keep_memory = keep_memory
        self._in_worker = in_worker
        self._worker: Runtime | None = None
        self._networks = weakref.WeakKeyDictionary[LocalNetwork, None]()

    def call(self, function: str, /, **arguments: Any) -> Any:
        return self.call_or(lambda worker: worker.call(function, **arguments), function, arguments)

    def call_or(self, instead: Callable[[Runtime], Any], function: str, arguments: Any) -> Any:
        """Call a function of the driver or, if a fork made that unsafe, a worker `instead`."""
        path, pid = self.backend.driver, os.getpid()
        try:
            with forking.postponed(), cpu.confined(self.cores):
                _calls.append((path, pid))
                if any(other == path and owner != pid for other, owner in _calls.copy()):
                    raise ChildProcessError("it was forked while loading, with its locks held")
                with _importing:
                    driver = _load_driver(path, self.backend.name)
                return getattr(driver, function)(**arguments)
        except Exception as error:
            if not (isinstance(error, ChildProcessError) and self._in_worker):
                raise translated(self.backend.name, error, WHILE_LOADING) from error
        finally:
            with contextlib.suppress(ValueError):
                _calls.remove((path, pid))
        self._worker = self._worker or self._in_worker()
        return instead(self._worker)

    def open(self, arguments: Arguments) -> "LocalNetwork":
        network = LocalNetwork(self, arguments)
        self._networks[network] = None
        return network

    def lent(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _live_networks(self) -> list["LocalNetwork"]:
        return [network for ref in self._networks.keyrefs() if (network := ref())]

    def unload(self) -> None:
        """Free the networks. Each is opened again by its next run."""
        for network in self._live_networks():
            network.unload()

    def close(self) -> None:
        for network in self._live_networks():
            network.interrupt()
        if self._worker:
            self._worker.close()


class _Handle:
    """A driver's network. Each run holds this, so it is closed only after the last of them."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.runs: list[None] = []
        """One item for each that is under way. Unlike a counter, a list needs no lock."""
        self._close = weakref.finalize(self, getattr(native, "close", lambda: None))
        self._close.atexit = False
        forking.watch(self)

    def interrupt(self) -> None:
        while self.runs:  # A run that is just starting can miss it.
            self.native.interrupt()
            time.sleep(0.02)

    def after_fork(self) -> None:
        # Its destructor would wait for threads that the child doesn't have, even at exit. The
        # garbage collector doesn't look inside arrays, so this cycle is never freed.
        leak = np.empty(1, object)
        leak[0] = (leak, self.native)
        self._close.detach()


class LocalNetwork:
    def __init__(self, runtime: LocalRuntime, arguments: Arguments) -> None:
        self._runtime = runtime
        self._arguments = arguments
        self._lock = forking.Lock()
        self._closed = False
        self._handle: _Handle | None = None
        self._remote: Network | None = None
        self._direct = runtime.backend.thread_safe and runtime.keep_memory and not runtime.cores
        forking.watch(self)
        self.info: Mapping[str, Any] = getattr(self._open().native, "info", {})

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        handle = self._handle or self._open()
        handle.runs.append(None)
        try:
            settings = call and call.settings.get(self._runtime.backend.name)
            if self._direct and not self._closed:
                native = handle.native
                return native.run(feeds, settings) if settings else native.run(feeds)  # type: ignore[no-any-return]
            if self._remote:
                return self._remote.run(feeds, call)
            turn = contextlib.nullcontext() if self._runtime.backend.thread_safe else self._lock
            # The calling thread computes too, so binding has to hold for it during the run.
            with turn, cpu.confined(self._runtime.cores):
                if self._closed:
                    raise closed_error()
                arguments = (feeds, settings) if settings else (feeds,)
                results: Sequence[Any] = handle.native.run(*arguments)
            if not self._runtime.keep_memory:
                heap.trim()
            return results
        except Exception as error:
            if self._closed and isinstance(error, InterruptedError):
                raise closed_error() from None
            raise translated(self._runtime.backend.name, error, WHILE_RUNNING) from error
        finally:
            handle.runs.pop()

    def ask(self, method: str) -> Any:
        with self._lock:
            native = self._open().native
            if self._remote:
                return self._remote.ask(method)
            try:
                return getattr(native, method)() if hasattr(native, method) else None
            except Exception as error:
                raise translated(self._runtime.backend.name, error, WHILE_RUNNING) from error

    def _open(self) -> _Handle:
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._handle is None:
                native = self._runtime.call_or(self._move, "open_network", self._arguments())
                self._handle = _Handle(native)
            return self._handle

    def _move(self, worker: Runtime) -> object:
        self._remote = self._remote or worker.open(self._arguments)
        self._direct = False
        return types.SimpleNamespace(info=self._remote.info)

    def interrupt(self) -> None:
        """Refuse further runs, and end those under way if the driver can."""
        self._closed = True
        handle, self._handle = self._handle, None
        if handle and handle.runs and hasattr(handle.native, "interrupt"):
            handle.native.interrupt()
            with contextlib.suppress(RuntimeError):  # No thread can start once Python is exiting.
                threading.Thread(target=handle.interrupt, name="hal-closing", daemon=True).start()

    def close(self) -> None:
        self.interrupt()
        self.unload()
        if self._remote:
            self._remote.close()

    def unload(self) -> None:
        with self._lock:
            self._handle = None

    def after_fork(self) -> None:
        self._handle = None
