"""What a file from elsewhere can't do: read or write outside its place, drive the terminal, run."""

import os
import pickle
import re
import traceback
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper

import graphs
import hal
from hal.cli import main
from hal.storage import npz
from production import flatbuffer

BACKENDS = ["onnxruntime", "openvino", "armnn", "mindspore-lite"]
# In this process and in a worker. The others run under --full.
ONE_OF_EACH_KIND = [
    pytest.param(name, marks=[] if name in ("onnxruntime", "armnn") else pytest.mark.full)
    for name in BACKENDS
]
X = graphs.random(2, 8)
pytestmark = pytest.mark.filterwarnings("ignore::hal.errors.BackendWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a" / "b")


def external(location, name="w"):
    tensor = onnx.TensorProto(name=name, dims=[1], data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def branch(tensor):
    return helper.make_graph([], "branch", [], [], [tensor])


def in_a_function(model, *nodes, **default):
    function = model.functions.add(name="f", domain="own", node=nodes)
    function.attribute_proto.extend(helper.make_attribute(*item) for item in default.items())


def constant(value):
    return helper.make_node("Constant", [], ["c"], value=value)


PLACES = {
    "initializer": lambda model, t: model.graph.initializer.append(t),
    "sparse": lambda model, t: model.graph.sparse_initializer.add(values=t),
    "attribute": lambda model, t: model.graph.node.append(constant(t)),
    "subgraph": lambda model, t: model.graph.node.append(constant(branch(t))),
    "function": lambda model, t: in_a_function(model, constant(t)),
    "default": lambda model, t: in_a_function(model, value=t),
    "default graph": lambda model, t: in_a_function(model, value=branch(t)),
}


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_confined_wherever_the_tensor_is(place):
    Path("../secret").write_bytes(bytes(4))
    model = graphs.mlp()
    PLACES[place](model, external("../secret", "stolen"))
    Path("m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(hal.ModelError, match=r"relative path without '\.\.'"):
        hal.load("m.onnx")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("inner/../../secret", "relative path"),
        (r"..\secret", "relative path"),
        ("C:secret", "relative path"),
        ("up/secret", "leads out"),
        ("pipe", "not a file"),
        ("loop", "missing"),
        ("long" * 100, "missing"),
    ],
    ids=range(7),
)
def test_external_data_is_a_plain_file_under_the_models_folder(backend, location, cause):
    Path("../secret").write_bytes(bytes(4))
    Path("inner").mkdir()
    Path("up").symlink_to("..")
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    model = graphs.model("(float[1] x) => (float[1] y) { y = Add(x, w) }")
    model.graph.initializer.append(external(location))
    Path("m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(hal.ModelError, match=cause):
        hal.load("m.onnx", backend)


def test_a_model_that_runtimes_would_read_in_different_ways():
    model = graphs.mlp()
    model.opset_import[0].domain = "ai.onnx.ml"
    with pytest.raises(hal.ModelError, match="names no opset"):
        hal.load(model)
    model = graphs.model("(float[1] x) => (float[1] y, float[1] w) { y = Neg(x) }", w=[1])
    with pytest.raises(hal.ModelError, match="'w' two different types"):
        hal.load(model)


def tensors(model):
    return model.subgraphs[0].tensors


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m.buffers[1], "data", m.buffers[1].data[:8]), "'w' has 8 bytes"),
        (lambda m: setattr(tensors(m)[1], "buffer", 0), "nothing gives tensor 1 a value"),
        (lambda m: setattr(tensors(m)[0], "shape", [-1, 8]), "'x' has no valid shape"),
        (lambda m: setattr(m.subgraphs[0].operators[1], "outputs", [9]), "tensor 9"),
        (lambda m: m.subgraphs[0].operators.pop(), "tensor 4"),
    ],
    ids=range(5),
)
def test_a_tflite_model_cannot_have_a_runtime_compute_with_stray_memory(change, cause):
    with pytest.raises(hal.ModelError, match=cause):
        hal.load(flatbuffer.dense(change), "armnn")


