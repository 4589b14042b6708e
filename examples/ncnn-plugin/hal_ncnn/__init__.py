"""The hooks. What needs onnx is imported late, so that a load from the cache is quick."""

from pathlib import Path
from typing import Annotated

from hal.plugin import Backend, BackendOptions, Lossy, Recipe, Settings, Variant, hookimpl


class NcnnOptions(BackendOptions):
    bf16: Annotated[bool, Lossy(tolerance=0.05)] = False
    """Keep weights and activations in bfloat16."""


@hookimpl
def hal_describe():
    return Backend(
        name="ncnn",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module="ncnn",
        options=NcnnOptions,
        isolate=True,  # OpenMP's threads serve the whole process, and don't survive a fork.
        static_shapes=True,
        operators=frozenset({"Add", "Conv", "Gemm", "MatMul", "Mul", "Relu", "Softmax"}),
    )


@hookimpl
def hal_configure(request):
    request.applied("threads")
    request.applied("bf16")
    request.applied("fast_math", "convolutions may use Winograd's method")
    options = {"num_threads": request.threads, "use_bf16_storage": request.options.bf16}
    return Settings(open={**options, "use_winograd_convolution": request.context.fast_math})


@hookimpl
def hal_check_node(node):
    from hal_ncnn.layers import refusal

    return refusal(node)


@hookimpl
def hal_rewrites():
    from hal_ncnn.layers import item_by_item

    return {"Conv": item_by_item}


@hookimpl
def hal_prepare(job):
    from hal_ncnn.converter import prepare

    return prepare(job)


@hookimpl
def hal_open(folder, prepared, settings):
    return {**prepared, **settings, "weights": (folder / "weights.bin").read_bytes()}


@hookimpl
def hal_tuning_candidates():
    return [Recipe("own int8", {}, side_file="json"), Variant("bf16", {"bf16": True})]


@hookimpl
def hal_derive(job):
    from hal_ncnn.converter import calibrate

    calibrate(job)
