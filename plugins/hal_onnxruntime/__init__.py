"""The ONNX Runtime backend."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hal.plugin import (
    Backend,
    Context,
    Model,
    Preparation,
    Request,
    RunRequest,
    Settings,
    hookimpl,
)
from hal_onnxruntime import preparing, providers
from hal_onnxruntime.devices import opening
from hal_onnxruntime.model_config import hal_model_config, hal_tuning_results_format  # noqa: F401
from hal_onnxruntime.optimizer import OPTIMIZER
from hal_onnxruntime.options import (
    FLAGS,
    TENSORRT_OPTIONS,
    OnnxRuntimeOptions,
    OnnxRuntimeRunOptions,
)
from hal_onnxruntime.run_settings import configure_run
from hal_onnxruntime.settings import configure
from hal_onnxruntime.tuning import (  # noqa: F401 - these are hooks too
    hal_derive,
    hal_identify_device,
    hal_rank_layers,
    hal_tuning_candidates,
)

_PROMISED = """Abs Add ArgMax Attention AveragePool BatchNormalization Cast Ceil Clip Concat Conv
ConvTranspose Cos CumSum DepthToSpace Div Einsum Elu Equal Erf Exp Expand Flatten Floor GRU Gather
GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GridSample HardSigmoid
HardSwish Identity If InstanceNormalization LRN LSTM LayerNormalization LeakyRelu Less Log
LogSoftmax Loop MatMul Max MaxPool Min Mul Neg NonMaxSuppression PRelu Pad Pow Reciprocal ReduceMax
ReduceMean ReduceMin ReduceSum Relu Reshape Resize ScatterND Shape Sigmoid Sin Slice Softmax
Softplus Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Unsqueeze Where"""
_RANDOM_CASES = """bernoulli bernoulli_double bernoulli_seed bernoulli_expanded
bernoulli_double_expanded bernoulli_seed_expanded training_dropout training_dropout_default
training_dropout_default_mask training_dropout_mask"""


def _known_differences() -> dict[str, str]:
    casts = [
        f"{kind}_{wide}_to_{narrow}{form}"
        for kind, form in (("cast", ""), ("castlike", ""), ("castlike", "_expanded"))
        for wide in ("FLOAT", "FLOAT16")
        for narrow in ("INT2", "INT4", "UINT2", "UINT4")
    ]
    reasons = dict.fromkeys(_RANDOM_CASES.split(), "it is random")
    reasons |= dict.fromkeys(casts, "it wraps a float that is out of the integer type's range")
    return {f"test_{name}": reason for name, reason in reasons.items()}


def _never_run() -> dict[str, str]:
    cuda = "It has never run on an NVIDIA GPU through hal."
    tensorrt = "TensorRT has never run through hal."
    qnn = "It has run on QNN's emulator only, which takes it and has no clock to change."
    return {
        **dict.fromkeys(("CUDA", "cudnn_conv_algo_search", "tunable_ops", "tune_ops"), cuda),
        **dict.fromkeys(("TensorRT", *TENSORRT_OPTIONS), tensorrt),
        **dict.fromkeys(
            ("WebGPU", "gpu_fp16", "graph_capture", "prefer_nhwc", "gpu_graph_id"),
            "It has run on WebGPU's software adapter only.",
        ),
        **dict.fromkeys(
            ("CoreML", "DirectML", "MIGraphX", "ROCm", "CANN"),
            "It has never run: only the options that it is given are tested.",
        ),
        "Any other provider": "It has never run, and hal doesn't set its precision.",
        "OpenVINO's provider": "It has run on the CPU only.",
        "QNN": "It has run on its emulator only.",
        **dict.fromkeys(("npu_frequency", "htp_perf_mode", "htp_perf_mode_post_run"), qnn),
        "rpc_control_latency": qnn,
    }


@hookimpl
def hal_describe() -> Backend:
    return Backend(
        name="onnxruntime",
        api_version=1,
        driver=Path(__file__).with_name("driver") / "__init__.py",
        module="onnxruntime",
        formats=("onnx", "ort"),
        file_identifiers={"ort": b"ORTM"},
        options=OnnxRuntimeOptions,
        run_options=OnnxRuntimeRunOptions,
        flags=FLAGS,
        optimizer=OPTIMIZER,
        thread_safe=True,
        int8_kernels=True,
        operators=frozenset(_PROMISED.split()),
        known_differences=_known_differences(),
        never_run=_never_run(),
    )


@hookimpl
def hal_choose_device(context: Context, options: Any, runtime: Mapping[str, Any]) -> str:
    return providers.choose(context, options, runtime).device


@hookimpl
def hal_configure(request: Request) -> Settings:
    return configure(request)


@hookimpl
def hal_configure_run(request: RunRequest) -> dict[str, Any]:
    return configure_run(request)


@hookimpl
def hal_prepare(job: Preparation) -> dict[str, Any]:
    return preparing.prepare(job)


@hookimpl
def hal_open(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    return preparing.arguments(model, folder, prepared, settings)


@hookimpl
def hal_opened(request: Request, prepared: dict[str, Any], info: Mapping[str, Any]) -> None:
    if prepared["form"] == opening.GRAPH:
        opening.report(request, prepared, info)
