"""All the edits, in one pass: the model is parsed, inferred and serialised once."""

from typing import Any

import onnx_ir as ir

from hal.plugin import Array, Model, Preparation
from hal_onnxruntime import suspects
from hal_onnxruntime.edits import Edited
from hal_onnxruntime.edits.adapt import adapt_model
from hal_onnxruntime.edits.checks import Checks
from hal_onnxruntime.edits.crashes import avoid_crashes
from hal_onnxruntime.edits.doubles import keep_integers_exact
from hal_onnxruntime.edits.loading import annotate, editing, name_nodes, stored, value_names
from hal_onnxruntime.edits.nan import NanFlow
from hal_onnxruntime.edits.older import avoid_older_faults
from hal_onnxruntime.edits.qdq import (
    FUSER,
    keep_sums_exact,
    quantises_only_weights,
    unfaithful_passes,
)
from hal_onnxruntime.source import LARGEST_COPIED
from hal_onnxruntime.suspects import may_round_activations, may_saturate

_SMALL_WEIGHT = 1 << 16


def _choices(job: Preparation, graph: ir.Graph) -> dict[str, Any]:
    avoided, entries = unfaithful_passes(graph), {}
    if may_round_activations(job.model) and not job.settings["fast_math"]:
        entries["session.qdq_matmulnbits_accuracy_level"] = "1"
        # That level has a quick kernel for 4 bits only. Weights of 8 are better kept in fp32.
        if not job.settings["device"] and quantises_only_weights(graph, bits=8):
            if 4 * job.model.size <= LARGEST_COPIED:
                entries["session.disable_quant_qdq"] = "1"
            else:
                avoided.append(FUSER)
    return {"avoided": avoided, "entries": entries}


def _truncates(node: Any) -> bool:
    return node.op_type in suspects.CASTS and suspects.may_truncate(
        node.inputs[0].dtype or 0, node.outputs[0].dtype or 0
    )


def _guard_nan(checks: Checks, source: Model) -> None:
    def read(value: ir.Value) -> Array | None:
        """A check in front of the kernel costs a huge model less than reading it would."""
        large = value.const_value is not None and value.const_value.size > _SMALL_WEIGHT
        return None if large and source.size > LARGEST_COPIED else stored(value)

    flow = NanFlow(checks, read)
    flow.protect()
    flow.finish()


def edit(job: Preparation, refused: bool, guarded: bool) -> Edited:
    """`refused`: the runtime won't load the model. `guarded`: add the CPU's guards too."""
    source, settings, edited = job.model, job.settings, Edited()
    older = settings["older"] and suspects.may_meet_older_faults(source)
    mends = older or suspects.may_need_mending(source)
    with editing(source, refused=refused) as (model, serialise):
        graph, adapts = model.graph, refused or suspects.may_need_adapting(source)
        changed = adapts and adapt_model(model, job, refused)
        if mends or guarded:
            annotate(model, source)
        hides = guarded and (
            suspects.may_hide_nan(source) or any(map(_truncates, graph.all_nodes()))
        )
        checks = Checks(graph, on_cpu=True)
        if mends:
            edited.choices = _choices(job, graph)
            if may_saturate(source) and not settings["fast_math"]:
                # A device takes QDQ nodes as they are, and TensorRT only with int8.
                keep_sums_exact(checks, fused=not settings["device"])
            avoid_crashes(checks)
        if older:
            avoid_older_faults(checks)
        if hides:
            _guard_nan(checks, source)
        if guarded:
            keep_integers_exact(checks)
            edited.guards = checks.guards
        if checks.changed:
            graph.sort()
        if settings["profiled"] and not settings["device"]:
            names = name_nodes(graph, source.description.nodes)
            edited.names = value_names(graph, names) | names
        if changed or checks.changed or edited.names:
            edited.content = serialise()
    return edited
