"""Some of the CPU's int64 kernels compute in double."""

import numpy as np
import onnx
import pytest

import graphs
import hal

ODD = 2**53 + 1


@pytest.mark.parametrize(("opset", "node"), [(11, "<axes = [1]> (x)"), (21, "(x, axes)")])
def test_sums_are_exact(opset, node):
    text = f"(int64[n, 3] x) => (int64[n, 1] y) {{ y = ReduceSum {node} }}"
    x = np.int64([[ODD, 2, 0], [2**62 + 1, -(2**62), 4], [-(2**63), ODD, 0], [-5, 1, 2]])
    with hal.load(graphs.model(text, opset, axes=[1])) as session:
        for rows in (x, x[:0]):
            np.testing.assert_array_equal(session.run(rows)["y"], rows.sum(1, keepdims=True))


@pytest.mark.parametrize("exponent", [np.int64(12), np.int32([3]), np.float32(12)])
def test_a_constant_power_is_exact(exponent):
    model = graphs.model("(int64[n] x) => (int64[n] y) { y = Pow(x, e) }", e=exponent)
    x = [31, -31, 0] if exponent == 12 else [2**20 + 1]
    assert hal.load(model).run(x)["y"].tolist() == [n ** int(exponent.item()) for n in x]


def test_any_power_is_exact_and_roots_stay():
    model = graphs.model("(int64[n] x, float[n] e) => (int64[n] y) { y = Pow(x, e) }")
    feeds = {"x": [3, 2, 0, -1, 49, 2], "e": np.float32([39, 62, 0, 65, 0.5, -1])}
    assert hal.load(model).run(feeds)["y"].tolist() == [3**39, 2**62, 1, -1, 7, 0]


@pytest.mark.parametrize(
    ("node", "right"),
    [
        ("ReduceProd <keepdims = 0>", -(2**25) * 6),
        ("ReduceL1 <keepdims = 0>", 2**25 + 6),
        ("ReduceMean <keepdims = 0>", 2**24 - 3),
        ("ReduceSumSquare <keepdims = 0>", 2**50 + 36),
        ('Einsum <equation = "i->">', 2**25 - 6),
    ],
)
def test_other_totals_are_right_or_refused(node, right):
    model = graphs.model(f"(int64[n] x) => (int64 y) {{ [total] y = {node} (x) }}")
    with hal.load(model) as session:
        assert session.run([2**25, -6])["y"] == right
        with pytest.raises(hal.InputError, match=r"'total'.*2\*\*53"):
            session.run([ODD, 2])


def test_sizes_and_masks_get_no_more_nodes(tmp_path):
    model = graphs.model(
        """(int64[n, m] attention_mask, bool[n] b) => (int64[1, 1] x, int64[1] y, int64[1] z) {
            x = ReduceSum(attention_mask)
            sizes = Shape(attention_mask)  y = ReduceProd(sizes)
            ones = Cast <to = 7> (b)  z = ReduceSum(ones) }"""
    )
    with hal.load(model, context=hal.Context(cache_dir=tmp_path)) as session:
        assert session.run({"attention_mask": [[1, 1, 0]], "b": [True]})["x"] == 2
        with pytest.raises(hal.InputError, match="attention_mask"):
            session.run({"attention_mask": [[ODD, 2]], "b": [True]})
    (copy,) = tmp_path.rglob("optimised.onnx")
    assert len(onnx.load(copy).graph.node) == 5
