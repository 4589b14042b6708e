"""What a caller may count on from a session, on any backend."""

from hal.backend import Backend
from hal_conformance.case import Case
from hal_conformance.groups import lifecycle, models, scheduling, tensors, values


def cases(backend: Backend) -> list[Case]:
    return [*tensors.CASES, *models.CASES, *values.CASES, *lifecycle.CASES, *scheduling.CASES]
