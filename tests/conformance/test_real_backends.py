import pytest

from hal_conformance.suite import Suite


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "armnn", "mindspore-lite"])
def test_the_quick_subset(backend):
    run = Suite(backend, quick=True, timeout=120).run()
    assert not run.failures, "\n".join(map(str, run.failures))
    assert {r.group for r in run.results if r.outcome == "pass"} == {
        "contract",
        "options",
        "operators",
        "graphs",
    }
