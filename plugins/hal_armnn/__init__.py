"""The Arm NN backend."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hal.plugin import (
    Backend,
    Context,
    Interpreter,
    Preparation,
    Progress,
    Request,
    ResultsFormat,
    Settings,
    UnsupportedError,
    hookimpl,
)
from hal_armnn import cl_tuning, installer
from hal_armnn.compute import choose_device, report_placement
from hal_armnn.configuring import configure, report_in_place
from hal_armnn.options import FLAGS, NEVER_RUN, ArmNNOptions

if TYPE_CHECKING:
    import onnx_ir as ir

_DECLARED = """
Abs Add ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos
CumSum DepthToSpace DequantizeLinear Div Elu Equal Erf Exp Expand Flatten Floor Gather
GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LRN LSTM
LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization LpPool MatMul Max
MaxPool Mean Min Mul Neg PRelu Pad Pow QuantizeLinear Reciprocal ReduceMax ReduceMean ReduceMin
ReduceProd ReduceSum Relu Reshape Resize Round Sigmoid Sign Sin Slice Softmax Softplus SpaceToDepth
Split Sqrt Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where
"""


@hookimpl
def hal_describe() -> Backend:
    return Backend(
        name="armnn",
        api_version=1,
        driver=Path(__file__).with_name("driver") / "__init__.py",
        module="pyarmnn",
        formats=("onnx", "tflite"),
        options=ArmNNOptions,
        flags=FLAGS,
        isolate=True,
        static_shapes=True,
        operators=frozenset(_DECLARED.split()),
        never_run=NEVER_RUN,
    )


@hookimpl
def hal_install(folder: Path, progress: Progress) -> None:
    installer.install(folder, installer.native_architecture(), progress)


@hookimpl
def hal_interpreter(folder: Path) -> Interpreter:
    return installer.interpreter(folder, installer.native_architecture())


@hookimpl
def hal_choose_device(context: Context, options: ArmNNOptions, runtime: Mapping[str, Any]) -> str:
    return choose_device(context, options, runtime)


@hookimpl
def hal_configure(request: Request) -> Settings:
    return configure(request)


@hookimpl
def hal_tuning_candidates(runtime: Mapping[str, Any]) -> None:
    if "CpuAcc" not in runtime["compute"]:
        raise UnsupportedError("CpuRef, its only backend here, is a slow reference")


@hookimpl
def hal_tuning_results_format() -> ResultsFormat:
    return cl_tuning.RESULTS


@hookimpl
def hal_check_node(node: ir.Node) -> str | None:
    from hal_armnn.lowering import refusal

    return refusal(node)


@hookimpl
def hal_prepare(job: Preparation) -> None:
    if job.model.format == "tflite":
        from hal_armnn.tflite_models import write_plan

        job.guard(*write_plan(job.model, job.folder, job.settings["fp16"]))
    else:
        from hal_armnn.lowering import lower

        job.guard(*lower(job.graph().graph, job.folder, job.settings["fp16"]))


@hookimpl
def hal_open(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    return {"folder": str(folder), "settings": settings}


@hookimpl
def hal_opened(request: Request, info: Mapping[str, Any]) -> None:
    report_placement(request, info["backends"])
    report_in_place(request, info)
    cl_tuning.opened(request, info)
