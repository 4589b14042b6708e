"""`tuning_mode="update"`: a session that tunes what its file lacks, on the first real inputs."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from hal.config.context import Context
from hal.errors import Error, InputError
from hal.model import Model
from hal.session.plan import Plan
from hal.session.scheduling.batching import Outputs
from hal.session.session import Session, closed
from hal.session.verification import is_constant
from hal.tuning.budget import Budget


class UpdatingSession(Session):
    def __init__(
        self,
        plan: Plan,
        reload: Callable[[], Session],
        plan_for: Callable[[Model, str | None, Context], Plan],
    ) -> None:
        super().__init__(plan, reload)
        self._plan_for = plan_for
        self._pending = True

    def run(self, inputs: Any, **settings: Any) -> Outputs:
        if self._pending and self.description.stateful:
            self._tune_once(inputs)  # The tuned network must see every request.
        elif self._pending:
            with self._lock:
                # Untuned first, so that bad inputs raise as usual and nothing is tuned on them.
                results = super().run(inputs, **settings)
                if not is_constant(self._check(inputs)):
                    self._tune_once(inputs)
                return results
        return super().run(inputs, **settings)

    def submit(self, inputs: Any, **settings: Any) -> Future[Outputs]:
        self._tune_once(inputs)
        return super().submit(inputs, **settings)

    async def run_async(self, inputs: Any, **settings: Any) -> Outputs:
        if self._pending:
            import asyncio

            inputs = copy.deepcopy(self._check(inputs))
            await asyncio.to_thread(self._tune_once, inputs)
        return await super().run_async(inputs, **settings)

    def map(self, requests: Iterable[Any], **settings: Any) -> Iterator[Outputs]:
        requests = iter(requests)
        first = list(itertools.islice(requests, 1))
        for inputs in first:
            self._tune_once(inputs)
        return super().map(itertools.chain(first, requests), **settings)

    def _tune_once(self, inputs: Any) -> None:
        from hal.tuning.tuner import Tuner

        plan = self._runner.plan
        model, backend, context = plan.model, plan.asked_backend, plan.asked_context or plan.context
        with self._lock:
            if not self._pending or self._compute is closed:
                return
            try:
                Tuner(model, backend, context, Budget()).run([inputs], None, only_if_missing=True)
                untuned, idle = self._runner, self._scheduler is None
                self._open(self._plan_for(model, backend, context))
            except InputError:
                return  # The request itself will fail, and a later one can be tuned on.
            except Error as error:
                self._pending = False
                self._runner.request.unsupported("tuned_file", f"it couldn't be updated: {error}")
                self._runner.request.report.warn_or_raise_unsupported("tuned_file")
                return
            if idle:
                untuned.close()
            self._pending = False
