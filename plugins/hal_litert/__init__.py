"""The LiteRT backend, for TensorFlow Lite models."""

from pathlib import Path
from typing import Any

from hal.plugin import Backend, BackendOptions, Model, Optimizer, Request, Settings, hookimpl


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
        never_run={"cpu_fp16": "It has run only under qemu."},
    )


@hookimpl
def hal_configure(request: Request) -> Settings:
    request.applied("threads")
    request.applied("xnnpack")
    if request.context.cpu_fp16:
        from hal_litert.preparing import fp16_obstacle

        request.apply_unless("cpu_fp16", fp16_obstacle(request), "where XNNPACK has the kernels")
    request.if_set(request.applied, profiling="the operators run one at a time")
    request.if_set(
        request.unsupported,
        allocator="LiteRT keeps its arena for as long as the model is open",
        fast_math="LiteRT has no such mode",
        verbose="LiteRT's Python API has no log",
    )
    kernels = {"xnnpack": request.options.xnnpack}
    edits = {"fp16": request.took_effect("cpu_fp16"), "profiling": request.context.profiling}
    return Settings(kernels | edits, kernels | {"threads": request.threads})


@hookimpl
def hal_prepare(job: Any) -> dict[str, Any]:
    from hal_litert.preparing import prepare

    return prepare(job)


@hookimpl
def hal_open(model: Model, folder: Path, prepared: Any, settings: Any) -> dict[str, Any]:
    # As bytes: LiteRT would map a file, and crash if that were overwritten.
    edited = {path.stem: path.read_bytes() for path in folder.glob("*.tflite")}
    return {**settings, **edited, "model": edited.get("model") or model.read(), "wiring": prepared}


@hookimpl
def hal_opened(request: Request, info: dict[str, Any]) -> None:
    if request.context.profiling and not info["times_nodes"]:
        request.emulated("profiling", "whole networks are timed: its operators can't run apart")
