"""What `hal.patch` or `hal exec` has chosen for the sessions that an application makes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hal.config.context import Context


@dataclass(frozen=True, eq=False)
class Defaults:
    backend: str | None = None
    context: Context | str | None = None
    """From `hal exec` it is JSON, so that nothing more is imported before the first session."""
    quiet: bool = True


active: list[Defaults] = []
"""One for each patch in force. The last one counts."""


def current() -> Defaults:
    return next(iter(active[-1:]), Defaults())
