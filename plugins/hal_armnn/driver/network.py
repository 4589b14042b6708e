"""An open network: its runs, its log and its profile."""

import contextlib
import functools
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import native
from .loaded import LoadedNetwork, probe_network
from .probing import in_child, try_heuristics
from .runtime import Record, gpu_started, path_of, shared_runtime
from .times import kernel_times, wall_times

_RUNS_PER_PROFILER = 32
# How the TensorFlow Lite parser puts an operator's number in a layer's name. `replay` does too.
_NODE_NUMBER = re.compile(r":0:(\d+)")


@functools.cache
def _tiny_network(backend: str) -> LoadedNetwork:
    return probe_network(backend, 1)


@contextlib.contextmanager
def _kernel_cache(path: str, save: bool) -> Iterator[Record]:
    """GpuAcc's options for its file of compiled kernels, which is replaced only when whole."""
    if not save:
        with open(path, "rb") as file:
            yield {"CachedNetworkFilePath": path_of(file)}
        return
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        with open(Path(folder, "network"), "wb") as unfinished:
            yield {"CachedNetworkFilePath": path_of(unfinished), "SaveCachedNetwork": True}
        os.replace(unfinished.name, path)


def _checked_input(array: Any, port: Record) -> Any:
    if list(array.shape) != port["shape"]:
        raise ValueError(f"{port['name']!r} must be {port['shape']}, not {list(array.shape)}")
    return np.require(array, port["dtype"], ["C_CONTIGUOUS", "ALIGNED"])


def _made_up(port: Record) -> Any:
    """An input that any model takes: small positive floats, or zeros as indices."""
    values = np.linspace(0.1, 0.9, int(np.prod(port["shape"])))
    return values.reshape(port["shape"]).astype(port["dtype"])


