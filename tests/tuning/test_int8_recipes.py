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


class Recipes:
    def __init__(self, proto, samples, folder):
        self.model = read_model(proto, Cache(None))
        self.calibration, self.unseen = [{"x": x} for x in samples[:16]], samples[16:]
        self.folder, self.memo = folder, {}
        offers = Target.of("onnxruntime", hal.Context()).offers(self.model, "exhaustive", True)
        self.offered = {offer.name: offer for offer in offers if isinstance(offer, Recipe)}
        self.expected = self.results(proto)

    def results(self, model):
        with hal.load(model, context=hal.Context(cache=False, threads=1)) as session:
            return np.concatenate([session.run(x)["y"] for x in self.unseen])

    def job(self, name, keep_float=()):
        call, target = LocalRuntime(PLUGIN.backend).call, self.folder / "derived.onnx"
        parameters, kept = self.offered[name].parameters, frozenset(keep_float)
        return Derivation(
            self.model, parameters, self.calibration, kept, target, 1, call, self.memo
        )

    def error(self, name, keep_float=()):
        job = self.job(name, keep_float)
        PLUGIN.hook.hal_derive(job=job)
        graph = onnx.load(job.target).graph
        self.operators = [node.op_type for node in graph.node]
        bytes_ = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
        assert any(w.data_type in bytes_ and len(w.dims) > 1 for w in graph.initializer)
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
    return Recipes(model, list(graphs.random(32, 8, 32)), tmp_path)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_smoothing_tames_an_outlying_channel(outliers, kind):
    smoothed = outliers.error(f"{kind} int8")
    assert smoothed < 0.1
    assert smoothed < outliers.error(f"{kind} int8 (no smoothing)") / 3


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_the_sensitive_layer_is_found_and_sparing_it_helps(outliers, kind):
    name = f"{kind} int8 (no smoothing)"
    (worst, share), *others = PLUGIN.hook.hal_rank_layers(job=outliers.job(name))
    assert (worst, len(others)) == ("second", 2)
    assert share > 0.9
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
    recipes = Recipes(model, list(smooth_images), tmp_path)
    # Full-range weights saturate on some CPUs, which the budget is there to catch.
    names = [name for name in recipes.offered if "8-bit" not in name and "int8" in name]
    assert max(map(recipes.error, ["static int8", "fused int8"])) < 0.05
    assert max(map(recipes.error, names if opset == 21 else names[:1])) < 0.25


GELU = """s = Div(a, root) \n e = Erf(s) \n p = Add(e, one) \n m = Mul(a, p) \n g = Mul(m, half)"""
NUMBERS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}


@pytest.mark.parametrize("activation", [GELU, "s = Sigmoid(a) \n g = Mul(a, s)"])
def test_activations_between_convolutions_stay_whole_or_become_hard_swish(tmp_path, activation):
    text = f"""(float[n, 8, 6, 6] x) => (float[n, 8, 6, 6] y) {{
        a = Conv(x, u) \n {activation} \n b = Conv(g, v) \n y = Add(b, x) }}"""
    u, v = weights(16, 8, 1, 1, seed=0), weights(8, 16, 1, 1, seed=1)
    model = graphs.model(text, 11, u=u, v=v, **NUMBERS)
    recipes = Recipes(model, list(graphs.random(24, 1, 8, 6, 6)), tmp_path)
    assert recipes.error("static int8") < 0.03
    assert "Erf" not in recipes.operators
    assert recipes.error("fused int8") < 0.03
    assert recipes.operators.count("QuantizeLinear") == 2  # Only before each convolution.
    assert recipes.error("fused int8 with HardSwish") < 0.08
    assert {"Gelu", "HardSwish", "Sigmoid"} & set(recipes.operators) == {"HardSwish"}


