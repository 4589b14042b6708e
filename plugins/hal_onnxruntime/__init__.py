"""The ONNX Runtime backend."""

from pathlib import Path
from typing import Any

from hal.plugin import Backend, BackendOptions, Model, Preparation, Request, Settings, hookimpl

_OPTIMISED = "optimised.onnx"
# Past this, a second copy of the weights costs more disk than the quicker load is worth.
_LARGEST_CACHED = 1 << 30


class OnnxRuntimeOptions(BackendOptions):
    spinning: bool = True
    """Let idle threads spin for more work. Quicker, unless others need the cores."""


@hookimpl
def hal_describe() -> Backend:
    return Backend(
        name="onnxruntime",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module="onnxruntime",
        options=OnnxRuntimeOptions,
        thread_safe=True,
    )


@hookimpl
def hal_configure(request: Request) -> Settings:
    context = request.context
    request.applied("threads")
    request.applied("spinning")
    entries = {"session.intra_op.allow_spinning": str(int(request.options.spinning))}
    if request.cores and 1 < request.threads <= len(request.cores):
        # One-based, and without the calling thread, which hal keeps on the cores itself.
        pinned = request.cores[1 : request.threads]
        entries["session.intra_op_thread_affinities"] = ";".join(str(core + 1) for core in pinned)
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
        open={
            "threads": request.threads,
            "entries": entries,
            "verbose": context.verbose,
            "timeout": timeout,
        }
    )


def _source(model: Model) -> str | bytes:
    return str(model.path) if model.path else model.read()


@hookimpl
def hal_prepare(job: Preparation) -> dict[str, Any]:
    optimised = job.kept and job.model.size <= _LARGEST_CACHED
    if optimised:
        job.call("optimise", model=_source(job.model), target=str(job.folder / _OPTIMISED))
    return {"optimised": optimised}


@hookimpl
def hal_open(
    model: Model, folder: Path, prepared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    source = str(folder / _OPTIMISED) if prepared["optimised"] else _source(model)
    return {"model": source, "optimised": prepared["optimised"], **settings}
