"""An open session, and the ways to run it."""

import contextlib
import copy
import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import onnxruntime as ort

from .capture import GRAPH_ID, Replayer
from .causes import run_error
from .checks import Compute, unshared, watching_files
from .narrow import has_plain_tensors, runner
from .profiler import Recording
from .sessions import OLDER

Settings = Mapping[str, Any]
"""One run's `entries`, `tag` and `timeout`. In the host's own process, `callers_options` may be an
application's RunOptions, through which it can terminate the run."""

SHRINK = "memory.enable_memory_arena_shrinkage"
_PROFILED_RUNS = 100
_NO_WAIT = "disable_synchronize_execution_providers"


@functools.cache
def _trimmer() -> Callable[[int], object]:
    """glibc keeps freed blocks of up to 32 MB for itself until it is asked."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return getattr(library, "malloc_trim", lambda spare: None)


def _run_options(entries: Mapping[str, str], tag: str | None = None) -> Any:
    options = ort.RunOptions()
    options.logid = tag or ""
    for key, value in entries.items():
        options.add_run_config_entry(key, value)
    return options


class Network:
    """`run` goes straight to the session, unless a subclass or the settings call for more."""

    plain = True

    def __init__(self, session: Any, defaults: Settings, mapped: list[str]) -> None:
        self.info: dict[str, Any] = {}
        self._defaults = defaults
        self._mapped = mapped
        self.plain &= not any(defaults.values())
        self._shared_options = ort.RunOptions()
        self._under_way: set[Any] = set()
        self._use(session)

    def _use(self, session: Any) -> None:
        self.session = session
        compute = runner(session)
        self._run = self._unless_changed(unshared(compute) if OLDER else compute)

    def _unless_changed(self, compute: Compute) -> Compute:
        return watching_files(compute, self._mapped) if self._mapped else compute

    def run(self, feeds: dict[str, Any], settings: Settings | None = None) -> list[Any]:
        if settings or not self.plain:
            return self._run_with(feeds, settings or {})
        options = self._shared_options
        try:
            return self._run(feeds, options)
        except Exception as error:
            raise (InterruptedError() if options.terminate else run_error(error)) from None

    def interrupt(self) -> None:
        shared, self._shared_options = self._shared_options, ort.RunOptions()
        for options in (shared, *self._under_way.copy()):
            options.terminate = True

    def _run_with(self, feeds: dict[str, Any], settings: Settings) -> list[Any]:
        entries = {**self._defaults.get("entries", {}), **settings.get("entries", {})}
        arenas, group = entries.pop(SHRINK, None), entries.pop(GRAPH_ID, "")
        seconds = settings.get("timeout") or self._defaults.get("timeout")
        options = settings.get("callers_options")
        if options is None or seconds or entries or arenas:
            options = _run_options(entries, settings.get("tag"))
        timer = seconds and threading.Timer(seconds, setattr, (options, "terminate", True))
        started = time.monotonic()
        self._under_way.add(options)
        try:
            if timer:
                timer.start()
            results = self._compute(feeds, options, group, entries.get(_NO_WAIT) == "1")
            if seconds and options.terminate:  # A compiled network is one node, so it ran on.
                raise InterruptedError
            if arenas:  # An output would keep its whole region of the arena.
                results = copy.deepcopy(results)
                self._shrink(feeds, arenas)
        except Exception as error:
            if options.terminate and seconds and time.monotonic() - started >= seconds:
                raise TimeoutError(f"the run took longer than timeout={seconds} s") from None
            raise (InterruptedError() if options.terminate else run_error(error)) from None
        finally:
            self._under_way.discard(options)
            if timer:
                timer.cancel()
        if arenas:
            _trimmer()(0)
        return results

    def _compute(self, feeds: dict[str, Any], options: Any, group: str, no_wait: bool) -> list[Any]:
        return self._run(feeds, options)

    def _shrink(self, feeds: dict[str, Any], arenas: str) -> None:
        """Arenas shrink only as a run ends, so this one ends before its first node."""
        options = _run_options({SHRINK: arenas})
        options.terminate = True
        try:
            self._compute(feeds, options, "-1", False)
        except Exception as error:
            if "terminate flag" not in str(error):
                raise

    def tuning_results(self) -> list[dict[str, Any]]:
        return [found for found in self.session.get_tuning_results() if found["results"]]


class ProfiledNetwork(Network):
    """Fetching the times costs the session, so another is then opened and warmed."""

    plain = False

    def __init__(self, make: Callable[..., Any], names: Mapping[str, str], *common: Any) -> None:
        self._make = make
        self._names = names
        self._recording = Recording(make)
        self._last_feeds: dict[str, Any] | None = None
        super().__init__(self._recording.session, *common)
        self.info["profiled_runs"] = _PROFILED_RUNS

    def _run_with(self, feeds: dict[str, Any], settings: Settings) -> list[Any]:
        self._last_feeds = copy.deepcopy(feeds)
        return super()._run_with(feeds, settings)

    def profile(self) -> list[dict[str, Any]]:
        with contextlib.closing(self._recording) as ended:
            events = ended.runs(self._names)
        self._recording = Recording(self._make)
        self._use(self._recording.session)
        feeds, self._last_feeds = self._last_feeds, None
        if feeds is not None:
            super()._run_with(feeds, {})
        return events

    def close(self) -> None:
        self._recording.close()


def _bound(session: Any, feeds: dict[str, Any], options: Any) -> list[Any]:
    """Only a binding can wait for the outputs of a run that didn't."""
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for value in session.get_outputs():
        binding.bind_output(value.name)
    session.run_with_iobinding(binding, options)
    binding.synchronize_outputs()
    return [np.array(array) for array in binding.copy_outputs_to_cpu()]


class DeviceNetwork(Network):
    """On a GPU or an NPU. All that reaches the device happens in its `turn`.

    `recover` is given each failure, and may remove its cause and give a session to go on with.
    """

    plain = False

    def __init__(
        self,
        session: Any,
        replayer: Replayer | None,
        turn: AbstractContextManager[Any],
        recover: Callable[[Exception], Any],
        *common: Any,
    ) -> None:
        super().__init__(session, *common)
        self._replayer = replayer
        self._replay = replayer and self._unless_changed(replayer.run)
        self._turn = turn
        self._recover = recover
        self._always_waits = replayer is not None or not has_plain_tensors(session)

    def _use(self, session: Any) -> None:
        super()._use(session)
        self._unwaited = self._unless_changed(functools.partial(_bound, session))

    def _run_with(self, feeds: dict[str, Any], settings: Settings) -> list[Any]:
        if self._always_waits and _NO_WAIT in (entries := settings.get("entries", {})):
            settings = {**settings, "entries": {**entries, _NO_WAIT: "0"}}
        return super()._run_with(feeds, settings)

    def _compute(self, feeds: dict[str, Any], options: Any, group: str, no_wait: bool) -> list[Any]:
        with self._turn:
            if self._replay:
                return self._replay(feeds, options, group)
            try:
                return (self._unwaited if no_wait else self._run)(feeds, options)
            except Exception as error:
                if not (session := self._recover(error)):
                    raise
            self._use(session)
            raise RuntimeError("TensorRT's cache was damaged: the next run builds it again")

    def close(self) -> None:
        with self._turn:
            if self._replayer:
                self._replayer.close()
            del self.session, self._run, self._unwaited, self._replayer, self._replay
