"""What a caller may count on from a session, on any backend."""

from hal.config.backend import Backend
from hal_conformance.case import Case
from hal_conformance.groups import (
    arithmetic,
    empty,
    lifecycle,
    models,
    nan,
    rounding,
    scheduling,
    tensors,
    values,
)


def cases(backend: Backend) -> list[Case]:
    modules = (tensors, models, values, nan, arithmetic, empty, rounding, lifecycle, scheduling)
    return [case for module in modules for case in module.CASES]
