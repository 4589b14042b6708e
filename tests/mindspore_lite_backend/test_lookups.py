"""Bad indices and NaN in the formats that hal doesn't rewrite."""

import flatbuffers
import numpy as np
import pytest
import tflite

import hal
from graphs import model, random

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


def tflite_model(tensors, nodes):
    """`tensors` are arrays by name: `x` is the input, `y` the output, and capitals are constant."""
    b, names = flatbuffers.Builder(), list(tensors)

    def table(kind, **fields):
        getattr(tflite, f"{kind}Start")(b)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(b, value)
        return b.EndObject()

    def tables(offsets):
        b.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            b.PrependUOffsetTRelative(offset)
        return b.EndVector()

    def numbers(items):
        return b.CreateNumpyVector(np.int32(items))

    def places(wanted):
        return numbers([names.index(name) for name in wanted])

    buffers = [
        table("Buffer", **{"Data": b.CreateByteVector(x.tobytes())} if name.isupper() else {})
        for name, x in tensors.items()
    ]
    declared = [
        table(
            "Tensor",
            Shape=numbers(x.shape),
            Type=getattr(tflite.TensorType, x.dtype.name.upper()),
            Buffer=names.index(name),
            Name=b.CreateString(name),
        )
        for name, x in tensors.items()
    ]
    codes, operators = [], []
    for index, (operator, inputs, output) in enumerate(nodes):
        code, fields = getattr(tflite.BuiltinOperator, operator), {}
        codes.append(table("OperatorCode", DeprecatedBuiltinCode=code, BuiltinCode=code))
        if hasattr(tflite.BuiltinOptions, kind := f"{operator.title()}Options"):
            kinds = tflite.BuiltinOptions
            fields = {"BuiltinOptionsType": getattr(kinds, kind), "BuiltinOptions": table(kind)}
        ends = {"Inputs": places(inputs), "Outputs": places(output)}
        operators.append(table("Operator", OpcodeIndex=index, **ends, **fields))
    graph = table(
        "SubGraph",
        Tensors=tables(declared),
        Inputs=places("x"),
        Outputs=places("y"),
        Operators=tables(operators),
        Name=b.CreateString("main"),
    )
    parts = {
        "OperatorCodes": tables(codes),
        "Subgraphs": tables([graph]),
        "Buffers": tables(buffers),
    }
    b.Finish(table("Model", Version=3, **parts), b"TFL3")
    return bytes(b.Output())


@pytest.mark.parametrize("shift", [0, 2])
def test_an_index_out_of_range_in_tflite(load, shift):
    ids = np.int32([0, 9, 3])
    tensors = {"x": ids, "W": TABLE, "y": TABLE[ids]}
    nodes = [("GATHER", "Wx", "y")]
    if shift:
        tensors |= {"i": ids, "K": np.int32([shift] * 3)}
        nodes = [("ADD", "xK", "i"), ("GATHER", "Wi", "y")]
    session = load(tflite_model(tensors, nodes))
    for bad in (10, -1):
        np.testing.assert_array_equal(session.run(ids - shift)["y"], TABLE[ids])
        with pytest.raises(hal.InputError, match="index outside 0 to 9"):
            session.run(np.int32([0, bad, 1]) - shift)


@pytest.mark.parametrize(
    ("operator", "inputs", "bad"),
    [("DIV", "xx", 0), ("LOG", "x", -1), ("SQRT", "x", -1), ("RSQRT", "x", -1)],
)
def test_a_nan_that_arises_in_tflite(load, operator, inputs, bad):
    x = np.ones(19, np.float32)
    session = load(
        tflite_model(dict.fromkeys("xty", x), [(operator, inputs, "t"), ("RELU", "t", "y")])
    )
    np.testing.assert_allclose(session.run(x)["y"], operator != "LOG", atol=1e-3)
    for place in (0, 18):
        with pytest.raises(hal.InputError, match="NaN"):
            session.run(np.where(np.arange(19) == place, np.float32(bad), x))
