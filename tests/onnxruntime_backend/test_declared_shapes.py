"""Shapes that a model declares for what it computes are never believed."""

import numpy as np
import onnx
import pytest

import graphs
import hal

X = np.arange(6, dtype=np.float32).reshape(3, 2)
RESHAPE = "r = Relu({0}) \n sizes = Shape(r) \n {1} = Reshape({0}, sizes)"
STALE = {
    "a value": f"(float[n, 2] y) <float[1, 2] r> {{ {RESHAPE.format('x', 'y')} }}",
    "a rank": """(float[n, 2] y) <float[6] r> {
        own = Shape(x) \n r = Expand(x, own) \n sizes = Shape(r) \n y = Reshape(x, sizes) }""",
    "an output that is read": f"(float[n, 2] y, float[1, 2] r) {{ {RESHAPE.format('x', 'y')} }}",
    "an input given back": f"(float[n, 2] y, float[1, 2] x) {{ {RESHAPE.format('x', 'y')} }}",
    "the last reshape": "(float[1, 2] y) { u = Unsqueeze(x, axes) \n y = Squeeze(u, axes) }",
    "a name": """(float[n, 2] y) <float[n, 2] twice, float[n, 2] r> {
        r = Relu(x) \n twice = Concat <axis = 0> (r, r) \n n = Neg(twice) \n again = Neg(n)
        y, rest = Split <num_outputs = 2> (again) }""",
    "a loop's state": f"""(float[n, 2] y) {{ y = Loop (once, "", x) <
        body = step (int64 i, bool go, float[1, 2] a) => (bool on, float[1, 2] b) {{
            on = Identity(go) \n {RESHAPE.format("a", "b")} }} > }}""",
    "a scan's state": f"""(float[n, 2] y) {{ y = Scan (x, x) <num_scan_inputs = 1,
        body = step (float[1, 2] a, float[2] row) => (float[1, 2] b) {{
            {RESHAPE.format("a", "b")} }} > }}""",
    "a function": "(float[n, 2] y) { y = own.Same(x) }",
}


@pytest.mark.parametrize("level", ["disable", "all"])
@pytest.mark.parametrize("place", STALE)
def test_a_stale_shape(place, level):
    model = graphs.model(f"(float[n, 2] x) => {STALE[place]}", axes=[0], once=1)
    if place == "a function":
        model.opset_import.add(domain="own", version=1)
        header = '<domain: "own", opset_import: ["": 21]> Same (a) => (b) <float[1, 2] r>'
        model.functions.append(
            onnx.parser.parse_function(f"{header} {{ {RESHAPE.format(*'ab')} }}")
        )
    context = hal.Context(
        verify=False, options={"onnxruntime": {"graph_optimization_level": level}}
    )
    with hal.load(model, context=context) as session:
        np.testing.assert_array_equal(session.run(X)["y"], X, strict=True)


def test_sizes_named_with_a_question_mark_may_differ():
    model = graphs.model(
        """(float[n] a, float[n] b) => (float y) {
            p = Neg(a) \n q = ReduceSum <keepdims = 0> (p) \n r = Add(b, q)
            s = Neg(r) \n y = ReduceSum <keepdims = 0> (s) }"""
    )
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "?"
    with hal.load(model) as session:
        assert session.run({"a": [1, 2], "b": [1, 2, 4]})["y"] == 2


def test_a_loop_that_never_runs_gives_its_declared_shape():
    model = graphs.model(
        """(int64 count, float[2] x) => (float[2] last, float[n, 2] y) {
            last, y = Loop (count, "", x) <
            body = step (int64 i, bool go, float[2] a) => (bool on, float[2] b, float[2] row) {
                on = Identity(go) \n b = Neg(a) \n row = Abs(a) } > }"""
    )
    with hal.load(model) as session:
        assert session.run({"count": 0, "x": [1, 2]})["y"].shape == (0, 2)
