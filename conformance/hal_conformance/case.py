"""What a case is, and the ways in which it can end."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hal
from hal.backend import Backend


class Wrong(Exception):
    """The backend broke a promise."""


class Permitted(Exception):
    """The result differs in a way that ONNX permits, and the plugin has said so."""


def expect(condition: object, complaint: str) -> None:
    # Not `assert`, which `python -O` would turn into a pass.
    if not condition:
        raise Wrong(complaint)


@dataclass(frozen=True)
class Target:
    """The backend under test, as one case sees it."""

    backend: Backend
    verify: bool
    """Whether a model that passes is run once more, with verification on."""
    folder: Path
    """Empty, and deleted after the case."""

    def load(self, model: Any, **options: Any) -> "hal.Session":
        """Verification is off unless asked for, so that the plugin itself is judged.

        A case's loads share a cache of their own: none converts twice or fills the user's cache.
        """
        defaults = {"threads": 1, "verify": False, "cache_dir": self.folder / "cache"}
        chosen = {name: value for name, value in (defaults | options).items() if value is not None}
        return hal.load(model, self.backend.name, hal.Context(**chosen))


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    check: Callable[[Target], None]
    """Returns if the backend passes, and raises otherwise."""
    form: str = ""
    """For an operator case, "shipped" or "constant"."""
    operator: str = ""
    refusable: bool = True
    """If not, the case is so plain that a refusal fails it."""
    quick: bool = False

    @property
    def id(self) -> str:
        return f"{self.name}:constant" if self.form == "constant" else self.name
