"""How long work says where it is."""

from typing import Protocol


class Progress(Protocol):
    """What `hal_install` calls to show how far it is."""

    def __call__(self, step: str, done: float = 0, total: float | None = None) -> None:
        """Name the current step and, if it can be counted, say how far along it is."""


def silent(step: str, done: float = 0, total: float | None = None) -> None:
    pass
