"""What plain ONNX Runtime takes beside an ordinary model: its own format, and custom operators."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import graphs
import hal
from custom_operators import LIBRARY_PATH, extensions

X = graphs.random(2, 3)
LIBRARY = {"onnxruntime": {"custom_op_libraries": [LIBRARY_PATH]}}


def described():
    text = "(float[n, 3] x, float[3] gain) => (float[n, 3] y) { y = Mul(x, gain) }"
    model = graphs.model(text, gain=np.float32([1, 2, 3]))
    helper.set_model_props(model, {"character": "a\nb\n中"})
    model.producer_name, model.model_version, model.doc_string = "maker", 7, "Scales."
    return model


@pytest.fixture
def ort_file(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(described().SerializeToString(), options)
    return tmp_path / "m.ort"


@pytest.mark.parametrize("form", ["path", "bytes", "worker", "profiled"])
def test_an_ort_file_runs(ort_file, form):
    context = hal.Context(isolate=form == "worker", profiling=form == "profiled")
    with hal.load(ort_file.read_bytes() if form == "bytes" else ort_file, None, context) as session:
        assert [str(spec) for spec in session.inputs] == ["float32[n, 3]"]
        assert session.metadata == {"character": "a\nb\n中"}
        assert session.run(X)["y"] == pytest.approx(X * [1, 2, 3])
        assert session.run({"x": X, "gain": [0, 1, 0]})["y"] == pytest.approx(X * [0, 1, 0])
        assert session.report["verify"].status == "unsupported"
        if form == "profiled":
            assert "Mul" in [node.op_type for node in session.profile().nodes]


def test_an_ort_file_that_cant_run_says_why(ort_file):
    with pytest.raises(hal.UnsupportedError, match=r"openvino can't run .* a \.ort model"):
        hal.load(ort_file, "openvino")
    with pytest.raises(hal.ModelError, match="verification failed"):
        hal.load(ort_file.read_bytes()[:200])


def with_sequence_and_map():
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, floats))
    model = described()
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "?"
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "?"
    model.graph.node.extend(
        [
            helper.make_node(
                "ZipMap", ["y"], ["z"], domain="ai.onnx.ml", classlabels_int64s=[1, 2, 3]
            ),
            helper.make_node("SequenceConstruct", ["y"], ["s"]),
        ]
    )
    model.graph.output.extend(
        [helper.make_value_info("z", maps), helper.make_tensor_sequence_value_info("s", 1, None)]
    )
    return model


def test_the_description_agrees_with_the_runtimes_own(tmp_path):
    onnx.save(with_sequence_and_map(), path := tmp_path / "m.onnx")
    raw = onnxruntime.InferenceSession(path)
    values = (*raw.get_inputs(), *raw.get_outputs(), *raw.get_overridable_initializers())
    with hal.load(path) as session:
        description = session.description
        declared = {name: tuple(pair) for name, pair in description.declared.items()}
        assert declared == {value.name: (value.type, value.shape) for value in values}
        assert len(description.properties) == 6
        for name, value in description.properties.items():
            assert value == getattr(raw.get_modelmeta(), name)
        assert session.metadata == raw.get_modelmeta().custom_metadata_map
        with pytest.raises(TypeError):
            session.metadata["character"] = ""


def test_metadata_too_long_to_cache_is_given_whole():
    helper.set_model_props(model := graphs.mlp(), {"vocabulary": "x" * (5 << 20)})
    with hal.load(model) as session:
        assert len(session.metadata["vocabulary"]) == 5 << 20


def custom(text):
    model = graphs.model(text)
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    return model


UPPER = "(string[n] x) => (string[n] y) { y = ai.onnx.contrib.StringUpper(x) }"


@pytest.mark.parametrize("isolate", [False, True])
def test_custom_operators_run_and_are_verified(tmp_path, isolate):
    onnx.save(custom(UPPER), path := tmp_path / "m.onnx")
    context = hal.Context(options=LIBRARY, isolate=isolate, cache_dir=tmp_path / "cache")
    for count, word in enumerate(["abc", b"def"], 1):  # The second load is from the cache.
        with hal.load(path, context=context) as session:
            assert session.run([word])["y"].tolist() == [["ABC", "DEF"][count - 1]]
            assert session.report["verify"].reason.startswith(f"{count} of the first")
            assert session.report["onnxruntime.custom_op_libraries"].status == "applied"
    with pytest.raises(hal.UnsupportedError, match=r"StringUpper.*custom_op_libraries"):
        hal.load(path)


def test_a_fallback_runs_custom_operators():
    text = """(float[2, 3] x) => (float[2, 3] y) <float[2, 3] negative, float[2, 3] positive> {
        twice = Add(x, x)
        negative, positive = ai.onnx.contrib.NegPos(twice)
        y = Sub(positive, negative) }"""
    context = hal.Context(options=LIBRARY, fallback="onnxruntime")
    with hal.load(custom(text), "openvino", context) as session:
        assert session.run(X)["y"] == pytest.approx(2 * np.abs(X))
        assert {node.backend for node in session.placement} == {"openvino", "onnxruntime"}
        assert session.report["verify"].reason.startswith("1 of the first")


def test_a_custom_operator_with_a_state_is_no_mismatch():
    calls, floats = itertools.count(), [extensions.PyCustomOpDef.dt_float]
    extensions.onnx_op(op_type="Drift", inputs=floats, outputs=floats)(lambda x: x + next(calls))
    model = custom("(float[2, 3] x) => (float[2, 3] y) { y = ai.onnx.contrib.Drift(x) }")
    with hal.load(model, context=hal.Context(options=LIBRARY)) as session:
        assert session.run(X)["y"] == pytest.approx(X)
        assert "other results on each run" in session.report["verify"].reason


def test_a_library_that_doesnt_load_is_named(tmp_path):
    context = hal.Context(options={"onnxruntime": {"custom_op_libraries": [tmp_path / "ops.so"]}})
    with pytest.raises(hal.ContextError, match=r"can't read .*ops\.so"):
        hal.load(graphs.mlp(), context=context)
    (tmp_path / "ops.so").write_text("no library")
    with pytest.raises(hal.BackendUnavailableError, match=r"ops\.so"):
        hal.load(graphs.mlp(), context=context)


def test_a_model_cant_name_a_library():
    model, named = custom(UPPER), LIBRARY["onnxruntime"]
    helper.set_model_props(model, {"ort_config": json.dumps({"session_options": named, **named})})
    context = hal.Context(options={"onnxruntime": {"read_model_config": True}})
    with pytest.raises(hal.UnsupportedError, match="StringUpper"):
        hal.load(model, context=context)
