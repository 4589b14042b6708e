"""What the host writes for the driver, whichever format the model came in.

`plan.json` lists the network's `inputs` and `outputs`, each with a `name`, `shape` and `dtype`.
The last outputs are there only for hal's guards. `nodes` has the names and types that the layers'
names refer to by number.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hal.plugin import Array, Guard, UnsupportedError

Record = dict[str, Any]

EXACT = 2**24 - 1
"""Integers up to this size are exact in float32, and no larger one is rounded to them."""
INEXACT = f"Arm NN computes integers through float32, which is exact only up to {EXACT}"
Range = tuple[float, float, str]
"""A guard without its tensor."""

FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT16_MAX = float(np.finfo(np.float16).max)


def fp16_overflow(place: str) -> Range:
    # Arm NN clamps what overflows fp16, so the largest value is itself the sign of an overflow.
    problem = f"{place} overflows fp16, or was given a NaN or an infinity: turn fp16 off"
    return 1 - FLOAT16_MAX, FLOAT16_MAX - 1, problem


def exact_input(name: str) -> Guard:
    return Guard(name, -EXACT, EXACT, f"input {name!r} holds {{value}}, and {INEXACT}")


def check_fits_fp16(weights: Array, place: str) -> None:
    largest = np.nanmax(np.abs(weights), initial=0)
    if largest > FLOAT16_MAX:
        raise UnsupportedError(
            f"{place} has a weight of size {largest:g}, which overflows fp16: turn fp16 off"
        )


def save(folder: Path, plan: Record) -> None:
    (folder / "plan.json").write_text(json.dumps(plan))
