"""What this backend offers the tuner. The modules that carry a recipe out are slow to import.

ONNX Runtime's quantiser makes every int8 model. What is here gives it a float model that
quantises well (`smoothquant`), the ranges to use (`calibration`) and the layers to leave alone
(`sensitivity`).
"""

from collections.abc import Iterator, Mapping
from typing import Any

from hal.plugin import Context, Derivation, Model, Recipe, Variant, hookimpl, int8_sums_saturate
from hal_onnxruntime.providers import choose

_LEVELS = ("rapid", "normal", "exhaustive")


def _family(kind: str, level: str, portable: bool) -> Iterator[Recipe]:
    reduce_range = int8_sums_saturate()  # Weights of 7 bits keep the quicker kernels there.
    best: dict[str, Any] = {
        "ranges": "least_error" if kind == "static" else None,
        "smoothing": 0.5,
        "least_gain": 4,
        "reduce_range": reduce_range,
        "per_channel": True,
        "correction": True,
    }
    changes: list[tuple[str, str, dict[str, Any]]] = [
        ("rapid", "", {}),
        ("normal", "min-max ranges", {"ranges": "extremes"}),
        ("exhaustive", "averaged ranges", {"ranges": "average"}),
        ("rapid" if kind == "dynamic" else "exhaustive", "smoothed throughout", {"least_gain": 0}),
        ("exhaustive", "more smoothing", {"smoothing": 0.75, "least_gain": 0}),
        ("exhaustive", "no smoothing", {"smoothing": 0}),
        ("exhaustive", f"{7 + reduce_range}-bit weights", {"reduce_range": not reduce_range}),
        ("exhaustive", "no bias correction", {"correction": False}),
        ("exhaustive", "per tensor", {"per_channel": False}),
    ]
    for least_level, label, change in changes:
        applies = kind == "static" or "ranges" not in change
        if applies and _LEVELS.index(least_level) <= _LEVELS.index(level):
            name = f"{kind} int8 ({label})" if label else f"{kind} int8"
            yield Recipe(name, best | change, family=kind, portable=portable)


def candidates(model: Model, level: str) -> Iterator[Variant | Recipe]:
    operators = [op_type for _, op_type in model.description.nodes]
    convolutions = operators.count("Conv")
    products = operators.count("MatMul") + operators.count("Gemm")
    if convolutions + products and not model.description.quantises:
        # Dynamic int8 makes convolutions slower, so it covers matrix products only.
        kinds = ["dynamic", "static"] if products > convolutions else ["static", "dynamic"]
        for kind in kinds if products and level != "rapid" else kinds[:1]:
            yield from _family(kind, level, portable=kind == kinds[0] == "static")
    if {"Softmax", "IsNaN"} <= set(operators):
        yield Recipe("fusions", {}, lossy=False)
    if not {"LayerNormalization", "Sqrt"}.isdisjoint(operators):
        yield Variant("norms unfused", {"fuse_norms": False})
    yield Variant("no spinning", {"spinning": False})


def _gpu_candidates(model: Model, level: str, provider: str) -> Iterator[Variant]:
    """hal adds fp16 and TF32, and tries them together with those that combine."""
    convolves = not {"Conv", "ConvTranspose"}.isdisjoint(model.description.operators)
    if provider in ("cuda", "webgpu"):
        yield Variant("graph capture", {"graph_capture": True}, combines=True)
    if convolves and provider == "webgpu":
        yield Variant("NCHW", {"prefer_nhwc": False})
    if convolves and provider == "cuda":
        yield Variant("NHWC", {"prefer_nhwc": True}, combines=True)
        if level != "rapid":
            yield Variant("exhaustive convolution search", {"cudnn_conv_algo_search": 0})
        if level == "exhaustive":  # It is most often far slower.
            yield Variant("no convolution search", {"cudnn_conv_algo_search": 2})
    if provider == "cuda" and level != "rapid":
        yield Variant("tunable operators", {"tunable_ops": True}, while_tuning={"tune_ops": True})


@hookimpl
def hal_tuning_candidates(
    model: Model, level: str, context: Context, options: Any, runtime: Mapping[str, Any]
) -> list[Variant | Recipe]:
    choice = choose(context, options, runtime)
    if choice.device == "cpu":
        return list(candidates(model, level))
    return list(_gpu_candidates(model, level, choice.provider))


@hookimpl
def hal_identify_device(context: Context, options: Any, runtime: Mapping[str, Any]) -> str:
    choice = choose(context, options, runtime)
    return f"{choice.provider} on {choice.hardware}" if choice.hardware else choice.provider


@hookimpl
def hal_derive(job: Derivation) -> None:
    from hal_onnxruntime.tuning import float_model, int8

    (int8.quantise if job.parameters else float_model.save_fused)(job)


@hookimpl
def hal_rank_layers(job: Derivation) -> list[tuple[str, float]]:
    from hal_onnxruntime.tuning.sensitivity import rank_layers

    return rank_layers(job)
