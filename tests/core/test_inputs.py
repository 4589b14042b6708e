import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import graphs
import hal
from hal.cli import main
from hal.session.inputs import InputChecker


def checked(value, dtype, shape=None):
    return InputChecker([hal.TensorSpec("x", np.dtype(dtype), shape)]).check({"x": value})["x"]


def read_only(array):
    array.flags.writeable = False
    return array


class Exporter:
    """A tensor of another library, which NumPy can only view through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": read_only,
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), "f4", offset=1).reshape(x.shape),
    "float64": lambda x: x.astype(np.float64),
    "list": lambda x: x.tolist(),
    "memoryview": memoryview,
    "dlpack": Exporter,
}


@pytest.mark.parametrize("isolate", [False, True])
def test_every_layout_gives_the_right_answer(isolate):
    with hal.load(graphs.mlp(), context=hal.Context(isolate=isolate)) as session:
        x = graphs.random(3, 8)
        session.run(x)  # So that the shape is known, and the quick check is the one on trial.
        for name, layout in LAYOUTS.items():
            result = session.run({"x": layout(x.copy())})["y"]
            np.testing.assert_allclose(result, graphs.mlp_result(x), atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (np.array([1, 2**31 - 1]), "int32", [1, 2**31 - 1]),
        (np.array([255], np.uint8), "int64", [255]),
        (np.array([np.inf, 65504.0]), "float16", [np.inf, 65504]),
        (np.array([1.5], np.float32), ml_dtypes.bfloat16, [1.5]),
        (np.array([1.5], ml_dtypes.bfloat16), "float32", [1.5]),
        ([1, 2], "float32", [1, 2]),
        (3, "float32", 3),
        ([1.0, -2.0], "int64", [1, -2]),
        ([1, 0], "bool", [True, False]),
        ([True], "int32", [1]),
        (["中".encode()], "object", ["中"]),
        (np.float64(0.5), "float32", 0.5),
        (True, "bool", True),
        ([], "int64", []),
        (np.array(["a", "中"]), "object", ["a", "中"]),
    ],
)
def test_casts_within_a_kind(value, dtype, expected):
    result = checked(value, dtype)
    assert (type(result), result.dtype) == (np.ndarray, np.dtype(dtype))
    assert result.tolist() == expected


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.zeros(2, np.uint8), "float32", r"got uint8\[2\], expected float32.*scale it"),
        ([np.zeros(2, np.uint8)], "float32", "got uint8"),
        (np.zeros(2, np.int64), "float32", "got int64"),
        (np.zeros(2), "int64", "got float64"),
        ([1.5], "int64", "got float64"),
        ([np.inf], "int64", "got float64"),
        ([2], "bool", "got int64"),
        ([1e30], "int64", "doesn't fit int64"),
        ([b"\xff"], "object", "bytes in UTF-8"),
        (np.zeros(2, bool), "int64", "got bool"),
        (np.zeros(2, int), "bool", "got int64"),
        (np.zeros(2, complex), "float32", "got complex128"),
        (np.array([2**31]), "int32", "holds 2147483648, which doesn't fit int32"),
        (np.array([-1]), "uint64", "holds -1"),
        (np.array([8]), ml_dtypes.int4, "holds 8"),
        (np.array([1e39]), "float32", "holds 1e\\+39"),
        (np.array([1000.0]), ml_dtypes.float8_e4m3fn, "holds 1000"),
        ([70000], "float16", "holds 70000"),
        (["a", 1], "object", "must be a str"),
        ("text", "float32", "got str"),
        ([[1.0], [1.0, 2.0]], "float32", "NumPy can't read"),
        (None, "float32", "got None"),
        (np.ma.array([1.0], mask=[True]), "float32", "masked"),
    ],
)
def test_anything_else_is_refused_by_name(value, dtype, message):
    with pytest.raises(hal.InputError, match=f"input 'x' .*{message}"):
        checked(value, dtype)


INTEGERS = arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()


@settings(derandomize=True, deadline=None, database=None)
@given(arrays.arrays(INTEGERS, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)), INTEGERS)
def test_integers_are_cast_exactly_when_every_value_fits(array, dtype):
    dtype = dtype.newbyteorder("=")
    if all(np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max for value in array.flat):
        assert checked(array, dtype).tolist() == array.tolist()
    else:
        with pytest.raises(hal.InputError):
            checked(array, dtype)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"left": ones(2, 3)}, r"'right' is missing.*float32\[n, 3\]"),
        ({"left": ones(2, 3), "rigth": ones(2, 3)}, "did you mean 'right'"),
        ({"left": ones(2, 3), "right": ones(2, 3), "more": 1}, "unknown input 'more'"),
        ({"left": ones(3), "right": ones(2, 3)}, r"'left' got float32\[3\].*batch axis"),
        ({"left": ones(3, 2), "right": ones(2, 3)}, "axis 1 must be 3"),
        ({"left": ones(2, 3), "right": ones(4, 3)}, "'right' .* 'n' is 2 in input 'left'"),
        (ones(2, 3), "pass a mapping"),
    ],
)
def test_names_and_shapes(inputs, message):
    text = "(float[n, 3] left, float[n, 3] right) => (float[n, 3] y) { y = Add(left, right) }"
    with hal.load(graphs.model(text)) as session:
        session.run({"right": ones(2, 3), "left": ones(2, 3)})
        with pytest.raises(hal.InputError, match=message):
            session.run(inputs)


def test_an_output_may_be_listed_twice():
    model = graphs.mlp()
    model.graph.output.append(model.graph.output[0])
    with hal.load(model) as session:
        np.testing.assert_allclose(
            session.run(ones(2, 8))["y"], graphs.mlp_result(ones(2, 8)), 1e-5
        )


@pytest.mark.parametrize(
    ("names", "status", "said"),
    [
        (["x", "labels"], 0, "Ignoring 'labels'"),
        (["images"], 0, "Taking the only array, 'images', for the input 'x'"),
        (["images", "labels"], 1, "unknown input 'images'"),
        (["x", "gian"], 1, "did you mean 'gain'"),
    ],
)
@pytest.mark.parametrize("folder", [False, True])
def test_hal_run_takes_a_file_whose_meaning_is_clear(tmp_path, names, status, said, folder):
    text = "(float[n] x, float[1] gain) => (float[n] y) { y = Mul(x, gain) }"
    onnx.save(graphs.model(text, gain=np.float32([2])), tmp_path / "m.onnx")
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in/a.npz", **{name: ones(1) * (3 + at) for at, name in enumerate(names)})
    paths = ["m.onnx", "in", "out"] if folder else ["m.onnx", "in/a.npz", "out.npz"]
    model, inputs, output = (str(tmp_path / path) for path in paths)
    with warnings.catch_warnings(action="default"):
        result = CliRunner().invoke(main, ["run", model, inputs, "-o", output])
    assert (result.exit_code, said in result.stderr) == (status, True), result.output
    if not status:
        assert np.load(tmp_path / ("out/a.npz" if folder else "out.npz"))["y"] == [6]
