"""Bad indices and NaN in the formats that hal doesn't rewrite."""

import numpy as np
import pytest

import hal
from graphs import model, random
from tflite_graphs import Net

pytestmark = pytest.mark.usefixtures("shared_worker")

TABLE = random(10, 4)


@pytest.mark.parametrize("extension", ["ms", "mindir"])
@pytest.mark.parametrize(
    ("indices", "shift"),
    [("i = Identity(x)", 0), ("i = Reshape(x, flat)", 0), ("i = Add(x, k)", 2)],
)
def test_an_index_out_of_range_in_its_own_formats(load, converted, extension, indices, shift):
    text = f"(int32[3] x) => (float[3, 4] y) {{ {indices} \n g = Gather(w, i) \n y = Abs(g) }}"
    weights = {"w": TABLE, "flat": [-1], "k": np.int32([2])}
    session = load(converted(model(text, 13, **weights), extension))
    assert [spec.name for spec in session.outputs] == ["y"]
    for bad in (10, -11, 2**30):
        ids = np.int32([0, 9, -1])
        np.testing.assert_array_equal(session.run(ids - shift)["y"], np.abs(TABLE[ids]))
        with pytest.raises(hal.InputError, match="index outside -10 to 9"):
            session.run(np.int32([0, bad, 1]) - shift)


# Each node from `a` on would hide a NaN that arises in one column of the quotient.
HIDDEN = """(float[2, 4] x, float[2, 4] z, int32[2] i) => (float[2, 1] y, float[2, 2] g) {
    q = Div(x, z)
    a, b, c, d = Split<axis=1>(q)
    product = MatMul(a, w)
    fused = Relu(product)
    total = Add(b, k)
    also_fused = Relu(total)
    squashed = Sigmoid(c)
    larger = Max(d, k)
    parts = Concat<axis=1>(fused, also_fused, squashed, larger)
    y = ReduceSum(parts, last)
    g = Gather<axis=1>(parts, i)
}"""


@pytest.mark.parametrize("extension", ["ms", "mindir"])
def test_what_arises_inside_its_own_formats(load, converted, extension):
    w, k = random(1, 3), random(2, 1, seed=1)
    session = load(converted(model(HIDDEN, 13, w=w, k=k, last=[1]), extension))
    x, ones, picks = random(2, 4, seed=2), np.ones((2, 4), np.float32), np.int32([5, 0])
    a, b, c, d = np.split(x, 4, axis=1)
    parts = np.hstack([(a @ w).clip(0), (b + k).clip(0), 1 / (1 + np.exp(-c)), np.maximum(d, k)])
    results = session.run({"x": x, "z": ones, "i": picks})
    np.testing.assert_allclose(results["y"][:, 0], parts.sum(1), atol=1e-5)
    np.testing.assert_allclose(results["g"], parts[:, picks], atol=1e-5)
    for column in range(4):
        kept = ones * (np.arange(4) != column)
        with pytest.raises(hal.InputError, match="NaN"):
            session.run({"x": x * kept, "z": kept, "i": picks})
    with pytest.raises(hal.InputError, match="index outside -6 to 5"):
        session.run({"x": x, "z": ones, "i": picks + 1})


def test_weights_that_overflow_into_a_fused_activation(load, converted):
    text = "(float[1, 2] x) => (float[1, 2] y) { t = MatMul(x, w) \n y = Relu(t) }"
    session = load(converted(model(text, 13, w=np.float32([[1e30, 1], [-1e30, 1]])), "ms"))
    np.testing.assert_allclose(session.run(np.float32([[2, 1]]))["y"], [[1e30, 3]], 1e-6)
    with pytest.raises(hal.InputError):
        session.run(np.float32([[1e10, 1e10]]))


def only(session, x):
    (result,) = session.run(x).values()
    return result


@pytest.mark.parametrize("shift", [0, 2])
def test_an_index_out_of_range_in_tflite(load, shift):
    net, ids = Net(), np.int32([0, 9, 3])
    places = net.feed(ids)
    if shift:
        places = net.add("ADD", places, np.int32([shift] * 3), dtype=np.int32, options="Add")
    net.add("GATHER", TABLE, places, shape=(3, 4), options="Gather")
    session = load(net.content())
    for bad in (10, -1):
        np.testing.assert_array_equal(only(session, ids - shift), TABLE[ids])
        with pytest.raises(hal.InputError, match="index outside 0 to 9"):
            session.run(np.int32([0, bad, 1]) - shift)


def test_each_column_of_indices_has_its_own_range_in_tflite(load):
    net, places = Net(), np.int32([[9, 3], [0, 0]])
    net.add("GATHER_ND", TABLE, net.feed(places), shape=(2,), options="GatherNd")
    session = load(net.content())
    np.testing.assert_array_equal(only(session, places), net.expected())
    with pytest.raises(hal.InputError, match="index"):
        session.run(np.int32([[0, 4], [0, 0]]))


def test_a_kernel_that_stops_at_a_computed_value_blames_the_input(load):
    net, x = Net(), np.ones(19, np.float32)
    net.add("LOG", net.add("NEG", net.feed(x)))
    with pytest.raises(hal.InputError, match="NaN"):
        load(net.content()).run(x)


@pytest.mark.parametrize(
    ("kind", "bad"), [("DIV", 0), ("fused DIV", 0), ("LOG", -1), ("SQRT", -1), ("RSQRT", -1)]
)
def test_a_nan_that_arises_in_tflite(load, kind, bad):
    net, x = Net(), np.ones(19, np.float32)
    fed = net.feed(x)
    if kind == "fused DIV":
        net.add("DIV", fed, fed, options="Div", fusedActivationFunction=1)
    else:
        net.add("RELU", net.add(kind, fed, fed, options="Div") if bad == 0 else net.add(kind, fed))
    session = load(net.content())
    np.testing.assert_allclose(only(session, x), kind != "LOG", atol=1e-3)
    for place in (0, 18):
        with pytest.raises(hal.InputError, match="NaN"):
            session.run(np.where(np.arange(19) == place, np.float32(bad), x))
