"""The OpenVINO backend."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hal.plugin import (
    Backend,
    Context,
    Model,
    Preparation,
    Request,
    Settings,
    UnsupportedError,
    Variant,
    first_present,
    hookimpl,
)
from hal_openvino.options import OpenVinoOptions, configure

_DECLARED = """Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Div Erf Exp Flatten
Gather Gelu Gemm GlobalAveragePool HardSigmoid HardSwish LayerNormalization LeakyRelu MatMul MaxPool
Mul Pad Pow ReduceMean Relu Reshape Sigmoid Slice Softmax Split Sqrt Sub Tanh Transpose Where"""
_TIES = ("test_dynamicquantizelinear", "test_dynamicquantizelinear_expanded")
_RANDOM = "double double_expanded seed seed_expanded"
_NEVER_RUN = {
    "devices": "Only the CPU has run. No GPU or NPU has.",
    "cache": "Compiled models are kept for GPUs and NPUs only, and that was tried on the CPU.",
    "npu_frequency": "It has never run on an NPU.",
    "gpu_fp16": "It has never run on a GPU.",
    "cpu_fp16": "It has never run on a CPU with fp16 arithmetic.",
}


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
        refuses_nan=True,
        operators=frozenset(_DECLARED.split()),
        known_differences=dict.fromkeys(_TIES, "it divides by a reciprocal, which tips a tie")
        | {f"test_bernoulli_{name}": "it is random" for name in _RANDOM.split()},
        never_run=_NEVER_RUN,
    )


@hookimpl
def hal_choose_device(context: Context, runtime: Mapping[str, Any]) -> str:
    present = [
        device
        for device, facts in runtime["hardware"].items()
        if device == "cpu" or (context.vendor or "") in facts["name"].lower()
    ]
    return first_present("openvino", context.devices, present)


@hookimpl
def hal_identify_device(runtime: Mapping[str, Any], device: str) -> str:
    return str(runtime["hardware"][device]["name"])


@hookimpl
def hal_configure(request: Request) -> Settings:
    return configure(request)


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
    from hal.plugin.graph import save_model
    from hal_openvino.nodes import adapt, origins

    model = job.graph()
    inputs = model.graph.inputs
    if job.settings["static_shapes"] and not all(x.shape and x.shape.is_static() for x in inputs):
        raise UnsupportedError("static_shapes is set")  # hal then asks again for each shape.
    wiring = {"nodes": origins(model.graph), "outputs": len(model.graph.outputs)}
    job.guard(*adapt(model.graph, job.settings["fp16"], job.settings["avoid_saturation"]))
    save_model(model, job.folder / "model.onnx")
    return {"inputs": [value.name for value in inputs], "kept": job.kept, **wiring}


@hookimpl
def hal_open(folder: Path, prepared: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    cached = settings["cache"] and prepared["kept"] and str(folder).isprintable()  # UTF-8 only.
    cache = str(folder / "compiled") if cached else None
    return {**settings, "path": str(folder / "model.onnx"), "wiring": prepared, "cache": cache}


@hookimpl
def hal_tuning_candidates(model: Model, one_shape: bool) -> list[Variant]:
    worth_trying = one_shape and model.description.has_free_shapes
    return [Variant("static shapes", {"static_shapes": True})] if worth_trying else []
