"""What a caller may count on from a session, on any backend."""

from hal.config.backend import Backend
from hal_conformance.case import CONTRACT, Case
from hal_conformance.groups import (  # noqa: F401 - each adds its cases
    formats,
    lifecycle,
    models,
    nan,
    rounding,
    scheduling,
    tensors,
    values,
)


def cases(backend: Backend) -> list[Case]:
    return list(formats.in_formats_of(backend, CONTRACT))
