"""The Context in Arm NN's terms, with an account of each option."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from hal.plugin import BackendOptions, BackendUnavailableError, Request, Settings

_MOST_THREADS = 64  # CpuAcc ignores a larger number without a word.
_SLOW = "CpuRef is Arm NN's slow reference"


def _listed(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


Compute = Annotated[
    tuple[Literal["CpuAcc", "CpuRef"], ...], BeforeValidator(_listed), Field(min_length=1)
]


class ArmNNOptions(BackendOptions):
    compute: Compute = ("CpuAcc", "CpuRef")
    """Arm NN's own backends in order of preference. Each layer runs on the first that has it."""


def _compute(request: Request) -> list[str]:
    wanted, present = dict.fromkeys(request.options.compute), request.runtime["compute"]
    compute = [name for name in wanted if name in present]
    missing = " or ".join(name for name in wanted if name not in present)
    if not compute:
        raise BackendUnavailableError(
            f"this Arm NN has no {missing}, only {', '.join(present)}: list that in `compute` too"
        )
    notes = [f"this Arm NN has no {missing}"] if missing else []
    if "CpuRef" in compute:
        notes.append(_SLOW if compute[0] == "CpuRef" else f"{_SLOW}, for layers that CpuAcc lacks")
    request.applied("compute", "; ".join(notes), tuple(compute))
    return compute


def _threads(request: Request, accelerated: bool) -> int:
    threads = min(request.threads, _MOST_THREADS if accelerated else 1)
    limit = f"CpuAcc takes at most {_MOST_THREADS}" if accelerated else f"{_SLOW}, with one thread"
    if threads < request.threads and "threads" in request.sources:
        request.unsupported("threads", limit, threads)
    elif accelerated and not request.isolated:
        request.applied("threads", "for the whole process, until another model sets it", threads)
    else:
        request.applied("threads", "" if accelerated else limit, threads)
    return threads


def _fp16(request: Request, accelerated: bool) -> bool:
    if not request.context.cpu_fp16:
        return False
    if accelerated and not request.runtime["fp16_instructions"]:
        request.unsupported("cpu_fp16", "this CPU has no fp16 instructions")
        return False
    scope = "convolutions and matrix products"
    if request.model.format == "tflite":
        from hal_armnn.tflite_plan import computes_in_float

        if not computes_in_float(request.model.read()):
            request.unsupported("cpu_fp16", "the model doesn't compute in float32")
            return False
        scope = "float layers"
    how = "" if accelerated else ", which CpuRef only imitates by rounding"
    request.applied("cpu_fp16", f"{scope} use fp16{how}")
    return True


def configure(request: Request) -> Settings:
    context, compute = request.context, _compute(request)
    accelerated = compute[0] == "CpuAcc"
    if context.fast_math and accelerated:
        request.applied("fast_math", "CpuAcc uses lower-precision kernels where its build has them")
    elif context.fast_math:
        request.unsupported("fast_math", "CpuRef takes no shortcuts")
    if context.verbose:
        request.unsupported("verbose", "pyarmnn has no way to turn on Arm NN's log")
    acceleration = {
        "NumberOfThreads": _threads(request, accelerated),
        "FastMathEnabled": context.fast_math and accelerated,
    }
    return Settings(
        prepare={"fp16": _fp16(request, accelerated)},
        open={"compute": compute, "acceleration": acceleration},
    )
