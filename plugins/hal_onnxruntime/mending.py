"""Mending the faults of kernels and passes that need a look at the whole graph."""

from typing import Any

import onnx_ir as ir

from hal.plugin import Preparation
from hal_onnxruntime.adapt import editing, infer_types
from hal_onnxruntime.crashes import avoid_crashes
from hal_onnxruntime.integers import may_round_activations, may_saturate
from hal_onnxruntime.qdq import FUSER, quantises_only_weights, unfaithful_passes
from hal_onnxruntime.saturation import keep_sums_exact
from hal_onnxruntime.source import LARGEST_COPIED


def _choices(job: Preparation, graph: ir.Graph) -> dict[str, Any]:
    avoided, entries = unfaithful_passes(graph, job.model.external_files), {}
    if may_round_activations(job.model) and not job.settings["fast_math"]:
        entries["session.qdq_matmulnbits_accuracy_level"] = "1"
        # That level has a quick kernel for 4 bits only. Weights of 8 are better kept in fp32.
        if not job.settings["device"] and quantises_only_weights(graph, bits=8):
            if 4 * job.model.size <= LARGEST_COPIED:
                entries["session.disable_quant_qdq"] = "1"
            else:
                avoided.append(FUSER)
    return {"avoided": avoided, "entries": entries}


def mend(job: Preparation, adapted: bytes | None) -> tuple[bytes | None, dict[str, Any]]:
    """The model, which is `adapted` if it needs no change, and keywords for `source_of`."""
    files, changed = job.model.external_files, False
    with editing(job, adapted) as (model, serialise):
        infer_types(model)
        choices = _choices(job, model.graph)
        if may_saturate(job.model) and not job.settings["fast_math"]:
            # A device takes QDQ nodes as they are, and TensorRT only with int8.
            changed = keep_sums_exact(model, files, fused=not job.settings["device"])
        changed |= avoid_crashes(model, files)
        return serialise() if changed else adapted, choices
