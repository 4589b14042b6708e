"""Requests that override an input's default, or that contradict the model's declared shapes.

Optimisers, batching and shape analysis all believe what a model declares. So each kind of such
request runs on a copy of the model whose declarations are true of it, which is opened, cached and
verified like any other model. Ordinary requests keep a network with the defaults folded in.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from hal.errors import BackendUnavailableError, InputError, ModelError, RunError
from hal.runtime.base import Call, closed_error
from hal.session.inputs import RelaxedFeeds
from hal.session.plan import Plan, cache_for
from hal.system import forking
from hal.tensors import Feeds, TensorSpec

Answer = Callable[[Feeds, Call | None], dict[str, Any]]
Open = Callable[[Plan, contextlib.ExitStack], Answer]

_OPEN_COPIES = 4


class _Copy:
    """Each run holds this, so one that is evicted is closed after the last of them."""

    @forking.postponed()
    def __init__(self, plan: Plan, specs: tuple[TensorSpec, ...], open_plan: Open) -> None:
        from hal.model.editing import as_model, with_inputs

        cache = cache_for(plan.context, in_memory=plan.model.origin is None)
        with contextlib.ExitStack() as resources:
            proto = with_inputs(plan.model, specs)
            model = resources.enter_context(as_model(proto, plan.model, cache))
            # Not the model that tuning derived, which may rest on the old declarations.
            plan = plan.for_copy(cache_dir=cache.folder).replace(
                model=model, runs=model, lossy=False, tuning={}, input_ranges={}, quiet=False
            )
            self.answer = open_plan(plan, resources)
            self.close = weakref.finalize(self, resources.pop_all().close)
        self.close.atexit = False


class RelaxedCopies:
    """The most recently used stay open."""

    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        self._plan, self._warn = plan, warn
        self._copies: dict[tuple[TensorSpec, ...], _Copy] = {}
        self._lock = forking.Lock()
        self._closed = False

    def answer(
        self, feeds: RelaxedFeeds, call: Call | None, as_declared: Answer, open_plan: Open
    ) -> dict[str, Any]:
        try:
            if self._plan.model.format != "onnx":  # It can't be edited, so its runtime decides.
                return as_declared(dict(feeds), call)
            copy = self._copy_for(feeds.specs, open_plan)
            return copy.answer(dict(feeds), call)
        except (InputError, ModelError) as error:
            if not feeds.doubt:
                raise
            raise InputError(f"{feeds.doubt}, and the model can't run so: {error}") from error

    def _copy_for(self, specs: tuple[TensorSpec, ...], open_plan: Open) -> _Copy:
        with self._lock:
            if self._closed:
                raise closed_error()
            is_open = specs in self._copies
            copy = self._copies.pop(specs) if is_open else self._open(specs, open_plan)
            self._copies[specs] = copy
            if len(self._copies) > _OPEN_COPIES:
                del self._copies[next(iter(self._copies))]
            return copy

    def _open(self, specs: tuple[TensorSpec, ...], open_plan: Open) -> _Copy:
        plan = self._plan
        if plan.runs is not plan.model and not self._copies:
            self._warn(
                "requests that override a default or contradict a declared shape run on "
                f"{plan.model.name} as it is written, and not on its tuned copy"
            )
        try:
            return _Copy(plan, specs, open_plan)
        except BackendUnavailableError as error:  # In a run, the machine's fault has another class.
            raise RunError(str(error)) from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._copies:
                self._copies.popitem()[1].close()
