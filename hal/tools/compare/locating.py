"""Choosing what to search for a mismatch, and saving the cut that shows it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hal.config.command_line import TUNING, command_line, flags
from hal.errors import Error
from hal.graph import cutting
from hal.session.difference import Difference, difference
from hal.storage import npz
from hal.tensors import Feeds
from hal.tools.compare import verdicts
from hal.tools.compare.flow import Cut, Flow
from hal.tools.compare.results import Divergence, Reproduction, TensorTolerance
from hal.tools.compare.search import NodeSearch
from hal.tools.compare.sides import Side, SideRun
from hal.tools.compare.survey import Tensors, first_beyond

_NOT_IN_A_CUT = (
    "No node can be named: no cut of the model shows the mismatch. It may need free dimensions, "
    "which a cut fixes, or it may not happen on every run."
)


@dataclass
class Locator:
    feeds: Feeds
    tolerance: TensorTolerance
    folder: Path | None
    """Where to save the smallest failing cut."""
    divergence: Divergence | None = None
    saved: Reproduction | None = None
    checked_each_node: bool = False
    notes: list[str] = field(default_factory=list)

    def locate(self, expected: SideRun, actual: SideRun, wrong: Mapping[str, Difference]) -> None:
        """`wrong` has the outputs that differ. With none and no error, each node is checked."""
        if expected.error or (not actual.error and _has_more_non_finite(expected, actual)):
            expected, actual = actual, expected
            swapped = actual.differences(expected, self.tolerance.measure)
            wrong = {name: swapped[name] for name in wrong}
        if expected.side.plan.runs.digest == actual.side.plan.runs.digest:
            self._search(expected, actual, wrong)
        else:
            self._between_graphs(expected, actual, wrong)

    def _search(self, trusted: SideRun, suspect: SideRun, wrong: Mapping[str, Difference]) -> None:
        plan, mismatch = suspect.side.plan, bool(wrong or suspect.error)
        if plan.runs is not plan.model:
            self.notes.append(f"The nodes are those of {plan.runs.name}, which tuning derived.")
        # What is folded away can be at fault too, but runtimes refuse more cuts that keep it.
        folded = None
        for verbatim in (False, True)[: 1 + mismatch]:
            flow = Flow(plan.runs, self.feeds, verbatim)
            if flow.steps == folded:
                break
            folded, search = flow.steps, NodeSearch(flow, trusted, suspect, wrong, self.tolerance)
            if found := search.run(shrink=self.folder is not None):
                self.divergence = found.divergence
                if self.folder and found.attempt:
                    sides, tolerance = (trusted.side, suspect.side), found.tolerance
                    self._save(self.folder, found.attempt.piece, sides, tolerance or self.tolerance)
                return
        if mismatch:
            self.notes.append(_NOT_IN_A_CUT)
        elif search.obstacle:
            self.notes.append(f"The nodes couldn't be checked one by one: {search.obstacle}")
        elif doubt := search.unconfirmed:
            self.notes.append(f"Node {doubt.node!r} is in doubt. {doubt.explanation}")
        else:
            self.checked_each_node = True
            self.notes.append("Each node agrees too, on the same inputs.")

    def _save(
        self, folder: Path, piece: Cut, sides: tuple[Side, Side], tolerance: TensorTolerance
    ) -> None:
        try:
            self.saved = _save_cut(folder, piece, *sides, tolerance)
        except (Error, OSError) as error:  # The finding is worth having without it.
            self.notes.append(f"The failing cut can't be written to {folder}: {error}")

    def _between_graphs(
        self, expected: SideRun, actual: SideRun, wrong: Mapping[str, Difference]
    ) -> None:
        """First, whether each side computes its own graph as the reference does."""
        for result in (actual, expected):
            side = result.side
            if side.is_reference and not result.error:
                continue
            reference = Side.reference(side.plan.runs, side.plan.context, side.progress)
            own = reference.run_whole(self.feeds)
            if own.error:
                self.notes.append(f"The reference fails on {side.plan.runs.name}: {own.error}")
                return
            differences = result.differences(own).items()
            its_wrong = {
                k: v for k, v in differences if k in wrong and not self.tolerance.passes(v)
            }
            if its_wrong or not wrong:
                self._search(own, result, its_wrong)
                return
        # The caller's own model first, so that the node named is one that they know.
        sides = sorted((expected.side, actual.side), key=lambda s: s.plan.runs is not s.plan.model)
        first, second = (Flow(side.plan.runs, self.feeds) for side in sides)
        output = max(wrong, key=lambda name: wrong[name].needs)
        self.divergence = _where_the_loss_passes(
            (first, second), (sides[0], sides[1]), output, self.tolerance
        )


def _has_more_non_finite(one: SideRun, other: SideRun) -> bool:
    return any(found.adds_non_finite for found in one.differences(other).values())


def _save_cut(
    folder: Path, piece: Cut, trusted: Side, suspect: Side, tolerance: TensorTolerance
) -> Reproduction:
    """As files for a bug report."""
    folder.mkdir(exist_ok=True)
    model, inputs, proto = folder / "model.onnx", folder / "inputs.npz", piece.proto()
    nodes = [(node.name, node.op_type) for node in proto.graph.node]
    cutting.save(proto, model)
    npz.write_arrays(inputs, piece.feeds)
    # Whatever isn't the reference is isolated without being asked.
    first, second = (s.context_for(nodes).without(*TUNING, "isolate") for s in (trusted, suspect))
    backends = [side.plan.backend for side in (trusted, suspect)]
    arguments: list[object]
    if trusted.is_reference:
        arguments = ["-b", backends[1], *flags(second, backends[1])]
    elif first == second:
        arguments = ["-b", backends[0], "-b", backends[1], *flags(first, *backends)]
    else:
        versus = folder / "versus.json"
        versus.write_text(second.to_json(), "utf-8")
        arguments = ["-b", backends[0], "-b", backends[1], *flags(first, backends[0])]
        arguments += ["--versus", versus]
    if tolerance.stated:
        arguments += ["--tolerance", tolerance.value]
    command = command_line(model, inputs, *arguments)
    (folder / "command.txt").write_text(f"{command}\n", "utf-8")
    return Reproduction(model, inputs, len(nodes), command)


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


def _where_the_loss_passes(
    flows: tuple[Flow, Flow], sides: tuple[Side, Side], output: str, tolerance: TensorTolerance
) -> Divergence:
    """For a model and one that tuning derived from it. The node is the first graph's.

    Only tensors that have kept their names can be compared.
    """
    flow, (ours, theirs) = flows[0], map(Tensors, flows, sides)
    own, other = map(_counterparts, flows)
    errors: dict[str, Difference] = {}
    for window in flow.windows(flow.upstream([output])):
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
