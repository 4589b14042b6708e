"""Arm NN's own options, and the Android driver's names for them on the command line."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from hal.plugin import BackendOptions, Flag, Location, Lossy
from hal_armnn import cl_tuning


def _listed(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _short_mode(value: object) -> object:
    return {"UseTunedParameters": "use", "UpdateTunedParameters": "update"}.get(str(value), value)


Compute = Annotated[
    Annotated[tuple[Literal["CpuAcc", "GpuAcc", "CpuRef"], ...], Field(min_length=1)] | None,
    BeforeValidator(_listed),
]


class ArmNNOptions(BackendOptions):
    compute: Compute = None
    """Arm NN's own backends in order of preference. By default they follow from `devices`."""

    fp16: Annotated[bool, Lossy(0.02)] = False
    """Compute in fp16 on whichever device is used, as `cpu_fp16` and `gpu_fp16` together do."""

    gpu_profiling: bool = False
    """Have OpenCL time each kernel on GpuAcc, for `profiling` to report."""

    cached_network_file: Path | None = None
    """A file of GpuAcc's compiled kernels, to load instead of compiling them."""

    save_cached_network: bool = False
    """Write `cached_network_file` instead of reading it."""

    cl_tuned_parameters_file: Location | None = None
    """A file of the work-group sizes that GpuAcc's OpenCL tuner has found."""

    cl_tuned_parameters_mode: Annotated[Literal["use", "update"], BeforeValidator(_short_mode)] = (
        "use"
    )
    """With update, each load tunes the kernels that the file lacks, and adds them to it."""

    cl_tuning_level: Literal["rapid", "normal", "exhaustive"] = "rapid"
    """How far the OpenCL tuner searches in update mode."""

    mlgo_cl_tuned_parameters_file: Location | None = None
    """MLGO heuristics for GpuAcc's matrix products."""

    enable_import: bool = False
    """Use input buffers in place, without a copy."""

    enable_export: bool = False
    """Use output buffers in place, without a copy."""


def _thread_count(text: str) -> int | None:
    return int(text) or None  # To the Android driver, 0 leaves the choice to the backend.


def _streams(text: str) -> int:
    return 2 if TypeAdapter(bool).validate_python(text) else 1


FLAGS = (
    Flag("--compute", "compute"),
    Flag("--number-of-threads", "threads", convert=_thread_count),
    Flag("--enable-fast-math", "fast_math", bare="true"),
    Flag("--fp16-enabled", "fp16", bare="true"),
    Flag("--gpu-profiling", "gpu_profiling", bare="true"),
    Flag("--cached-network-file", "cached_network_file"),
    Flag("--save-cached-network", "save_cached_network", bare="true"),
    Flag("--cl-tuned-parameters-file", "cl_tuned_parameters_file"),
    Flag("--cl-tuned-parameters-mode", "cl_tuned_parameters_mode"),
    Flag("--cl-tuning-level", "cl_tuning_level"),
    Flag("--mlgo-cl-tuned-parameters-file", "mlgo_cl_tuned_parameters_file"),
    Flag("--enableImport", "enable_import", bare="true"),
    Flag("--enableExport", "enable_export", bare="true"),
    Flag("--verbose-logging", "verbose", bare="true"),
    Flag("--request-inputs-and-outputs-dump-dir", "dump_dir"),
    Flag("--service-name", "name"),
    Flag("--unsupported-operations", "force_unsupported"),
    Flag("--asyncModelExecution", "streams", bare="true", convert=_streams),
    Flag("--armnn-threads", "streams"),
)

NEVER_RUN = {
    "CpuAcc": "It has run only under qemu, so its speed is unmeasured.",
    **dict.fromkeys(
        ("GpuAcc", "gpu_fp16", "gpu_profiling", "cached_network_file", *cl_tuning.OPTIONS),
        "It has run only on a software OpenCL driver under qemu.",
    ),
    **dict.fromkeys(
        ("enable_import", "enable_export"),
        "On GpuAcc it needs a Mali's driver, so there it has only been seen to be refused.",
    ),
    "fast_math": "Debian's Compute Library has none of the CPU kernels that it would choose.",
}
