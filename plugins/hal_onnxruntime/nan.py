"""Keeping NaN from the CPU's kernels that would hide it. This is quick to import."""

import contextlib

from hal.plugin import Guard, ModelError, Preparation
from hal_onnxruntime.operators import SKIP_NAN


def guard_nan(job: Preparation, adapted: bytes | None) -> tuple[bytes | None, list[Guard]]:
    """The model with its NaNs passed on or watched, and the guards to declare once it loads."""
    if not SKIP_NAN.isdisjoint(job.model.description.operators):
        from hal_onnxruntime.nan_mending import keep_nan

        with contextlib.suppress(ModelError):  # If it is invalid, the runtime says why.
            adapted = keep_nan(job, adapted)
    return adapted, []


def keep_nan(job: Preparation, adapted: bytes | None) -> bytes | None:
    return guard_nan(job, adapted)[0]
