"""What goes in and comes out, in this process and through a worker."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.runtime.remote import reuse_workers


@pytest.fixture(scope="module", params=[False, True], ids=["in process", "in a worker"])
def load(request, tmp_path_factory):
    context = hal.Context(isolate=request.param, cache_dir=tmp_path_factory.mktemp("cache"))
    with reuse_workers():
        yield lambda model: hal.load(model, "onnxruntime", context)


@pytest.mark.parametrize(
    ("name", "dtype", "values"),
    [
        ("bfloat16", ml_dtypes.bfloat16, [1.5, -3, 2.0**100, 0, 7]),
        ("float8e4m3fn", ml_dtypes.float8_e4m3fn, [1.5, -3, 448, 0, 7]),
        ("float8e5m2", ml_dtypes.float8_e5m2, [1.5, -3, 4096, 0, 7]),
        ("int4", ml_dtypes.int4, [-8, 7, -1, 0, 3]),
        ("uint4", ml_dtypes.uint4, [15, 7, 1, 0, 3]),
        ("int2", ml_dtypes.int2, [-2, 1, -1, 0, 1]),
    ],
)
def test_narrow_types_keep_their_dtype_and_values(load, name, dtype, values):
    number = onnx.TensorProto.DataType.Value(name.upper())
    model = graphs.model(
        f"({name}[n] narrow, float[n] wide) => (float[n] widened, {name}[n] narrowed)"
        f"{{ widened = Cast <to = 1> (narrow) \n narrowed = Cast <to = {number}> (wide) }}",
        opset=25,
    )
    with load(model) as session:
        for count in (5, 4, 0):
            wide = np.array(values[:count], np.float32)
            results = session.run({"narrow": wide.astype(dtype), "wide": wide})
            np.testing.assert_array_equal(results["widened"], wide, strict=True)
            np.testing.assert_array_equal(results["narrowed"], wide.astype(dtype), strict=True)


def test_sequences_and_strings(load):
    model = graphs.model(
        "(seq(float[n]) items, float[2] x, string[2] words) => (seq(float[n]) more, string[2] same)"
        "{ more = SequenceInsert(items, x) \n same = Identity(words) }"
    )
    with load(model) as session:
        for items in ([], [[1.0], [2.0, 3.0, 4.0]]):
            results = session.run({"items": items, "x": [5, 6], "words": ["猫", "a\0b"]})
            assert [item.tolist() for item in results["more"]] == [*items, [5, 6]]
            assert results["same"].tolist() == ["猫", "a\0b"]


@pytest.mark.parametrize("opset", [18, onnx.defs.onnx_opset_version()])
def test_optional_input(load, opset):
    model = graphs.model("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }", opset)
    with load(model) as session:
        assert session.run({"x": [1, 2]})["y"]
        assert not session.run({})["y"]


def with_ml(text):
    model = graphs.model(text)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


@pytest.mark.parametrize(
    ("key", "labels", "attribute"),
    [("int64", [3, 9], "int64s = [3, 9]"), ("string", ["a", "b"], 'strings = ["a", "b"]')],
)
def test_zipmap(load, key, labels, attribute):
    model = with_ml(
        f"(float[n, 2] x) => (seq(map({key}, float)) y)"
        f"{{ y = ai.onnx.ml.ZipMap <classlabels_{attribute}> (x) }}"
    )
    with load(model) as session:
        assert session.run([[0.25, 0.75]])["y"] == [dict(zip(labels, [0.25, 0.75], strict=True))]


def test_map_input(load):
    model = with_ml(
        "(map(string, float) x) => (float[1, 2] y)"
        '{ y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x) }'
    )
    with load(model) as session:
        assert session.run({"x": {"b": 2.0}})["y"].tolist() == [[0, 2]]


def test_outputs_that_are_inputs_or_weights_are_fresh_arrays(load):
    model = graphs.model(
        "(float[n] x) => (float[n] x, float[n] same, float[n] w, float[n] folded, float[n] twin)"
        "{ same = Identity(x) \n folded = Neg(w) \n twin = Neg(w) }",
        w=np.ones(4096, np.float32),
    )
    x = np.full(4096, 2, np.float32)
    with load(model) as session:
        for _ in range(2):
            for array, expected in zip(session.run(x).values(), [2, 2, 1, -1, -1], strict=True):
                assert (array == expected).all()
                array[:] = 99
    assert (x == 2).all()


@pytest.mark.parametrize(
    ("node", "value", "cause"),
    [
        ("Gather(w, x)", 7, "out of data bounds"),
        ("GatherElements(w, x)", -7, "Out of range"),
        ("Reshape(w, x)", 7, "cannot be reshaped"),
        ("Div(w, x)", 0, "division by zero"),
    ],
)
def test_bad_values_are_input_errors(load, node, value, cause):
    model = graphs.model(f"(int64[1] x) => (int64[n] y) {{ [step] y = {node} }}", w=[5])
    with load(model) as session, pytest.raises(hal.InputError, match=f"'step'.*{cause}") as caught:
        session.run([value])
    assert ".cc:" not in str(caught.value)


def test_running_out_of_memory_is_a_run_error(load):
    model = graphs.model("(int64[1] x) => (float[n] y) { y = ConstantOfShape(x) }")
    with load(model) as session, pytest.raises(hal.RunError, match="allocate"):
        session.run([1 << 55])
