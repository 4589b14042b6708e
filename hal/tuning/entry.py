"""The stored form of a tuning result. It is data from elsewhere, so it can hold only so much."""

import collections
import json
import re
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from hal.config.context import Context
from hal.config.fields import SCHEDULING_FIELDS
from hal.errors import ContextError
from hal.plugin.tuning import EXTENSION
from hal.system import cpu

FORMAT = 2
MAX_BYTES = 4 << 20
PRECISION = {
    "cpu": ("cpu_fp16", "fast_math"),
    "gpu": ("gpu_fp16", "fast_math"),
    "npu": ("fast_math",),
}
"""The fields that lower precision on each kind of device."""
TUNABLE = {
    kind: (*(("threads", "bind_mode") if kind == "cpu" else ()), *names, *SCHEDULING_FIELDS)
    for kind, names in PRECISION.items()
}

# Those that change which kernels a runtime picks. The rest vary among otherwise equal machines.
_INSTRUCTIONS = re.compile(
    r"x86_64|AMD64|sse4_[12]|avx.*|amx.*|fma|f16c"
    r"|aarch64|arm64|asimd.*|sve.*|sme(?!p$).*|i8mm|bf16|fphp"
)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Hardware(_Record):
    device: Literal["cpu", "gpu", "npu"] = "cpu"
    identity: str = ""
    """What the plugin calls an accelerator. CPUs are told apart by the next two."""
    instructions: list[str] = []
    cores: int = 0

    @field_validator("instructions")
    @classmethod
    def _without_smep(cls, names: list[str]) -> list[str]:
        """Files of format 1 list this x86 security feature, which was taken for Arm's SME."""
        return [name for name in names if name != "smep"]

    @classmethod
    def here(cls, device: Any = "cpu", identity: str = "") -> "Hardware":
        """An accelerator's entry serves whichever CPU stands beside it."""
        if device != "cpu":
            return cls(device=device, identity=identity)
        instructions = sorted(filter(_INSTRUCTIONS.fullmatch, cpu.features()))
        return cls(instructions=instructions, cores=cpu.plan(Context()).threads)

    def __str__(self) -> str:
        cores = f"{self.cores} cores" if self.cores else ""
        return ", ".join(filter(None, (self.device, self.identity, cores)))


class Split(_Record):
    """How the caller had the model shared between two backends."""

    fallback: str | None = None
    forced: list[StrictInt | str] = []

    @classmethod
    def of(cls, context: Context) -> "Split":
        forced = sorted(set(context.force_unsupported or ()), key=repr)
        return cls(fallback=context.fallback, forced=forced)


class Derived(_Record):
    file: Annotated[str, StringConstraints(pattern=rf"^\w[\w.-]{{0,200}}\.{EXTENSION}$")]
    """The name of a derived model, or else of a side file, in the tuned file's folder."""
    checksum: str

    @property
    def side_format(self) -> str | None:
        extension = self.file.rpartition(".")[2]
        return None if extension == "onnx" else extension

    def __str__(self) -> str:
        return f"the {'side file' if self.side_format else 'derived model'} {self.file}"


class TunedEntry(_Record):
    model: str
    """The model's content, less its metadata."""
    model_name: str = ""
    hardware: Hardware
    goal: Literal["latency", "throughput"]
    backend: str
    runtime_version: str
    split: Split = Split()
    """What the caller's Context must say for the entry to apply. The entry sets none of it."""
    context: dict[str, Any] = {}
    # No text, so that an entry can never name an interpreter, a library or a place to write.
    options: dict[str, StrictBool | StrictInt | StrictFloat] = {}
    tuning_results: list[dict[str, Any]] = []
    """What the runtime's own tuner found. The backend's plugin checks them."""
    derived: Derived | None = None
    lossy: bool = False
    candidate: str = ""
    speedup: float = 1.0
    budget: dict[str, float] = Field(default_factory=dict)
    accuracy: str = ""
    judged_outputs: list[str] = []
    """The only ones that the budget covers, if any are named."""
    input_ranges: dict[str, tuple[float, float, float]] = {}
    """For int8, each float input's `InputRange` over the samples."""
    complete: bool = True
    """False if the search ran out of time."""

    @field_validator("context")
    @classmethod
    def _only_tunable(cls, fields: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        device = info.data.get("hardware", Hardware()).device
        for name in fields.keys() - TUNABLE[device]:
            raise ValueError(f"tuning for the {device} can't set {name!r:.80}")
        try:
            checked = Context(**fields).given()
        except ContextError as error:
            raise ValueError(str(error)) from None
        return {name: str(v) if name == "bind_mode" else v for name, v in checked.items()}

    @property
    def lowers_precision(self) -> bool:
        return self.lossy or any(self.context.get(name) for name in PRECISION[self.hardware.device])

    def on_cores(self, cores: int) -> "TunedEntry":
        """With the settings that still hold when this many cores are usable."""
        if self.hardware.cores in (0, cores):
            return self
        context = {name: value for name, value in self.context.items() if name != "bind_mode"}
        if context.get("threads", 0) > cores:
            del context["threads"]
        if context.get("streams", 0) > cores:
            context["streams"] = cores
        return self.model_copy(update={"context": context})

    @property
    def key(self) -> tuple[object, ...]:
        return self.model, self.goal, self.split, self.backend, self.runtime_version, self.hardware


class _Document(_Record):
    format: Literal[1, 2]
    entries: list[TunedEntry]


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """After a bad merge, the entries under the first of two keys would be lost without a word."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r:.80} is given twice")
    return dict(pairs)


def _from_format_1(entry: TunedEntry) -> TunedEntry:
    """Its agreement counted positions, so a new search mustn't take it for that of samples."""
    renamed = {"min_agreement": "min_position_agreement"}
    budget = {renamed.get(name, name): limit for name, limit in entry.budget.items()}
    return entry.model_copy(update={"budget": budget})


def parse(content: bytes) -> list[TunedEntry]:
    """Raises ValueError, with the cause."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(content, object_pairs_hook=_once_each)
        version = document.get("format") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise ValueError(f"it has format {version}, from a later hal: upgrade hal")
        entries = _Document.model_validate(document).entries
        return list(map(_from_format_1, entries)) if version == 1 else entries
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the top level"
        found = problem["input"]
        shown = "" if isinstance(found, dict | list) else f", and it is {json.dumps(found):.80}"
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise ValueError(f"at {where:.200}: {cause}{shown}") from None
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def serialise(entries: list[TunedEntry]) -> bytes:
    document = {"format": FORMAT, "entries": [entry.model_dump(mode="json") for entry in entries]}
    content = json.dumps(document, indent=2).encode() + b"\n"
    if len(content) > MAX_BYTES:
        raise ContextError(
            f"{len(entries)} entries are over {MAX_BYTES >> 20} MiB: use another file"
        )
    return content
