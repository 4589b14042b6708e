"""`Context`: how to run a model, whatever the backend."""

import enum
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import BeforeValidator, Field, field_validator

from hal.errors import BackendUnavailableError, ContextError, suggest
from hal.options import Integer, Number, Options

MAX_THREADS = 1024
MAX_STREAMS = 256
MAX_BATCH = 4096
MAX_SECONDS = 2_000_000  # Just under what poll() can wait for.


class BindMode(enum.IntEnum):
    """Which cores the compute threads are kept on."""

    NO_BIND = 0
    HIGHER_CPU = 1
    MID_CPU = 2

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return repr(str(self))


def _bind_mode(value: object) -> BindMode:
    spelling = str(value).strip().lower().replace("-", "_")
    for mode in BindMode:
        if spelling in (str(mode), str(mode.value)):
            return mode
    raise ValueError(suggest(spelling, map(str, BindMode)))


def _listed(value: object) -> object:
    """Let one item, or several joined by commas, stand for a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int) else value


def _device(value: object) -> str:
    if match := re.fullmatch(r"cpu|[gn]pu(:[0-9]{1,4})?", str(value).strip().lower()):
        return match[0]
    raise ValueError("expected cpu, gpu, gpu:N, npu or npu:N")


class _FrozenDict(dict[str, Any]):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ContextError("options are immutable: use replace(options=...) for a changed copy")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


_Listed = BeforeValidator(_listed)
_Seconds = Annotated[Number, Field(gt=0, le=MAX_SECONDS)]
_Cores = Annotated[tuple[Annotated[Integer, Field(ge=0)], ...], _Listed]
_Devices = Annotated[tuple[Annotated[str, BeforeValidator(_device)], ...], _Listed]


class Context(Options):
    """How to run a model. Immutable, and validated when built."""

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

    fast_math: bool = False
    """Allow the runtime's lower-precision shortcuts, such as bf16. Off means true fp32."""

    tuned_file: Path | None = None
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

    cache_dir: Path | None = None
    """Where to keep them. A model given in memory is cached only when this is set."""

    verify: bool = True
    """Check the early runs of a converted model against the reference."""

    streams: Annotated[Integer, Field(ge=1, le=MAX_STREAMS)] = 1
    """Requests that `submit` and `map` run at once, sharing the threads."""

    max_batch: Annotated[Integer, Field(ge=1, le=MAX_BATCH)] = 1
    """Requests that `submit` and `map` may join along the batch axis."""

    isolate: bool | None = None
    """Run in a worker process. By default, only when the backend or `timeout` needs one."""

    timeout: _Seconds | None = None
    """Seconds allowed for a run."""

    load_timeout: _Seconds = 600.0
    """Seconds allowed for each step of a load in a worker."""

    verbose: bool = False
    """Show the runtime's own log."""

    strict: bool = False
    """Raise for an unsupported option, instead of warning."""

    options: Mapping[str, Mapping[str, Any]] = _FrozenDict()
    """Each backend's own settings, by backend name."""

    @field_validator("cores", "devices")
    @classmethod
    def _each_once(cls, items: tuple[object, ...] | None) -> tuple[object, ...] | None:
        if items is not None and not 0 < len(items) == len(set(items)):
            raise ValueError("expected at least one item, and none twice")
        return items

    @field_validator("cache_dir", "tuned_file")
    @classmethod
    def _anchored(cls, path: Path | None) -> Path | None:
        if "\0" in str(path):
            raise ValueError("a path can't hold a null character")
        return path and Path(os.path.abspath(os.path.expanduser(path)))

    @field_validator("options")
    @classmethod
    def _checked_by_plugins(cls, options: Mapping[str, Mapping[str, Any]]) -> _FrozenDict:
        from hal import registry

        checked: dict[str, _FrozenDict] = {}
        for name, fields in options.items():
            try:
                plugin = registry.plugin(name)
                parsed = plugin.backend.options(**fields)
            except (BackendUnavailableError, ContextError) as error:
                raise ContextError(f"in the options for {name!r}: {error}") from None
            if plugin.name in checked:
                raise ContextError(f"the options name {plugin.name!r} twice")
            checked[plugin.name] = _FrozenDict(parsed.given())
        return _FrozenDict(checked)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a `.toml` or `.json` file whose keys are the fields of this class."""
        from hal.context_file import read_fields

        try:
            return cls(**read_fields(Path(path)))
        except ContextError as error:
            raise ContextError(f"{os.fspath(path)}: {error}") from None
