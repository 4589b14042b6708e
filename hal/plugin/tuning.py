"""What plugins offer the tuner and read from a model, and the job of deriving a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hal.model import Model
from hal.tensors import Feeds, Shapes

if TYPE_CHECKING:
    import onnx_ir as ir

EXTENSION = r"[a-z0-9]{1,16}"


@dataclass(frozen=True)
class Variant:
    """Another setting of the backend's own options, which must be booleans or numbers."""

    name: str
    options: Mapping[str, bool | int | float]
    """A tuned entry can set no other values than those that some variant does."""
    lossy: bool = False
    """It needs an accuracy budget. One that switches a `Lossy` option on always does."""
    combines: bool = False
    """It may pay only together with others, so the search on an accelerator starts with it on."""
    while_tuning: Mapping[str, bool | int | float] = field(default_factory=dict)
    """Options that run the runtime's own tuner. The entry keeps what that finds, in their place."""


@dataclass(frozen=True)
class Recipe:
    """A model or a side file that the plugin's `hal_derive` can make from the user's model."""

    name: str
    parameters: Mapping[str, Any]
    """JSON, for `hal_derive`."""
    family: str = ""
    """Recipes of one family are equally quick, so the first that meets the budget ends it."""
    lossy: bool = True
    portable: bool = False
    """The model is standard quantised ONNX, so backends with `int8_kernels` try it too."""
    side_file: str | None = None
    """The extension of what it writes, if that isn't ONNX: the runtime's own format, or data such
    as activation ranges. The plugin then gets the user's model, with this as `Model.side_file`."""

    def __post_init__(self) -> None:
        if self.side_file is None:
            return
        if self.side_file == "onnx" or not re.fullmatch(EXTENSION, self.side_file):
            raise ValueError(
                f"the side_file of the recipe {self.name!r} is {self.side_file!r}: "
                "give an extension other than onnx, in lower case and with no dot"
            )
        if self.portable:
            raise ValueError(f"the recipe {self.name!r} has a side file, so it can't be portable")


@dataclass(frozen=True)
class Derivation:
    """The job of `hal_derive` and `hal_rank_layers`, which run in a process of their own."""

    model: Model
    parameters: Mapping[str, Any]
    samples: Sequence[Feeds]
    """For calibration. Each is read from disk when it is asked for."""
    keep_float: frozenset[str]
    """Layers to leave as they are, by the names that `hal_rank_layers` gave."""
    target: Path
    """The one file to write. Its folder may hold scratch files until tuning ends."""
    threads: int
    call: Callable[..., Any]
    """Calls a function of the driver, as `Preparation.call` does."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """Lasts from one job to the next on the same model, for work that recipes share."""
    lower: Callable[[Shapes | None], ir.Model] | None = field(default=None, repr=False)

    def graph(self, shapes: Shapes | None = None) -> ir.Model:
        """The model as `Preparation.graph` rewrites it, for these input shapes if any are given."""
        assert self.lower
        return self.lower(shapes)


@dataclass(frozen=True)
class ResultsFormat:
    """How a runtime keeps what its own tuning found, so that hal can carry that for it."""

    key: str
    """The key of an ONNX model's metadata under which the runtime reads them, as a JSON list."""
    check: Callable[[Any], list[dict[str, Any]]]
    """Gives those of a list that hold a choice. A list that is malformed is a ValueError."""
    options: Mapping[str, bool | int | float] = field(default_factory=dict)
    """The backend's options that put them to use, which a tuned entry may set."""


@dataclass(frozen=True)
class ModelConfig:
    """The settings that a model's metadata holds for one backend."""

    key: str
    """The metadata key, for the report and for errors."""
    unread: str = ""
    """Why the settings weren't read, if they weren't."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the Context. Nothing here may lower precision, name a library or write a file."""
    options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    run_options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    """The session's default run entries."""
    ignored: Mapping[str, str] = field(default_factory=dict)
    """The settings that aren't honoured, each with the reason."""
