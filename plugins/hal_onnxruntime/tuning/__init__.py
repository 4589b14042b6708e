"""What this backend offers the tuner. The modules that carry a recipe out are slow to import."""

from collections.abc import Iterator, Mapping
from typing import Any

from hal.plugin import Context, Derivation, Model, Recipe, Variant, hookimpl, int8_sums_saturate
from hal_onnxruntime.providers import choose

_LEVELS = ("rapid", "normal", "exhaustive")
_REWRITTEN = {"ConvTranspose", "Gather", "IsNaN", "ReduceMean", "Resize", "Shape", "Slice"}
"""Each exact rewrite starts from one of these."""
_Changes = list[tuple[str, str, dict[str, Any]]]
"""Alternatives to a family's first recipe, each with the least level that tries it."""


def _family(name: str, best: dict[str, Any], changes: _Changes, level: str) -> list[Recipe]:
    portable = best.get("fused", False)
    return [
        Recipe(f"{name} ({label})" if label else name, best | change, name, portable=portable)
        for least_level, label, change in [("rapid", "", {}), *changes]
        if _LEVELS.index(least_level) <= _LEVELS.index(level)
    ]


def _int8_families(level: str) -> dict[str, list[Recipe]]:
    saturates = int8_sums_saturate()  # Weights of 7 bits keep the quicker kernels there.
    common = {"smoothing": 0.5, "least_gain": 4, "correction": True}
    dynamic = common | {"kind": "dynamic", "reduce_range": saturates, "per_channel": True}
    static = dynamic | {"kind": "static", "ranges": "least_error", "products": True}
    # Where sums saturate, OpenVINO's matrix products are slower in int8 than in fp32.
    fused = static | {"fused": True, "products": not saturates}
    blocks = common | {"kind": "blocks", "block_size": 128, "head_bits": 4}
    weights: _Changes = [
        ("exhaustive", "more smoothing", {"smoothing": 0.75, "least_gain": 0}),
        ("exhaustive", "no smoothing", {"smoothing": 0}),
        ("exhaustive", f"{7 + saturates}-bit weights", {"reduce_range": not saturates}),
        ("exhaustive", "no bias correction", {"correction": False}),
        ("exhaustive", "per tensor", {"per_channel": False}),
    ]
    ranges: _Changes = [
        ("normal", "min-max ranges", {"ranges": "extremes"}),
        ("exhaustive", "averaged ranges", {"ranges": "average"}),
    ]
    smoothed: _Changes = [("rapid", "smoothed throughout", {"least_gain": 0})]
    finer: _Changes = [("rapid", "blocks of 32", {"block_size": 32, "head_bits": 8})]
    fewer: _Changes = [("normal", "in the first half", {"hard_swish": 0.5})]
    merging: _Changes = [
        ("normal", "milder", {"merged_tokens": 0.25}),
        ("exhaustive", "stronger", {"merged_tokens": 0.75}),
    ]
    families = {
        "dynamic int8": (dynamic, smoothed + weights),
        "dynamic int8 with token merging": (dynamic | {"merged_tokens": 0.45}, merging),
        "static int8": (static, ranges + smoothed + weights),
        "fused int8": (fused, ranges + weights),
        "fused int8 with HardSwish": (fused | {"hard_swish": 1}, fewer),
        "block int8": (blocks, finer),
    }
    return {name: _family(name, *family, level) for name, family in families.items()}


def _promising(model: Model, level: str) -> list[str]:
    """The families of int8 recipes that may suit the model, with the likeliest first."""
    description = model.description
    operators = [op_type for _, op_type in description.nodes]
    convolutions = operators.count("Conv") + operators.count("ConvTranspose")
    products = operators.count("MatMul") + operators.count("Gemm")
    if description.quantises or not convolutions + products:
        return []
    # Dynamic int8 makes convolutions slower, so it covers matrix products only.
    if products > convolutions:
        has_cache = min(len(description.inputs), len(description.outputs)) > 2
        sees = "Softmax" in operators and any(
            len(x.shape or ()) == 4 for x in description.inputs[:1]
        )
        names = ["dynamic int8", *["dynamic int8 with token merging"] * sees, "static int8"]
        return ["block int8", *names] if has_cache else [*names, "block int8"]
    smooth = not {"Erf", "Gelu", "Sigmoid"}.isdisjoint(operators)
    names = ["fused int8", *["fused int8 with HardSwish"] * smooth, "static int8"]
    return names + ["dynamic int8"] * (products > 0 and level != "rapid")


def candidates(model: Model, level: str) -> Iterator[Variant | Recipe]:
    families, operators = _int8_families(level), model.description.operators
    for name in _promising(model, level):
        yield from families[name]
    if not _REWRITTEN.isdisjoint(operators):
        yield Recipe("exact rewrites", {"kind": "exact"}, lossy=False, portable=True)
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
    from hal_onnxruntime.tuning import blocks, float_model, int8

    writers = {
        "exact": float_model.save_rewritten,
        "static": int8.quantise_statically,
        "dynamic": int8.quantise_dynamically,
        "blocks": blocks.quantise_in_blocks,
    }
    writers[job.parameters["kind"]](job)


@hookimpl
def hal_rank_layers(job: Derivation) -> list[tuple[str, float]]:
    from hal_onnxruntime.tuning.sensitivity import rank_layers

    return rank_layers(job)
