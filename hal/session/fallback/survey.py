"""Which of a model's nodes a backend can't run."""

from collections.abc import Mapping

from hal.config.registry import Plugin
from hal.graph.cutting import Cutter
from hal.graph.lowering import refused_in
from hal.graph.nodes import origin


def survey(cutter: Cutter, plugin: Plugin, known: Mapping[int, str]) -> dict[int, str]:
    """The reason for each step that has to fall back, by its index, including those `known`."""
    reasons: dict[int, str] = {}
    if plugin.implements("hal_check_node"):
        for node, reason in refused_in(cutter.draft, plugin, cutter.model.name)[1].items():
            reasons.setdefault(origin(node).index, reason)
    reasons |= known
    return {step.index: reasons[step.index] for step in cutter.steps if step.index in reasons}
