"""The cases themselves, and how they are judged."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from graphs import model
from hal.config import registry
from hal.storage import files
from hal_conformance import node_cases
from hal_conformance.builder import NumpyNet
from hal_conformance.case import OPTION_CASES
from hal_conformance.comparison import (
    Tolerance,
    difference,
    is_permitted,
    outputs_difference,
    rounding_of,
)
from hal_conformance.groups import operators
from hal_conformance.groups.graphs import NETWORKS, RANDOM_GRAPHS
from hal_conformance.random_networks import random_network
from hal_conformance.results import GROUPS
from hal_conformance.suite import Suite, select


def ids(*patterns, groups=GROUPS, quick=False):
    backend = registry.plugin("onnxruntime").backend
    return [case.id for case in select(backend, groups, patterns, quick)]


def test_every_context_field_has_a_case():
    ids(groups=["options"])
    assert set(OPTION_CASES) == set(hal.Context.model_fields)


def test_no_two_cases_share_an_id():
    assert len(ids()) == len(set(ids()))


def test_a_whole_name_selects_one_case_and_a_part_selects_many():
    assert ids("test_add") == ["test_add", "test_add:constant"]
    assert ids("test_add:constant") == ["test_add:constant"]
    assert {"test_add", "test_add_bcast", "test_scatternd_add"} < set(ids("_ADD"))
    assert ids("test_add_*8") == ["test_add_int8", "test_add_uint8"]


def test_a_case_with_one_input_has_no_second_form():
    assert ids("test_relu") == ["test_relu"]


def test_the_quick_subset_names_real_cases():
    assert set(ids(quick=True)) >= operators._QUICK


def test_the_constant_form_keeps_only_the_first_input():
    (case,) = (case for case in node_cases.node_cases() if case.name == "test_gemm_all_attributes")
    _, shipped, expected = case.read(constant=False)
    frozen, feeds, _ = case.read(constant=True)
    assert (list(shipped), list(feeds)) == (["a", "b", "c"], ["a"])
    onnx.checker.check_model(frozen)
    np.testing.assert_allclose(ReferenceEvaluator(frozen).run(None, feeds), expected, rtol=1e-6)


def test_damaged_stored_cases_are_generated_again(tmp_path, monkeypatch):
    content = node_cases._archive().fp.getvalue()
    calls = []
    monkeypatch.setenv("HAL_HOME", str(tmp_path))
    monkeypatch.setattr(node_cases, "_generate", lambda: calls.append(1) or content)
    for _ in range(2):
        node_cases._archive.__wrapped__()
    assert len(calls) == 1
    (stored,) = (tmp_path / "cache" / "conformance").iterdir()
    assert onnx.__version__ in stored.name
    damaged = bytearray(stored.read_bytes())
    damaged[1000] ^= 1
    stored.write_bytes(damaged)
    assert node_cases._archive.__wrapped__().testzip() is None
    assert len(calls) == 2


def test_a_run_leaves_nothing_in_the_cache_or_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = set(files.cache_folder().iterdir())
    run = Suite("onnxruntime", patterns=["model_sources", "options.cache", "test_abs"]).run(1)
    assert {result.outcome for result in run.results} == {"pass"}
    assert set(files.cache_folder().iterdir()) == before
    assert not list(tmp_path.iterdir())


def test_the_numpy_reference_agrees_with_onnx_runtime_on_valid_models():
    builds = [(build, 0) for build in NETWORKS]
    for build, seed in [*builds, *((random_network, seed) for seed in range(0, RANDOM_GRAPHS, 3))]:
        first, second = (build(NumpyNet(seed, batch=n, dynamic=True)) for n in (1, 3))
        assert first.model == second.model, "the batch must not change the model"
        onnx.checker.check_model(first.model, full_check=True)
        with hal.load(first.model) as session:
            outputs = session.run(second.feeds)
        tolerance = Tolerance(rtol=0, atol=1e-6, rounding=5e-5)
        assert not outputs_difference(outputs, [*second.expected.values()], tolerance), seed


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        (f32(1.0005, 2), f32(1, 2), True),
        (f32(1.002, 2), f32(1, 2), False),
        (f32(1e-6, 2), f32(0, 2), True),
        (f32(1e-3, 2), f32(0, 2), False),
        (f32(1.1, -3.4e38), f32(1, -3.4e38), False),
        (f32(np.nan, np.inf), f32(np.nan, np.inf), True),
        (f32(0), f32(np.nan), False),
        (f32(np.nan), f32(0), False),
        (f32(3e38), f32(np.inf), False),
        (f32(-np.inf), f32(np.inf), False),
        (np.float16([1.002]), np.float16([1]), True),
        (np.float16([1.02]), np.float16([1]), False),
        (f32(1.125).astype(ml_dtypes.float8_e4m3fn), f32(1).astype(ml_dtypes.float8_e4m3fn), False),
        (np.int64([2**53 + 1]), np.int64([2**53]), False),
        (np.int32([1]), np.int64([1]), False),
        (f32(1), f32(1).reshape(()), False),
        (np.float32(1), f32(1).reshape(()), False),
        ([f32(1)], [f32(1)], True),
        ([f32(1)], [f32(1), f32(1)], False),
        ([f32(2)], [f32(1)], False),
        (None, None, True),
        (f32(1), None, False),
    ],
)
def test_what_counts_as_the_same_result(actual, expected, agrees):
    tolerance = Tolerance(rounding=rounding_of([expected]))
    assert (difference(actual, expected, tolerance) is None) == agrees


@pytest.mark.parametrize(
    ("operator", "actual", "expected", "permitted"),
    [
        ("Bernoulli", f32(1, 0), f32(0, 1), True),
        ("Bernoulli", f32(0.5, 0), f32(0, 1), False),
        ("Bernoulli", f32(1), f32(0, 1), False),
        ("RandomUniformLike", f32(np.nan, 0), f32(0, 1), False),
        ("QuantizeLinear", np.uint8([3, 5]), np.uint8([2, 5]), True),
        ("QuantizeLinear", np.uint8([3, 6]), np.uint8([2, 5]), False),
        ("QuantizeLinear", np.uint8([4, 5]), np.uint8([2, 5]), False),
        ("QuantizeLinear", np.uint8([255, 5]), np.uint8([0, 5]), False),
        ("Cast", np.uint8([7, 255]), np.uint8([7, 44]), True),
        ("Cast", np.uint8([8, 44]), np.uint8([7, 44]), False),
        ("Add", np.uint8([3, 5]), np.uint8([2, 5]), False),
    ],
)
def test_what_onnx_permits(operator, actual, expected, permitted):
    graph = model(f"(float[2] x) => (float[2] y) {{ y = {operator}(x) }}")
    feeds = {"x": f32(7, 300)}
    assert is_permitted(graph, operator, feeds, [actual], [expected], Tolerance()) == permitted


@pytest.mark.parametrize(
    ("actual", "permitted"), [(f32(0, 600), True), (f32(7, 300), False), (f32(0, 300), False)]
)
def test_another_draw_of_dropout_still_scales_what_it_keeps(actual, permitted):
    graph = model("(float[2] x, float r, bool t) => (float[2] y) { y = Dropout(x, r, t) }")
    feeds = {"x": f32(7, 300), "r": np.float32(0.5), "t": np.True_}
    assert is_permitted(graph, "Dropout", feeds, [actual], [f32(14, 0)], Tolerance()) == permitted


def test_the_command_is_quick_to_import():
    code = "import sys, hal_conformance.cli; print({'numpy', 'onnx', 'pytest'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
