import numpy as np
import pytest

import graphs
import hal
from hal import opening
from hal.difference import FP32_TOLERANCE, QUANTISED_TOLERANCE, disagreement


@pytest.fixture
def checks(monkeypatch):
    """The inputs that reach the reference."""
    seen, reference = [], opening._reference

    def counted(request, feeds):
        seen.append(feeds["x"].tolist())
        return reference(request, feeds)

    monkeypatch.setattr(opening, "_reference", counted)
    return seen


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
    with pytest.raises(hal.MismatchError):
        session.run([13, 2])


def test_three_inputs_are_checked_then_new_shapes_ever_more_rarely(load_fake, checks):
    session = load_fake()
    for first in range(1, 6):
        session.run([first, 0])
    assert checks == [[1, 0], [2, 0], [3, 0]]
    for size in [*range(3, 20), *range(3, 20)]:
        session.run(np.arange(size, dtype=np.float32))
    assert [len(x) for x in checks[3:]] == [3, 4, 6, 10, 18]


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


@pytest.mark.parametrize(
    ("actual", "expected", "agree"),
    [
        ([100.05, 0.05], [100.0, 0.0], True),
        ([100.2, 0.0], [100.0, 0.0], False),
        ([1e-7], [0.0], True),
        ([2e-4], [1e-4], False),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.nan], [1.0], False),
        ([1.0], [np.nan], False),
        ([-np.inf], [np.inf], False),
        ([np.inf, 2.0], [np.inf, 1.0], False),
        ([1.0, 1.0], [1.0], False),
        ([10_001], [10_000], False),
        ([1], [1.0], False),
        ([], [], True),
    ],
)
def test_what_counts_as_a_difference(actual, expected, agree):
    assert (disagreement(np.array(actual), np.array(expected), 1e-3) is None) == agree


def test_only_a_quantised_model_may_be_a_step_off():
    actual, expected = np.uint8([201, 7]), np.uint8([200, 7])
    assert disagreement(actual, expected, FP32_TOLERANCE) == "differs in 1 of 2 values"
    assert disagreement(actual, expected, QUANTISED_TOLERANCE) is None
    assert disagreement(actual[::-1], expected, QUANTISED_TOLERANCE)
