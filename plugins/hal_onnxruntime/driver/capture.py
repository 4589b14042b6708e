"""Graph capture: the GPU's work is recorded once for each set of shapes, and then replayed.

A replay reads and writes the very buffers that it was recorded with, so each graph has its own.
"""

import concurrent.futures  # Its thread module can't be imported once the main thread has ended.
import threading
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from .hardware import WEBGPU
from .narrow import has_plain_tensors

GRAPH_ID, SKIP = "gpu_graph_id", "-1"
MOST_GRAPHS = 16
"""CUDA can't drop a graph, so further shapes run without one."""


def obstacle(session: Any) -> str:
    """Why a replay would be wrong, for a session that the runtime was willing to capture."""
    if not has_plain_tensors(session):
        return "it takes or gives something other than arrays of NumPy's own numbers"
    values = (*session.get_inputs(), *session.get_outputs())
    places = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
    for value, place in zip(values, places, strict=True):
        if place is None or place.name.lower().startswith("cpu") or "Pinned" in place.name:
            return f"{value.name!r} isn't on the GPU, and a replay does only the GPU's work"
    return ""


@dataclass(frozen=True)
class _Graph:
    number: str
    binding: Any
    inputs: dict[str, Any]


class Replayer:
    """For one run at a time. An id in the run's options only tells sets of graphs apart."""

    def __init__(self, session: Any, index: int) -> None:
        self._session = session
        self._index = index
        self._webgpu = WEBGPU in session.get_providers()
        self._outputs = [value.name for value in session.get_outputs()]
        self._inputs = [value.name for value in session.get_inputs()]
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._made = 0
        self._own_thread = threading.local()
        self._deputy: concurrent.futures.Executor | None = None

    def run(self, feeds: dict[str, Any], options: Any, group: str) -> list[Any]:
        # CUDA keeps graphs and memory for good for each thread that calls, so only two ever do.
        if self._deputy is None:
            self._deputy = concurrent.futures.ThreadPoolExecutor(1, "hal-graphs")
            self._own_thread.calls = True
        if getattr(self._own_thread, "calls", False):
            return self._run(feeds, options, group)
        return self._deputy.submit(self._run, feeds, options, group).result()

    def _run(self, feeds: dict[str, Any], options: Any, group: str) -> list[Any]:
        key = (group, *(feeds[name].shape for name in self._inputs))
        graph = self._graphs.get(key)
        options.add_run_config_entry(GRAPH_ID, graph.number if graph else SKIP)
        if graph is None:  # A plain run tells the outputs' shapes. The next one is recorded.
            results: list[Any] = self._session.run(self._outputs, feeds, options)
            empty = not all(array.size for array in (*feeds.values(), *results))
            if group != SKIP and self._made < MOST_GRAPHS and not empty:
                self._graphs[key] = self._new_graph(feeds, results)
            return results
        try:
            for name, buffer in graph.inputs.items():
                buffer.update_inplace(feeds[name])
            self._session.run_with_iobinding(graph.binding, options)
        except BaseException:
            del self._graphs[key]  # It may be half recorded.
            raise
        return list(graph.binding.copy_outputs_to_cpu())

    def _buffer(self, like: Any) -> Any:
        if self._webgpu:
            return self._session.create_ortvalue_from_shape_and_type(
                like.shape, like.dtype, "webgpu"
            )
        return ort.OrtValue.ortvalue_from_shape_and_type(
            like.shape, like.dtype, "cuda", self._index
        )

    def _new_graph(self, feeds: dict[str, Any], results: list[Any]) -> _Graph:
        binding = self._session.io_binding()
        inputs = {name: self._buffer(feeds[name]) for name in self._inputs}
        for name, buffer in inputs.items():
            binding.bind_ortvalue_input(name, buffer)
        for name, result in zip(self._outputs, results, strict=True):
            binding.bind_ortvalue_output(name, self._buffer(result))
        self._made += 1
        return _Graph(str(self._made), binding, inputs)

    def close(self) -> None:
        self._graphs.clear()
        if self._deputy:
            self._deputy.shutdown()
