"""Values for inputs that have a default, and inputs that contradict their declared shapes."""

import numpy as np
import onnx
import pytest

import graphs
import hal

BACKENDS = ["onnxruntime", "openvino", "armnn", "mindspore-lite"]
# An optimiser would fold `twice`, were `gain` a constant.
GAIN = """(float[n, 3] x, float[3] gain, float[3] bias) => (float[n, 3] y) {
    twice = Add(gain, gain)
    scaled = Mul(x, twice)
    y = Add(scaled, bias) }"""
JOINED = """(float[batch, seq] a, float[batch, seq] b) => (float[batch, seq] y) {
    y = Concat <axis = 1> (a, b) }"""
X = graphs.random(2, 3)


def with_defaults():
    return graphs.model(GAIN, gain=np.float32([1, 2, 3]), bias=np.float32([1, 1, 1]))


def expected(x, gain=(1, 2, 3), bias=1):
    return pytest.approx(x * 2 * np.float32(gain) + bias, abs=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_value_replaces_a_default_for_that_request_only(backend):
    with hal.load(with_defaults(), backend) as session:
        assert [spec.name for spec in session.inputs] == ["x"]
        assert [spec.name for spec in session.overridable_inputs] == ["gain", "bias"]
        for gain in ([5, 6, 7], [0, -1, 2]):
            assert session.run({"x": X, "gain": gain})["y"] == expected(X, gain)
            assert session.run(X)["y"] == expected(X)


@pytest.mark.parametrize("fields", [{"max_batch": 4}, {"streams": 2}, {"timeout": 60}])
def test_queued_requests_keep_their_own_values(fields):
    extras = [{}, {"gain": np.float32([5, 6, 7])}, {"bias": np.float32([0, 1, 2])}, {}] * 2
    with hal.load(with_defaults(), context=hal.Context(**fields)) as session:
        requests = [{"x": X, **extra} for extra in extras]
        futures = [session.submit(request) for request in requests]
        for extra, mapped, future in zip(extras, session.map(requests), futures, strict=True):
            assert mapped["y"] == expected(X, **extra)
            assert future.result()["y"] == expected(X, **extra)
    with pytest.raises(hal.Error, match="closed"):
        session.run(requests[1])


def test_more_sets_of_values_than_copies_stay_open(tmp_path):
    names = [f"w{index}" for index in range(6)]
    inputs = ", ".join(f"float[512] {name}" for name in names)
    weights = dict.fromkeys(names, np.ones(512, np.float32))
    model = graphs.model(
        f"({inputs}) => (float[512] y) {{ y = Sum({', '.join(names)}) }}", **weights
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    with hal.load(tmp_path / "m.onnx") as session:
        for index, name in enumerate(names * 2):
            assert set(session.run({name: np.full(512, index, "f4")})["y"]) == {5 + index}


def test_a_value_is_checked_like_any_input():
    with hal.load(with_defaults()) as session:
        with pytest.raises(hal.InputError, match=r"'gain' got float32\[2\]"):
            session.run({"x": X, "gain": np.float32([1, 2])})
        with pytest.raises(hal.InputError, match="did you mean 'gain'"):
            session.run({"x": X, "gian": np.float32([1, 2, 3])})


def test_before_ir_4_the_weights_among_the_inputs_are_constants():
    model = with_defaults()
    model.ir_version, model.opset_import[0].version = 3, 8
    with hal.load(model) as session, pytest.raises(hal.InputError, match="unknown input 'gain'"):
        session.run({"x": X, "gain": np.float32([1, 2, 3])})


def test_a_backend_that_miscomputes_only_the_copy_is_caught(fake, tmp_path):
    text = "(float[1] x, float[1] gain) => (float[1] y) { y = Mul(x, gain) }"
    with hal.load(graphs.model(text, gain=np.float32([2])), "fake") as session:
        assert session.run(np.float32([3]))["y"] == [6]  # The fake doubles its input.
        with pytest.raises(hal.MismatchError):
            session.run({"x": np.float32([3]), "gain": np.float32([5])})


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_sizes_under_one_name_run_where_the_graph_can(backend):
    with hal.load(graphs.model(JOINED), backend) as session:
        for b in (graphs.random(2, 5), X):
            np.testing.assert_array_equal(session.run({"a": X, "b": b})["y"], np.hstack([X, b]))
        with pytest.raises(hal.InputError, match=r"'b' got .* 'batch' is 2 in input 'a'"):
            session.run({"a": X, "b": graphs.random(4, 3)})


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_nothing_takes_one_size_for_the_other(backend):
    """ONNX Runtime's own optimiser would make this Reshape keep its input's shape."""
    text = """(float[side, side] x) => (float[side, side] y) <int64[2] order = {1, 0}> {
        sizes = Shape(x)
        swapped = Gather(sizes, order)
        y = Reshape(x, swapped) }"""
    with hal.load(graphs.model(text), backend) as session:
        np.testing.assert_array_equal(session.run(X)["y"], X.reshape(3, 2))
    assert hal.compare(graphs.model(text), X, backend).matches


def test_an_input_declared_as_a_scalar_takes_any_rank():
    text = "(float[n, 3] x, float scale) => (float[n, 3] y) { y = Mul(x, scale) }"
    with hal.load(graphs.model(text)) as session:
        assert session.run({"x": X, "scale": [2.0]})["y"] == pytest.approx(2 * X)
        with pytest.raises(hal.InputError, match=r"'scale' got float32\[2\].*rank is 0"):
            session.run({"x": X, "scale": [2.0, 3.0]})
