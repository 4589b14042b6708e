"""What verification makes of a result, so that a comparison agrees with it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hal.errors import Error
from hal.session.difference import Difference, difference
from hal.session.plan import Plan
from hal.session.runner import open_runner
from hal.session.verification.checker import Checker, NoReference
from hal.session.verification.tolerance import Precision, Tolerance, distance, tensors_of
from hal.tensors import Feeds


def sharp_difference(actual: Any, expected: Any, precision: Precision) -> Difference:
    """Each value is judged by its own scale, which a mask of -1e4 leaves as it was."""
    found = difference(actual, expected)
    if not (found.unequal or found.needs) or found.needs == math.inf:
        return found
    needs = found.needs
    for a, e in zip(*(tensors_of({"": v}).values() for v in (actual, expected)), strict=True):
        tolerance, apart = Tolerance(e, precision), distance(a, e)
        if tolerance.share:
            needs = float(np.max(apart / tolerance.at(e) * tolerance.share, initial=needs))
        elif apart.any():
            return dataclasses.replace(found, needs=math.inf)
    return dataclasses.replace(found, needs=needs, relative=needs)


def is_verified(
    plan: Plan, precision: Precision, feeds: Feeds, outputs: Mapping[str, Any]
) -> bool | None:
    """Whether verification accepts these outputs. None if it can't judge them."""
    model = plan.model
    if plan.runs is not model or model.format != "onnx" or model.description.random:
        return None
    checker = Checker(plan, precision, open_runner, plan.context)
    try:
        return not checker.check(feeds, list(outputs.values())).mismatch
    except (Error, NoReference):
        return None
    finally:
        checker.close()
