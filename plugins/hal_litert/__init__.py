"""The LiteRT backend, for TensorFlow Lite models."""

from pathlib import Path
from typing import Any

from hal.plugin import (
    Backend,
    BackendOptions,
    Model,
    Optimizer,
    Preparation,
    Request,
    Settings,
    Variant,
    cpu_features,
    hookimpl,
)

# XNNPACK computes in fp16 on Arm alone. macOS lists no features, and all its Arm CPUs have it.
_FP16_FEATURES = {"asimdhp", "arm64"}


class LiteRtOptions(BackendOptions):
    xnnpack: bool = True
    """Use XNNPACK for the operators that it has. Off, the built-in kernels run all of them."""


@hookimpl
def hal_describe() -> Backend:
    return Backend(
        name="litert",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module="ai_edge_litert",
        install_hint="pip install 'inference-hal[litert]'",
        formats=("tflite",),
        options=LiteRtOptions,
        optimizer=Optimizer(off={"xnnpack": False}),
        thread_safe=True,
        resizes_tflite=True,
        never_run={"cpu_fp16": "It has never run on a real CPU with fp16 arithmetic."},
    )


def _why_no_fp16(request: Request) -> str:
    from hal_litert.preparing import why_not_fp16

    if not request.options.xnnpack:
        return "only XNNPACK has fp16 kernels, and xnnpack is off"
    if _FP16_FEATURES.isdisjoint(cpu_features()):
        return "XNNPACK needs an Arm CPU with fp16 arithmetic"
    return why_not_fp16(request.model)


@hookimpl
def hal_configure(request: Request) -> Settings:
    context = request.context
    request.applied("threads")
    request.applied("xnnpack")
    if context.cpu_fp16 and (reason := _why_no_fp16(request)):
        request.unsupported("cpu_fp16", reason)
    elif context.cpu_fp16:
        request.applied("cpu_fp16", "where XNNPACK has fp16 kernels for all of a run of operators")
    request.if_set(request.applied, profiling="the operators run one at a time")
    request.if_set(
        request.unsupported,
        allocator="LiteRT keeps its arena for as long as the model is open",
        fast_math="LiteRT has no such mode",
        verbose="LiteRT's Python API has no log",
    )
    kernels = {"xnnpack": request.options.xnnpack}
    return Settings(
        {"fp16": request.took_effect("cpu_fp16"), "profiling": context.profiling, **kernels},
        {"threads": request.threads, **kernels},
    )


@hookimpl
def hal_prepare(job: Preparation) -> dict[str, Any]:
    from hal_litert.preparing import prepare

    return prepare(job)


@hookimpl
def hal_open(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    # As bytes: LiteRT would map a file, and crash if that were overwritten.
    edited = {path.stem: path.read_bytes() for path in folder.glob("*.tflite")}
    return {**settings, **edited, "model": edited.get("model") or model.read(), "wiring": prepared}


@hookimpl
def hal_opened(request: Request, info: dict[str, Any]) -> None:
    if request.context.profiling and not info["times_nodes"]:
        request.emulated("profiling", "whole networks are timed: its operators can't run apart")


@hookimpl
def hal_tuning_candidates() -> list[Variant]:
    return [Variant("built-in kernels", {"xnnpack": False})]
