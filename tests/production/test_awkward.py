"""Awkward but ordinary models. The conformance suite's contract group has the small cases."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import graphs
import hal
from hal.cli import main
from production import flatbuffer

CONVERTING = ["openvino", "armnn", "mindspore-lite"]
BACKENDS = ["onnxruntime", *CONVERTING]
IRIS = load_iris()
X = IRIS.data.astype(np.float32)
SPECIES = IRIS.target_names[IRIS.target]
pytestmark = pytest.mark.filterwarnings("ignore::hal.errors.BackendWarning")


@pytest.fixture(scope="module", params=["numbers", "names"])
def classifier(request):
    """Its export gives a label, and a sequence of maps from class to probability."""
    if request.param == "numbers":
        fitted = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, IRIS.target)
    else:
        fitted = RandomForestClassifier(5, random_state=0).fit(X, SPECIES)
    return fitted, to_onnx(fitted, X[:1])


def assert_as_predicted(outputs, fitted, x):
    np.testing.assert_array_equal(outputs["output_label"], fitted.predict(x))
    maps = outputs["output_probability"]
    assert [list(row) for row in maps] == [list(fitted.classes_)] * len(x)
    found = [list(row.values()) for row in maps]
    np.testing.assert_allclose(found, fitted.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize("fields", [{}, {"isolate": True}, {"max_batch": 4}], ids=str)
@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
def test_a_scikit_learn_classifier_gives_its_maps(classifier, fields):
    fitted, model = classifier
    with hal.load(model, context=hal.Context(**fields)) as session:
        assert session.outputs[1].kind == "sequence"
        assert_as_predicted(session.run(X), fitted, X)
        batches = np.split(X[::15], 5)
        for x, outputs in zip(batches, session.map(batches), strict=True):
            assert_as_predicted(outputs, fitted, x)


def test_the_command_saves_those_maps(classifier, tmp_path, monkeypatch):
    fitted, model = classifier
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx")
    np.save("x.npy", X[::50])
    result = CliRunner().invoke(main, ["run", "m.onnx", "x.npy", "-o", "y.npz"])
    assert result.exit_code == 0, result.output
    saved = np.load("y.npz")
    np.testing.assert_array_equal(saved["output_label"], fitted.predict(X[::50]))
    last = saved[f"output_probability/2/{fitted.classes_[2]}"]
    assert last == pytest.approx(fitted.predict_proba(X[100:101])[0, 2], abs=1e-5)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_scikit_learn_pipeline_takes_a_map(isolate):
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType

    rows = [{"长": float(a), "b": float(b)} for a, b in X[:, :2]]
    fitted = make_pipeline(DictVectorizer(sparse=False), LogisticRegression()).fit(rows, SPECIES)
    kind = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    model = to_onnx(fitted, initial_types=[("row", kind)])
    with hal.load(model, context=hal.Context(isolate=isolate)) as session:
        assert_as_predicted(session.run({"row": rows[70]}), fitted, rows[70:71])


@pytest.mark.parametrize("backend", CONVERTING)
def test_other_backends_refuse_maps_with_the_cause(classifier, backend):
    with pytest.raises(hal.UnsupportedError, match=r"'output_probability' is a sequence|ZipMap"):
        hal.load(classifier[1], backend)


@pytest.mark.parametrize("backend", CONVERTING)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_with_a_fallback_they_run_all_but_the_maps(backend):
    fitted = MLPClassifier(hidden_layer_sizes=[8], max_iter=5, random_state=0).fit(X, IRIS.target)
    context = hal.Context(fallback="onnxruntime")
    with hal.load(to_onnx(fitted, X[:1]), backend, context) as session:
        assert_as_predicted(session.run(X[::30]), fitted, X[::30])
        places = {node.op_type: node.backend for node in session.placement}
    assert (places["MatMul"], places["ZipMap"]) == (backend, "onnxruntime")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_scikit_learn_network_runs_everywhere(backend):
    fitted = MLPRegressor(hidden_layer_sizes=[8], max_iter=5, random_state=0).fit(X, IRIS.target)
    with hal.load(to_onnx(fitted, X[:1]), backend) as session:
        (y,) = session.run(X[:5]).values()
    np.testing.assert_allclose(y[:, 0], fitted.predict(X[:5]), atol=1e-4)


@pytest.mark.parametrize("backend", ["armnn", "mindspore-lite"])
def test_a_tflite_model_under_an_awkward_name(backend, tmp_path):
    path = tmp_path / os.fsdecode("a b 模型 ".encode() + b"\xff.TFLITE")
    path.write_bytes(flatbuffer.dense())
    with hal.load(path, backend) as session:
        np.testing.assert_allclose(session.run(flatbuffer.X)["y"], flatbuffer.Y, atol=1e-5)


EMPTY = """
    import sys
    import numpy as np
    import hal

    for path in sys.argv[1:]:
        with hal.load(path) as session:
            for shape in ((4, 0, 2), (0, 1, 2)):
                try:
                    assert not session.run(np.ones(shape, np.float32))["y"].size
                except hal.InputError as error:
                    assert "empty" in str(error), error
            np.save(path, session.run(np.ones((4, 1, 2), np.float32))["y"])
