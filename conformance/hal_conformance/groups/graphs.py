from hal.backend import Backend
from hal_conformance.case import Case


def cases(backend: Backend) -> list[Case]:
    return []
