"""Sending requests far outside the range that int8 was tuned on to the original model."""

import numpy as np

from hal.plugin.request import Request
from hal.session.copies import Copies, Copy
from hal.session.input_ranges import is_calibrated, out_of_range
from hal.session.plan import Plan
from hal.system import forking
from hal.tensors import Feeds


def _is_batch(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.ndim > 1 and len(array) > 1


class RangeGuard:
    def __init__(self, plan: Plan, request: Request) -> None:
        self._plan, self._request = plan, request
        self._count = 0
        # Dynamic int8 follows a lone row wherever it lies, but the rows of a batch share a scale.
        runs = plan.runs.description
        self._batches_only = runs.quantises_dynamically and not is_calibrated(runs)
        self._lock = forking.Lock()

    def diverts(self, copies: Copies[Copy], feeds: Feeds) -> Copy | None:
        """The original model's session, if the request needs it."""
        if type(feeds) is not dict and self._plan.model.format == "onnx":
            return None  # It goes to a relaxed copy, which is of the original model too.
        if self._batches_only and not any(_is_batch(feeds.get(x)) for x in self._plan.input_ranges):
            return None
        if not (cause := out_of_range(feeds, self._plan.input_ranges)):
            return None
        original = copies.get("original", lambda plan, _: plan.for_copy().replace(runs=plan.model))
        with self._lock:
            count = self._count = self._count + 1
            ran = f"{count} request{'s' * (count > 1)} outside the calibrated range ran"
            entry = self._plan.tuning["tuned_file"][1]
            self._request.emulated("tuned_file", f"{entry}; {ran} on the original model")
        if count == 1:
            self._request.report.warn(
                f"{cause}, so this request and any like it run on the original model, which is "
                "slower. Check how the input is scaled, or tune again on such inputs"
            )
        return original
