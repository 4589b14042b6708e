"""The ONNX Runtime backend."""

from pathlib import Path
from typing import Any

from hal.plugin import (
    Backend,
    Derivation,
    Model,
    ModelError,
    Preparation,
    Recipe,
    Request,
    Settings,
    UnsupportedError,
    Variant,
    hookimpl,
)
from hal_onnxruntime.options import FLAGS, OnnxRuntimeOptions, OnnxRuntimeRunOptions
from hal_onnxruntime.source import LARGEST_COPIED, source_of

_OPTIMISED, _ADAPTED = "optimised.onnx", "adapted.onnx"
_SUSPECTS = {"Attention", "AveragePool", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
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


@hookimpl
def hal_describe() -> Backend:
    return Backend(
        name="onnxruntime",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module="onnxruntime",
        options=OnnxRuntimeOptions,
        run_options=OnnxRuntimeRunOptions,
        flags=FLAGS,
        thread_safe=True,
        int8_kernels=True,
        operators=frozenset(_PROMISED.split()),
        known_differences=_known_differences(),
    )


@hookimpl
def hal_configure(request: Request) -> Settings:
    context = request.context
    request.applied("threads")
    request.applied("spinning")
    request.applied("fuse_norms")
    entries = {"intra_op.allow_spinning": str(int(request.options.spinning))}
    if request.cores and 1 < request.threads <= len(request.cores):
        # One-based, and without the calling thread, which hal keeps on the cores itself.
        pinned = request.cores[1 : request.threads]
        entries["intra_op_thread_affinities"] = ";".join(str(core + 1) for core in pinned)
    if context.verbose:
        request.applied("verbose")
    if context.cpu_fp16:
        request.unsupported("cpu_fp16", "its CPU provider has no switch to compute in fp16")
    if context.fast_math:
        request.unsupported("fast_math", "its CPU provider takes no such shortcuts")
    timeout = None if request.isolated else context.timeout
    if timeout:
        request.applied("timeout", "without a worker it acts only between nodes")
    return Settings(
        prepare={"fuse_norms": request.options.fuse_norms},
        open={
            "threads": request.threads,
            "entries": entries,
            "verbose": context.verbose,
            "timeout": timeout,
        },
    )


def _may_be_miscomputed(model: Model) -> bool:
    """A quick look for what `repairs` knows of, so that most models are never parsed for it."""
    operators = set(model.description.operators)
    windows = operators & {"Conv", "LpPool", "MaxPool"}
    return bool(operators & _SUSPECTS or (windows and b"SAME_" in model.read()))


def _load(job: Preparation, adapted: bytes | None) -> dict[str, Any]:
    """See that the runtime takes the model, and keep the quickest form of it to open."""
    source = source_of(job.model, adapted, **job.settings)
    if job.kept and job.model.size <= LARGEST_COPIED:
        if job.call("optimise", source=source, target=str(job.folder / _OPTIMISED)):
            return {"form": _OPTIMISED}
        for leftover in job.folder.iterdir():
            leftover.unlink()
    job.call("try_loading", source=source)
    if adapted:
        (job.folder / _ADAPTED).write_bytes(adapted)
    return {"form": _ADAPTED if adapted else None, **job.settings}


def _adapted(job: Preparation, refused: bool) -> bytes | None:
    from hal_onnxruntime.adapt import adapt

    return adapt(job, refused)


@hookimpl
def hal_prepare(job: Preparation) -> dict[str, Any]:
    try:
        return _load(job, _adapted(job, refused=False) if _may_be_miscomputed(job.model) else None)
    except UnsupportedError:
        return _load(job, _adapted(job, refused=True))
    except ModelError:
        if "Pad" not in job.model.description.operators:
            raise
        return _load(job, _adapted(job, refused=True))  # It calls a valid use of Pad invalid.


@hookimpl
def hal_open(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    form = prepared["form"]
    if form == _OPTIMISED:
        return {"source": {"model": str(folder / form)}, "optimised": True, **settings}
    adapted = (folder / form).read_bytes() if form else None
    source = source_of(model, adapted, prepared["fuse_norms"])
    return {"source": source, "optimised": False, **settings}


@hookimpl
def hal_tuning_candidates(model: Model, level: str) -> list[Variant | Recipe]:
    from hal_onnxruntime.tuning import candidates

    return list(candidates(model, level))


@hookimpl
def hal_derive(job: Derivation) -> None:
    from hal_onnxruntime.tuning import float_model, int8

    (int8.quantise if job.parameters else float_model.save_fused)(job)


@hookimpl
def hal_rank_layers(job: Derivation) -> list[tuple[str, float]]:
    from hal_onnxruntime.tuning.sensitivity import rank_layers

    return rank_layers(job)
