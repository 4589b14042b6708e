"""What the suite says of an entry in `known_differences` while an author works on its case."""

from types import SimpleNamespace

import pytest

from hal_conformance.known_differences import with_stale_entries_failed
from hal_conformance.results import Result
from hal_conformance.suite import Suite


@pytest.mark.parametrize(
    ("shipped", "constant"), [("crash", "pass"), ("wrong", "pass"), ("refused", "wrong")]
)
def test_an_entry_is_not_stale_while_a_form_of_its_case_fails(shipped, constant):
    backend = SimpleNamespace(known_differences={"test_quantizelinear": "a tie"})
    results = [
        Result("test_quantizelinear", "operators", shipped, form="shipped"),
        Result("test_quantizelinear:constant", "operators", "pass", form="constant"),
    ]
    judged = with_stale_entries_failed(backend, results)
    assert [result.outcome for result in judged] == [shipped, constant]


def test_rerunning_a_failure_says_that_its_new_entry_is_ineligible(faulty):
    suite = Suite(
        faulty("IneligibleExcuses"), groups=["contract"], failed=["contract.nan_through_relu"]
    )
    assert [case.id for case in suite.cases] == [
        "contract.nan_through_relu",
        "known_differences.contract.nan_through_relu",
    ]
