"""ONNX Runtime's recipes, judged by their effect on accuracy."""

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.config import registry
from hal.model import read_model
from hal.plugin import Derivation, Recipe
from hal.runtime.local import LocalRuntime
from hal.storage.cache import Cache
from hal.tuning.target import Target

PLUGIN = registry.plugin("onnxruntime")


class Kitchen:
    def __init__(self, proto, samples, folder):
        self.model = read_model(proto, Cache(None))
        self.calibration, self.unseen = [{"x": x} for x in samples[:16]], samples[16:]
        self.folder, self.memo = folder, {}
        offers = Target.of("onnxruntime", hal.Context()).offers(self.model, "exhaustive", True)
        self.recipes = {offer.name: offer for offer in offers if isinstance(offer, Recipe)}
        self.expected = self.results(proto)

    def results(self, model):
        with hal.load(model, context=hal.Context(cache=False, threads=1)) as session:
            return np.concatenate([session.run(x)["y"] for x in self.unseen])

    def job(self, name, keep_float=()):
        call, target = LocalRuntime(PLUGIN.backend).call, self.folder / "derived.onnx"
        parameters, kept = self.recipes[name].parameters, frozenset(keep_float)
        return Derivation(
            self.model, parameters, self.calibration, kept, target, 1, call, self.memo
        )

    def error(self, name, keep_float=()):
        job = self.job(name, keep_float)
        PLUGIN.hook.hal_derive(job=job)
        assert any(
            w.data_type == onnx.TensorProto.INT8 for w in onnx.load(job.target).graph.initializer
        )
        return np.linalg.norm(self.results(job.target) - self.expected) / np.linalg.norm(
            self.expected
        )


def weights(*shape, seed):
    return graphs.random(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


@pytest.fixture
def outliers(tmp_path):
    """Three products, of which the second reads one channel that dwarfs the rest."""
    gain = np.float32([300] + [1] * 31)
    text = """(float[n, 32] x) => (float[n, 32] y) {
        [first] a = MatMul(x, u) \n b = Mul(a, gain) \n [second] c = MatMul(b, v)
        r = Relu(c) \n [third] y = Gemm<transB=1>(r, w) }"""
    u, v, w = (weights(32, 32, seed=seed) for seed in range(3))
    model = graphs.model(text, u=u, gain=gain, v=v / gain[:, None], w=w)
    return Kitchen(model, list(graphs.random(32, 8, 32)), tmp_path)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_smoothing_tames_an_outlying_channel(outliers, kind):
    smoothed = outliers.error(f"{kind} int8")
    assert smoothed < 0.1
    assert smoothed < outliers.error(f"{kind} int8 (no smoothing)") / 3


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_the_sensitive_layer_is_found_and_sparing_it_helps(outliers, kind):
    name = f"{kind} int8 (no smoothing)"
    (worst, harm), *others = PLUGIN.hook.hal_rank_layers(job=outliers.job(name))
    assert (worst, len(others)) == ("second", 2)
    assert harm > 0.9
    assert outliers.error(name, [worst]) < outliers.error(name) / 5


@pytest.mark.parametrize("opset", [11, 21, onnx.defs.onnx_opset_version()])
def test_every_static_recipe_keeps_a_convolutional_network_close(tmp_path, opset):
    text = """(float[n, 4, 10, 10] x) => (float[n, 8, 4, 4] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, u, bias) \n r = Relu(a)
        b = Conv<group=8, pads=[2, 2, 2, 2], dilations=[2, 2]>(r, v) \n s = Add(b, r)
        y = Conv<strides=[2, 2]>(s, w) }"""
    shapes = {"u": (8, 4, 3, 3), "v": (8, 1, 3, 3), "w": (8, 8, 3, 3), "bias": (8,)}
    model = graphs.model(text, opset, **{k: weights(*s, seed=len(k)) for k, s in shapes.items()})
    smooth_images = 1 + graphs.random(32, 1, 4, 1, 1) + graphs.random(32, 1, 4, 10, 10, seed=1) / 8
    kitchen = Kitchen(model, list(smooth_images), tmp_path)
    # Full-range weights saturate on some CPUs, which the budget is there to catch.
    names = [name for name in kitchen.recipes if name.startswith("static") and "8-bit" not in name]
    first, *others = map(kitchen.error, names if opset == 21 else names[:1])
    assert first < 0.05
    assert max(others, default=0) < 0.25


ATTENTION = """(float[n, 2, 5, 4] x) => (float[n, 2, 5, 4] y) {
    s = Shape(x) \n lead = Slice(s, start, two) \n rows = Slice(s, two, one)
    columns = Slice(s, one, end) \n flat = Concat<axis=0>(one, rows, columns)
    back = Concat<axis=0>(lead, columns, rows) \n a = Reshape(x, flat)
    b = Transpose<perm=[0, 2, 1]>(a) \n keys = Reshape(b, back) \n scores = MatMul(x, keys)
    seen = Greater(scores, far) \n mask = Where(seen, zero, hidden) \n masked = Add(scores, mask)
    p = Softmax(masked) \n lost = IsNaN(p) \n weights = Where(lost, zero, p)
    y = MatMul(weights, x) }"""


@pytest.mark.parametrize(("hidden", "guards_left"), [(-3e38, 0), (-np.inf, 1)])
def test_fusing_attention_keeps_its_results_even_for_rows_masked_whole(
    tmp_path, hidden, guards_left
):
    ends = {"start": [-(2**63)], "two": [-2], "one": [-1], "end": [2**63 - 1]}
    numbers = {"zero": np.float32(0), "far": np.float32(4), "hidden": np.float32(hidden)}
    model = graphs.model(ATTENTION, **ends, **numbers)
    kitchen = Kitchen(model, list(graphs.random(20, 3, 2, 5, 4)), tmp_path)
    job = kitchen.job("fusions")
    PLUGIN.hook.hal_derive(job=job)
    operators = [node.op_type for node in onnx.load(job.target).graph.node]
    assert (operators.count("Reshape"), operators.count("IsNaN")) == (0, guards_left)
    np.testing.assert_allclose(kitchen.results(job.target), kitchen.expected, atol=1e-5)
