"""The MindSpore Lite backend."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hal.plugin import (
    Backend,
    Context,
    Interpreter,
    Model,
    Preparation,
    Progress,
    Request,
    Settings,
    hookimpl,
)
from hal_mindspore_lite.options import ASCEND_OPTIONS, MindSporeLiteOptions, configure, device_for

if TYPE_CHECKING:
    import onnx_ir as ir

    from hal_mindspore_lite.wiring import Wired

_NEVER_RUN = {
    "devices": "Only the CPU has run. No build with a working GPU or Ascend NPU has been at hand.",
    "cpu_fp16": "It needs the aarch64 wheel, on which no model has run.",
    "gpu_fp16": "It has never run on a GPU.",
    **dict.fromkeys(ASCEND_OPTIONS, "It has never run on an Ascend NPU."),
}
_DECLARED = """
    Abs Add ArgMax ArgMin AveragePool BatchNormalization Ceil Clip Concat Conv ConvTranspose Cos
    CumSum DepthToSpace Div Elu Erf Exp Expand Flatten Floor Gather GatherElements Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater HardSigmoid HardSwish Identity InstanceNormalization
    LayerNormalization LeakyRelu Less Log LogSoftmax MatMul Max MaxPool Mean Min Mul Neg Pad Pow
    PRelu Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu
    Reshape Round Sigmoid Sin Slice Softmax Softplus Split Sqrt Squeeze Sub Sum Tanh Tile TopK
    Transpose Unsqueeze Where
"""


@hookimpl
def hal_describe() -> Backend:
    return Backend(
        name="mindspore-lite",
        api_version=1,
        driver=Path(__file__).with_name("driver") / "__init__.py",
        module="mindspore_lite",
        formats=("onnx", "tflite", "ms", "mindir"),
        file_identifiers={"ms": b"MSL2"},
        options=MindSporeLiteOptions,
        isolate=True,
        operators=frozenset(_DECLARED.split()),
        never_run=_NEVER_RUN,
    )


@hookimpl
def hal_install(folder: Path, progress: Progress) -> None:
    from hal_mindspore_lite.installer import install

    install(folder, progress)


@hookimpl
def hal_interpreter(folder: Path) -> Interpreter:
    from hal_mindspore_lite.installer import interpreter

    return interpreter(folder)


@hookimpl
def hal_choose_device(context: Context, runtime: Mapping[str, Any]) -> str:
    return device_for(context, runtime)


@hookimpl
def hal_configure(request: Request) -> Settings:
    return configure(request)


@hookimpl
def hal_check_node(node: ir.Node) -> str | None:
    from hal_mindspore_lite.dialect import refusal

    return refusal(node)


@hookimpl
def hal_prepare(job: Preparation) -> dict[str, Any]:
    if job.model.format == "onnx":
        from hal.plugin.graph import static_shape
        from hal_mindspore_lite.dialect import translate

        graph = job.graph().graph
        static = all(static_shape(value) is not None for value in graph.inputs)
        return _convert(job, translate(graph, job.settings["fp16"]), run=static)
    if job.model.format == "tflite":
        from hal_mindspore_lite.tensorflow_lite import checked

        return _convert(job, checked(job.model), run=False)
    from hal_mindspore_lite.own_formats import with_checks

    content, wiring, guards = with_checks(job.model)
    job.guard(*guards)
    if job.model.path and not wiring["added"]:
        return {"file": None, "wiring": wiring}
    (job.folder / (name := f"network.{job.model.format}")).write_bytes(content)
    return {"file": name, "wiring": wiring}


def _convert(job: Preparation, wired: Wired, run: bool) -> dict[str, Any]:
    job.guard(*wired.guards)
    source, device = job.folder / f"source.{job.model.format}", job.settings["device"]
    target = "network.ms" if device["kind"] == "cpu" else "network.mindir"
    try:
        source.write_bytes(wired.content)
        files = {"folder": str(job.folder), "source": source.name, "target": target}
        job.call("convert", **files, device=device, run=run)
    finally:
        source.unlink(missing_ok=True)
    if run and job.per_shape and target.endswith(".ms"):
        from hal_mindspore_lite.own_formats.ms import share_weights

        target = share_weights(job.folder / target)
    return {"file": target, "wiring": wired.wiring}


@hookimpl
def hal_open(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    file = prepared["file"]
    path = model.path if model.path and not file else folder / file
    mindir = (file or model.format).endswith("mindir")
    return {"path": os.fspath(path), "mindir": mindir, "wiring": prepared["wiring"], **settings}