"""


def test_an_empty_batch_through_a_recurrent_layer_does_not_end_the_process(tmp_path):
    """Left to itself, ONNX Runtime aborts."""
    models = {}
    for operator, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        weights = {"w": graphs.random(1, 3 * gates, 2), "r": graphs.random(1, 3 * gates, 3)}
        body = f'y = {operator}<hidden_size=3, direction="reverse">(x, w, r, "", "")'
        text = f"(float[steps, batch, 2] x) => (float[steps, 1, batch, 3] y) {{ {body} }}"
        models[tmp_path / operator] = model = graphs.model(text, **weights)
        onnx.save(model, tmp_path / operator)
    subprocess.run([sys.executable, "-c", textwrap.dedent(EMPTY), *models], check=True)
    for path, model in models.items():
        raw = onnxruntime.InferenceSession(model.SerializeToString())
        (expected,) = raw.run(None, {"x": np.ones((4, 1, 2), np.float32)})
        np.testing.assert_allclose(np.load(f"{path}.npy"), expected, atol=1e-6)


WIDTH = 4096
PEAKS = """
    import json, resource, sys
    import numpy as np

    path, backend = sys.argv[1:]
    x = np.arange(4096, dtype=np.float32)[None] / 4096
    if backend == "raw":
        import onnxruntime

        (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    else:
        import hal

        try:
            with hal.load(path, backend) as session:
                (y,) = session.run(x).values()
        except hal.UnsupportedError as error:
            sys.exit(print(json.dumps({"refusal": str(error)})))
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = sum(resource.getrusage(who).ru_maxrss for who in whose)
    print(json.dumps({"y": y.tolist(), "peak": peak}))
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """36 matrices of 67 MB, each of which rotates its input by a different amount."""
    folder, layers = tmp_path_factory.mktemp("large"), 36
    lines = " ".join(f"h{i + 1} = MatMul({f'h{i}' if i else 'x'}, w{i})" for i in range(layers))
    model = graphs.model(f"(float[1, {WIDTH}] x) => (float[1, {WIDTH}] h{layers}) {{ {lines} }}")
    with (folder / "weights").open("wb") as file:
        for i in range(layers):
            tensor = model.graph.initializer.add(name=f"w{i}", dims=[WIDTH] * 2, data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": 4 * WIDTH**2}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.roll(np.eye(WIDTH, dtype=np.float32), i, axis=1))
    (folder / "model.onnx").write_bytes(model.SerializeToString())

    def run(backend):
        command = [sys.executable, "-c", textwrap.dedent(PEAKS), folder / "model.onnx", backend]
        result = json.loads(subprocess.check_output(command))
        if "y" in result:
            expected = np.roll(np.arange(WIDTH) / WIDTH, sum(range(layers)))
            np.testing.assert_allclose(result["y"][0], expected, atol=1e-6)
        print(backend, result.get("refusal") or f"{result['peak'] >> 10} MiB")
        return result

    yield run
    (folder / "weights").unlink()
    CliRunner().invoke(main, ["cache", "clear"])


@pytest.mark.full
def test_a_model_of_2_4_gb_takes_little_more_memory_than_in_the_raw_runtime(large):
    allowed = 1.2 * large("raw")["peak"]
    for load in ("first", "second"):
        assert large("onnxruntime")["peak"] <= allowed, load


@pytest.mark.full
@pytest.mark.parametrize("backend", CONVERTING)
def test_other_backends_run_that_model_or_say_that_it_is_too_large(large, backend):
    assert "2 GB" in large(backend).get("refusal", "2 GB")
