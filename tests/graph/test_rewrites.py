"""Every shared rewrite against ONNX Runtime, and against ONNX's own cases."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import hal
from graph import variations
from graph.lowered import lowered, reference, run, small_runtime, wider_runtime
from hal.graph.rewrites import REWRITES, shared_rewrites


def assert_close(got, expected, label, rtol=2e-5, atol=2e-5):
    for name, wanted in expected.items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), label
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got[name], wanted, label)
        else:
            floor = 1e-3 if wanted.dtype == np.float16 else atol
            np.testing.assert_allclose(got[name], wanted, rtol, floor, err_msg=label)


def forced(proto, rewrite):
    """The model with this rewrite applied to its one node, if it applies."""
    applied, asked = [], []

    def check(node):
        asked.append(node)
        return "forced" if node is asked[0] else wider_runtime(node)

    def own(b, node):
        if node is not asked[0]:
            return None
        result = rewrite(b, node)
        applied.append(result is not None)
        return result

    others = []
    with pytest.MonkeyPatch.context() as patch:
        # The first node may use only this rewrite, and what it makes may use them all.
        def table(op_type):
            others.append(op_type)
            return [] if len(others) == 1 else shared_rewrites(op_type)

        patch.setitem(hal.graph.legalize.__globals__, "shared_rewrites", table)
        try:
            result = lowered(proto, check, rewrites={proto.graph.node[0].op_type: own})
        except hal.UnsupportedError:
            return None
    return result if any(applied) else None


@pytest.fixture(scope="module")
def varied():
    return [
        (onnx.printer.to_text(proto.graph.node[0]), proto, feeds, reference(proto, feeds))
        for family in variations.FAMILIES
        for proto, feeds in family()
    ]


@pytest.fixture(scope="module")
def official():
    """The small one-node cases on plain tensors, with their parameters made constant."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    usable = []
    for case in cases:
        inputs, outputs = case.data_sets[0]
        plain = (np.ndarray, np.generic)
        if len(case.model.graph.node) > 1 or case.name.endswith("_expanded"):
            continue
        if not all(isinstance(x, plain) and x.dtype.isbuiltin == 1 for x in (*inputs, *outputs)):
            continue
        if any(x.size > 4000 for x in inputs):
            continue
        proto = onnx.ModelProto.FromString(case.model.SerializeToString())
        feeds = {v.name: np.asarray(x) for v, x in zip(proto.graph.input, inputs, strict=True)}
        for name, array in list(feeds.items())[1:]:
            if array.size <= 8:
                proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        expected = {v.name: np.asarray(x) for v, x in zip(proto.graph.output, outputs, strict=True)}
        usable.append((case.name, proto, feeds, expected))
    return usable


def test_a_small_runtime_gets_most_official_cases_and_none_wrong(official):
    passed = 0
    for name, proto, feeds, expected in official:
        try:
            result = lowered(proto, small_runtime)
        except hal.UnsupportedError:
            continue
        assert_close(run(result, feeds), expected, name, rtol=1e-3)
        passed += 1
    assert passed >= 900


def test_every_variation_is_lowered_and_right(varied):
    for label, proto, feeds, expected in varied:
        assert_close(run(lowered(proto, wider_runtime), feeds), expected, label)


def _by_name():
    found = {}
    for op_type, rewrites in REWRITES.items():
        for rewrite in rewrites:
            found.setdefault(rewrite.__name__, {})[op_type] = rewrite
    del found["filling"]  # It needs a shape that is known only at run time: see test_lowering.
    del found["eye"]  # It gives a constant: likewise.
    return found


@pytest.mark.parametrize("name", _by_name())
def test_each_rewrite_by_itself(name, varied, official):
    tried = 0
    for op_type, rewrite in _by_name()[name].items():
        for cases, rtol, most in ((varied, 2e-5, 12), (official, 1e-3, 3)):
            own = [case for case in cases if case[1].graph.node[0].op_type == op_type]
            for label, proto, feeds, expected in own:
                if most and (result := forced(proto, rewrite)):
                    assert_close(run(result, feeds), expected, label, rtol)
                    tried, most = tried + 1, most - 1
    assert tried
