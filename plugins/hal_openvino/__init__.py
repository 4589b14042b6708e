"""The OpenVINO backend."""

import os
import sys
from pathlib import Path
from typing import Any

from hal.plugin import (
    Backend,
    BackendOptions,
    Model,
    Preparation,
    Request,
    Settings,
    UnsupportedError,
    Variant,
    hookimpl,
)

_PROMISED = """Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Div Erf Exp Flatten
Gather Gelu Gemm GlobalAveragePool HardSigmoid HardSwish LayerNormalization LeakyRelu MatMul MaxPool
Mul Pad Pow ReduceMean Relu Reshape Sigmoid Slice Softmax Split Sqrt Sub Tanh Transpose Where"""
_TIES = ("test_dynamicquantizelinear", "test_dynamicquantizelinear_expanded")
_RANDOM = "double double_expanded seed seed_expanded"
_HIDE_NAN = "Celu Clip Exp HardSigmoid Max MaxPool Min ReduceMax ReduceMin Relu Softmax"


class OpenVinoOptions(BackendOptions):
    static_shapes: bool = False
    """Compile for each set of input shapes, keeping a few. Quicker, if the same ones recur."""


@hookimpl
def hal_describe() -> Backend:
    return Backend(
        name="openvino",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module="openvino",
        install_hint="pip install 'inference-hal[openvino]'",
        options=OpenVinoOptions,
        isolate=True,  # It hangs after a fork, and its threads serve the whole process.
        thread_safe=True,
        int8_kernels=True,
        operators=frozenset(_PROMISED.split()),
        known_differences=dict.fromkeys(_TIES, "it divides by a reciprocal, which tips a tie")
        | {f"test_bernoulli_{name}": "it is random" for name in _RANDOM.split()},
    )


@hookimpl
def hal_configure(request: Request) -> Settings:
    context = request.context
    mask = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    threads = min(request.threads, len(request.cores or mask))
    request.applied("threads", "at most one for each core", threads)
    request.emulated("static_shapes", "hal prepares a network for each set of shapes if it is set")
    for name in ("bind_mode", "cores"):
        if getattr(context, name) and not request.isolated:
            request.unsupported(name, "its threads serve the whole process: use a worker")
    bf16 = context.fast_math and request.runtime["bf16"]
    if bf16:
        request.applied("fast_math", "it computes in bf16")
    elif context.fast_math:
        request.unsupported("fast_math", "this CPU has no bf16 instructions")
    config = {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": "f32",
    }
    return Settings({"static_shapes": request.options.static_shapes}, {"config": config})


@hookimpl
def hal_check_node(node: Any) -> str | None:
    from hal_openvino.nodes import refusal

    return refusal(node)


@hookimpl
def hal_rewrites() -> Any:
    from hal_openvino.nodes import REWRITES

    return REWRITES


@hookimpl
def hal_prepare(job: Preparation) -> dict[str, Any]:
    import onnx_ir as ir

    from hal_openvino.guards import guard

    model = job.graph()
    inputs = model.graph.inputs
    if job.settings["static_shapes"] and not all(x.shape and x.shape.is_static() for x in inputs):
        raise UnsupportedError("static_shapes is set")  # hal then asks again for each shape.
    limits = guard(model)
    ir.save(model, job.folder / "model.onnx", external_data="weights.bin")
    operators = set(job.model.description.operators)
    hides_nan = [] if "IsNaN" in operators else sorted(operators.intersection(_HIDE_NAN.split()))
    return {"inputs": [value.name for value in inputs], "limits": limits, "hides_nan": hides_nan}


@hookimpl
def hal_open(folder: Path, prepared: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    return {"path": str(folder / "model.onnx"), **prepared, **settings}


@hookimpl
def hal_tuning_candidates(model: Model, one_shape: bool) -> list[Variant]:
    dynamic = any(spec.static_shape is None for spec in model.description.inputs)
    return [Variant("static shapes", {"static_shapes": True})] if dynamic and one_shape else []
