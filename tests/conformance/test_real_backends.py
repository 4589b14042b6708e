import zlib

import pytest

from hal_conformance.node_cases import node_cases
from hal_conformance.suite import Suite

# Of how many node cases one runs, besides each operator's first. `make conformance` runs them all.
ONE_IN = {"onnxruntime": 1, "openvino": 6, "armnn": 3, "mindspore-lite": 6}


@pytest.mark.parametrize("backend", [*ONE_IN, "litert"])
def test_the_quick_subset(backend):
    run = Suite(backend, quick=True, timeout=120).run()
    assert not run.failures, "\n".join(map(str, run.failures))
    groups = {"contract", "options", "graphs", *["operators"] * (backend in ONE_IN)}
    assert {r.group for r in run.results if r.outcome == "pass"} == groups


@pytest.mark.parametrize(
    ("backend", "least"), [("litert", 180), ("armnn", 50), ("mindspore-lite", 28)]
)
def test_tflite_models(backend, least):
    suite = Suite(backend, groups=["contract", "graphs"], timeout=120)
    suite.cases = [case for case in suite.cases if backend == "litert" or "tflite" in case.name]
    run = suite.run()
    assert not run.failures, "\n".join(map(str, run.failures))
    assert sum(result.outcome == "pass" for result in run.results) >= least


def share(backend):
    """It differs by backend, and a new case in onnx leaves the rest of it as it is."""
    first = {case.operator: case.name for case in reversed(node_cases())}
    names = (case.name for case in node_cases())
    drawn = (n for n in names if zlib.crc32(f"{backend} {n}".encode()) % ONE_IN[backend] == 0)
    return {*first.values(), *drawn}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("backend", ONE_IN)
def test_node_cases_of_every_operator(backend):
    suite, names = Suite(backend, groups=["operators"], timeout=120), share(backend)
    suite.cases = [case for case in suite.cases if case.name in names]
    run = suite.run()
    assert not run.failures, "\n".join(map(str, run.failures))
    # A refusal is no failure, so this is what shows a backend that has begun to refuse too much.
    passed = {result.name for result in run.results if result.outcome == "pass"}
    assert len(passed) > (0.88 if backend == "onnxruntime" else 0.62) * len(names)
