"""Saying what was found."""

from collections.abc import Mapping

from hal.session.difference import Difference
from hal.tools.compare.cuts import CutRun
from hal.tools.compare.flow import Flow
from hal.tools.compare.results import Cause, Divergence, listed
from hal.tools.compare.splicing import Splice

FP16_MAX = 65504.0
_WITH_A_BODY = ("If", "Loop", "Scan", "SequenceMap")
_APPROXIMATED = ("Cos", "Erf", "Exp", "Log", "Sigmoid", "Sin", "Softplus", "Tanh")
_NODE = "The node itself is computed differently."
_FUSION = "These nodes go wrong only together, as when a runtime fuses them."


def at(flow: Flow, tensor: str, cause: Cause, why: str, cut: CutRun | None = None) -> Divergence:
    step = flow.steps[flow.makers[tensor]]
    if step.op_type in _WITH_A_BODY:
        why += " Its body is compared as a whole."
    return Divergence(step.name, step.op_type, cause, why, _names(flow, cut) if cut else ())


def _names(flow: Flow, attempt: CutRun) -> tuple[str, ...]:
    return tuple(flow.steps[place].name for place in attempt.piece.steps)


def _is_one_node(flow: Flow, attempt: CutRun) -> bool:
    """Any others only make what can't be fed to it."""
    return not flow.made_by(attempt.piece.steps[:-1])


def _overflows(attempt: CutRun, lowered: bool) -> bool:
    found = attempt.wrong.get(attempt.worst)
    infinite = found is not None and found.infinities[1] > found.infinities[0]
    said = "overflow" in str(attempt.error)
    in_fp16 = lowered or (found is not None and found.half)
    return in_fp16 and (infinite or said or attempt.largest > FP16_MAX)


def of_cut(flow: Flow, attempt: CutRun, lowered: bool, exposed: bool) -> Divergence:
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
    elif _is_one_node(flow, attempt):
        cause, why = "node", _NODE
        if lowered:
            why += " It may need more precision than this side has."
    elif exposed:
        cause, why = "fusion", _FUSION
    else:
        cause, why = "nodes", "No fewer of these nodes show it. It may be a fusion, or rounding."
    return at(flow, tensor, cause, f"{why} {what}", attempt)


def of_exposure(flow: Flow, tensor: str, found: Difference) -> Divergence:
    why = (
        f"With every tensor exposed, on the same inputs, its output {tensor!r} {found}. "
        "No cut of the model confirms it."
    )
    return at(flow, tensor, "node", why)


def of_small_fault(flow: Flow, splice: Splice, error: float, growth: CutRun | None) -> Divergence:
    """`error` is the output's in all. In `growth`, this fault alone passes the tolerance."""
    cut, tensor = splice.attempt, splice.attempt.worst
    names, steps = _names(flow, cut), cut.piece.steps
    why = (
        f"On the same inputs, its output {tensor!r} {cut.wrong[tensor]}. That is small, but more "
        f"than rounding explains, and later nodes amplify it: it puts the model's output off by "
        f"{splice.effect:.2g}, of {error:.2g} in all."
    )
    if growth:
        why += f" It passes the tolerance at {_names(flow, growth)[-1]!r}."
    if _is_one_node(flow, cut):
        return at(flow, tensor, "node", f"{_NODE} {why}", growth or cut)
    why = f"{_FUSION} The cut has {len(names)} nodes ({listed(names)}). {why}"
    functions = [place for place in steps if flow.steps[place].op_type in _APPROXIMATED]
    if len(functions) == 1:
        function = flow.steps[functions[0]]
        why += f" The fused kernel probably approximates {function.op_type} coarsely."
        tensor = function.writes[0]
    return at(flow, tensor, "fusion", why, cut)


def of_rounding(flow: Flow, crossing: str, own: Mapping[str, float], lowered: bool) -> Divergence:
    """`own` has the errors that nodes were seen to add."""
    largest = max(own, key=own.__getitem__)
    source = flow.steps[flow.makers[largest]].name
    why = (
        "No node is at fault: rounding has built up, and passes the tolerance here. On the same "
        f"inputs, {source!r} adds the most, {own[largest]:.2g} of its output's scale."
    )
    return at(flow, crossing, "rounding", f"{why} fp32 would round less." if lowered else why)
