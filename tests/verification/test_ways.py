"""When verification applies, with which tolerance, and what it remembers."""

import numpy as np
import pytest

import graphs
import hal

MODEL = graphs.model("(float[4] x) => (float[4] y) { [a] h = Neg(x) \n [b] y = Abs(h) }")
X = graphs.random(4)


def run(backend="planted", **fields):
    with hal.load(MODEL, backend, hal.Context(**fields)) as session:
        session.run(X)
    return session.report["verify"].reason


def slightly_off(**more):
    return {"options": {"planted": {"node": "a", "amount": 0.01, **more}}}


@pytest.mark.parametrize(
    "fields", [{"devices": "gpu", "gpu_fp16": True}, {"devices": "npu"}, {"cpu_fp16": True}]
)
def test_fp16_in_effect_gets_the_fp16_tolerance(planted, fields):
    assert "within 0.02" in run(**fields, **slightly_off())


def test_fp16_that_takes_no_effect_does_not(planted):
    with pytest.warns(hal.OptionWarning, match="gpu_fp16"), pytest.raises(hal.MismatchError):
        run(gpu_fp16=True, **slightly_off())


def test_the_reference_is_verified_once_nodes_leave_it(planted):
    unoptimised = {"onnxruntime": {"graph_optimization_level": "disable"}}
    assert run("onnxruntime", options=unoptimised) == "this is the reference itself"
    assert run("onnxruntime").startswith("1 of")
    with pytest.raises(hal.MismatchError, match="--fallback planted --force-unsupported a"):
        run("onnxruntime", fallback="planted", force_unsupported="a", **slightly_off())


@pytest.mark.filterwarnings("ignore::hal.BackendWarning")
def test_another_provider_on_the_cpu_is_verified():
    assert run("onnxruntime", options={"onnxruntime": {"provider": "azure"}}).startswith("1 of")


def test_progress_is_kept_apart_for_each_way_of_running(load_fake):
    def checked(**fields):
        session = load_fake(**fields)
        before = int(session.report["verify"].reason[0])
        session.run([1, 2])
        return before

    ways = [{}, {"devices": "npu"}, {"fallback": "onnxruntime"}, {"fallback": "openvino"}]
    assert [checked(**way) for way in ways * 2] == [0] * 4 + [1] * 4


def test_a_mismatch_is_not_held_against_a_split_that_avoids_the_node(planted, tmp_path):
    fields = {"cache_dir": tmp_path, "fallback": "onnxruntime", **slightly_off()}
    with pytest.raises(hal.MismatchError):
        run(force_unsupported="b", **fields)
    assert run(force_unsupported="a", **fields).startswith("1 of")


def test_a_remembered_mismatch_saves_failing_inputs_once_dump_dir_is_set(load_fake, tmp_path):
    with pytest.raises(hal.MismatchError, match=r"INPUTS\.npz"):
        load_fake("miscompute").run([13, 2])
    session = load_fake("miscompute", dump_dir=tmp_path / "dumps")
    for x, shown in (([1, 2], "INPUTS.npz"), ([13, 5], "mismatch-"), ([13, 6], "mismatch-")):
        with pytest.raises(hal.MismatchError, match=shown):
            session.run(x)
    (saved,) = (tmp_path / "dumps").glob("mismatch-*.npz")
    assert np.load(saved)["x"].tolist() == [13, 5]
