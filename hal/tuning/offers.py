"""What plugins offer the tuner, and the job of deriving a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hal.model import Model
from hal.tensors import Feeds


@dataclass(frozen=True)
class Variant:
    """Another setting of the backend's own options, which must be booleans or numbers."""

    name: str
    options: Mapping[str, bool | int | float]
    lossy: bool = False


@dataclass(frozen=True)
class Recipe:
    """A model that the plugin's `hal_derive` can make from the user's."""

    name: str
    parameters: Mapping[str, Any]
    """JSON, for `hal_derive`."""
    family: str = ""
    """Recipes of one family are equally quick, so the first that meets the budget ends it."""
    lossy: bool = True
    portable: bool = False
    """The model is standard quantised ONNX, so backends with `int8_kernels` try it too."""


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
    """The one ONNX file to write. Its folder may hold scratch files until tuning ends."""
    threads: int
    call: Callable[..., Any]
    """Calls a function of the driver, as `Preparation.call` does."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """Lasts from one job to the next on the same model, for work that recipes share."""
