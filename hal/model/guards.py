"""Guards: ranges that a network's tensors must stay in, for its results to be right.

Plugins and `hal.graph` declare them. A session enforces them, always as an InputError.
"""

import math
from typing import NamedTuple

import numpy as np

from hal.errors import InputError
from hal.tensors import Array

_FLOAT32 = np.dtype(np.float32)
_LARGE = 4096


class Guard(NamedTuple):
    """A run fails if the tensor holds NaN, or a number outside `low` to `high` inclusive."""

    tensor: str | int
    """The name of an input of the model or an output of the network, or a position among the
    network's results."""
    low: float
    high: float
    problem: str
    """What to tell the caller. `{value}` in it stands for the offending number."""

    def check(self, array: Array) -> None:
        _, low, high, problem = self
        if (size := array.size) == 1 and low <= array.item() <= high:
            return
        # The norm bounds every item, and takes one quick pass where the extremes take two.
        large = size > _LARGE and array.dtype == _FLOAT32 and low == -high
        if not size or (large and math.sqrt(np.vdot(array, array)) * 2 < high):
            return
        # These point at a NaN too, and a call costs a tenth of one of min or max.
        value = array.item(array.argmax())
        if value <= high and low > -math.inf:
            value = array.item(array.argmin())
        if not low <= value <= high:
            error = InputError(problem.replace("{value}", str(value)))
            error.declined = True
            raise error
