"""The two things that are compared, and running a model or a piece of it on one."""

from __future__ import annotations

import os
import shlex
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hal import loading
from hal.config import registry
from hal.config.backend import reference_backend
from hal.config.command_line import NO_BEARING_ON_RESULTS, flags
from hal.config.context import Context, checked_context
from hal.errors import (
    ContextError,
    Error,
    InputError,
    MismatchError,
    RunError,
    RunTimeoutError,
    UnsupportedError,
    WorkerError,
)
from hal.model import Model, ModelSource, read_model
from hal.plugin.request import Request
from hal.progress import Progress
from hal.session.difference import Difference, difference
from hal.session.plan import Plan
from hal.session.session import Session, runner_of
from hal.session.verification import reference_context, why_no_reference
from hal.session.verification.tolerance import FP32, Precision, lowers_precision, precision_of
from hal.storage.cache import Cache

if TYPE_CHECKING:
    from hal.tools.compare.flow import Cut

Choice = tuple[str | None, Context]
# A refusal or a missing runtime isn't among them: its own message says all there is to say.
_FAILURES = (InputError, MismatchError, RunError, RunTimeoutError, WorkerError)
_SHARED = ("threads", "cores", "cache", "cache_dir", "verbose")


def choice_of(side: object) -> Choice:
    match side:
        case None | str():
            return side, Context()
        case Context():
            return None, side
        case (None | str() as backend, context):
            return backend, checked_context(context)
    raise ContextError(
        f"a side is a backend's name, a hal.Context or a pair of them, not {side!r:.80}"
    )


@dataclass(frozen=True)
class SideRun:
    """What one side made of the whole model."""

    side: Side
    outputs: dict[str, Any]
    error: Error | None
    precision: Precision
    lowers_precision: bool

    def differences(
        self, expected: SideRun, measure: Callable[[Any, Any], Difference] = difference
    ) -> dict[str, Difference]:
        names = [name for name in expected.outputs if name in self.outputs]
        return {name: measure(self.outputs[name], expected.outputs[name]) for name in names}


@dataclass(frozen=True)
class Side:
    plan: Plan
    label: str
    progress: Progress
    is_reference: bool = False

    @classmethod
    def reference(cls, model: Model, like: Context, progress: Progress) -> Self:
        backend = reference_backend(model.format)
        if (reason := why_no_reference(model, like)) or not backend:
            raise UnsupportedError(f"{reason}: name two backends or two contexts to compare")
        plan = Plan.untuned(model, backend, reference_context(like, backend))
        return cls(plan, backend, progress, True)

    @classmethod
    def chosen(cls, model: Model, choice: Choice, progress: Progress) -> Self:
        backend, context = choice[0], choice[1].without("tuning_mode")  # Comparing tunes nothing.
        plan = loading.plan_for(model, backend and registry.plugin(backend).name, context)
        spelt = shlex.join(flags(context.without(*_SHARED), plan.backend))
        if not spelt and any(took_effect for took_effect, _ in plan.tuning.values()):
            spelt = "with the model's own tuning"
        label = f"{plan.backend} ({spelt})" if spelt else plan.backend
        changes: dict[str, Any] = {"verify": False}
        if context.isolate is None and os.name == "posix":
            changes["isolate"] = True  # So that a crash is a finding, and not the end.
        plan = plan.replace(context=plan.context.replace(**changes))
        return cls(plan, label, progress)

    def run_whole(self, inputs: Any) -> SideRun:
        self.progress(f"Running the model on {self.label}")
        request: Request | None = None
        try:
            with Session(self.plan) as session:
                request = runner_of(session).request
                outputs, error = session.run(inputs), None
        except _FAILURES as failure:
            outputs, error = {}, failure
        if request is None:
            return SideRun(self, outputs, error, FP32, False)
        return SideRun(self, outputs, error, precision_of(request), lowers_precision(request))

    def context_for(self, nodes: Sequence[tuple[str, str]]) -> Context:
        """For a piece with these nodes, in which the model's own indices mean nothing."""
        context = self.plan.context.without(*NO_BEARING_ON_RESULTS)
        if context.force_unsupported:
            listed = set(map(str, context.force_unsupported))
            everything = self.plan.runs.description.nodes
            indices = listed.difference(*everything)  # A name comes first, as it does at load.
            forced = {(*n,) for i, n in enumerate(everything) if str(i) in indices or listed & {*n}}
            names = [node[0] for node in nodes if (*node,) in forced]
            context = context.replace(force_unsupported=names or None)
        return context

    def run(self, piece: Cut) -> dict[str, Any]:
        """The piece's outputs. It leaves nothing in the cache, and warns of nothing again."""
        from hal.graph.cutting import save

        self.progress("Searching, with pieces of the model")
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            source: ModelSource = Path(folder) / "piece.onnx"
            if self.plan.runs.path:
                save(piece.proto(), Path(folder) / "piece.onnx")
            else:
                source = piece.proto()  # A model given in memory may be secret.
            model = read_model(source, Cache(None))
            context = self.context_for(model.description.nodes).replace(cache=False, verify=False)
            plan = self.plan.replace(model=model, runs=model, context=context)
            with Session(plan) as session:
                return dict(zip(piece.outputs, session.run(piece.feeds).values(), strict=True))
