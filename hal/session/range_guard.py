"""Sending requests far outside the range that int8 was tuned on to the original model."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from hal.plugin.request import Request
from hal.session.input_ranges import is_calibrated, out_of_range
from hal.session.plan import Plan
from hal.system import forking
from hal.tensors import Feeds

_Session = TypeVar("_Session")


def _is_batch(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.ndim > 1 and len(array) > 1


class RangeGuard(Generic[_Session]):
    def __init__(self, plan: Plan, request: Request, open_copy: Callable[[Plan], _Session]) -> None:
        self._plan, self._request, self._open_copy = plan, request, open_copy
        self._original: _Session | None = None
        self._count = 0
        # Dynamic int8 follows a lone row wherever it lies, but the rows of a batch share a scale.
        runs = plan.runs.description
        self._batches_only = runs.quantises_dynamically and not is_calibrated(runs)
        self._lock = forking.Lock()

    def diverts(self, feeds: Feeds) -> _Session | None:
        """The original model's session, if the request needs it. It is opened on first use."""
        if self._batches_only and not any(_is_batch(feeds.get(x)) for x in self._plan.input_ranges):
            return None
        if not (cause := out_of_range(feeds, self._plan.input_ranges)):
            return None
        plan = self._plan
        with self._lock:
            if self._original is None:
                original = plan.for_copy().replace(runs=plan.model, input_ranges={})
                self._original = self._open_copy(original)
            count = self._count = self._count + 1
            ran = f"{count} request{'s' * (count > 1)} outside the calibrated range ran"
            entry = plan.tuning["tuned_file"][1]
            self._request.emulated("tuned_file", f"{entry}; {ran} on the original model")
        if count == 1:
            self._request.report.warn(
                f"{cause}, so this request and any like it run on the original model, which is "
                "slower. Check how the input is scaled, or tune again on such inputs"
            )
        return self._original
