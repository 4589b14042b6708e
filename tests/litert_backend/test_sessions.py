"""What the conformance suite can't see: defaults, names, guards and profiles."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import hal
from hal.model import read_model
from hal.plugin.tflite import TFLiteGraph
from hal.storage.cache import Cache
from production import flatbuffer
from tflite_graphs import Net

X = np.random.default_rng(0).standard_normal((1, 6, 7, 3), np.float32)
WINDOW = {"strideW": 1, "strideH": 1}


def load(model, backend=None, xnnpack=True, **fields):
    context = hal.Context(**{"threads": 1} | fields, options={"litert": {"xnnpack": xnnpack}})
    return hal.load(model.content() if isinstance(model, Net) else model, backend, context)


def test_it_is_the_default_and_prints_nothing_but_what_other_threads_do(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(flatbuffer.dense())
    script = f"""
import os, hal
from ai_edge_litert.interpreter import Interpreter
allocate = Interpreter.allocate_tensors
Interpreter.allocate_tensors = lambda self: (os.write(2, b"mine."), allocate(self))
session = hal.load({str(path)!r}, context=hal.Context(verify=False))
session.run([[0.0] * 8])
os.write(2, session.backend.encode())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"", b"mine.mine.litert")


def test_standard_error_is_left_alone_while_the_model_is_allocated():
    script = """
import os, sys, hal
from ai_edge_litert.interpreter import Interpreter
allocate, own = Interpreter.allocate_tensors, os.fstat(2)
def watched(self):
    if self.get_input_details():
        print(os.path.samestat(own, os.fstat(2)))
    allocate(self)
Interpreter.allocate_tensors = watched
hal.load(sys.stdin.buffer.read(), context=hal.Context(verify=False))
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, input=flatbuffer.dense(), capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"True\n", b"")


def test_profiling_outlives_a_change_in_litert_s_private_calls(monkeypatch):
    with load(flatbuffer.dense(), profiling=True, verify=False) as session:
        wrapper = type(Interpreter(model_content=flatbuffer.dense())._interpreter)
        monkeypatch.delattr(wrapper, "ResizeInputTensor")
        np.testing.assert_allclose(session.run(flatbuffer.X)["y"], flatbuffer.Y, rtol=1e-5)


def test_without_the_extra_the_other_backends_run_unverified(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "ai_edge_litert" else find(name)
    )
    with pytest.raises(hal.BackendUnavailableError, match=r"pip install 'inference-hal\[litert\]'"):
        hal.load(flatbuffer.dense())
    with hal.load(flatbuffer.dense(), "armnn", hal.Context(strict=True)) as session:
        np.testing.assert_allclose(session.run(flatbuffer.X)["y"], flatbuffer.Y, rtol=1e-5)
        assert session.report["verify"].status == "unsupported"
        assert "inference-hal[litert]" in session.report["verify"].reason


def test_a_file_that_is_overwritten_leaves_the_session_as_it_was(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(flatbuffer.dense())
    with load(path, xnnpack=False) as session:
        os.truncate(path, 0)
        np.testing.assert_allclose(session.run(flatbuffer.X)["y"], flatbuffer.Y, rtol=1e-5)


def test_tensors_whose_names_were_stripped_stay_apart():
    net = Net()
    a, b = net.feed(X), net.feed(X)
    net.graph.outputs = [net.add("SUB", a, b, options="Sub"), net.add("NEG", a)]
    for tensor in net.graph.tensors:
        tensor.name = ""
    with load(net) as session:
        difference, negated = session.run({"": X, "#1": 3 * X}).values()
    np.testing.assert_allclose([difference, negated], [-2 * X, -X], rtol=1e-6)


def test_a_model_with_no_buffers_gets_its_guards():
    net = Net()
    net.add("EXP", net.feed(X))
    net.model.buffers = []
    with load(net) as session:
        np.testing.assert_allclose(session.run(X)["t1"], np.exp(X), rtol=1e-5)


def weights(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def fused(kind, options, *shapes, **fields):
    arrays = [weights(*shape) for shape in shapes]
    fields["fusedActivationFunction"] = schema.ActivationFunctionType.RELU6
    return lambda net, x: net.add(kind, x, *arrays, options=options, **fields)


def pool(kind, height, width):
    fields = {"filterHeight": height, "filterWidth": width, "padding": 1, **WINDOW}
    shape = [1, 7 - height, 8 - width, 3]
    return lambda net, x: net.add(kind, x, shape=shape, options="Pool2D", **fields)


UNARY = "ELU EXP GELU HARD_SWISH LOGISTIC LOG_SOFTMAX RELU RELU6 TANH"
LAYERS = {
    **{kind: lambda net, x, kind=kind: net.add(kind, x) for kind in UNARY.split()},
    "ADD": fused("ADD", "Add", [3]),
    "CONV_2D": fused("CONV_2D", "Conv2D", [3, 3, 3, 3], [3], **WINDOW),
    "DEPTHWISE": fused("DEPTHWISE_CONV_2D", "DepthwiseConv2D", [1, 3, 3, 3], [3], **WINDOW),
    "FULLY_CONNECTED": fused("FULLY_CONNECTED", "FullyConnected", [3, 3], [3], keepNumDims=True),
    "AVERAGE_POOL_2D": pool("AVERAGE_POOL_2D", 2, 2),
    "global pool": pool("AVERAGE_POOL_2D", 6, 7),
    "MAX_POOL_2D": pool("MAX_POOL_2D", 2, 2),
    "MAXIMUM": lambda net, x: net.add("MAXIMUM", x, weights(3)),
    "PRELU": lambda net, x: net.add("PRELU", x, weights(1, 1, 3)),
    "SOFTMAX": lambda net, x: net.add("SOFTMAX", x, options="Softmax", beta=1.0),
    "CAST": lambda net, x: net.add("CAST", x, dtype=np.int32),
}


@pytest.mark.parametrize("xnnpack", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_nan_comes_out_or_is_an_error(name, xnnpack):
    net = Net()
    LAYERS[name](net, net.feed(X))
    with load(net, xnnpack=xnnpack, verify=False) as session:
        np.testing.assert_allclose(*session.run(X).values(), net.expected(), atol=1e-5)
        for place in (0, 64, X.size - 1):
            bad = X.copy()
            bad.flat[place] = np.nan
            try:
                shown = np.isnan(*session.run(bad).values()).any()
            except hal.InputError as error:
                shown = "got NaN" in str(error)
            assert shown


def test_integers_that_would_crash_the_process_are_errors():
    net = Net()
    net.add("FLOOR_MOD", net.feed(np.int32([-(2**31)])), net.feed(np.int32([-1])), dtype=np.int32)
    with load(net) as session, pytest.raises(hal.InputError, match="FLOOR_MOD"):
        session.run(net.feeds)
    net = Net()
    net.add("LESS", net.feed(np.int8([1])), np.int8([2]), dtype=bool)
    with pytest.raises(hal.UnsupportedError, match="unscaled int8"):
        load(net)


def test_an_error_does_not_repeat_those_of_earlier_requests():
    net = Net()
    picked = net.add("GATHER", np.int32([4, 6]), net.feed(np.int32([1])), shape=[1], dtype=np.int32)
    net.add("FLOOR_DIV", picked, net.feed(np.int32([2])), dtype=np.int32)
    messages = []
    with load(net) as session:
        for values in ([[5], [2]], [[1], [0]], [[5], [2]], [[5], [2]]):
            with pytest.raises(hal.InputError) as caught:
                session.run(dict(zip(net.feeds, values, strict=True)))
            messages.append(str(caught.value))
        assert [y.tolist() for y in session.run(net.feeds).values()] == [[3]]
    assert "FLOOR_DIV" in messages[1]
    assert "GATHER" not in messages[1]
    assert messages[0] == messages[2] == messages[3]


@pytest.mark.parametrize("inputs", [[0, -1, 2], [0, 2, 1]])
def test_a_damaged_model_is_a_model_error_at_load(inputs):
    def change(model):
        model.subgraphs[0].tensors[0].shapeSignature = [-1, 8]
        model.subgraphs[0].operators[0].inputs = inputs

    with pytest.raises(hal.ModelError):
        load(flatbuffer.dense(change))


def test_a_dense_layer_drops_no_part_of_a_resized_input():
    free = flatbuffer.dense(lambda m: setattr(m.subgraphs[0].tensors[0], "shapeSignature", [1, -1]))
    with load(free) as session:
        with pytest.raises(hal.InputError):
            session.run(np.ones((1, 12), np.float32))
        np.testing.assert_allclose(session.run(flatbuffer.X)["y"], flatbuffer.Y, rtol=1e-5)


def test_a_model_cannot_ask_for_fp16_by_itself(tmp_path):
    key = "reduced_precision_support"
    asking = TFLiteGraph(flatbuffer.dense()).serialised({key: "fp16accfp16"})
    with load(asking, cache_dir=tmp_path) as session:
        assert session.metadata[key] == "fp16accfp16"
    (opened,) = tmp_path.rglob("model.tflite")
    assert key not in read_model(opened, Cache(None)).description.metadata


def test_profiling_times_each_node_and_changes_no_result(data):
    path = data / "mlperf-tiny" / "kws_ref_model.tflite"
    x = np.random.default_rng(0).integers(-128, 128, (3, 49, 10, 1), np.int8)
    with load(path) as plain, load(path, profiling=True) as session:
        np.testing.assert_equal(session.run(x), plain.run(x))
        nodes = [event for event in session.profile().runs[0].events if event.kind == "node"]
        assert [(n.name, n.op_type) for n in nodes] == [
            (p.name, p.op_type) for p in plain.placement
        ]
    assert all(node.duration > 0 for node in nodes)