@pytest.mark.parametrize("sizes", [[6], [6, 6]])
def test_a_pointwise_result_is_not_rounded_before_a_float_operator(tmp_path, sizes):
    """One channel is a thousand times the rest, so 8 bits for them all would leave those none."""
    pixels = str(sizes)[1:-1]
    text = f"""(float[n, 8, {pixels}] x) => (float[n, 4, {pixels}] y) {{
        a = Conv(x, w, b) \n y = Tanh(a) }}"""
    w, b = weights(4, 8, *[1] * len(sizes), seed=0), np.float32([1000, 0, 0, 0])
    recipes = Recipes(graphs.model(text, w=w, b=b), list(graphs.random(24, 2, 8, *sizes)), tmp_path)
    assert recipes.error("static int8") < 0.03


@pytest.fixture
def vocoder(tmp_path):
    text = """(float[1, 8, t] x) => (float[1, 8, u] y) {
        [first] a = Conv<pads=[1, 1]>(x, k) \n size = Shape(a) \n none = ConstantOfShape(size)
        m = Add(a, none) \n b = ConvTranspose<strides=[2], pads=[1, 1]>(m, up) \n r = LeakyRelu(b)
        c = Conv<pads=[1, 1]>(r, k) \n s = Add(b, c) \n l = LeakyRelu(s)
        z = Conv<pads=[1, 1]>(l, k) \n y = Tanh(z) }"""
    model = graphs.model(text, k=weights(8, 8, 3, seed=0), up=weights(8, 8, 4, seed=1))
    return Recipes(model, [graphs.random(1, 8, 20 + n % 16, seed=n) for n in range(17)], tmp_path)


def test_a_vocoder_runs_in_int8_kernels_throughout(vocoder):
    assert vocoder.error("static int8") < 0.08
    context = hal.Context(profiling=True, cache=False)
    with hal.load(vocoder.folder / "derived.onnx", context=context) as session:
        session.run(vocoder.unseen[0])
        kernels = [node.op_type for node in session.profile().nodes]
    assert (kernels.count("QLinearConv"), kernels.count("QLinearAdd")) == (4, 1)


def test_the_ranking_counts_the_rounding_of_a_convolutions_result(tmp_path):
    text = """(float[1, 8, 20] x) => (float[1, 8, 16] y) {
        [offset] a = Conv(x, k, b) \n c = Sub(a, b2) \n [plain] y = Conv(c, k) }"""
    b = np.float32([100] + [0] * 7)
    model = graphs.model(text, k=weights(8, 8, 3, seed=0), b=b, b2=b[:, None])
    recipes = Recipes(model, list(graphs.random(24, 1, 8, 20)), tmp_path)
    (worst, share), _ = PLUGIN.hook.hal_rank_layers(job=recipes.job("static int8"))
    assert (worst, share > 0.9) == ("offset", True)


def test_a_slice_of_a_float_tensor_has_a_range_of_its_own(tmp_path):
    text = """(float[n, 8, 6] x) => (float[n, 8, 6] y, float[n, 8, 6] z) {
        z = Conv(x, u) \n small = Slice(x, four, eight, one) \n y = Conv(small, v) }"""
    bounds = {"one": np.int64([1]), "four": np.int64([4]), "eight": np.int64([8])}
    model = graphs.model(text, u=weights(8, 8, 1, seed=0), v=weights(8, 4, 1, seed=1), **bounds)
    samples = graphs.random(24, 2, 8, 6) * np.float32([1000] * 4 + [1] * 4)[:, None]
    assert Recipes(model, list(samples), tmp_path).error("fused int8") < 0.03


def test_layers_are_ranked_by_the_labels_where_there_are_no_scores(tmp_path):
    text = """(float[n, 32] x) => (int64[n, 1] y) { [first] a = MatMul(x, u) \n b = Mul(a, gain)
        [second] c = MatMul(b, v) \n y = ArgMax<axis=1>(c) }"""
    gain, u, v = np.float32([300] + [1] * 31), weights(32, 32, seed=0), weights(32, 32, seed=1)
    model = graphs.model(text, u=u, gain=gain, v=v / gain[:, None])
    job = Recipes(model, list(graphs.random(24, 8, 32)), tmp_path).job("static int8 (no smoothing)")
    (worst, share), _ = PLUGIN.hook.hal_rank_layers(job=job)
    assert (worst, share > 0.8) == ("second", True)


