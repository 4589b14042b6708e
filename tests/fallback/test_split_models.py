"""Models split between a real backend and ONNX Runtime."""

import pickle
import subprocess
import sys
import threading
import warnings

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.plugin.preparation import Preparation

ORT = "onnxruntime"
BOTH = pytest.mark.parametrize("backend", ["armnn", "mindspore-lite"])
ODD_MIDDLE = """(float[{n}, 3, 3] x) => (float[{n}] y) {{
    [before] a = MatMul(x, w)  [odd] d = Det(a)  [after] y = Add(d, d) }}"""


def odd_middle(n=2):
    return graphs.model(ODD_MIDDLE.format(n=n), w=graphs.random(3, 3, seed=1))


def odd_middle_result(x):
    return 2 * np.linalg.det(x @ graphs.random(3, 3, seed=1))


def load(model, backend, **fields):
    return hal.load(model, backend, hal.Context(**{"fallback": ORT, "verify": False} | fields))


def assert_matches_reference(session, model, feeds):
    with hal.load(model) as reference:
        expected = reference.run(feeds)
    actual = session.run(feeds)
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert np.asarray(actual[name]).dtype == np.asarray(wanted).dtype
        np.testing.assert_allclose(actual[name], wanted, rtol=2e-4, atol=2e-5, strict=True)
    return actual


def fallen(session):
    return [place.op_type for place in session.placement if place.backend == ORT]


@pytest.mark.parametrize("backend", ["armnn", "mindspore-lite", "openvino"])
def test_free_shapes_and_one_worker(backend, workers):
    model = odd_middle("n")
    with load(model, backend, force_unsupported=["odd"], verify=True) as session:
        assert [place.backend for place in session.placement] == [backend, ORT, backend]
        for size in (2, 5, 2):
            assert_matches_reference(session, model, graphs.random(size, 3, 3, seed=size))
        assert "3 pieces" in session.report["fallback"].reason
        assert len(workers()) == 1
    assert workers() == []


@BOTH
def test_placement_says_why_and_the_error_names_the_option(backend):
    with load(odd_middle(), backend) as session:
        assert [(p.name, p.backend, bool(p.reason)) for p in session.placement] == [
            ("before", backend, False),
            ("odd", ORT, True),
            ("after", backend, False),
        ]
    two = graphs.model("(float[3, 3] x) => (int64[r, c] y) { d = Det(x)  y = NonZero(d) }")
    with pytest.raises(hal.UnsupportedError, match=r"(?s)Det.*NonZero.*fallback"):
        hal.load(two, backend)


@BOTH
def test_a_detector_that_ends_in_non_max_suppression(backend):
    model = graphs.model(
        """(float[1, 3, 32, 32] image) => (int64[k, 3] kept, float[k, 4] found) {
            c = Conv <strides = [4, 4]> (image, stem)  features = Relu(c)
            offsets = Conv(features, box_head)  logits = Conv(features, class_head)
            flat = Reshape(offsets, four)  moved = Transpose <perm = [0, 2, 1]> (flat)
            boxes = Add(moved, anchors)
            by_class = Reshape(logits, two)  scores = Sigmoid(by_class)
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
            rows = Gather <axis = 1> (kept, last)  all = Squeeze(boxes, first)
            found = Gather(all, rows) }""",
        stem=graphs.random(8, 3, 4, 4) / 7,
        box_head=graphs.random(4, 8, 1, 1, seed=1) / 9,
        class_head=graphs.random(2, 8, 1, 1, seed=2),
        anchors=np.float32([[[y, x, y + 3, x + 3] for y in range(8) for x in range(8)]]),
        **{"four": [1, 4, 64], "two": [1, 2, 64], "most": [20], "last": 2, "first": [0]},
        **{"overlap": np.float32([0.3]), "least": np.float32([0.9])},
    )
    with load(model, backend) as session:
        images = [graphs.random(1, 3, 32, 32, seed=seed) * (seed % 3) for seed in range(1, 4)]
        counts = [len(assert_matches_reference(session, model, x)["kept"]) for x in images]
        assert "NonMaxSuppression" in fallen(session)
        assert not {"Conv", "Sigmoid"} & set(fallen(session))
    assert len(set(counts)) == 3
    assert 0 in counts


