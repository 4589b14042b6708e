"""Saying what was found."""

from collections.abc import Mapping

from hal.comparing.cuts import Attempt
from hal.comparing.flow import Flow
from hal.comparing.results import Cause, Divergence, listed
from hal.difference import Difference

FP16_MAX = 65504.0
_WITH_A_BODY = ("If", "Loop", "Scan", "SequenceMap")


def at(flow: Flow, tensor: str, cause: Cause, why: str, cut: Attempt | None = None) -> Divergence:
    step = flow.steps[flow.makers[tensor]]
    if step.op_type in _WITH_A_BODY:
        why += " Its body is compared as a whole."
    return Divergence(step.name, step.op_type, cause, why, _names(flow, cut) if cut else ())


def _names(flow: Flow, attempt: Attempt) -> tuple[str, ...]:
    return tuple(flow.steps[place].name for place in attempt.piece.steps)


def _overflows(attempt: Attempt, lowered: bool) -> bool:
    found = attempt.wrong.get(attempt.worst)
    infinite = found is not None and found.infinities[1] > found.infinities[0]
    said = "overflow" in str(attempt.error)
    in_fp16 = lowered or (found is not None and found.half)
    return in_fp16 and (infinite or said or attempt.largest > FP16_MAX)


def of_cut(flow: Flow, attempt: Attempt, lowered: bool, exposed: bool) -> Divergence:
    """`exposed` says that the nodes were also checked with every tensor as an output."""
    tensor, names = attempt.worst, _names(flow, attempt)
    alone = len(names) == 1
    cut = "Cut out alone" if alone else f"In a cut of {len(names)} nodes ({listed(names)})"
    if attempt.error:
        what = f"{cut}, it fails: {str(attempt.error).rstrip('.')}."
    else:
        what = f"{cut}, on the same inputs, its output {tensor!r} {attempt.wrong[tensor]}."
    cause: Cause
    if _overflows(attempt, lowered):
        cause, why = "overflow", "fp16 overflows there."
        if attempt.largest > FP16_MAX:
            why += f" Its values reach {attempt.largest:.3g}, and fp16 ends at {FP16_MAX:g}."
    elif attempt.error:
        cause, why = "failure", "The runtime fails there."
    elif alone or all(not flow.made_by([place]) for place in attempt.piece.steps[:-1]):
        cause, why = "node", "The node itself is computed differently."
        if lowered:
            why += " It may need more precision than this side has."
    elif exposed:
        cause, why = "fusion", "These nodes go wrong only together, as when a runtime fuses them."
    else:
        cause, why = "nodes", "No fewer of these nodes show it. It may be a fusion, or rounding."
    return at(flow, tensor, cause, f"{why} {what}", attempt)


def of_exposure(flow: Flow, tensor: str, found: Difference) -> Divergence:
    why = (
        f"With every tensor exposed, on the same inputs, its output {tensor!r} {found}. "
        "No cut of the model confirms it."
    )
    return at(flow, tensor, "node", why)


def of_small_fault(flow: Flow, attempt: Attempt, tensor: str, error: float) -> Divergence:
    names = _names(flow, attempt)
    why = (
        f"The node itself is computed differently. On the same inputs, its output {tensor!r} "
        f"differs by {error:.2g}, which is small but more than rounding explains. In a cut of "
        f"{len(names)} nodes, the error passes the tolerance at {names[-1]!r}."
    )
    return at(flow, tensor, "node", why, attempt)


def of_rounding(flow: Flow, crossing: str, own: Mapping[str, float], lowered: bool) -> Divergence:
    largest = max(own, key=own.__getitem__)
    source = flow.steps[flow.makers[largest]].name
    why = (
        "No node is at fault: rounding has built up, and passes the tolerance here. On the same "
        f"inputs, no node up to this one differs by more than {own[largest]:.2g} ({source!r})."
    )
    return at(flow, crossing, "rounding", f"{why} fp32 would round less." if lowered else why)
