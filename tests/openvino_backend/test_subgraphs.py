"""What goes wrong inside an If, a Loop or a Scan is noticed as it is outside."""

import numpy as np
import pytest

import graphs
import hal


def in_if(body, kind):
    return f"""r = If(go) <then_branch = a () => ({kind} w) {{ v = Identity(x) {body} }},
        else_branch = b () => ({kind} same) {{ same = Identity(x) }}>"""


def in_loop(body, kind):
    return f"""r = Loop(steps, go, x) <body = a (int64 i, bool c, {kind} v) => (bool d, {kind} w)
        {{ d = Identity(c) {body} }}>"""


def in_scan(body, kind):
    return f"""each = Range(zero, steps, one) r, rows = Scan(x, each) <num_scan_inputs = 1,
        scan_output_directions = [1], body = a ({kind} v, int64 i) => ({kind} w, int64 row)
        {{ row = Identity(i) {body} }}>"""


def in_loop_in_if(body, kind):
    return f"""r = If(go) <then_branch = c () => ({kind} t) {{ t{in_loop(body, kind)[1:]} }},
        else_branch = b () => ({kind} same) {{ same = Identity(x) }}>"""


def load(around, body, dtype):
    kind = f"{dtype}[2]"
    text = f"""({kind} x, int64 steps, bool go) => ({kind} y)
        {{ {around(body, kind)} y = Identity(r) }}"""
    model = graphs.model(text, k=31, zero=0, one=1, table=[1, 0, 5], kept=[2])
    return hal.load(model, "openvino", hal.Context(verify=False, isolate=False))


@pytest.mark.parametrize("around", [in_if, in_loop, in_scan, in_loop_in_if])
@pytest.mark.parametrize(
    ("dtype", "body", "fine", "result", "bad", "problem"),
    [
        ("int64", "w = Mul(v, k)", [101, 7], [3131, 217], [2**27, 7], "doesn't fit"),
        ("int64", "w = Gather(table, v)", [2, -3], [5, 1], [2**30, 0], "index is out of range"),
        ("float", "l = Log(v) w = Softmax(l)", [1, 3], [0.25, 0.75], [1, -1], "Softmax"),
        ("float", "s = Sqrt(v) w, at = TopK(s, kept)", [1, 4], [2, 1], [1, -1], "NaN"),
    ],
)
def test_a_fault_inside_is_an_input_error(around, dtype, body, fine, result, bad, problem):
    with load(around, body, dtype) as session:
        with pytest.raises(hal.InputError, match=problem):
            session.run({"x": bad, "steps": 1, "go": True})
        y = session.run({"x": fine, "steps": 1, "go": True})["y"]
        np.testing.assert_allclose(y, result, 1e-6)
        if around is not in_scan:  # What doesn't run can't go wrong.
            assert session.run({"x": bad, "steps": 1, "go": False})["y"].tolist() == bad


def test_a_loop_is_right_for_as_long_as_its_integers_fit():
    with load(in_loop, "w = Mul(v, k)", "int64") as session:
        for steps in (4, 0, 9, -1, 6, 2):
            feeds = {"x": [101, 7], "steps": steps, "go": True}
            if steps > 4:
                with pytest.raises(hal.InputError, match="doesn't fit"):
                    session.run(feeds)
            else:
                factor = 31 ** max(steps, 0)
                assert session.run(feeds)["y"].tolist() == [101 * factor, 7 * factor]


def test_a_branch_does_not_mistake_its_own_value_for_an_input():
    with load(in_if, "m = Neg(v) w = Sub(m, v)", "int64") as session:
        assert session.run({"x": [1, 2], "steps": 1, "go": True})["y"].tolist() == [-2, -4]


def test_a_loop_of_no_trips_has_no_rows():
    text = """(float[2] x, int64 steps, bool go) => (float[2] y, float[n, 2] rows) {
        y, rows = Loop(steps, go, x) <body = a (int64 i, bool c, float[2] v) =>
        (bool d, float[2] w, float[2] row) { d = Identity(c) w = Add(v, v) row = Neg(v) }> }"""
    with hal.load(graphs.model(text), "openvino", hal.Context(verify=False)) as session:
        for steps, go, rows in ((0, True, 0), (3, True, 3), (0, True, 0), (3, False, 0)):
            made = session.run({"x": [1, 1], "steps": steps, "go": go})["rows"]
            assert made.tolist() == [[-(2**row)] * 2 for row in range(rows)]


def test_a_loop_that_an_overflow_would_keep_going_ends(run):
    text = """(int64 x) => (int64 y) { y = Loop(forever, go, x)
        <body = a (int64 i, bool c, int64 v) => (bool d, int64 w)
        { w = Mul(v, v) d = Less(w, enough) }> }"""
    weights = {"forever": 2**63 - 1, "go": True, "enough": 2**30}
    assert run(text, 200, **weights) == 200**4
    with pytest.raises(hal.InputError, match="doesn't fit"):
        run(text, 2**16, {"timeout": 20}, **weights)


def test_a_condition_may_have_any_rank():
    body = in_if("w = Neg(v)", "float[2]")
    text = f"(float[2] x, bool[1, 1] go) => (float[2] y) {{ {body} y = Identity(r) }}"
    with hal.load(graphs.model(text), "openvino") as session:
        for go, sign in [(True, -1), (False, 1)]:
            y = session.run({"x": np.float32([1, 2]), "go": np.array([[go]])})["y"]
            assert y.tolist() == [sign, 2 * sign]
