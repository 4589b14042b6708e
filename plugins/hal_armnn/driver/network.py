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

from .loaded import LoadedNetwork, probe_network
from .runtime import Record, path_of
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


class Network:
    def __init__(self, folder: str, settings: Record) -> None:
        self._folder, self._settings = Path(folder), settings
        self._plan = json.loads((self._folder / "plan.json").read_text())
        self._profiled_runs = 0
        self._loaded = self._load()
        for message in self._loaded.messages:
            self._log(message)
        used: dict[str, set[str]] = {}
        for name, kind, backend in self._loaded.layers:
            nodes = [node for node, _ in self._nodes(name)]
            self._log(f"{kind} runs on {backend}" + "".join(f", for {node!a}" for node in nodes))
            for node in nodes if not kind.startswith(("Mem", "Convert")) else ():
                used.setdefault(node, set()).add(backend)
        self.info = {"backends": {node: sorted(backends) for node, backends in used.items()}}

    def _load(self) -> LoadedNetwork:
        settings = self._settings
        options = {name: dict(values) for name, values in settings["backend_options"].items()}
        with contextlib.ExitStack() as stack:
            if cached := settings["cached_network"]:
                options["GpuAcc"] |= stack.enter_context(_kernel_cache(**cached))
            compute, inspect = settings["compute"], settings["verbose"]
            inspect = inspect or len(compute) > 1
            return LoadedNetwork(
                self._folder, self._plan, compute, options, settings["gpu_profiling"], inspect
            )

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
