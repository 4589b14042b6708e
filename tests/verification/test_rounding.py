"""A difference that rounding explains is no mismatch, and any other is one."""

import numpy as np
import pytest

import graphs
import hal
from hal.verification.tolerance import FP32, QUANTISED, excess

F = np.float32
LOGITS = graphs.random(1000) * 3


def masked(count, mask=-1e4):
    return np.where(np.arange(1000) < count, LOGITS + F(mask), LOGITS)


def beyond(actual, expected, precision=FP32):
    return excess({"y": np.asarray(actual)}, {"y": np.asarray(expected)}, precision, {})


@pytest.mark.parametrize("count", [0, 1, 500, 995])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf, 1e4])
def test_huge_values_do_not_hide_errors_in_the_rest(count, mask):
    expected = masked(count, mask)
    assert not beyond(expected * F(1 + 1e-6) + F(1e-7), expected)
    wrong = expected.copy()
    wrong[-1] += 0.05
    assert "differs by" in beyond(wrong, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "agree"),
    [
        ([1e-7], [0.0], True),
        ([2e-4], [1e-4], False),
        ([0.5, -1e4], [0.0, -1e4], False),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.nan], [1.0], False),
        ([1.0], [np.nan], False),
        ([-np.inf], [np.inf], False),
        ([1.0, 1.0], [1.0], False),
        ([2**62 + 1], [2**62], False),
        ([*range(5000), 1], [*range(5000), 2], False),
        ([1], [1.0], False),
        (["a"], ["b"], False),
        (1.0001, 1.0, True),
        ([], [], True),
    ],
)
def test_what_is_within_the_tolerance(actual, expected, agree):
    assert (not beyond(actual, expected)) == agree


def test_only_a_quantised_model_may_be_a_step_off():
    actual, expected = np.uint8([201, 7]), np.uint8([200, 6])
    assert beyond(actual, expected) == "output 'y' differs in 2 of 2 values"
    assert not beyond(actual, expected, QUANTISED)
    assert beyond(actual[::-1], expected, QUANTISED)


def image(ending, dtype="float"):
    text = f"""(float[1, 3, 96, 96] x) => ({dtype}[1, 8, 96, 96] y) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, w) \n [fault] s = Sigmoid(c) \n p = Mul(s, full)
        {ending} }}"""
    weights = {"w": graphs.random(8, 3, 3, 3) / 4, "full": F(255), "half": F(127.5)}
    return graphs.model(text, **weights), lambda seed: graphs.random(1, 3, 96, 96, seed=seed)


def top(ending, outputs, gain=1, order=1):
    text = f"""(float[16, 32] x) => ({outputs}) {{
        [fault] h = MatMul(x, w) \n b = Add(h, bias) \n s = Sigmoid(b)
        v, i = TopK<sorted = {order}>(s, k) \n {ending} }}"""
    weights = {
        "w": graphs.random(32, 200) * F(gain / 6),
        "bias": graphs.random(200, seed=1) * F(gain),
        "k": np.int64([5]),
        "labels": (np.arange(200) % 50 == 7).astype(F),
    }
    return graphs.model(text, **weights), lambda seed: graphs.random(16, 32, seed=seed)


def near(ending="y = Identity(d)"):
    """The squared distances to points that the inputs are nearly at."""
    points = graphs.random(4, 256) * 10
    text = f"""(float[4, 256] x) => (float[4, 1] y) {{
        xx = Mul(x, x) \n a = ReduceSum(xx, last) \n xp = Mul(x, points)
        [fault] b = ReduceSum(xp, last) \n twice = Add(b, b) \n c = Add(a, squares)
        d = Sub(c, twice) \n {ending} }}"""
    squares = (points * points).sum(1, keepdims=True)
    model = graphs.model(text, points=points, squares=squares, last=np.int64([1]), zero=F(0))
    return model, lambda seed: points + graphs.random(4, 256, seed=seed) * F(1e-4)


BOTH = "float[16, 5] v, int64[16, 5] i"
SENSITIVE = {
    "round": image("y = Round(p)"),
    "pixels": image("r = Floor(p) \n y = Cast<to = 2>(r)", "uint8"),
    "round, then more": image("r = Round(p) \n q = Sub(r, half) \n y = Tanh(q)"),
    "unsorted": top("", BOTH, order=0),
    "unsorted, gathered": top("y = Gather(bias, i)", "float[16, 5] y", order=0),
    "saturated": top("", BOTH, gain=10),
    "saturated, gathered": top("y = Gather(labels, i)", "float[16, 5] y", gain=10),
    "distance": near(),
    "root of a distance": near("m = Max(d, zero) \n y = Sqrt(m)"),
}


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mindspore-lite"])
@pytest.mark.parametrize("name", SENSITIVE)
def test_right_results_are_not_refused(name, backend):
    model, draw = SENSITIVE[name]
    with hal.load(model, backend) as session:
        for seed in range(3):
            session.run(draw(seed))
        assert session.report["verify"].reason.startswith("3 of the first 3")
        assert "switched off" not in session.report["verify"].reason


def planted_fault(name, fault, amount, **more):
    model, draw = SENSITIVE[name]
    options = {"node": "fault", "fault": fault, "amount": amount, **more}
    with hal.load(model, "planted", hal.Context(options={"planted": options})) as session:
        for seed in range(3):
            session.run(draw(seed))


@pytest.mark.parametrize("most_outputs", [100, 2], ids=["exposed", "hidden"])
@pytest.mark.parametrize("name", SENSITIVE)
def test_a_fault_in_front_of_them_is_still_found(planted, name, most_outputs):
    planted_fault(name, "scale", 3e-7, most_outputs=most_outputs)
    with pytest.raises(hal.MismatchError):
        planted_fault(
            name, "scale", -1.5 if "saturated" in name else -0.2, most_outputs=most_outputs
        )


def test_a_masked_logit_does_not_excuse_the_others(planted):
    text = "(float[1000] x) => (float[1000] y) { [fault] h = Neg(x) \n y = Add(h, mask) }"
    model = graphs.model(text, mask=masked(1) - LOGITS)
    context = hal.Context(options={"planted": {"node": "fault", "amount": 0.02}})
    with hal.load(model, "planted", context) as session, pytest.raises(hal.MismatchError):
        session.run(LOGITS)


def test_noise_leaves_an_attention_mask_exact(planted):
    text = """(float[8] x, float[8] keep) => (float[8] y) {
        [fault] h = Neg(x) \n drop = Sub(one, keep) \n mask = Mul(drop, lowest)
        s = Add(h, mask) \n y = Softmax(s) }"""
    model = graphs.model(text, one=F(1), lowest=np.finfo(F).min)
    context = hal.Context(options={"planted": {"node": "fault", "amount": 0.05}})
    with hal.load(model, "planted", context) as session, pytest.raises(hal.MismatchError):
        session.run({"x": LOGITS[:8], "keep": F([1] * 6 + [0] * 2)})


def test_a_threshold_inside_a_subgraph(planted):
    text = """(float[n] x, bool on) => (float[n] y) {
        [fault] h = Mul(x, full)
        y = If(on) <then_branch = a () => (float[n] r) { r = Round(h) },
                    else_branch = b () => (float[n] s) { s = Identity(h) }> }"""
    model, feeds = graphs.model(text, full=F(255)), {"x": graphs.random(100_000), "on": True}

    def run(amount):
        context = hal.Context(options={"planted": {"node": "fault", "amount": amount}})
        with hal.load(model, "planted", context) as session:
            return session.run(feeds)["y"]

    assert (run(2e-7) != run(0)).any()
    with pytest.raises(hal.MismatchError):
        run(0.01)