def test_shape_arithmetic_folds_and_control_flow_stays_whole():
    model = graphs.model(
        """(float[n, 4] x, bool flag) => (float[m] y) {
            r = Relu(x)  s = Shape(r)  size = ReduceProd(s)  flat = Reshape(r, size)
            chosen = If(flag) <
                then_branch = yes () => (float[m] a) { a = Neg(flat) },
                else_branch = no () => (float[m] b) { b = Add(flat, bias) }>
            y = Abs(chosen) }""",
        bias=np.float32([3]),
    )
    with load(model, "armnn") as session:
        for flag in (True, False):
            feeds = {"x": graphs.random(3, 4), "flag": np.array(flag)}
            assert_matches_reference(session, model, feeds)
        reasons = {place.op_type: place.reason for place in session.placement}
        assert "folded" in reasons["Shape"]
        assert "If" in fallen(session)
        assert not {"Relu", "Shape", "ReduceProd", "Reshape"} & set(fallen(session))


@pytest.mark.parametrize("declared", [True, False])
def test_an_operator_from_another_domain(declared):
    model = graphs.model(
        "(float[2, 4] x) => (float[2, 4] y) { a = Neg(x)  b = com.microsoft.Gelu(a)  y = Abs(b) }"
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    if declared:
        model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [2, 4]))
    with load(model, "armnn") as session:
        assert_matches_reference(session, model, graphs.random(2, 4))
        assert fallen(session) == (["Gelu"] if declared else ["Gelu", "Abs"])


def test_a_declared_shape_that_predates_a_free_batch_is_not_believed():
    model = graphs.model(
        """(float[n, 4] x) => (int64[2] y, float[n, 4] z) {
            z = Neg(x)  b = com.microsoft.Gelu(z)  y = Shape(b) }"""
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [1, 4]))
    with load(model, "armnn") as session:
        assert session.run(graphs.random(3, 4))["y"].tolist() == [3, 4]


def test_outputs_that_are_inputs_weights_sequences_or_used_again():
    model = graphs.model(
        """(float[3, 3] x) => (float[3, 3] x, float[3, 3] a, float[2] w, seq(float[]) s, float y) {
            a = Relu(x)  s = SequenceConstruct(a, x)  d = Det(a)  y = Neg(d) }""",
        w=np.float32([1, 2]),
    )
    x = graphs.random(3, 3)
    with load(model, "armnn") as session:
        assert not np.shares_memory(assert_matches_reference(session, model, x)["x"], x)
        assert "Relu" not in fallen(session)


def test_values_that_the_backend_declines_go_to_the_fallback_and_bad_ones_raise():
    model = graphs.model(
        "(int64[2] x, int64[1] i) => (int64[1] y) { r = Neg(x)  y = Gather(r, i) }"
    )
    with load(model, "armnn") as session:
        assert session.run({"x": [2**40, 1], "i": [0]})["y"] == [-(2**40)]
        assert {(p.backend, "declined" in p.reason) for p in session.placement} == {(ORT, True)}
        with pytest.raises(hal.InputError):
            session.run({"x": [1, 2], "i": [2]})
        assert session.run({"x": [1, 2], "i": [1]})["y"] == [-2]
        assert fallen(session) == []


def test_it_warns_when_nothing_lands_on_the_backend():
    model = graphs.model("(float[3, 3] x) => (float y) { y = Det(x) }")
    with pytest.warns(hal.BackendWarning, match="nothing of .* runs on mindspore-lite"):
        session = load(model, "mindspore-lite")
    with session:
        assert_matches_reference(session, model, graphs.random(3, 3))


@pytest.mark.parametrize("listed", [[1], ["1"], "Relu", ["second"], "second, Det"])
def test_nodes_are_forced_by_index_name_or_operator(listed):
    model = graphs.model("(float[2] x) => (float[2] y) { a = Neg(x) [second] y = Relu(a) }")
    with load(model, "armnn", force_unsupported=listed) as session:
        assert session.run([-1, 2])["y"].tolist() == [1, 0]
        assert fallen(session) == ["Relu"]
        assert "force_unsupported" in session.placement[1].reason


