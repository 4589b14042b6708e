import numpy as np
import pytest

import graphs
import hal
from hal.tuning.budget import SURE, Budget, Judge, find_state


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


def test_a_few_unchanged_answers_do_not_show_that_accuracy_holds():
    def metric(_, outputs):
        return outputs["y"].argmax() == 0

    few, many = (judged([SAME] * count, metric, max_drop=0.01) for count in (20, 120))
    assert few.chance < SURE <= many.chance
    assert (few.missed, few.samples_needed()) == (False, 120)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_new_nan_or_infinity_disqualifies(value):
    assert judged([SAME] * 99 + [([value, 0], [1, 0])], min_agreement=0.5).chance == 0
    assert judged([([value, 1], [value, 1])] * 10, max_error=0.1).chance >= SURE


def test_a_limit_that_could_never_fail_is_refused():
    with pytest.raises(hal.ContextError, match="min_agreement can judge none"):
        Judge(Budget(min_agreement=0.9), None).check_applies({"score": np.ones((1, 1), "f")})


def test_an_output_that_the_budget_cannot_judge_must_stay_close():
    judge = Judge(Budget(min_agreement=0.9), None)
    scores = np.float32([1, 0])
    judge.add(0, {"y": scores, "size": np.float32([2])}, {"y": scores, "size": np.float32([1])})
    assert "'size', which the budget can't judge" in judge.fault


def test_agreement_counts_samples_and_position_agreement_counts_positions():
    expected = np.tile([1.0, 0], (1, 10, 1))
    one_off = expected.copy()
    one_off[0, 3] = 0, 1
    pairs = [(one_off, expected), (expected, expected)] * 20
    assert judged(pairs, min_agreement=0.9).summary().startswith("agreement 0.5 on 40")
    by_position = judged(pairs, min_position_agreement=0.9)
    assert by_position.summary().startswith("position agreement 0.95 (worst 0.9) on 40")
    assert by_position.chance >= SURE


def test_each_independent_row_is_a_sample_so_that_a_large_one_hides_no_other():
    expected = {"y": np.float32([[1000, 0], [1, 0], [1, 0]])}
    actual = {"y": np.float32([[1000, 0], [0, 1], [0, 1]])}
    judge = Judge(Budget(min_cosine=0.99), None)
    judge.add(0, actual, expected, rows=[0, 1])
    assert judge.summary().startswith("cosine 0.5 (worst 0) on 2 samples")


@pytest.mark.parametrize("past", [True, False])
def test_agreement_leaves_out_a_decoders_cache_unless_it_is_ruined(past):
    logits, cache = graphs.random(1, 1, 50), graphs.random(1, 2, 8, 16)
    inputs = {"ids": np.ones((1, 1), int)} | ({"k": cache[:, :, 1:]} if past else {})
    expected = {"logits": logits, "k": cache, "v": cache}
    state = find_state(inputs, expected)
    assert state == {"k", "v"}
    for noise, passes in ((0.2, True), (2, False)):
        judge = Judge(Budget(min_agreement=0.9), None, state=state)
        rough = cache + noise * graphs.random(*cache.shape, seed=1)
        for _ in range(20):
            judge.add(0, expected | {"k": rough}, expected)
        assert (judge.chance >= SURE) == passes


def test_scores_are_not_taken_for_state_because_an_input_has_their_shape():
    inputs = {"ids": np.ones((1, 8), int), "mask": np.ones((1, 8), np.float32)}
    assert not find_state(inputs, {"scores": graphs.random(1, 8), "pooled": graphs.random(1, 2)})


def test_only_the_outputs_named_are_judged():
    expected = {"y": np.float32([1, 0]), "z": np.float32([1, 0])}
    for outputs, passes in ((["y"], True), (["z"], False), ([], False)):
        judge = Judge(Budget(min_cosine=0.9), None, outputs)
        for _ in range(10):
            judge.add(0, expected | {"z": np.float32([0, 1])}, expected)
        assert (judge.chance >= SURE, judge.exact) == (passes, False)


def test_trimmed_outputs_are_judged_at_the_real_positions_only():
    expected = graphs.random(1, 4, 3)
    real = np.broadcast_to(np.array([True, True, False, False])[None, :, None], expected.shape)
    actual = expected * real
    judge = Judge(Budget(min_position_agreement=0.9), None)
    judge.add(0, {"y": actual}, {"y": expected}, real={"y": real})
    assert (judge.exact, judge.zeroes_padding) == (True, True)
    actual[0, 0] *= -1
    judge.add(1, {"y": actual}, {"y": expected}, real={"y": real})
    assert "(worst 0.5) at the real positions" in judge.summary()


def test_an_output_of_another_length_is_a_miss_unless_a_metric_judges_it():
    pairs = [([1, 0, 0], [1, 0])] * 10
    assert judged(pairs, min_cosine=0.5).hopeless
    assert judged(pairs, lambda _, outputs: outputs["y"].sum(), max_drop=0).chance == 1


def test_too_few_samples_are_told_from_a_miss():
    judge = judged([SAME] * 39 + [FLIPPED], min_agreement=0.95)
    assert (judge.chance < SURE, judge.missed, judge.samples_needed()) == (True, False, 120)
    assert judged([SAME] * 37 + [FLIPPED] * 3, min_agreement=0.95).missed
