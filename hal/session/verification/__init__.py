"""The safety net: some of a session's runs are also computed by the reference.

`verifier` decides which runs, and keeps the verdict. `checker` makes one check, and finds the
optimiser pass that is to blame. A result within `tolerance` passes at once. Any other passes only
if `rounding` explains it, which it tells from the edited models of `probes`
or `tflite_probe`.
"""

from hal.session.verification.checker import reference_context, reference_plan, why_no_reference
from hal.session.verification.verifier import (
    Verifier,
    digest_inputs,
    is_constant,
    start_verifying,
)

__all__ = [
    "Verifier",
    "digest_inputs",
    "is_constant",
    "reference_context",
    "reference_plan",
    "start_verifying",
    "why_no_reference",
]
