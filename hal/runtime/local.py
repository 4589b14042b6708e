"""A driver in this process."""

import contextlib
import functools
import importlib.util
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from threading import get_ident
from typing import Any

from hal.config.backend import Backend
from hal.errors import Error
from hal.runtime.base import (
    WHILE_LOADING,
    WHILE_RUNNING,
    Arguments,
    Call,
    Runtime,
    closed_error,
    translated,
)
from hal.runtime.interrupts import Watch
from hal.system import cpu, forking
from hal.tensors import Feeds

_INSIST_EVERY = 0.02
_importing = forking.Lock()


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
    ) -> None:
        """`in_worker` gives the runtime for a forked child whose driver can't start again."""
        self.backend = backend
        self.in_worker = in_worker
        self.cores = cores
        self._networks: list[weakref.ref[LocalNetwork]] = []

    def call(self, function: str, /, **arguments: Any) -> Any:
        try:
            with forking.awaited():  # Loading takes locks that the whole runtime shares.
                with _importing:
                    driver = _load_driver(self.backend.driver, self.backend.name)
                with cpu.confined(self.cores):
                    return getattr(driver, function)(**arguments)
        except Exception as error:
            raise translated(self.backend.name, error, WHILE_LOADING) from error

    def open(self, arguments: Arguments) -> "LocalNetwork":
        network = LocalNetwork(self, arguments)
        self._networks = [*(other for other in self._networks if other()), weakref.ref(network)]
        return network

    def lent(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _live_networks(self) -> list["LocalNetwork"]:
        return [network for reference in self._networks if (network := reference())]

    def unload(self) -> None:
        """Free the networks. Each is opened again by its next run."""
        for network in self._live_networks():
            network.unload()

    def close(self) -> None:
        for network in self._live_networks():
            network.interrupt()


class _Opened:
    """A driver's network. Each run holds this, so it is closed only after the last of them."""

    def __init__(self, native: Any, cores: tuple[int, ...] | None = None) -> None:
        self.native = native
        self.runs: list[None] = []
        """One item for each that is under way. Unlike a counter, a list needs no lock."""
        self.watch = Watch(getattr(native, "interrupt", None), cores)
        self._close = weakref.finalize(self, getattr(native, "close", lambda: None))
        self._close.atexit = False
        forking.watch(self)

    def end_runs(self) -> None:
        """A run that is just starting can miss being interrupted, so that is repeated."""

        def insist() -> None:
            while self.runs:
                self.watch.interrupt()
                time.sleep(_INSIST_EVERY)

        self.watch.interrupt()
        if self.runs and hasattr(self.native, "interrupt"):
            with contextlib.suppress(RuntimeError):  # No thread can start once Python is exiting.
                threading.Thread(target=insist, name="hal-closing", daemon=True).start()

    def after_fork(self) -> None:
        import ctypes

        # Its destructor would wait for threads that the child doesn't have, even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.native))
        self._close.detach()


class _Moved:
    """A network in a worker, with the methods of a driver's."""

    def __init__(self, runtime: Runtime, arguments: Arguments, backend: str) -> None:
        self._backend = backend
        self.close = runtime.close
        try:
            self._network = runtime.open(arguments)
        except BaseException:
            runtime.close()
            raise
        self.info = self._network.info
        self.tuning_results = functools.partial(self._network.ask, "tuning_results")
        self.profile = functools.partial(self._network.ask, "profile")

    def run(self, feeds: Feeds, settings: Any = None) -> Sequence[Any]:
        return self._network.run(feeds, settings and Call(None, None, {self._backend: settings}))


class LocalNetwork:
    def __init__(self, runtime: LocalRuntime, arguments: Arguments) -> None:
        self._runtime = runtime
        self._arguments = arguments
        self._lock = forking.Lock()
        self._closed = False
        self._opened: _Opened | None = None
        self._direct = runtime.backend.thread_safe and not runtime.cores
        forking.watch(self)
        self.info: Mapping[str, Any] = getattr(self._reopen().native, "info", {})

    def run(self, feeds: Feeds, call: Call | None = None) -> Sequence[Any]:
        while True:
            opened = self._opened or self._reopen()
            watch = opened.watch  # The lookout knows a run by this variable.
            opened.runs.append(None)
            try:
                if self._closed:
                    raise closed_error()
                if self._direct and call is None:
                    if watch.trusted or get_ident() != watch.thread:
                        return opened.native.run(feeds)  # type: ignore[no-any-return]
                    return watch.borrowing(opened.native.run, feeds)
                run = functools.partial(self._run_in_turn, opened.native, call)
                if watch.trusted or get_ident() != watch.thread:
                    return run(feeds)
                return watch.borrowing(run, feeds)
            except Exception as error:
                if not (isinstance(error, InterruptedError) and watch.has_interrupted):
                    raise translated(self._runtime.backend.name, error, WHILE_RUNNING) from error
            finally:
                opened.runs.pop()

    def _run_in_turn(self, native: Any, call: Call | None, feeds: Feeds) -> Sequence[Any]:
        backend = self._runtime.backend
        settings = call and call.settings.get(backend.name)
        turn = contextlib.nullcontext() if backend.thread_safe else self._lock
        # The calling thread computes too, so binding has to hold for it during the run.
        with turn, cpu.confined(self._runtime.cores):
            if self._closed:
                raise closed_error()
            arguments = (feeds, settings) if settings else (feeds,)
            return native.run(*arguments)  # type: ignore[no-any-return]

    def ask(self, method: str) -> Any:
        with self._lock:
            native = self._reopen().native
            try:
                return getattr(native, method)() if hasattr(native, method) else None
            except Exception as error:
                raise translated(self._runtime.backend.name, error, WHILE_RUNNING) from error

    def _open(self) -> _Opened:
        runtime, arguments = self._runtime, self._arguments()
        try:
            with forking.awaited():
                return _Opened(runtime.call("open_network", **arguments), runtime.cores)
        except Error as error:
            if not (isinstance(error.__cause__, ChildProcessError) and runtime.in_worker):
                raise
        return _Opened(_Moved(runtime.in_worker(), self._arguments, runtime.backend.name))

    def _reopen(self) -> _Opened:
        with self._lock:
            if self._closed:
                raise closed_error()
            if self._opened is None:
                self._opened = self._open()
            return self._opened

    def interrupt(self) -> None:
        """Refuse further runs, and end those under way if the driver can."""
        self._closed = True
        opened, self._opened = self._opened, None
        if opened:
            opened.end_runs()
            if isinstance(opened.native, _Moved):
                opened.native.close()

    def close(self) -> None:
        self.interrupt()
        self.unload()

    def unload(self) -> None:
        with self._lock:
            self._opened = None

    def after_fork(self) -> None:
        self._opened = None