# They set the window's title, ring the bell, clear the screen and turn the text around.
CODES = "\x1b]0;title\x07\x9b2J\r\u202e"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def renamed(model, rename):
    """With every name of a tensor, a node and a dimension changed."""
    graph = model.graph
    for item in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
        item.name = rename(item.name)
    for index, node in enumerate(graph.node):
        node.name += str(index)
        node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)
    for value in (*graph.input, *graph.output):
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param:
                size.dim_param = rename(size.dim_param)
    return model


def loud(model):
    return renamed(model, lambda name: name + CODES)


def save_loud_files():
    good, unknown, invalid = (loud(graphs.mlp()) for _ in range(3))
    unknown.graph.node[2].op_type += CODES
    invalid.graph.node[1].input[1] = "absent" + CODES
    # Runtimes and graph libraries remark on an unused weight, and on one that is there twice.
    good.graph.initializer.append(onnx.numpy_helper.from_array(X, "unused" + CODES))
    invalid.graph.initializer.append(invalid.graph.initializer[0])
    invalid.opset_import[0].version = onnx.defs.onnx_opset_version()
    lookup = graphs.model("(int64[1] x) => (float[1, 8] y) { y = Gather(w, x) }", w=X)
    text = graphs.model("(string[1] x) => (string[1] y) { y = Identity(x) }")
    models = {"good": good, "unknown": unknown, "invalid": invalid, "lookup": lookup, "text": text}
    for name, model in models.items():
        onnx.save(loud(model) if name in ("lookup", "text") else model, f"{name}.onnx")
    inputs = {"good": X, "wrong": X[0], "index": np.array([5]), "text": np.array([CODES])}
    Path("folder").mkdir()
    for name, array in inputs.items():
        for path in (f"{name}.npz", f"folder/{name}{CODES}.npz"):
            npz.write_arrays(Path(path), {"x" + CODES: array})


LINES = [
    "run good.onnx",
    "run good.onnx good.npz --verbose --no-cache --json",
    "run good.onnx wrong.npz",
    "run good.onnx --dim other=1",
    "run good.onnx folder -o results",
    "run good.onnx good.npz --force-unsupported Relu",
    "run good.onnx good.npz --force-unsupported absent --fallback onnxruntime",
    "run unknown.onnx",
    "run invalid.onnx",
    "run lookup.onnx index.npz",
    "run text.onnx text.npz",
    "profile good.onnx good.npz",
    "compare good.onnx good.npz -b onnxruntime",
]


def shown_by(lines, capfd, caplog):
    """What commands write themselves, what runtimes write past Python, and what libraries log."""
    said = {}
    for line in lines:
        # With colour on, Click passes escape sequences as it would to a terminal.
        result = CliRunner().invoke(main, line, color=True, catch_exceptions=False)
        said[line] = result.output + "".join(capfd.readouterr()) + "".join(caplog.messages)
        caplog.clear()
    return said


def assert_only_text(said):
    # A runtime colours its own log.
    plain = {line: re.sub(r"\x1b\[[0-9;]*m", "", text) for line, text in said.items()}
    assert [line for line, text in plain.items() if CONTROL.search(text)] == []
    assert "title" in "".join(said.values()), "no name was shown, so this shows nothing"


@pytest.mark.parametrize("backend", ONE_OF_EACH_KIND)
@pytest.mark.filterwarnings("always::hal.OptionWarning")
def test_no_command_puts_a_names_control_codes_on_the_terminal(backend, capfd, caplog):
    save_loud_files()
    said = shown_by([f"{line} -b {backend}" for line in LINES], capfd, caplog)
    assert not [text for text in said.values() if "Usage:" in text]
    assert_only_text(said)


