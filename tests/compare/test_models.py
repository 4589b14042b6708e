"""Models that are more than a chain of float tensors."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import graphs
import hal
import resnet
import tflite_graphs
from hal.model import read_model
from hal.storage.cache import Cache
from hal.tuning import tuned_file
from hal.tuning.entry import Hardware

X = graphs.random(8)


def compared(planted, outputs, nodes, x=X, weights=None, **options):
    model = graphs.model(f"(float[n] x) => ({outputs}) {{ {nodes} }}", **weights or {})
    return hal.compare(model, x, planted.side(**options))


def test_the_figures_of_an_output(planted):
    x = np.float32([3, -4, 0, np.nan])
    found = compared(planted, "float[n] y", "[a] y = Neg(x)", x, node="a", fault="shift").outputs[
        "y"
    ]
    expected = np.float64([-3, 4, 0])
    cosine = expected @ (expected + 0.5) / 5 / np.linalg.norm(expected + 0.5)
    assert (found.absolute, found.relative, found.needs) == (0.5, 0.125, 0.125)
    assert (found.cosine, found.nans) == (pytest.approx(cosine), (1, 1))


def test_a_stated_tolerance_holds_for_fp16_outputs_too(planted):
    model = graphs.model("(float16[8] x) => (float16[8] y) { [a] y = Neg(x) }")
    side = planted.side(node="a", amount=0.01)
    assert hal.compare(model, X, side).matches
    assert hal.compare(model, X, side, tolerance=1e-3).mismatched == ("y",)


def test_integers_flags_and_text(planted):
    nodes = """[a] h = Abs(x) \n [b] i = Cast<to = 7>(h) \n f = Greater(h, x)
               t = Cast<to = 8>(i) \n same = Neg(x)"""
    outputs = "int64[n] i, bool[n] f, string[n] t, float[n] same"
    comparison = compared(planted, outputs, nodes, node="a", fault="shift", amount=2)
    assert comparison.mismatched == ("i", "f", "t")
    assert comparison.outputs["f"].unequal == (X >= 0).sum()
    assert str(comparison.outputs["t"]) == "differs in 8 of 8 values"
    assert comparison.divergence.node == "a"
    assert (
        compared(planted, outputs, nodes, node="b", fault="shift", amount=1).divergence.node == "b"
    )


def test_a_shape_that_depends_on_the_data(planted):
    nodes = "[a] h = Relu(x) \n [b] i = NonZero(h) \n [c] f = Cast<to = 1>(i) \n [d] y = Neg(f)"
    comparison = compared(planted, "float[1, m] y", nodes, node="a", fault="shift")
    assert "is float32[1, 8], not" in comparison.outputs["y"].flaw
    assert (comparison.divergence.node, comparison.divergence.others) == ("a", ())
    assert compared(planted, "float[1, m] y", nodes, node="c").divergence.nodes == ("c",)


@pytest.mark.parametrize("node", ["a", "pick", "b"])
def test_sequences(planted, node):
    nodes = """[a] h = Abs(x) \n s = SequenceConstruct(x, h) \n [pick] p = SequenceAt(s, one)
               [b] q = Neg(p) \n y = SequenceInsert(s, q)"""
    comparison = compared(
        planted, "seq(float[n]) y", nodes, weights={"one": np.int64(1)}, node=node
    )
    assert comparison.outputs["y"].relative == pytest.approx(0.5)
    assert (comparison.divergence.node, comparison.divergence.cause) == (node, "node")


@pytest.mark.parametrize("node", ["a", "choose"])
def test_control_flow_is_one_node(planted, node):
    nodes = """[a] h = Abs(x) \n m = ReduceMax<keepdims = 0>(x) \n c = Cast<to = 9>(m)
        [choose] y = If(c) <then_branch = yes () => (float[n] t) { t = Neg(h) },
                            else_branch = no () => (float[n] e) { e = Relu(h) }>"""
    found = compared(planted, "float[n] y", nodes, node=node).divergence
    assert (found.nodes, found.others) == ((node,), ())
    assert ("as a whole" in found.explanation) == (node == "choose")


def test_around_a_random_operator_the_other_nodes_are_still_checked(planted):
    nodes = "r = RandomNormalLike(x) \n [a] y = Add(x, r) \n z = Neg(x)"
    sound = compared(planted, "float[n] y, float[n] z", nodes)
    assert (sound.matches, list(sound.outputs)) == (True, ["z"])
    assert "random numbers: 'y'" in str(sound)
    faulty = compared(planted, "float[n] y", nodes, node="a")
    assert (faulty.matches, faulty.divergence.node) == (False, "a")
    with pytest.raises(hal.UnsupportedError, match="every output is random"):
        compared(planted, "float[n] y", nodes, most_outputs=1)


def test_an_output_that_is_an_input_and_nodes_without_names(planted):
    comparison = compared(
        planted, "float[n] x, float[n] y", "h = Neg(x) \n [a] y = Abs(h)", node="a"
    )
    assert (comparison.mismatched, comparison.divergence.node) == (("y",), "a")


def test_nodes_sent_to_the_fallback_stay_there_in_each_cut(planted):
    model = graphs.model(
        "(float[8] x) => (float[8] y) { [a] g = Neg(x) \n [b] h = Abs(g) \n [c] y = Neg(h) }"
    )
    backend, context = planted.side(node="b,c")
    split = context.replace(fallback="onnxruntime", force_unsupported=[1])
    found = hal.compare(model, X, (backend, split)).divergence
    assert (found.node, found.others) == ("c", ())


def test_tflite_outputs_are_compared_and_the_rest_is_explained(tmp_path):
    net = tflite_graphs.Net()
    net.add("LOGISTIC", net.feed(X[None]))
    (path := tmp_path / "m.tflite").write_bytes(net.content())
    assert hal.compare(path, X[None], "armnn", "mindspore-lite").matches
    fp16 = hal.compare(path, X[None], "armnn", ("armnn", hal.Context(cpu_fp16=True)), tolerance=0)
    assert (fp16.matches, fp16.divergence) == (False, None)
    assert "can't cut a .tflite model" in str(fp16)
    for backend, reference in (("armnn", "litert"), (None, "unoptimised litert")):
        comparison = hal.compare(path, X[None], backend)
        assert (comparison.matches, comparison.expected) == (True, reference)


PIXELS = graphs.random(1, 3, 32, 32)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"pixels": PIXELS}]

    def get_next(self):
        return self.left.pop() if self.left else None


def tuned(folder, backend="onnxruntime", version=onnxruntime.__version__):
    """A tuned file whose derived model has the last two blocks in int8."""
    model, derived, path = folder / "m.onnx", folder / "int8.onnx", folder / "tuned.json"
    onnx.save(proto := resnet.resnet18(width=8, side=32), model)
    nodes = [n.name for n in proto.graph.node if n.name.startswith(("block6", "block7"))]
    quantization.quantize_static(model, derived, Samples(), nodes_to_quantize=nodes)
    name = tuned_file.name_derived(path, derived)
    derived.rename(folder / name.file)
    entry = {
        "model": read_model(model, Cache(None)).identity,
        "hardware": Hardware.here().model_dump(),
        "goal": "latency",
        "backend": backend,
        "runtime_version": version,
        "derived": name.model_dump(),
        "lossy": True,
        "accuracy": "cosine 0.99",
    }
    path.write_text(json.dumps({"format": 1, "entries": [entry]}))
    return model, hal.Context(tuned_file=path)


def test_the_loss_of_a_tuned_model_is_placed_among_the_original_nodes(tmp_path):
    model, context = tuned(tmp_path)
    loose = hal.compare(model, PIXELS, context)
    assert (loose.matches, loose.tolerance) == (True, 0.1)
    assert "cosine 0.99" in str(loose)
    found = hal.compare(model, PIXELS, context, tolerance=1e-4).divergence
    assert (found.node, found.cause) == ("block5/relu2", "tuning")
    found = hal.compare(model, PIXELS, context, tolerance=4e-3).divergence
    assert found.node.startswith(("block6", "block7"))


def test_a_backend_that_miscomputes_a_tuned_model_is_blamed(planted, tmp_path):
    model, context = tuned(tmp_path, "planted")
    context = context.replace(options={"planted": {"node": "block6/conv2", "amount": -0.9}})
    comparison = hal.compare(model, PIXELS, context)
    assert (comparison.divergence.node, comparison.divergence.cause) == ("block6/conv2", "node")
    assert "which tuning derived" in str(comparison)


def test_a_classifier_that_gives_maps(planted):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1]>
        classifier (float[n, 2] x) => (seq(map(int64, float)) y) {
        [a] s = Softmax(x) \n y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(s) }"""
    )
    comparison = hal.compare(model, graphs.random(3, 2), planted.side(node="a"))
    assert comparison.outputs["y"].relative == pytest.approx(0.5)
    assert comparison.divergence.nodes == ("a",)
