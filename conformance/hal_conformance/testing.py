"""The suite as pytest tests, for a plugin's own repository.

class TestConformance(ConformanceTests):
    backend = "my-backend"
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import pytest

import hal
from hal_conformance.case import Case
from hal_conformance.known_differences import with_stale_entries_failed
from hal_conformance.pool import Pool
from hal_conformance.results import DEFAULT_TIMEOUT, GROUPS
from hal_conformance.suite import Suite


class ConformanceTests:
    """One test for each case. A refusal or a permitted difference is a skip, never a pass."""

    backend: ClassVar[str]
    groups: ClassVar[Sequence[str]] = GROUPS
    quick: ClassVar[bool] = False
    verify: ClassVar[bool] = True
    timeout: ClassVar[float] = DEFAULT_TIMEOUT
    context: ClassVar[hal.Context | None] = None

    @classmethod
    @functools.cache
    def _suite(cls) -> Suite:
        names = ("groups", "quick", "verify", "timeout", "context")
        return Suite(cls.backend, **{name: getattr(cls, name) for name in names})

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "forms" in metafunc.fixturenames:
            by_name: dict[str, list[Case]] = {}
            for case in self._suite().cases:
                by_name.setdefault(case.name, []).append(case)
            metafunc.parametrize("forms", list(by_name.values()), ids=list(by_name))

    @pytest.fixture(scope="class")
    @classmethod
    def conformance_pool(cls) -> Iterator[Pool]:
        with contextlib.closing(cls._suite().new_pool()) as pool:
            yield pool

    def test_case(self, forms: list[Case], conformance_pool: Pool) -> None:
        results = with_stale_entries_failed(
            self._suite().backend, [*conformance_pool.run_all(forms)]
        )
        if failures := [str(result) for result in results if result.failed]:
            pytest.fail("\n".join(failures), pytrace=False)
        if all(result.outcome != "pass" for result in results):
            pytest.skip(str(results[-1]))