class Network:
    def __init__(self, folder: str, settings: Record) -> None:
        self._folder, self._settings = Path(folder), settings
        self._plan = json.loads((self._folder / "plan.json").read_text())
        self._profiled_runs = 0
        self._in_place: list[str] = []
        self._tuner: native.Tuner | None = None
        self._heuristics: native.Heuristics | None = None
        self.info: Record = {"bad_heuristics": False, "tuned": None}
        unsafe = self._unsafe_in_place(wanted := settings["in_place"])
        if tuner := settings["tuner"]:
            self._ready_tuner(tuner["table"], tuner["heuristics"])
        self._loaded = self._load()
        self.info["not_in_place"] = unsafe | self._use_in_place(
            [x for x in wanted if x not in unsafe]
        )
        if tuner and tuner["update"]:
            self.info["tuned"] = self._tune()
        for message in self._loaded.messages:
            self._log(message)
        used: dict[str, set[str]] = {}
        for name, kind, backend in self._loaded.layers:
            nodes = [node for node, _ in self._nodes(name)]
            self._log(f"{kind} runs on {backend}" + "".join(f", for {node!a}" for node in nodes))
            for node in nodes if not kind.startswith(("Mem", "Convert")) else ():
                used.setdefault(node, set()).add(backend)
        self.info["backends"] = {node: sorted(backends) for node, backends in used.items()}

    def _ready_tuner(self, table: str, heuristics: str | None) -> None:
        shared_runtime(True, self._settings["gpu_profiling"])  # It loads the Compute Library.
        self._tuner = native.Tuner(table)
        if heuristics:
            found = in_child(lambda: try_heuristics(heuristics))
            self._heuristics = native.Heuristics(heuristics) if found.get("valid") else None
            self.info["bad_heuristics"] = not self._heuristics

    @contextlib.contextmanager
    def _configured(self, tuning_level: str | None = None) -> Iterator[None]:
        """The log and the tuner belong to the process, so they are this network's for a while."""
        with contextlib.ExitStack() as stack:
            if self._settings["log"]:
                native.set_log(True)
                stack.callback(native.set_log, False)
            if self._tuner:
                stack.enter_context(self._tuner.in_use(tuning_level))
            yield

    def _trial(self, loaded: LoadedNetwork, tuning_level: str | None = None) -> list[Any]:
        with self._configured(tuning_level):
            return loaded.run([_made_up(port) for port in self._plan["inputs"]])

    def _unsafe_in_place(self, wanted: list[str]) -> dict[str, str]:
        """GpuAcc aborts if a caller's buffer borders on certain layers, so a child loads first."""
        if "GpuAcc" not in self._settings["compute"]:
            return {}
        if gpu_started.is_set():
            return dict.fromkeys(wanted, "only a process's first network on GpuAcc can try it")

        def load(names: list[str]) -> Iterator[Record]:
            self._in_place = names
            with contextlib.suppress(Exception):  # The parent meets it too, and reports it.
                self._load()
            yield {"survived": True}

        aborting = [name for name in wanted if not in_child(functools.partial(load, [name]))]
        if wanted[1:] and not aborting and not in_child(functools.partial(load, wanted)):
            aborting = wanted[1:]  # The parent goes on to load with both.
        return dict.fromkeys(aborting, "with it, GpuAcc aborts as it loads this network")

    def _use_in_place(self, wanted: list[str]) -> dict[str, str]:
        """Gives why, for each that can't be had. Arm NN tells only in a run, and not always."""
        obstacles, expected = {}, None
        for name in wanted:
            self._in_place.append(name)
            try:
                expected = expected or self._trial(self._loaded)
                results = self._trial(loaded := self._load())
                for result, copied in zip(results, expected, strict=True):
                    if not np.allclose(result, copied, equal_nan=True):
                        raise ValueError("Arm NN gives this model other results with it")
                self._loaded = loaded
            except (RuntimeError, ValueError, OSError) as error:
                hint = " (it needs OpenCL's cl_arm_import_memory)" * ("ClImport" in str(error))
                obstacles[self._in_place.pop()] = f"{error}{hint}"
        return obstacles

    def _tune(self) -> str:
        """The tuner repeats kernels, which spoils a run's results, so it gets a run of its own."""
        assert self._tuner
        with contextlib.suppress(ValueError):  # What comes before a bad index is still tuned.
            self._trial(self._loaded, self._settings["tuner"]["level"])
        return self._tuner.table()

    def tuning_results(self) -> list[Record]:
        rows = [line.split(";") for line in self._tune().splitlines()[1:]] if self._tuner else []
        table = {kernel: list(map(int, sizes)) for kernel, *sizes in rows}
        return [{"work_groups": table}] if table else []

    def _load(self) -> LoadedNetwork:
        settings = self._settings
        options = {name: dict(values) for name, values in settings["backend_options"].items()}
        with self._configured(), contextlib.ExitStack() as stack:
            if self._heuristics:
                stack.enter_context(self._heuristics.in_use())
            if cached := settings["cached_network"]:
                options["GpuAcc"] |= stack.enter_context(_kernel_cache(**cached))
            compute, inspect = settings["compute"], settings["verbose"]
            inspect = inspect or len(compute) > 1
            ways = (settings["gpu_profiling"], inspect, self._in_place)
            return LoadedNetwork(self._folder, self._plan, compute, options, *ways)

    def _nodes(self, label: str) -> list[list[str]]:
        """The name and type of the model's nodes that a layer was made from, the main one last."""
        return [self._plan["nodes"][int(number)] for number in _NODE_NUMBER.findall(label)]

    def _log(self, message: str) -> None:
        if self._settings["verbose"]:
            print(f"Arm NN: {message}", file=sys.stderr)

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        arrays = [_checked_input(feeds[port["name"]], port) for port in self._plan["inputs"]]
        if self._settings["profiling"]:
            self._start_profiling(arrays)
        started = time.perf_counter()
        try:
            with self._configured():
                results = self._loaded.run(arrays)
        finally:
            if self._settings["free_memory"]:  # Arm NN does so when the thread runs another.
                _tiny_network(self._settings["compute"][-1]).run([np.ones(1, np.float32)])
        self._log(f"the run took {(time.perf_counter() - started) * 1e3:.3f} ms")
        return results

    def _start_profiling(self, arrays: list[Any]) -> None:
        """A profiler keeps every event and can't be emptied, so it is replaced with its network."""
        if self._profiled_runs == _RUNS_PER_PROFILER and self._loaded.unload.alive:
            self._loaded, self._profiled_runs = self._load(), 0
            self._loaded.run(arrays)  # The first run also packs the weights.
        self._loaded.profiler().EnableProfiling(True)
        self._profiled_runs += 1

    def profile(self) -> list[Record]:
        read = kernel_times if self._settings["gpu_profiling"] else wall_times
        (_, began, _), *timed = read(self._loaded.profiler())
        events: dict[str, Record] = {}  # A node's layers count as one event.
        for label, start, duration in timed:
            for name, op_type in self._nodes(label)[-1:]:
                first = {"name": name, "op_type": op_type, "start": (start - began) / 1e6}
                events.setdefault(name, first | {"duration": 0.0})["duration"] += duration / 1e6
        return list(events.values())

    def close(self) -> None:
        self._loaded.unload()


open_network = Network
