"""The job that a plugin's `hal_prepare` is given."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.config.registry import Plugin
from hal.errors import BackendUnavailableError
from hal.model import Model
from hal.model.boundary import save_boundary
from hal.model.guards import Guard
from hal.storage.weights import is_pack
from hal.tensors import Shapes, TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

    from hal.graph import Lowered


_ORIGINS = "hal-origins.json"
Origins = Mapping[str, tuple[str, str, bool]]
"""For a name in the lowered graph: the model's node, its operator, and whether it is a product."""


def read_origins(folder: Path) -> Origins:
    origins: Origins = json.loads((folder / _ORIGINS).read_bytes())
    return origins


class _NothingToCompute(Exception):
    """Ends `hal_prepare` early. Few runtimes take an empty graph, and none is needed."""


class Preparation:
    """The input of `hal_prepare`: one model to convert, and the folder to put it in."""

    def __init__(
        self,
        plugin: Plugin,
        call: Callable[..., Any],
        model: Model,
        settings: Mapping[str, Any],
        shapes: Shapes | None,
        folder: Path,
        kept: bool,
    ) -> None:
        self.model: Model = model
        """The caller's model, one that tuning derived from it, or a piece of either."""
        self.settings: Mapping[str, Any] = settings
        """`Settings.prepare`, from `hal_configure`."""
        self.folder: Path = folder
        """Empty, and moved once it is filled: store no absolute path in or about it."""
        self.kept: bool = kept
        """Whether the folder will be cached. If not, skip work that only speeds up later loads."""
        self.per_shape: bool = shapes is not None or any(map(is_pack, model.external_files))
        """Whether this is for one set of a model's shapes. If so, use `store_weights`."""
        self._plugin = plugin
        self._call = call
        self._shapes = shapes
        self._lowered: Lowered | None = None
        self._origins: Origins = {}
        self._outputs: list[TensorSpec] = []
        self._guards: list[Guard] = []

    def guard(self, *guards: Guard) -> None:
        """Have hal check these ranges on every run, and raise InputError for a value outside.

        The network may give further results for them, after its outputs. hal drops those.
        """
        for guard in guards:
            if not isinstance(guard.tensor, str | int | np.integer):
                raise self._bad_guard(guard.tensor, "neither a name nor a position")
        self._guards += guards

    def _bad_guard(self, tensor: object, what: str) -> BackendUnavailableError:
        fault = f"it guards {tensor!r}, which is {what}"
        return BackendUnavailableError(f"the {self._plugin.name} plugin is broken: {fault}")

    def call(self, function: str, /, **arguments: Any) -> Any:
        """Call a function of the driver, wherever the runtime is."""
        return self._call(function, **arguments)

    def graph(self) -> ir.Model:
        """The ONNX model, simplified and rewritten until `hal_check_node` accepts every node.

        The plugin may change it further. The driver's network must take and give this graph's
        inputs and outputs as `hal_prepare` leaves them. Their names and shapes have to stay, but
        their dtypes may be narrowed: hal then checks and casts the values on each run.

        hal supplies the outputs that are constant. If all of them are, this call doesn't return,
        and no network is opened.
        """
        from hal.graph import lower
        from hal.graph.nodes import origins

        if self._lowered is None:
            self._lowered = lower(self.model, self._plugin, self._shapes)
            self._origins = origins(self._lowered.model.graph)
            inferred = {value.name: _spec(value) for value in self._lowered.model.graph.outputs}
            self._outputs = [
                dataclasses.replace(inferred[name], dtype=spec.dtype)
                if (name := self._lowered.renamed.get(spec.name, spec.name)) in inferred
                else TensorSpec(spec.name, spec.dtype, None)
                for spec in self.model.description.outputs
            ]
        if not self._lowered.model.graph.outputs:
            raise _NothingToCompute
        return self._lowered.model

    def run(self) -> dict[str, Any]:
        """Have the plugin prepare the model, and give the record to cache."""
        record: dict[str, Any] = {}
        with contextlib.suppress(_NothingToCompute):
            record["prepared"] = self._plugin.hook.hal_prepare(job=self) or {}
        guards, outputs = self._guards, [spec.name for spec in self.model.description.outputs]
        if lowered := self._lowered:
            graph = lowered.model.graph
            inputs, outputs = list(map(_spec, graph.inputs)), [x.name or "" for x in graph.outputs]
            record["boundary"] = save_boundary(
                self.folder, inputs, outputs, self._outputs, lowered.constants
            )
            (self.folder / _ORIGINS).write_text(json.dumps(self._origins))
            # Indices first, as a bad one may be the cause of any other trouble.
            guards = [*lowered.limits, *(x for x in guards if x.tensor not in lowered.constants)]
        return record | {"guards": [self._resolved(guard, outputs) for guard in guards]}

    def _resolved(self, guard: Guard, outputs: list[str]) -> Guard:
        """As JSON, with a position in place of an output's name."""
        tensor, low, high, problem = guard
        inputs = [spec.name for spec in self.model.description.inputs]
        if not isinstance(tensor, str):
            tensor = int(tensor)
        elif tensor in outputs and tensor not in inputs:
            tensor = outputs.index(tensor)
        elif tensor not in inputs and outputs:  # A runtime's own format may not list them.
            raise self._bad_guard(tensor, "no input of the model and no output of the network")
        return Guard(tensor, np.asarray(low).item(), np.asarray(high).item(), problem)


def _spec(value: ir.Value) -> TensorSpec:
    shape = None
    if value.shape is not None:
        shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    return TensorSpec(value.name or "", None if value.dtype is None else value.dtype.numpy(), shape)
