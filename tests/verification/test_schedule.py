"""Which runs are checked, what that costs them, and what is remembered."""

import gc
import os
import threading
import time

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.session import runner
from hal.session.verification.checker import Checker


@pytest.fixture
def checks(monkeypatch):
    """The inputs that reach the reference."""
    seen, check = [], Checker.check

    def counted(self, feeds, results):
        seen.append(feeds["x"].tolist())
        return check(self, feeds, results)

    monkeypatch.setattr(Checker, "check", counted)
    return seen


@pytest.fixture
def references(monkeypatch):
    """The plans that verification has opened."""
    opened, open_runner = [], runner.open_runner
    monkeypatch.setattr(
        runner, "open_runner", lambda plan: opened.append(plan) or open_runner(plan)
    )
    return opened


def background():
    return [thread for thread in threading.enumerate() if thread.name == "hal-verify"]


def settle():
    for thread in background():
        thread.join()


def past_the_first_three(session):
    for first in range(1, 4):
        session.run([first, 0])
    return session


def test_a_miscomputed_model_raises_and_keeps_raising(load_fake):
    session = load_fake("miscompute")
    session.run([1, 2])
    with pytest.raises(hal.MismatchError, match=r"fake miscomputes .*'y' differs by"):
        session.run([13, 2])
    for later in (session, load_fake("miscompute")):
        with pytest.raises(hal.MismatchError):
            later.run([1, 2])
    assert load_fake("miscompute", verify=False).run([13])["y"] == 28


def test_warm_ups_and_repeats_do_not_use_up_the_checks(load_fake):
    session = load_fake("miscompute")
    for constant in range(10):
        session.run([constant, constant])
        session.run([1, 2])
        session.run(np.float32([np.nan, np.inf] * (constant + 1)))
    with pytest.raises(hal.MismatchError):
        session.run([13, 2])


def test_three_inputs_are_checked_then_new_shapes_ever_more_rarely(load_fake, checks):
    session = load_fake()
    for first in range(1, 6):
        session.run([first, 0])
    assert checks == [[1, 0], [2, 0], [3, 0]]
    for size in [*range(3, 20), *range(3, 20)]:
        session.run(np.arange(size, dtype=np.float32))
    settle()
    assert [len(x) for x in checks[3:]] == [3, 4, 6, 10, 18]
    assert "and 5 of later shapes" in session.report["verify"].reason


def test_the_first_three_checks_share_one_reference(load_fake, references):
    past_the_first_three(load_fake())
    assert len(references) == 1


def test_no_request_waits_for_a_later_check_and_a_failure_raises_afterwards(load_fake, monkeypatch):
    session, go, check = (
        past_the_first_three(load_fake("miscompute")),
        threading.Event(),
        Checker.check,
    )
    monkeypatch.setattr(Checker, "check", lambda *all: go.wait(60) and check(*all))
    x = np.float32([13, 1, 2])
    y = session.run(x)["y"]
    x[:], y[:] = 1, 2  # Both are the caller's, who may make a right pair of them.
    for size in range(2, 10):
        assert session.run(np.arange(size, dtype=np.float32))["y"][-1] == 2 * (size - 1)
    go.set()
    settle()
    for later in (session, load_fake("miscompute")):
        with pytest.raises(hal.MismatchError):
            later.run([1, 0])


@pytest.fixture
def slow_later_checks(load_fake, monkeypatch):
    session, check = past_the_first_three(load_fake("miscompute")), Checker.check
    monkeypatch.setattr(Checker, "check", lambda *all: time.sleep(1.5) or check(*all))
    session.run([13, 1, 2])
    return session


def test_closing_finishes_a_later_check_and_tells_of_its_failure(slow_later_checks, load_fake):
    with pytest.warns(hal.BackendWarning, match="an earlier result .* was wrong"):
        slow_later_checks.close()
    with pytest.raises(hal.MismatchError):
        load_fake("miscompute").run([1, 0])


def test_a_check_that_ctrl_c_cuts_short_is_left_to_the_next_session(slow_later_checks, load_fake):
    with pytest.raises(KeyboardInterrupt), slow_later_checks:
        raise KeyboardInterrupt
    assert not background()
    (session := load_fake("miscompute")).run([13, 1, 2])
    settle()
    with pytest.raises(hal.MismatchError):
        session.run([1, 0])


def test_a_dropped_session_leaves_no_reference_behind(monkeypatch):
    monkeypatch.setattr("hal.session.verification.verifier._SMALL", 0)

    def threads_after_a_session():
        hal.load(graphs.mlp(), context=hal.Context(threads=3)).run(graphs.random(1, 8))
        gc.collect()
        return len(os.listdir("/proc/self/task"))

    assert threads_after_a_session() >= threads_after_a_session()


@pytest.mark.parametrize("change", [os.remove, lambda path: onnx.save(graphs.mlp(seed=5), path)])
def test_a_file_that_goes_after_loading_is_still_verified(tmp_path, change):
    onnx.save(graphs.mlp(), path := tmp_path / "model.onnx")
    context = hal.Context(cache_dir=tmp_path / "cache")
    with hal.load(path, context=context) as session:
        change(path)
        for seed in range(5):
            x = graphs.random(2, 8, seed=seed)
            np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)
        assert session.report["verify"].reason.startswith("3 of")


def test_a_reference_that_runs_out_of_memory_blames_nobody(load_fake, monkeypatch):
    def starved(*arguments):
        raise hal.RunError("onnxruntime: Failed to allocate memory")

    with monkeypatch.context() as patch:
        patch.setattr(Checker, "check", starved)
        session = load_fake("miscompute")
        assert session.run([1, 2])["y"].tolist() == [2, 4]
        assert "Failed to allocate" in session.report["verify"].reason
    with pytest.raises(hal.MismatchError):
        session.run([13, 2])


def test_progress_is_cached_so_the_cost_is_paid_once(load_fake, checks):
    for first in range(1, 6):
        session = load_fake()
        session.run([first, 0])
    assert len(checks) == 3
    assert session.report["verify"].reason.startswith("3 of the first 3")


def test_without_a_reference_the_report_says_so_and_warns_only_if_asked(fake):
    random = graphs.model("(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }")
    with hal.load(random, "fake") as session:
        assert session.report["verify"].status == "unsupported"
        assert "random" in session.report["verify"].reason
    with pytest.warns(hal.OptionWarning, match="verify"):
        hal.load(random, "fake", hal.Context(verify=True)).close()

    unknown = graphs.model("(float[n] x) => (float[n] y) { y = NoSuchOperator(x) }")
    with hal.load(unknown, "fake") as session:
        assert session.run([1])["y"] == 2
        assert "the reference refuses" in session.report["verify"].reason
    with (
        hal.load(unknown, "fake", hal.Context(verify=True, strict=True)) as session,
        pytest.raises(hal.UnsupportedError, match="verify"),
    ):
        session.run([1])