def test_a_tiny_weight_leaves_room_for_a_large_bias(tmp_path):
    text = "(float[n, 4, 6, 6] x) => (float[n, 2, 6, 6] y) { y = Conv(x, w, bias) }"
    w = weights(2, 4, 1, 1, seed=0) * np.float32([1, 1e-12]).reshape(2, 1, 1, 1)
    model = graphs.model(text, w=w, bias=np.float32([0, 2]))
    assert Recipes(model, list(graphs.random(24, 1, 4, 6, 6)), tmp_path).error("static int8") < 0.03


def test_a_normalisation_absorbs_the_smoothing(tmp_path):
    text = """(float[n, 4, 32] x) => (float[m, 32] y) {
        a = LayerNormalization(x, gain, shift) \n b = Reshape(a, flat) \n y = Gemm(b, w) }"""
    gain = np.float32([300] + [1] * 31)
    w = weights(32, 32, seed=0) / gain[:, None]
    model = graphs.model(text, gain=gain, shift=gain / 9, flat=[-1, 32], w=w)
    recipes = Recipes(model, list(graphs.random(24, 2, 4, 32)), tmp_path)
    assert recipes.error("dynamic int8") < recipes.error("dynamic int8 (no smoothing)") / 3
    recipes.error("dynamic int8")
    assert "Mul" not in recipes.operators


@pytest.mark.parametrize("name", ["static int8", "fused int8"])
def test_layers_that_decide_a_length_stay_exact(tmp_path, name):
    text = """(float[1, 4, 50] x) => (float[n] y) {
        a = Conv(x, u) \n whole = Ceil(a) \n total = ReduceSum<keepdims=0>(whole)
        steps = Range(zero, total, one) \n b = Conv(x, v) \n c = Abs(b)
        size = ReduceMean<keepdims=0>(c) \n y = Mul(steps, size) }"""
    u, v = 30 * np.abs(weights(4, 4, 1, seed=0)), weights(4, 4, 1, seed=1)
    model = graphs.model(text, u=u, v=v, zero=np.float32(0), one=np.float32(1))
    assert Recipes(model, list(np.abs(graphs.random(20, 1, 4, 50))), tmp_path).error(name) < 0.02


def decoder(folder, rows, layers="a = MatMul(x, u) \n h = Add(a, bias)"):
    text = f"(float[1, t, 200] x) => (float[1, t, 9000] y) {{ {layers} \n y = MatMul(h, v) }}"
    u, v = weights(200, 200, seed=0), weights(9000, 200, seed=1).T
    model = graphs.model(text, u=u, v=v, bias=graphs.random(200))
    return Recipes(model, list(graphs.random(20, 1, rows, 200)), folder)


def test_block_weights_keep_a_decoder_close(tmp_path):
    recipes = decoder(tmp_path, rows=2)
    assert recipes.error("block int8 (blocks of 32)") < 0.02
    assert recipes.error("block int8") < 0.15
    assert recipes.operators.count("MatMulNBits") == 2


def test_the_likeliest_tokens_get_their_exact_logits(tmp_path):
    recipes = decoder(tmp_path, rows=2, layers="h = Add(x, bias)")
    assert recipes.error("block int8") > 0.01
    top = np.argsort(recipes.expected)[..., -10:]
    found = recipes.results(tmp_path / "derived.onnx")
    actual, expected = (np.take_along_axis(x, top, -1) for x in (found, recipes.expected))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_block_weights_are_declined_for_many_rows(tmp_path):
    with pytest.raises(hal.UnsupportedError, match="more than 16 rows"):
        decoder(tmp_path, rows=20).error("block int8")


