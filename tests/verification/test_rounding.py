"""A difference that rounding explains is no mismatch, and any other is one."""

import numpy as np
import pytest

import graphs
import hal
from hal.session.verification.tolerance import FP32, QUANTISED, excess
from hal_conformance.groups.rounding import SENSITIVE

F = np.float32
LOGITS = graphs.random(1000) * 3


def masked(count, mask=-1e4):
    return np.where(np.arange(1000) < count, LOGITS + F(mask), LOGITS)


def beyond(actual, expected, precision=FP32):
    return excess({"y": np.asarray(actual)}, {"y": np.asarray(expected)}, precision)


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


@pytest.mark.parametrize("backend", ["openvino", "mindspore-lite"])
@pytest.mark.parametrize("name", SENSITIVE)
def test_right_results_are_not_refused(name, backend):
    model, draw = SENSITIVE[name]()
    with hal.load(model, backend) as session:
        for seed in range(3):
            session.run(draw(seed))
        assert session.report["verify"].reason.startswith("3 of the first 3")


def planted_fault(name, amount, **more):
    model, draw = SENSITIVE[name]()
    options = {"node": "source", "amount": amount, **more}
    with hal.load(model, "planted", hal.Context(options={"planted": options})) as session:
        for seed in range(3):
            session.run(draw(seed))


@pytest.mark.parametrize("name", SENSITIVE)
def test_a_fault_in_front_of_them_is_still_found(planted, name):
    planted_fault(name, 3e-7)
    with pytest.raises(hal.MismatchError):
        planted_fault(name, -1.5 if "saturated" in name else -0.2)


@pytest.mark.parametrize("name", ["rounded_inside", "pixels", "unsorted_top_k_inside"])
def test_also_on_a_backend_that_shows_none_of_its_decisions(planted, name):
    planted_fault(name, 3e-7, most_outputs=1)
    with pytest.raises(hal.MismatchError):
        planted_fault(name, -0.2, most_outputs=1)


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


@pytest.mark.parametrize(
    ("node", "dtype", "wrong"),
    [
        ("ArgMax<keepdims = 1>(x)", "int64[1]", np.int64([2])),
        ("Round(x)", "float[3]", F([1, 2, 2])),
        ("Greater(x, top)", "bool[3]", np.array([False, True, True])),
    ],
)
def test_a_decision_on_exact_values_has_no_leeway(planted, monkeypatch, node, dtype, wrong):
    model = graphs.model(f"(float[3] x) => ({dtype} y) {{ y = {node} }}", top=F(1.5))
    with hal.load(model, "planted") as session:
        monkeypatch.setattr("hal_driver_planted.Network.run", lambda *_: [wrong])
        with pytest.raises(hal.MismatchError):
            session.run(F([0.5, 1.5, 1.5]))


@pytest.mark.parametrize(
    "body",
    [
        "s = Softmax(x) \n y = Log(s)",
        """y = If(on) <then_branch = a () => (float[4, 9] v) { v, i = TopK<sorted = 0>(x, k) },
                       else_branch = b () => (float[4, 9] w) { w, j = TopK(x, k) }>""",
    ],
    ids=["underflow", "open order in a branch"],
)
def test_more_that_openvino_gets_right_in_another_way(body):
    model = graphs.model(f"(float[4, 50] x, bool on) => (float[4, ?] y) {{ {body} }}", k=[9])
    with hal.load(model, "openvino") as session:
        session.run({"x": graphs.random(4, 50) * 40, "on": True})
        assert session.report["verify"].reason.startswith("1 of")


@pytest.mark.parametrize("wrong", [np.nan, 1e9])
def test_many_ties_excuse_no_wild_value(planted, monkeypatch, wrong):
    model, draw = SENSITIVE["saturated_hardmax"]()
    with hal.load(model, "planted", hal.Context(verify=False)) as session:
        y = session.run(draw(0))["y"]
    y[0, 0] = wrong
    monkeypatch.setattr("hal_driver_planted.Network.run", lambda *_: [y])
    with hal.load(model, "planted") as session, pytest.raises(hal.MismatchError):
        session.run(draw(0))
