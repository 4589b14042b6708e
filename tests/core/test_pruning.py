import numpy as np
import pytest

import graphs
import hal
from production.serving import BACKENDS, load, on_each

W = graphs.random(8, 8)
# The lookup fails for a large index, which shows whether it was run.
TWO_HEADS = graphs.model(
    """(float[n, 8] x, int64[n] i) => (float[n, 8] near, float[n, 8] far) {
        near = MatMul(x, w) \n row = Gather(table, i) \n s = Add(near, row) \n far = MatMul(s, w)
    }""",
    w=W,
    table=graphs.random(4, 8),
)
X = graphs.random(1, 8)
GOOD, BAD = ({"x": X, "i": np.array([index])} for index in (1, 99))


@on_each("setup", [*BACKENDS, "streams"], always=["onnxruntime", "openvino", "streams"])
def test_nodes_that_no_selected_output_needs_are_skipped(setup):
    with load(TWO_HEADS, setup, max_batch=4) as session:
        results = [session.run(BAD, outputs=["near"]), *session.map([BAD] * 3, outputs="near")]
        results.append(session.submit(BAD, outputs=["near"]).result())
        for outputs in results:
            assert list(outputs) == ["near"]
            np.testing.assert_allclose(outputs["near"], X @ W, atol=1e-5)
        for selection in (None, ["far"], ["far", "near"]):
            assert list(session.run(GOOD, outputs=selection)) == (selection or ["near", "far"])
            with pytest.raises(hal.InputError):
                session.run(BAD, outputs=selection)
    with pytest.raises(hal.RunError, match="closed"):
        session.run(GOOD, outputs=["near"])


def test_no_copy_is_opened_where_little_would_be_skipped(monkeypatch):
    with hal.load(TWO_HEADS, context=hal.Context(verify=False)) as session:
        monkeypatch.setattr("hal.session.session.open_runner", None)
        assert list(session.run(GOOD, outputs=["far"])) == ["far"]


def test_what_a_subgraph_reads_is_kept():
    model = graphs.model(
        """(float[n, 8] x, bool go) => (float[n, 8] y, float[n, 8] z) {
            h = MatMul(x, w) \n z = MatMul(h, w)
            y = If<then_branch = t () => (float[n, 8] a) { a = Neg(h) },
                   else_branch = e () => (float[n, 8] b) { b = Identity(x) }>(go)
        }""",
        w=W,
    )
    with hal.load(model, context=hal.Context(profiling=True)) as session:
        y = session.run({"x": X, "go": True}, outputs=["y"])["y"]
        products = [node for node in session.profile().nodes if node.op_type == "MatMul"]
    np.testing.assert_allclose(y, -X @ W, atol=1e-5)
    assert len(products) == 1