@pytest.mark.parametrize(
    ("listed", "message"), [([3], "only 3 nodes"), ([-1], "only 3 nodes"), (["odds"], "'odd'")]
)
def test_forcing_a_node_that_is_not_there(listed, message):
    with pytest.raises(hal.ContextError, match=message):
        load(odd_middle(), ORT, force_unsupported=listed)


def test_the_reference_can_fall_back_too():
    with load(odd_middle(), ORT, fallback="armnn", force_unsupported=["after"]) as session:
        assert_matches_reference(session, odd_middle(), graphs.random(2, 3, 3))
        assert [place.backend for place in session.placement] == [ORT, ORT, "armnn"]


def test_a_plugin_that_refuses_only_once_it_sees_the_model(fake, tmp_path, monkeypatch):
    def refuse_neg(job):
        asked.append(job.model.description.operators)
        refusals = [hal.errors.Refusal(*n, "no") for n in job.model.description.nodes if "Neg" in n]
        if refusals:
            raise hal.UnsupportedError("no", refusals)
        (job.folder / "factor").write_text("2")

    asked, path = [], tmp_path / "model.onnx"
    (prepare,) = hal.config.registry.plugin("fake").hook.hal_prepare.get_hookimpls()
    monkeypatch.setattr(prepare, "function", refuse_neg)
    onnx.save(graphs.model("(float[2] x) => (float[2] y) { a = Add(x, x)  y = Neg(a) }"), path)
    for _ in range(2):
        with load(path, "fake", cache_dir=tmp_path / "cache") as session:
            assert session.run([1, 2])["y"].tolist() == [-2, -4]
            assert fallen(session) == ["Neg"]
    assert asked == [["Add", "Neg"], ["Add"]]


