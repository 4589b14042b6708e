"""What a .tflite file says of its interface: signatures, quantisation and free axes."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner

import graphs
import hal
from hal.cli import main
from production import flatbuffer
from tflite_graphs import Net

X = np.float32([[1, -2, 3]])


def signature(key, subgraph, inputs, outputs):
    made = schema.SignatureDefT()
    made.signatureKey, made.subgraphIndex, made.inputs, made.outputs = key, subgraph, [], []
    for entries, names in ((made.inputs, inputs), (made.outputs, outputs)):
        for name, index in names.items():
            entries.append(entry := schema.TensorMapT())
            entry.name, entry.tensorIndex = name, index
    return made


def two_signatures(x=X):
    """The second calls a third subgraph, and has outputs that are its input or each other."""
    net = Net()

    def another():
        net.graph = schema.SubGraphT()
        net.graph.tensors, net.graph.operators, net.graph.inputs = [], [], []
        net.model.subgraphs.append(net.graph)

    net.add("SUB", net.feed(x), net.feed(x), options="Sub")
    another()
    branches = {"thenSubgraphIndex": 2, "elseSubgraphIndex": 2}
    net.add("IF", np.array([True]), net.feed(x), shape=x.shape, options="If", **branches)
    another()
    net.add("NEG", net.feed(x))
    net.model.signatureDefs = [
        signature("subtract", 0, {"a": 1, "b": 0}, {"difference": 2}),
        signature("negate", 1, {"x": 0}, {"y": 2, "again": 2, "x": 0}),
    ]
    return net.content()


@pytest.mark.parametrize("x", [X, np.array(2, np.float32)])
@pytest.mark.parametrize(("name", "inputs"), [("subtract", "ab"), ("negate", "x")])
def test_a_signature_runs_as_on_litert(name, inputs, x):
    model = two_signatures(x)
    feeds = {key: np.asarray(x * factor) for factor, key in enumerate(inputs, 2)}
    litert = Interpreter(model_content=model)
    with hal.load(hal.extract_signature(model, name)) as session:
        outputs = session.run(feeds)
    np.testing.assert_equal(outputs, litert.get_signature_runner(name)(**feeds))
    assert {y.shape for y in outputs.values()} == {x.shape}


@pytest.mark.parametrize("backend", ["litert", "armnn", "mindspore-lite"])
def test_the_only_signature_needs_no_name_and_runs_on_any_backend(backend):
    only = [signature("serving_default", 0, {"features": 0}, {"scores": 4})]
    model = hal.extract_signature(flatbuffer.dense(lambda m: setattr(m, "signatureDefs", only)))
    with hal.load(model, backend) as session:
        scores = session.run({"features": flatbuffer.X})["scores"]
    np.testing.assert_allclose(scores, flatbuffer.Y, rtol=1e-5)


def test_the_branches_of_another_signature_are_left_out():
    with hal.load(hal.extract_signature(two_signatures(), "subtract"), "armnn") as session:
        np.testing.assert_equal(session.run({"a": X, "b": 3 * X}), {"difference": 2 * X})


def damaged(*fields):
    return flatbuffer.dense(lambda m: setattr(m, "signatureDefs", [signature("s", *fields)]))


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (two_signatures, None, "name one of 'subtract', 'negate'"),
        (two_signatures, "negat", "did you mean 'negate'"),
        (flatbuffer.dense, None, "has no signatures"),
        (graphs.mlp, None, "isn't a .tflite model"),
        (lambda: damaged(5, {"x": 0}, {"y": 4}), None, "malformed"),
        (lambda: damaged(0, {"x": 0}, {"y": 99}), None, "malformed"),
    ],
)
def test_a_signature_that_is_not_there(model, name, message):
    with pytest.raises(hal.ModelError, match=message):
        hal.extract_signature(model(), name)


@pytest.mark.parametrize("name", ["kws_ref_model", "pretrainedResnet"])
def test_specs_have_litert_s_quantisation(data, tmp_path, name):
    path = data / "mlperf-tiny" / f"{name}.tflite"
    litert = Interpreter(str(path))
    stored = [x["quantization"] for x in litert.get_input_details() + litert.get_output_details()]
    for _ in ("cold", "warm"):
        with hal.load(path, context=hal.Context(cache_dir=tmp_path)) as session:
            found = [spec.quantisation for spec in (*session.inputs, *session.outputs)]
        assert found == [pair if pair[0] else None for pair in stored]


def test_floats_for_a_quantised_input_get_the_formula(data):
    with (
        hal.load(data / "mlperf-tiny" / "kws_ref_model.tflite") as session,
        pytest.raises(hal.InputError, match=r"round\(x / 0\.5847\d+\) \+ 83"),
    ):
        session.run(np.zeros((1, 49, 10, 1), np.float32))


def test_dim_sizes_an_axis_that_has_no_name(tmp_path):
    net = Net()
    net.add("NEG", net.feed(X))
    net.graph.tensors[0].shapeSignature = [-1, -1]
    (path := tmp_path / "m.tflite").write_bytes(net.content())
    arguments = ["run", str(path), "-o", str(tmp_path / "y.npz"), "--dim"]
    assert "'t0:0', 't0:1'" in CliRunner().invoke(main, [*arguments, "length=5"]).output
    assert CliRunner().invoke(main, [*arguments, "t0:1=5"]).exit_code == 0
    assert np.load(tmp_path / "y.npz")["t1"].shape == (1, 5)
