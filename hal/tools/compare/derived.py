"""Two sides that run different graphs, because tuning derived one from the model."""

from collections import defaultdict

from hal.session.difference import Difference, difference
from hal.tools.compare import verdicts
from hal.tools.compare.flow import Flow
from hal.tools.compare.results import Divergence, Tolerance
from hal.tools.compare.sides import Side
from hal.tools.compare.survey import first_beyond
from hal.tools.compare.tensors import Tensors


def _counterparts(flow: Flow) -> dict[str, str]:
    """Each tensor as its readers get it. Quantisers leave a Relu or a Clip to the rounding."""
    readers = defaultdict(list)
    for step in flow.steps:
        for name in step.reads:
            readers[name].append(step)

    def as_read(name: str) -> str:
        rounded = (s.writes[0] for s in readers[name] if s.op_type == "QuantizeLinear")
        restored = (s for each in rounded for s in readers[each] if s.op_type == "DequantizeLinear")
        return next((step.writes[0] for step in restored), name)

    return {name: as_read(name) for name in flow.made_by(range(len(flow.steps)))}


def where_the_loss_passes(
    flows: tuple[Flow, Flow], sides: tuple[Side, Side], output: str, tolerance: Tolerance
) -> Divergence:
    """Only tensors that have kept their names can be compared. The node is the first graph's."""
    flow, (ours, theirs) = flows[0], map(Tensors, flows, sides)
    own, other = map(_counterparts, flows)
    errors: dict[str, Difference] = {}
    for window in flow.windows(flow.upstream([output], stop=lambda _: False)):
        names = [name for name in flow.made_by(window) if name in other]
        expected, actual = ours.get(own[n] for n in names), theirs.get(other[n] for n in names)
        errors |= {name: difference(actual[other[name]], expected[own[name]]) for name in names}
    comparable = {name: found for name, found in errors.items() if _is_alike(flow, name, found)}
    crossing = first_beyond(flow, comparable, output, tolerance)
    why = "No backend is at fault: the loss is in the model that tuning derived, with other nodes."
    if tolerance.passes(errors[crossing]):
        why += " It vanishes when every tensor is exposed, so it comes from the fused int8 kernels."
    else:
        why += (
            f" Among the {len(comparable)} tensors that both models have, it passes the tolerance "
            f"at {crossing!r}, which {errors[crossing]}."
        )
    return verdicts.at(flow, crossing, "tuning", why)


def _is_alike(flow: Flow, name: str, found: Difference) -> bool:
    """Tuning may change a tensor's layout, or move a scale into the normalisation that makes it."""
    normalised = flow.steps[flow.makers[name]].op_type.endswith("Normalization")
    return found.relative is not None and not normalised