def test_nor_does_tuning(capfd, caplog):
    save_loud_files()
    os.rename("good.onnx", model := f"good{CODES}.onnx".replace("\r", ""))
    npz.write_arrays(Path("many.npz"), {"x" + CODES: graphs.random(16, 8)})
    quickly = "--threads 1 --tuning-level rapid --embeddable --time-limit 300"
    lines = [
        f"tune '{model}' --samples many.npz -o t.json -b onnxruntime {quickly}",
        f"tune '{model}' --samples wrong.npz -o t.json",
        f"embed '{model}' t.json",
        f"embed '{model}'",
        f"bench '{model}' good.npz --seconds 0.01",
        "cache list",
    ]
    said = shown_by(lines, capfd, caplog)
    assert not [text for text in said.values() if "Usage:" in text]
    assert_only_text(said)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nor_does_a_traceback_or_a_printed_session(backend):
    save_loud_files()
    said = {}
    for name, x in {"unknown": X, "invalid": X, "lookup": np.array([5]), "good": X[0]}.items():
        with pytest.raises(hal.Error) as raised:
            hal.load(f"{name}.onnx", backend).run(x)
        said[name] = "".join(traceback.format_exception(raised.value))
    with hal.load("good.onnx", backend) as session:
        parts = (session, session.report, session.placement, session.inputs, *session.outputs)
        said |= {type(part).__name__: f"{part} {part!r}" for part in parts}
    assert_only_text(said)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("start", ["../../", "{root}/"])
def test_no_name_writes_outside_dump_dir(backend, start, tmp_path):
    start = start.format(root=tmp_path)
    context = hal.Context(dump_dir="dumps", name=start + "service", profiling=True)
    with hal.load(renamed(graphs.mlp(), lambda name: start + name), backend, context) as session:
        outputs = session.run(X, options=hal.RunOptions(tag=start + "tag"))
    np.testing.assert_allclose(outputs[start + "y"], graphs.mlp_result(X), atol=1e-5)
    written = sorted(path for path in tmp_path.rglob("*") if not path.is_dir())
    assert [path.parent for path in written] == [Path("dumps").absolute()] * 2
    for path, name in zip(written, "xy", strict=True):
        assert list(npz.read_arrays(path)) == [start + name]
        (member,) = zipfile.ZipFile(path).namelist()  # Nor if someone unzips it.
        assert Path("dumps", member).resolve().is_relative_to(path.parent)


class Trap:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, (os.path.abspath("unpickled"),)


def test_no_file_is_unpickled():
    onnx.save(graphs.mlp(), "m.onnx")
    for name in ("p.onnx", "p.pkl", "p.tflite", "p.npy", "p.npz", "p.json"):
        Path(name).write_bytes(pickle.dumps(Trap()))
    Path("folder").mkdir()
    np.save("o.npy", np.array([Trap()]))
    for name in ("o.npz", "folder/o.npz"):
        np.savez(name, x=np.array([Trap()]))
    commands = (
        "run m.onnx {} -o out",
        "tune m.onnx --samples {} -o t.json",
        "compare m.onnx {} -b openvino",
    )
    lines = [c.format(n) for c in commands for n in ("p.npy", "p.npz", "o.npy", "o.npz", "folder")]
    lines += [f"run {name} -b {b}" for name in ("p.onnx", "p.pkl", "p.tflite") for b in BACKENDS]
    lines += [f"run m.onnx {flag} p.json" for flag in ("--tuned-file", "--context")]
    for line in lines:
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert result.exit_code, line
        assert "Usage:" not in result.output
    assert not os.path.exists("unpickled")
    np.load("o.npy", allow_pickle=True)
    assert os.path.exists("unpickled"), "the trap doesn't work"


@pytest.mark.parametrize("backend", ONE_OF_EACH_KIND)
def test_nothing_in_the_cache_is_unpickled(backend):
    for _ in range(2):
        with hal.load(graphs.mlp(), backend, hal.Context(cache_dir="cache")) as session:
            np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X), atol=1e-5)
        for path in filter(Path.is_file, Path("cache").rglob("*")):
            path.write_bytes(pickle.dumps(Trap()))
    assert not os.path.exists("unpickled")
