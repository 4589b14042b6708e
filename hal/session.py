"""`Session`: a loaded model."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from hal.context import Context
from hal.engine import Engine
from hal.errors import InputError, RunError, suggest
from hal.inputs import InputChecker
from hal.model import Description
from hal.report import Placement, Report
from hal.request import Request
from hal.runtime.base import Runtime, closed_error
from hal.tensors import Feeds, TensorSpec
from hal.verification import Verifier


def _closed(feeds: Feeds) -> Sequence[Any]:
    raise closed_error()


class Session:
    """Made by `hal.load`. Thread-safe. It pickles as a recipe, which loads the model again."""

    def __init__(
        self,
        request: Request,
        description: Description,
        runtime: Runtime,
        engine: Engine,
        verifier: Verifier | None,
        recipe: Callable[[], "Session"],
    ) -> None:
        self.backend: str = request.backend
        self.context: Context = request.context
        self.inputs: tuple[TensorSpec, ...] = description.inputs
        self.outputs: tuple[TensorSpec, ...] = description.outputs
        self.report = Report(request.outcomes)
        self._device = request.device
        self._nodes = description.nodes
        self._runtime = runtime
        self._engine = engine
        self._verifier = verifier
        self._recipe = recipe
        self._check = InputChecker(self.inputs).check
        self._compute = engine.run
        self._output_names = [spec.name for spec in self.outputs]

    @functools.cached_property
    def placement(self) -> tuple[Placement, ...]:
        """Where each node of the model runs."""
        return tuple(Placement(*node, self.backend, self._device) for node in self._nodes)

    def run(self, inputs: Any, *, outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Run the model on a mapping of inputs, or on one array if it has one input.

        The result has every output in the model's order, or those named by `outputs`. Its arrays
        belong to the caller.
        """
        if outputs is not None:
            names = self._selected(outputs)
            everything = self.run(inputs)
            return {name: everything[name] for name in names}
        feeds = self._check(inputs)
        results = self._compute(feeds)
        names = self._output_names
        if len(results) != len(names):
            raise RunError(f"{self.backend} gave {len(results)} outputs, not {len(names)}")
        if self._verifier is not None:
            self._verifier.check(feeds, results)
        return dict(zip(names, results))  # noqa: B905 - a keyword makes zip take twice as long

    def _selected(self, outputs: Iterable[str]) -> list[str]:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            if name not in self._output_names:
                hint = suggest(str(name), self._output_names)
                raise InputError(f"unknown output {name!r}: {hint}")
        return names

    def close(self) -> None:
        """Free the network, its worker and its hold on the cache. Safe to repeat."""
        self._compute = _closed
        self._runtime.close()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[], "Session"], tuple[()]]:
        return self._recipe, ()

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name!r}: {spec}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"<hal.Session on {self.backend}: {inputs} -> {outputs}>"
