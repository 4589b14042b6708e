"""The MindSpore Lite backend."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hal.plugin import (
    Backend,
    Interpreter,
    Model,
    Preparation,
    Progress,
    Request,
    Settings,
    hookimpl,
)

if TYPE_CHECKING:
    import onnx_ir as ir

_NETWORK = "network.ms"
_PROMISED = """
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
        driver=Path(__file__).with_name("driver.py"),
        module="mindspore_lite",
        formats=("onnx", "tflite", "ms", "mindir"),
        isolate=True,
        operators=frozenset(_PROMISED.split()),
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
def hal_configure(request: Request) -> Settings:
    context = request.context
    threads = min(request.threads, request.runtime["cores"])
    capped = "it starts no more threads than the machine has cores"
    request.applied("threads", capped if threads < request.threads else "", threads)
    # With more threads than cores, they share all the cores that the worker is confined to.
    pinned = list(request.cores or ())[:threads]
    if context.cpu_fp16:
        request.unsupported("cpu_fp16", "it has fp16 kernels only on Arm, and hal doesn't use them")
    if context.fast_math:
        request.unsupported("fast_math", "it has no switch for lower-precision shortcuts")
    if context.verbose and request.isolated:
        request.applied("verbose")
    elif context.verbose:
        request.unsupported("verbose", "its log level is fixed at import: set isolate=True")
    return Settings(open={"threads": threads, "cores": pinned if len(pinned) == threads else []})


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
        return _convert(job, *translate(graph), run=static)
    if job.model.format == "tflite":
        from hal_mindspore_lite.tensorflow_lite import checked

        return _convert(job, *checked(job.model), run=False)
    if job.model.path is None:
        (job.folder / _NETWORK).write_bytes(job.model.read())
    return {}


def _convert(job: Preparation, content: bytes, wiring: dict[str, Any], run: bool) -> dict[str, Any]:
    source = job.folder / f"source.{job.model.format}"
    try:
        source.write_bytes(content)
        job.call("convert", folder=str(job.folder), source=source.name, target=_NETWORK, run=run)
    finally:
        source.unlink(missing_ok=True)
    return wiring


@hookimpl
def hal_open(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    path = model.path if model.path and not prepared else folder / _NETWORK
    mindir = model.format == "mindir"
    return {"path": os.fspath(path), "mindir": mindir, "wiring": prepared, **settings}