def test_external_data_pickling_streams_and_a_warm_load(tmp_path):
    path, x = tmp_path / "模型.onnx", graphs.random(2, 3, 3)
    onnx.save(odd_middle(), path, save_as_external_data=True, size_threshold=0)
    with load(path, "armnn", streams=2) as session, pickle.loads(pickle.dumps(session)) as copy:
        expected = assert_matches_reference(copy, path, x)["y"]
        assert all((result["y"] == expected).all() for result in session.map([x] * 4))
    script = f"""import hal, sys
hal.load({str(path)!r}, "armnn", hal.Context(fallback="onnxruntime")).close()
assert "onnx" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_fallbacks_own_options_are_reported_and_one_context_serves_it_too():
    context = hal.Context(fallback="OnnxRuntime", options={ORT: {"fuse_norms": False}}, strict=True)
    for backend in ("mindspore-lite", ORT):
        with warnings.catch_warnings(action="error"):
            session = hal.load(odd_middle(), backend, context)
        with session:
            assert session.report["onnxruntime.fuse_norms"].status == "applied"


def test_a_timeout_covers_all_the_pieces(load_fake, tmp_path, fake):
    model = graphs.model(
        "(float[1] x) => (float[1] y) { a = Add(x, x)  b = Div(a, two)  y = Add(b, b) }",
        two=np.float32(2),
    )
    slow = {"fake": {"fault": "slow"}}  # Each of its two pieces takes 2 s.
    with load(model, "fake", force_unsupported=["Div"], options=slow, timeout=3.5) as session:
        with pytest.raises(hal.RunTimeoutError):
            session.run([13])
        assert session.run([1])["y"] == [2]


def backends(session):
    return {place.backend for place in session.placement}


def test_one_split_serves_all_shapes_though_fixed_ones_would_allow_more(tmp_path):
    model = graphs.model(
        """(float[n, 4] x) => (float[m, 4] y) {
            a = MatMul(x, w)  padded = Pad <mode = "reflect"> (a, pads)  y = Relu(padded) }""",
        w=graphs.random(4, 4),
        pads=[2, 0, 2, 0],
    )
    with load(model, "mindspore-lite", cache_dir=tmp_path) as session:
        prepared = sorted(tmp_path.iterdir())
        for size in (3, 9, 5):
            assert_matches_reference(session, model, graphs.random(size, 4))
            assert fallen(session) == ["Pad"]
    assert sorted(tmp_path.iterdir()) == prepared


def test_a_size_that_crosses_into_a_piece_does_not_make_it_need_fixed_shapes():
    model = graphs.model(
        """(float[n, 3, 3] x) => (float[n, 3, 3] y) {
            s = Shape(x)  a = Relu(x)  d = Det(a)  u = Unsqueeze(d, axes)
            e = Expand(u, s)  y = MatMul(e, a) }""",
        axes=[1, 2],
    )
    with load(model, "mindspore-lite") as session:
        for size in (2, 5):
            assert_matches_reference(session, model, graphs.random(size, 3, 3))
            assert {"Det", "Expand"} <= set(fallen(session)) <= {"Det", "Unsqueeze", "Expand"}


@pytest.fixture
def gate(monkeypatch):
    """Preparing a network waits while this is cleared, and raises its `error` if it has one."""
    event, run = threading.Event(), Preparation.run
    event.set()
    event.error = None

    def gated(job):
        assert event.wait(60)
        if event.error:
            raise event.error
        return run(job)

    monkeypatch.setattr(Preparation, "run", gated)
    return event


def wait_for_preparations():
    for thread in threading.enumerate():
        if thread.name == "hal-prepare":
            thread.join()


STATIC = {"options": {"openvino": {"static_shapes": True}}, "force_unsupported": ["odd"]}


def test_the_fallback_answers_until_a_shape_has_its_network(gate):
    model = odd_middle("n")

    def run(size):
        x = graphs.random(size, 3, 3)
        np.testing.assert_allclose(session.run(x)["y"], odd_middle_result(x), 1e-3, 1e-4)
        return backends(session)

    with load(model, "openvino", **STATIC) as session:
        assert run(2) == {"openvino", ORT}
        gate.clear()
        assert run(5) == {ORT}
        assert "wasn't ready" in session.placement[0].reason
        assert run(2) == {"openvino", ORT}
        assert run(5) == run(5) == run(2) == {ORT}
        gate.set()
        wait_for_preparations()
        assert run(5) == run(2) == {"openvino", ORT}


def test_a_fault_in_the_background_is_reported_and_not_remembered(gate):
    x = graphs.random(5, 3, 3)
    with load(odd_middle("n"), "openvino", **STATIC) as session:
        session.run(x[:2])
        gate.error = hal.BackendUnavailableError("the device is gone")
        session.run(x), session.run(x), wait_for_preparations()
        with pytest.raises(hal.RunError, match="gone"):
            session.run(x)
        gate.error = None
        session.run(x), session.run(x), wait_for_preparations()
        np.testing.assert_allclose(session.run(x)["y"], odd_middle_result(x), 1e-3, 1e-4)
        assert backends(session) == {"openvino", ORT}


def test_python_does_not_exit_in_the_middle_of_a_preparation(tmp_path):
    """It would abort, if that thread came back from the runtime."""
    onnx.save(odd_middle("n"), path := tmp_path / "model.onnx")
    script = f"""if True:
        import atexit, threading, numpy, hal
        context = hal.Context(fallback={ORT!r}, verify=False, cache=False, **{STATIC})
        session = hal.load({str(path)!r}, "openvino", context)
        atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
        for size in (2, 5, 5):
            session.run(numpy.ones((size, 3, 3), "f"))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"MainThread" in done.stdout
    assert b"hal-prepare" not in done.stdout


def test_reference_kernels_run_every_shape_themselves():
    with load(odd_middle("n"), "armnn") as session:
        for size in (2, 5):
            session.run(graphs.random(size, 3, 3))
            assert fallen(session) == ["Det"]


def test_the_fallback_answers_a_shape_that_openvino_would_compile_much_for():
    steps = "\n".join(f"v{at + 1} = Sin(v{at})" for at in range(120))
    model = graphs.model(f"(float[n] v0) => (float[n] y) {{ {steps}  y = Neg(v120) }}")
    with load(model, "openvino", force_unsupported=["Neg"]) as session:
        for size, used in [(2, {"openvino", ORT}), (5, {ORT}), (5, {"openvino", ORT})]:
            assert_matches_reference(session, model, graphs.random(size))
            assert backends(session) == used
