"""The exact rewrites: each removes the work that it should, and changes no result."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import graphs
from hal.graph.optimizations import optimise


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def values_of(model, values, feeds):
    own = list(model.graph.outputs)
    model.graph.outputs[:] = values
    proto = ir.to_proto(model)
    model.graph.outputs[:] = own
    return run(proto, feeds)


def optimised(proto, shapes, sampled=None):
    """The rewritten model, checked on inputs of these shapes."""
    model = ir.from_proto(type(proto).FromString(proto.SerializeToString()))
    samples = [{"x": graphs.random(*shape)} for shape in sampled or shapes[:1]]
    optimise(model, lambda model, values: (values_of(model, values, x) for x in samples))
    for shape in shapes:
        feeds = {"x": graphs.random(*shape, seed=1)}
        pairs = zip(run(ir.to_proto(model), feeds), run(proto, feeds), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=1e-4, strict=True)
    return model


def operators(model):
    return [node.op_type for node in model.graph]


ATTENTION = """(float[n, 2, 5, 4] x) => (float[n, 2, 5, 4] y) {
    s = Shape(x) \n lead = Slice(s, start, two) \n rows = Slice(s, two, one)
    columns = Slice(s, one, end) \n flat = Concat<axis=0>(one, rows, columns)
    back = Concat<axis=0>(lead, columns, rows) \n a = Reshape(x, flat)
    b = Transpose<perm=[0, 2, 1]>(a) \n keys = Reshape(b, back) \n scores = MatMul(x, keys)
    seen = Greater(scores, far) \n mask = Where(seen, zero, hidden) \n masked = Add(scores, mask)
    p = Softmax(masked) \n lost = IsNaN(p) \n weights = Where(lost, zero, p)
    y = MatMul(weights, x) }"""


@pytest.mark.parametrize(("hidden", "guards_left"), [(-3e38, 0), (-np.inf, 1)])
def test_simpler_attention_keeps_its_results_even_for_rows_masked_whole(hidden, guards_left):
    ends = {"start": [-(2**63)], "two": [-2], "one": [-1], "end": [2**63 - 1]}
    numbers = {"zero": np.float32(0), "far": np.float32(4), "hidden": np.float32(hidden)}
    found = operators(optimised(graphs.model(ATTENTION, **ends, **numbers), [(12, 2, 5, 4)]))
    assert (found.count("Reshape"), found.count("IsNaN")) == (0, guards_left)


def transformer(ending, outputs=""):
    text = f"""(float[n, t, 8] x) => (float[n, ?, 8] y {outputs}) {{
        lead = Shape<end=2>(x) \n split = Concat<axis=0>(lead, heads)
        joined = Concat<axis=0>(lead, rest) \n a = MatMul(x, u) \n b = Reshape(a, split)
        q = Transpose<perm=[0, 2, 1, 3]>(b) \n c = Reshape(x, split)
        k = Transpose<perm=[0, 2, 3, 1]>(c) \n v = Transpose<perm=[0, 2, 1, 3]>(c)
        scores = MatMul(q, k) \n mask = ReduceMean(scores, one) \n masked = Add(scores, mask)
        p = Softmax(masked) \n d = MatMul(p, v) \n e = Transpose<perm=[0, 2, 1, 3]>(d)
        f = Reshape(e, joined) \n g = MatMul(f, w) \n r = Add(g, x)
        h = LayerNormalization(r, gain) \n {ending} }}"""
    sizes = {"heads": [-1, 4], "rest": [-1], "zero": [0], "one": [1], "two": [2], "end": [2**62]}
    u, w = graphs.random(2, 8, 8)
    return graphs.model(text, u=u, w=w, gain=graphs.random(8), **sizes)


@pytest.mark.parametrize(
    ("ending", "outputs", "positions"),
    [
        ("y = Gather<axis=1>(h, zero)", "", 1),
        ("y = Gather<axis=-2>(h, rest)", "", 1),
        ("y = Slice(h, zero, one, one)", "", 1),
        ("y = Slice(h, rest, end, one)", "", 1),
        ("y = Slice(h, zero, two, one)", "", 5),
        ("y = Gather<axis=1>(h, zero)", ", float[n, t, 8] h", 5),
        ("m = Softmax<axis=1>(h) \n y = Gather<axis=1>(m, zero)", "", 5),
        ("m = ReduceMean(h, one) \n o = Sub(h, m) \n y = Gather<axis=1>(o, zero)", "", 5),
    ],
)
def test_only_the_position_that_is_read_is_computed(ending, outputs, positions):
    model = optimised(transformer(ending, outputs), [(3, 5, 8), (1, 1, 8), (2, 9, 8)])
    queries = next(node for node in model.graph if node.op_type == "MatMul").outputs
    (found,) = values_of(model, queries, {"x": graphs.random(3, 5, 8)})
    assert found.shape == (3, positions, 8)


def test_a_slice_stops_at_a_reshape_that_regroups_positions():
    text = """(float[n, t, 8] x) => (float[?, 8] y) {
        a = MatMul(x, w) \n windows = Reshape(a, shape) \n b = MatMul(windows, w)
        y = Gather<axis=1>(b, first) }"""
    model = graphs.model(text, w=graphs.random(8, 8), shape=[-1, 4, 8], first=np.int64(0))
    found = operators(optimised(model, [(2, 4, 8), (2, 12, 8)]))
    assert found.index("Reshape") < found.index("Slice")


RESIZED_TABLE = """(float[n, 16, h, w] x) => (float[n, 16, h, w] y) {
    area = Shape<start=2>(x) \n sizes = Concat<axis=0>(lead, area)
    resized = Resize<mode="cubic">(table, , , sizes) \n all = Shape(x)
    spread = Expand(resized, all) \n y = Add(x, spread) }"""


def test_what_depends_on_a_recurring_shape_is_stored_and_other_shapes_stay_right():
    proto = graphs.model(RESIZED_TABLE, table=graphs.random(1, 16, 9, 9), lead=[1, 16])
    usual, other = (1, 16, 32, 40), (2, 16, 40, 32)
    model = optimised(proto, [usual, other], sampled=[other, usual, usual])
    assert "Resize" not in operators(model)
    (choice,) = (node for node in model.graph if node.op_type == "If")
    for shape, stored in ((usual, True), ((3, *usual[1:]), True), (other, False)):
        assert values_of(model, choice.inputs, {"x": graphs.random(*shape)}) == [stored]


def test_nothing_is_stored_for_shapes_that_vary():
    proto = graphs.model(RESIZED_TABLE, table=graphs.random(1, 16, 9, 9), lead=[1, 16])
    shapes = [(1, 16, 32, width) for width in (40, 41, 42)]
    assert "If" not in operators(optimised(proto, shapes, sampled=shapes))


@pytest.mark.parametrize(
    ("kernel", "settings", "rewritten"),
    [
        ((8,), "strides=[4], pads=[2, 1]", True),
        ((2, 2), "strides=[2, 2]", True),
        ((4, 6), "strides=[2, 2], pads=[1, 0, 0, 2]", True),
        ((3, 3), "strides=[2, 2]", False),
        ((2, 2), "strides=[2, 1]", False),
        ((2, 2), "strides=[2, 2], output_padding=[1, 1]", False),
        ((2, 2), "strides=[2, 2], dilations=[2, 2]", False),
    ],
)
def test_a_transposed_convolution_becomes_a_plain_one(kernel, settings, rewritten):
    free = ", ".join("?" * len(kernel))
    text = f"""(float[n, 3, {free}] x) => (float[n, 5, {free}] y) {{
        a = ConvTranspose<{settings}>(x, w) \n y = Add(a, bias) }}"""
    bias = graphs.random(1, 5, *[1] * len(kernel))
    proto = graphs.model(text, w=graphs.random(3, 5, *kernel), bias=bias)
    found = operators(optimised(proto, [(2, 3, 6, 7)[: 2 + len(kernel)]]))
    assert ("Conv" in found, "Add" in found) == (rewritten, False)


def test_two_upsamplings_share_one_shuffle():
    text = """(float[n, 3, h, w] x) => (float[n, 1, ?, ?] y) {
        a = ConvTranspose<strides=[2, 2]>(x, u, bias) \n b = Relu(a)
        c = ConvTranspose<strides=[2, 2]>(b, v, last) \n y = Sigmoid(c) }"""
    u, v = graphs.random(3, 4, 2, 2), graphs.random(4, 1, 2, 2)
    proto = graphs.model(text, u=u, v=v, bias=graphs.random(4), last=graphs.random(1))
    found = operators(optimised(proto, [(2, 3, 4, 5)]))
    assert found == ["Conv", "Relu", "Conv", "Sigmoid", "DepthToSpace"]


@pytest.mark.parametrize(("axes", "pools"), [([-1, 2], True), ([1, 2], False)])
def test_a_mean_over_an_image_becomes_pooling(axes, pools):
    text = "(float[n, 3, 4, 5] x) => (float[n, ?, ?, ?] y) { y = ReduceMean(x, axes) }"
    found = operators(optimised(graphs.model(text, axes=axes), [(2, 3, 4, 5)]))
    assert found == ["GlobalAveragePool" if pools else "ReduceMean"]


@pytest.mark.parametrize(("visible", "masks_left"), [([True] * 5, 0), ([True] * 4 + [False], 1)])
def test_a_mask_that_hides_nothing_is_dropped(visible, masks_left):
    text = """(float[n, 5, 5] x) => (float[n, 5, 5] y) {
        scores = MatMul(x, x) \n size = Shape(x) \n seen = Expand(visible, size)
        mask = Where(seen, zero, hidden) \n masked = Add(scores, mask) \n y = Softmax(masked) }"""
    numbers = {"zero": np.float32(0), "hidden": np.float32(-1e9)}
    proto = graphs.model(text, visible=np.array(visible), **numbers)
    assert operators(optimised(proto, [(2, 5, 5)])).count("Add") == masks_left
