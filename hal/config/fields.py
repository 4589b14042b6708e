"""The fields of a Context, each declared once. Its flag, file key and docs follow from that."""

import numbers
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    StringConstraints,
    field_validator,
)

from hal.config.options import (
    FrozenDict,
    Integer,
    Label,
    Listed,
    Location,
    Options,
    Seconds,
)
from hal.errors import suggest
from hal.system.cpu import BindMode

PRECISION_FIELDS = ("cpu_fp16", "gpu_fp16", "fast_math")
SCHEDULING_FIELDS = ("trim_padding", "parallel_groups", "streams", "max_batch")
"""How a session shares out its requests. hal does that itself, around any backend."""
MAX_THREADS = 1024
MAX_STREAMS = 256
MAX_BATCH = 4096


def _bind_mode(value: object) -> BindMode:
    spelling = str(value).strip().lower().replace("-", "_")
    for mode in BindMode:
        if spelling in (str(mode), str(mode.value)):
            return mode
    raise ValueError(suggest(spelling, map(str, BindMode)))


def _device(value: object) -> str:
    if match := re.fullmatch(r"cpu|[gn]pu(:[0-9]{1,4})?", str(value).strip().lower()):
        return match[0]
    raise ValueError("expected cpu, gpu, gpu:N, npu or npu:N")


def _node(value: object) -> int | str:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | str) or value == "":
        raise ValueError("expected a node's index, its name or an operator type")
    # Encoding refuses text that is no Unicode, as a flag's can be.
    return value.encode().decode() if isinstance(value, str) else int(value)


_Nodes = Annotated[tuple[Annotated[int | str, PlainValidator(_node)], ...], Listed]
_Cores = Annotated[tuple[Annotated[Integer, Field(ge=0)], ...], Listed]
_Devices = Annotated[tuple[Annotated[str, BeforeValidator(_device)], ...], Listed]


class ContextFields(Options):
    threads: Annotated[Integer, Field(ge=1, le=MAX_THREADS)] | None = None
    """Compute threads. By default, one for each physical core that this process may use."""

    bind_mode: Annotated[BindMode, BeforeValidator(_bind_mode)] = BindMode.NO_BIND
    """Keep the threads on the fastest cores (higher_cpu) or on the next tier (mid_cpu)."""

    cores: _Cores | None = None
    """Keep the threads on these core ids."""

    devices: _Devices = ("cpu",)
    """Devices in order of preference, among cpu, gpu[:N] and npu[:N]."""

    cpu_fp16: bool = False
    """Compute in fp16 on the CPU. Inputs and outputs keep their types."""

    gpu_fp16: bool = False
    """Compute in fp16 on the GPU. Inputs and outputs keep their types."""

    fast_math: bool = False
    """Allow the runtime's lower-precision shortcuts, such as TF32. Off means true fp32."""

    npu_frequency: Annotated[Integer, Field(ge=1, le=4)] | None = None
    """How fast to clock the NPU: 1 low power, 2 balanced, 3 high, 4 extreme."""

    vendor: Annotated[Label, StringConstraints(to_lower=True)] | None = None
    """Whose device to use where several could serve, such as nvidia or qualcomm."""

    allocator: Literal["arena", "system"] = "arena"
    """An arena keeps memory for speed. With system, it goes back after each run."""

    tuned_file: Location | None = None
    """A file from `hal tune`. Naming it accepts the accuracy budget recorded in it."""

    tuning_mode: Literal["use", "update"] = "use"
    """With update, what the tuned file lacks is tuned, losslessly, on the first real inputs."""

    tuning_level: Literal["rapid", "normal", "exhaustive"] = "normal"
    """How hard to search when tuning."""

    tuning_goal: Literal["latency", "throughput"] = "latency"
    """Tune for, and pick the entry for, one request at a time or many."""

    embedded_tuning: Literal["off", "lossless", "all"] = "lossless"
    """Which of the tuning embedded in a model to apply."""

    cache: bool = True
    """Keep converted networks for the next load."""

    cache_dir: Location | None = None
    """Where to keep them. A model given in memory is cached only when this is set."""

    fallback: str | None = None
    """A backend to run the nodes that the chosen one can't."""

    force_unsupported: _Nodes | None = None
    """Nodes to send to the fallback, by index, name or operator type."""

    verify: bool = True
    """Check the first runs, and a few later ones, against the reference."""

    streams: Annotated[Integer, Field(ge=1, le=MAX_STREAMS)] = 1
    """Requests that `submit` and `map` run at once, sharing the threads."""

    max_batch: Annotated[Integer, Field(ge=1, le=MAX_BATCH)] = 1
    """Requests that `submit`, `map` and `run_async` may join along the batch axis."""

    trim_padding: bool = False
    """Don't compute the positions that a mask input marks as padding. Outputs have zeros there."""

    parallel_groups: Annotated[Integer, Field(ge=1, le=MAX_STREAMS)] = 1
    """How many of `trim_padding`'s groups of rows run at once, sharing the threads."""

    isolate: bool | None = None
    """Run in a worker process. By default, only when the backend or `timeout` needs one."""

    timeout: Seconds | None = None
    """Seconds allowed for a run."""

    load_timeout: Seconds = 600.0
    """Seconds allowed for each step of a load in a worker."""

    dump_dir: Location | None = None
    """Save each request's inputs and outputs here, as files that `hal run` can replay."""

    record_dir: Location | None = None
    """Keep a bounded random sample of the inputs here, for `hal tune`."""

    profiling: bool = False
    """Collect the time of each node, for `session.profile()`."""

    verbose: bool = False
    """Show the runtime's own log."""

    name: Label | None = None
    """What logs, warnings, dumps and traces call this service."""

    strict: bool = False
    """Raise for an unsupported option, instead of warning."""

    options: Mapping[str, Mapping[str, Any]] = FrozenDict()
    """Each backend's own settings, by backend name."""

    run_options: Mapping[str, Mapping[str, Any]] = FrozenDict()
    """Each backend's own run settings, for runs whose `RunOptions` don't say otherwise."""

    @field_validator("cores", "devices")
    @classmethod
    def _each_once(cls, items: tuple[object, ...] | None) -> tuple[object, ...] | None:
        if items is not None and not 0 < len(items) == len(set(items)):
            raise ValueError("expected at least one item, and none twice")
        return items
