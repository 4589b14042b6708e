"""What the core does for any plugin."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.config import registry
from hal.plugin import Guard

pytestmark = pytest.mark.usefixtures("plugins")
TWO = "(float[2] x) => (float[2] y, float[2] z) { y = Neg(x) \n z = Mul(x, x) }"


def load(model, context=None, **options):
    context = hal.Context(options={"declaring": options}, **{"verify": False} | (context or {}))
    return hal.load(graphs.model(model) if isinstance(model, str) else model, "declaring", context)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_nan_that_the_runtime_hides_is_an_error(isolate):
    text = "(float[2] x) => (float[1] y) { l = Log(x) \n y = ReduceMax(l) }"
    with load(text, {"isolate": isolate}) as session:
        assert {name: y.tolist() for name, y in session.run([1, 1]).items()} == {"y": [0]}
        with pytest.raises(hal.InputError, match=r"\(Log\) gave NaN, which .*ReduceMax"):
            session.run([1, -1])


def test_an_integer_that_wraps_in_32_bits_is_an_error():
    with load("(int64[1] x) => (int64[1] y) { y = Mul(x, x) }") as session:
        assert session.run([2**15])["y"] == 2**30
        with pytest.raises(hal.InputError, match="doesn't fit"):
            session.run([2**16])
        for x, declined in ([2**16], True), ([2**40], True), ([1, 2], False):
            with pytest.raises(hal.InputError) as caught:
                session.run(x)
            assert caught.value.declined == declined


@pytest.mark.parametrize("lowers", [False, True])
@pytest.mark.parametrize(("tensor", "found"), [("x", 5), ("z", 25), (np.int64(1), 25)])
def test_a_guard_goes_by_name_or_position(monkeypatch, tmp_path, lowers, tensor, found):
    guard = Guard(tensor, -math.inf, np.float32(4), "{value} is too much")
    monkeypatch.setattr("hal_declaring.guards", [guard])
    for _ in ("cold", "warm"):
        with load(TWO, {"cache_dir": tmp_path}, lowers=lowers) as session:
            assert session.run([1, 2])["z"].tolist() == [1, 4]
            with pytest.raises(hal.InputError, match=f"{found}.0 is too much"):
                session.run([1, 5])


@pytest.mark.parametrize(("tensor", "found"), [("x", 5), ("z", 25)])
def test_a_guard_goes_by_name_in_a_runtimes_own_format(monkeypatch, tmp_path, tensor, found):
    monkeypatch.setattr("hal_declaring.guards", [Guard(tensor, 0, 4, "{value} is too much")])
    (path := tmp_path / "model.net").write_bytes(b"NET!" + graphs.model(TWO).SerializeToString())
    with load(path, {"cache_dir": tmp_path / "cache"}) as session:
        assert session.run([1, 2])["z"].tolist() == [1, 4]
        with pytest.raises(hal.InputError, match=f"{found}.0 is too much"):
            session.run([1, 5])


def test_a_lack_of_memory_is_never_the_requests_fault():
    with load(TWO, fault="no memory") as session, pytest.raises(hal.RunError, match="of memory"):
        session.run([1, 2])


@pytest.mark.parametrize("tensor", ["w", ["w"]])
def test_a_guard_on_an_unknown_name_fails_the_load(monkeypatch, tensor):
    monkeypatch.setattr("hal_declaring.guards", [Guard(tensor, 0, 1, "")])
    with pytest.raises(
        hal.BackendUnavailableError, match=r"guards .?'w'.?, which is (no input|neither)"
    ):
        load(TWO)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("too few", "gave 1 outputs, not 2"),
        ("a None", "gave 1 arrays for 2 outputs, and a NoneType"),
        ("no list", "gave a ndarray, not a list of 2"),
    ],
)
def test_missing_results_are_counted(fault, message):
    with load(TWO, fault=fault) as session, pytest.raises(hal.RunError, match=message):
        session.run([1, 2])


def test_a_node_that_is_refused_outright_falls_back_whole():
    text = "(float[n] x) => (float[n] y) { a = Neg(x) \n y = Softplus(a) }"
    with pytest.raises(hal.UnsupportedError, match=r"Softplus .*: it has no Softplus"):
        load(text)
    with load(text, {"fallback": "onnxruntime"}) as session:
        np.testing.assert_allclose(session.run([0])["y"], [math.log(2)], rtol=1e-6)
        assert [node.backend for node in session.placement] == ["declaring", "onnxruntime"]


@pytest.mark.parametrize("context", [{"verify": True}, {"profiling": True, "isolate": True}])
def test_outputs_that_are_all_constant_need_no_network(context):
    text = "(float[2, 3] x) => (int64[2] y) { y = Shape(x) }"
    with load(text, context, fault="it can't be opened") as session:
        for _ in range(2):
            y = session.run(np.ones((2, 3), np.float32))["y"]
            assert y.tolist() == [2, 3]
            y += 1  # The caller owns it.


@pytest.mark.parametrize(
    "value",
    [
        np.array([["é\0", ""]], object),
        np.array(1.5, ml_dtypes.bfloat16),
        np.zeros((0, 2), "f"),
    ],
    ids=["text", "bfloat16", "empty"],
)
def test_a_constant_output_of_any_type_is_cached(tmp_path, value):
    tensor = onnx.numpy_helper.from_array(value)
    output = onnx.helper.make_tensor_value_info("y", tensor.data_type, value.shape)
    node = onnx.helper.make_node("Constant", [], ["y"], value=tensor)
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "constant", [], [output]))
    for _ in ("cold", "warm"):
        with load(model, {"cache_dir": tmp_path}) as session:
            np.testing.assert_array_equal(session.run({})["y"], value, strict=True)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Constant <value_strings = ['a@', 'b']> ()",
        "c = Constant <value_strings = ['b', 'a@']> () \n y = Gather(c, back)",
        "c = Constant <value_string = 'a@'> () \n d = Unsqueeze(c, zero) \n "
        "e = Constant <value_strings = ['b']> () \n y = Concat <axis = 0> (d, e)",
        "c = Constant <value_strings = ['a@', 'b', 'c']> () \n y = Slice(c, zero, two)",
    ],
)
def test_constant_text_keeps_its_trailing_nuls(nodes):
    constants = "<int64[2] back = {1, 0}, int64[1] zero = {0}, int64[1] two = {2}>"
    model = graphs.model(f"() => (string[2] y) {constants} {{ {nodes} }}".replace("'", '"'))
    with load(onnx.load_from_string(model.SerializeToString().replace(b"a@", b"a\0"))) as session:
        assert session.run({})["y"].tolist() == ["a\0", "b"]


@pytest.mark.parametrize("node", ["StringConcat(text, text)", "Cast <to = 8> (number)"])
def test_new_text_is_left_to_a_runtime(node, recwarn):
    constants = '<string[1] text = {"a@"}, float[1] number = {1}>'
    text = f"() => (string[1] y) {constants} {{ y = {node} }}"
    model = graphs.model(text).SerializeToString().replace(b"a@", b"a\0")
    context = hal.Context(verify=False, fallback="onnxruntime")
    with hal.load(model, "openvino", context) as session:
        assert session.run({})["y"].tolist() == ["1" if "Cast" in node else "a\0a\0"]


def test_a_guard_on_a_constant_output_is_needless(monkeypatch):
    monkeypatch.setattr("hal_declaring.guards", [Guard("size", 0, 9, "")])
    with load("(float[2] x) => (float[2] y, int64 size) { y = Neg(x) size = Size(x) }") as session:
        assert session.run([1, 2])["size"] == 2


@pytest.mark.parametrize(("value", "lossy"), [(None, False), (False, False), (True, True)])
def test_a_switch_that_is_off_is_not_lossy(value, lossy):
    options = registry.plugin("onnxruntime").backend.options(trt_fp16_enable=value)
    assert bool(options.lossy()) == lossy
