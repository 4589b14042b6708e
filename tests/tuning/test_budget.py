import numpy as np
import pytest

import hal
from hal.tuning.budget import SURE, Budget, Judge, check_applies


def judged(pairs, metric=None, **limits):
    judge = Judge(Budget(**limits), metric)
    for position, (actual, expected) in enumerate(pairs):
        judge.add(position, {"y": np.float32(actual)}, {"y": np.float32(expected)})
    return judge


SAME, FLIPPED = ([1.1, 0], [1, 0]), ([0, 1], [1, 0])


@pytest.mark.parametrize(
    ("hits", "misses", "chance"),
    # The upper tail of Beta(hits + 1, misses + 1) from 0.95.
    [(31, 0, 0.8063), (95, 5, 0.3930), (195, 5, 0.9395)],
)
def test_agreement_is_as_sure_as_the_samples_make_it(hits, misses, chance):
    judge = judged([SAME] * hits + [FLIPPED] * misses, min_agreement=0.95)
    assert judge.chance == pytest.approx(chance, abs=1e-3)
    assert f"on {hits + misses} samples" in judge.summary()


def test_the_fewest_samples_are_just_enough():
    fewest = Budget(min_agreement=0.99).fewest_samples
    assert judged([SAME] * fewest, min_agreement=0.99).chance >= SURE
    assert judged([SAME] * (fewest - 1), min_agreement=0.99).chance < SURE


@pytest.mark.parametrize(
    ("limits", "passes"),
    [
        ({}, False),
        ({"min_cosine": 0.99}, True),  # It is 1 / sqrt(1.01), or 0.995.
        ({"min_cosine": 0.999}, False),
        ({"max_error": 0.11}, True),
        ({"max_error": 0.09}, False),
        ({"min_cosine": 0.99, "max_error": 0.09}, False),
    ],
)
def test_every_limit_must_hold(limits, passes):
    assert (judged([([1, 0.1], [1, 0])] * 10, **limits).chance >= SURE) == passes


def test_a_metric_gets_each_samples_position():
    def metric(position, outputs):
        return outputs["y"].argmax() == position % 2

    right = [([1, 0], [1, 0]), ([0, 1], [0, 1])] * 10
    assert judged(right, metric, max_drop=0.0).chance == 1
    assert judged([FLIPPED, SAME] * 10, metric, max_drop=0.1).hopeless


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_new_nan_or_infinity_disqualifies(value):
    assert judged([SAME] * 99 + [([value, 0], [1, 0])], min_agreement=0.5).chance == 0
    assert judged([([value, 1], [value, 1])] * 10, max_error=0.1).chance >= SURE


def test_a_limit_that_could_never_fail_is_refused():
    with pytest.raises(hal.ContextError, match="min_agreement can judge none"):
        check_applies(Budget(min_agreement=0.9), {"score": np.ones((1, 1), "f")})


def test_an_output_that_the_budget_cannot_judge_must_stay_close():
    judge = Judge(Budget(min_agreement=0.9), None)
    scores = np.float32([1, 0])
    judge.add(0, {"y": scores, "size": np.float32([2])}, {"y": scores, "size": np.float32([1])})
    assert "'size', which the budget can't judge" in judge.fault
