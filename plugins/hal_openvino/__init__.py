"""The OpenVINO backend."""

from pathlib import Path
from typing import Any

from hal.plugin import Backend, ErrorPatterns, Model, Preparation, Variant, hookimpl
from hal_openvino.options import OpenVinoOptions, hal_configure  # noqa: F401 - a hook

_DECLARED = """Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Div Erf Exp Flatten
Gather Gelu Gemm GlobalAveragePool HardSigmoid HardSwish LayerNormalization LeakyRelu MatMul MaxPool
Mul Pad Pow ReduceMean Relu Reshape Sigmoid Slice Softmax Split Sqrt Sub Tanh Transpose Where"""
_TIES = ("test_dynamicquantizelinear", "test_dynamicquantizelinear_expanded")
_RANDOM = "double double_expanded seed seed_expanded"
_ERRORS = ErrorPatterns(
    unsupported=r"OpConversionFailure|While validating|CALLBACK HAS THROWN|dynamic (rank|dimension)"
    r"|(?i:unsupported|not supported|n[o']t support|not implemented)|intel_cpu/src/nodes?\b",
    bad_input=r"^with their shapes|shape_inference|While validating|K \(\d+\) exceeds"
    r"|converting elements to byte size|indices (contain|value)|'seq_lengths' values",
    machine="Could not open the file|file mapping|externally stored data",
    names=r"(name|node) '[^']*'|\nNode .* of type",
    noise=r"(Exception from|Check '.*' failed at) \S+:\d+:",
)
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
        error_patterns=_ERRORS,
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
def hal_check_node(node: Any) -> str | None:
    from hal_openvino.nodes import refusal

    return refusal(node)


@hookimpl
def hal_rewrites() -> Any:
    from hal_openvino.nodes import REWRITES

    return REWRITES


@hookimpl
def hal_prepare(job: Preparation) -> dict[str, int]:
    from hal.plugin.graph import save_model
    from hal_openvino.nodes import adapt

    model = job.graph()
    outputs = len(model.graph.outputs)  # The guards add theirs.
    job.guard(*adapt(model.graph, job.settings["fp16"], job.settings["avoid_saturation"]))
    save_model(model, job.folder / "model.onnx")
    return {"outputs": outputs}


@hookimpl
def hal_open(folder: Path, prepared: Any, settings: Any, runtime_cache: Path | None) -> Any:
    cached = settings["cache"] and runtime_cache and str(folder).isprintable()  # UTF-8 only.
    cache = {"CACHE_DIR": str(runtime_cache)} if cached else {}
    return {**settings, **prepared, "path": str(folder / "model.onnx"), "cache": cache}


@hookimpl
def hal_tuning_candidates(model: Model, one_shape: bool) -> list[Variant]:
    worth_trying = one_shape and model.description.has_free_shapes
    return [Variant("static shapes", {"static_shapes": True})] if worth_trying else []
