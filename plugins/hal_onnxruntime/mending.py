"""Mending the faults of kernels and passes that need a look at the whole graph."""

from hal.plugin import Preparation
from hal_onnxruntime.adapt import editing, infer_types
from hal_onnxruntime.crashes import avoid_crashes
from hal_onnxruntime.integers import may_saturate
from hal_onnxruntime.qdq import unfaithful_passes
from hal_onnxruntime.saturation import keep_sums_exact


def mend(job: Preparation, adapted: bytes | None) -> tuple[bytes | None, list[str]]:
    """The model, which is `adapted` if it needs no change, and the passes to keep from it."""
    files, changed = job.model.external_files, False
    with editing(job, adapted) as (model, serialise):
        infer_types(model)
        avoided = unfaithful_passes(model.graph, files)
        if may_saturate(job.model) and not job.settings["fast_math"]:
            # A device takes QDQ nodes as they are, and TensorRT only with int8.
            changed = keep_sums_exact(model, files, fused=not job.settings["device"])
        changed |= avoid_crashes(model, files)
        return serialise() if changed else adapted, avoided