def vision_transformer(folder, ending):
    """Its patches are of two kinds, so that merging those of a kind loses nothing."""
    layers = "\n".join(
        f"""n{i} = LayerNormalization(h{i}, gain) \n a{i} = MatMul(n{i}, w)
        b{i} = Reshape(a{i}, heads) \n q{i} = Transpose<perm=[0, 2, 1, 3]>(b{i})
        k{i} = Transpose<perm=[0, 2, 3, 1]>(b{i}) \n s{i} = MatMul(q{i}, k{i})
        p{i} = Softmax(s{i}) \n v{i} = MatMul(p{i}, q{i})
        t{i} = Transpose<perm=[0, 2, 1, 3]>(v{i}) \n r{i} = Reshape(t{i}, joined)
        h{i + 1} = Add(h{i}, r{i})"""
        for i in range(3)
    )
    text = f"""(float[n, 1, 65, 16] x) => (float[n, 16] y) {{
        h0 = Reshape(x, joined) \n {layers} \n z = LayerNormalization(h3, gain) \n {ending} }}"""
    sizes = {"heads": [-1, 65, 2, 8], "joined": [-1, 65, 16], "first": np.int64(0), "tokens": [1]}
    w = weights(16, 16, seed=0) / 2
    model = graphs.model(text, gain=np.ones(16, np.float32), w=w, **sizes)
    kinds = np.array([0] + [1] * 50 + [2] * 14)
    return Recipes(model, list(graphs.random(20, 2, 1, 3, 16)[:, :, :, kinds]), folder)


def test_merging_tokens_that_are_alike_keeps_the_class_token(tmp_path):
    recipes = vision_transformer(tmp_path, "y = Gather<axis=1>(z, first)")
    assert recipes.error("dynamic int8 with token merging") < 0.02
    assert recipes.operators.count("TopK") == 2


def test_tokens_are_not_merged_when_all_are_read(tmp_path):
    ending = "y = ReduceMean<keepdims=0>(z, tokens)"
    with pytest.raises(hal.UnsupportedError, match="class token"):
        vision_transformer(tmp_path, ending).error("dynamic int8 with token merging")


def test_a_decoder_in_blocks_is_verified_as_quantised(tmp_path):
    decoder(tmp_path, rows=1).error("block int8")
    assert read_model(tmp_path / "derived.onnx", Cache(None)).description.quantises


def test_equal_constants_of_ir_version_3_do_not_become_inputs(tmp_path):
    text = """(float[n, 32] x, float[32, 32] w, float[1] a, float[1] b) => (float[n, 32] y) {
        h = MatMul(x, w) \n r = Relu(h) \n s = Add(r, a) \n y = Mul(s, b) }"""
    two = np.float32([2])
    model = graphs.model(text, opset=9, w=weights(32, 32, seed=0), a=two, b=two)
    model.ir_version = 3
    assert Recipes(model, list(graphs.random(32, 8, 32)), tmp_path).error("static int8") < 0.1


def test_the_models_own_noise_does_not_hide_the_sensitive_layer(tmp_path):
    text = """(float[n, 32] x) => (float[n, 32] y) {
        [first] a = MatMul(x, u) \n b = Mul(a, gain) \n [second] c = MatMul(b, v)
        noise = RandomNormalLike<scale=9.0>(c) \n y = Add(c, noise) }"""
    gain, u, v = np.float32([300] + [1] * 31), weights(32, 32, seed=0), weights(32, 32, seed=1)
    model = graphs.model(text, u=u, gain=gain, v=v / gain[:, None])
    job = Recipes(model, list(graphs.random(20, 8, 32)), tmp_path).job(
        "dynamic int8 (no smoothing)"
    )
    assert dict(PLUGIN.hook.hal_rank_layers(job=job))["second"] > 0.9


def test_a_convolution_in_float_reads_what_its_int8_neighbour_rounds_unrounded(tmp_path):
    text = """(float[n, 16, 32] x) => (float[n, 16, 30] y, float[n, 16, 30] z) {
        h = Tanh(x) \n [kept] y = Conv(h, u) \n [other] z = Conv(h, v) }"""
    model = graphs.model(text, u=weights(16, 16, 3, seed=0), v=weights(16, 16, 3, seed=1))
    recipes = Recipes(model, list(graphs.random(20, 2, 16, 32)), tmp_path)
    assert recipes.error("static int8") > 1e-3
    assert recipes.error("static int8", ["kept"]) < 1e-5
