"""The CPU's maxima and minima would skip a NaN."""

import numpy as np
import onnx
import pytest

import graphs
import hal

X = graphs.random(2, 3, 4, 18)
PLACES = [(0, 0, 0, 0), (0, 1, 2, 7), (1, 2, 3, 17)]
EXTREMES = {
    "MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)": lambda x: x.reshape(
        2, 3, 2, 2, 9, 2
    ).max((3, 5)),
    "GlobalMaxPool(x)": lambda x: x.max((2, 3), keepdims=True),
    "ReduceMax(x, last)": lambda x: x.max(3, keepdims=True),
    "ReduceMin(x, last)": lambda x: x.min(3, keepdims=True),
}


def with_nan(place, dtype=np.float32):
    x = X.astype(dtype)
    x[place] = np.nan
    return x


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("node", EXTREMES)
def test_extremes_pass_it_on_as_numpy_does(node, kind):
    text = f"({kind}[n, 3, 4, 18] x) => ({kind}[a, b, c, d] y) {{ y = {node} }}"
    with hal.load(graphs.model(text, last=[3])) as session:
        for place in PLACES:
            x = with_nan(place, session.inputs[0].dtype)
            np.testing.assert_array_equal(session.run(x)["y"], EXTREMES[node](x), strict=True)


@pytest.mark.parametrize(
    ("node", "kind"), [("ArgMax", "int64"), ("ArgMin", "int64"), ("Hardmax", "float")]
)
def test_choosers_refuse_it_and_take_infinities(node, kind):
    text = (
        f"(float[2, 3, 4, 18] x) => ({kind}[a, b, c, d] y) {{ [pick] y = {node} <axis = 3> (x) }}"
    )
    infinite = X.copy()
    infinite[0, 0, 0, 3:5] = np.inf, -np.inf
    with hal.load(graphs.model(text)) as session:
        y = session.run(infinite)["y"][0, 0, 0]
        assert (y.argmax() if node == "Hardmax" else y.item()) == (4 if node == "ArgMin" else 3)
        for place in PLACES:
            with pytest.raises(hal.InputError, match="pick got NaN"):
                session.run(with_nan(place))


def test_inside_a_subgraph():
    model = graphs.model(
        """(float[2] x, bool flag) => (float[1] y) { y = If(flag) <
            then_branch = yes () => (float[1] a) { root = Sqrt(x)  a = ReduceMax(root) },
            else_branch = no () => (float[1] b) { b = ReduceSum(x) }> }"""
    )
    with hal.load(model) as session:
        assert session.run({"x": [9, 4], "flag": True})["y"] == [3]
        assert np.isnan(session.run({"x": [9, -4], "flag": True})["y"]).all()


def test_beside_an_output_of_maps():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1]>
        classifier (float[n, 2] x) => (int64[n, 1] label, seq(map(int64, float)) chances) {
            s = Softmax(x)  label = ArgMax <axis = 1> (s)
            chances = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 4]> (s) }"""
    )
    with hal.load(model) as session:
        assert session.run([[0, 0]])["chances"] == [{3: 0.5, 4: 0.5}]
        with pytest.raises(hal.InputError, match="NaN"):
            session.run([[0, np.nan]])
