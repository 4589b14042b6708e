"""Grouping steps into pieces, on random graphs."""

import dataclasses
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from hal.graph.cutting import Step
from hal.session.fallback.partition import CROWDED, MAX_PIECES, partition


def step(index, reads, idle=False, random=False):
    return Step(index, f"n{index}", "Op", tuple(reads), (f"v{index}",), random, idle)


@st.composite
def dags(draw, most=7):
    steps = []
    for index in range(draw(st.integers(1, most))):
        names = ["x", *(f"v{earlier}" for earlier in range(index))]
        steps.append(step(index, draw(st.sets(st.sampled_from(names), min_size=1, max_size=2))))
    read = {name for each in steps for name in each.reads}
    outputs = [each.writes[0] for each in steps if each.writes[0] not in read]
    refused = draw(st.sets(st.integers(0, len(steps) - 1)))
    return steps, outputs, dict.fromkeys(refused, "no")


def assert_runnable(pieces, outputs, can_cross=lambda name: True):
    handed_on = {"x"}
    for piece in pieces:
        known = {name for name in handed_on if can_cross(name)}
        for each in piece.steps:
            assert known >= set(each.reads)
            known.update(each.writes)
        assert known >= set(piece.outputs)
        handed_on.update(piece.outputs)
    assert handed_on >= set(outputs)


def fewest_by_trying_every_order(steps, refused):
    counts = []
    for order in itertools.permutations(steps):
        made = {"x"}
        if all(made >= set(each.reads) and not made.update(each.writes) for each in order):
            counts.append(len(list(itertools.groupby(each.index in refused for each in order))))
    return min(counts)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(dags())
def test_no_order_has_fewer_pieces(dag):
    steps, outputs, refused = dag
    pieces, reasons = partition(steps, outputs, refused, lambda name: True)
    assert_runnable(pieces, outputs)
    assert reasons == refused
    placed = sorted((each.index, piece.native) for piece in pieces for each in piece.steps)
    assert placed == [(each.index, each.index not in refused) for each in steps]
    assert len(pieces) == fewest_by_trying_every_order(steps, refused)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(dags(most=12), st.sets(st.integers(0, 11)), st.sets(st.integers(0, 11)))
def test_idle_steps_and_values_that_cannot_cross_are_repeated_where_needed(dag, idle, stuck):
    steps, outputs, refused = dag
    steps = [step(each.index, each.reads, idle=each.index in idle) for each in steps]

    def can_cross(name):
        return name == "x" or int(name[1:]) not in stuck

    assert_runnable(partition(steps, outputs, refused, can_cross)[0], outputs, can_cross)


def test_an_idle_step_makes_no_piece():
    steps = [step(0, ["x"]), step(1, ["v0"], idle=True), step(2, ["v1"])]
    (piece,) = partition(steps, ["v2"], {0: "no", 2: "no"}, lambda name: True)[0]
    assert (piece.native, piece.steps) == (False, steps)


def test_a_random_value_is_never_drawn_twice():
    steps = [step(0, ["x"], random=True), step(1, ["v0"]), step(2, ["v1"]), step(3, ["v0", "v2"])]
    pieces, reasons = partition(steps, ["v3"], dict.fromkeys([0, 1, 3], "no"), "v0".__ne__)
    assert [piece.steps for piece in pieces] == [steps]
    assert "random" in reasons[2]


def test_past_the_limit_the_smallest_pieces_join_the_fallback():
    steps = [step(index, [f"v{index - 1}" if index else "x"]) for index in range(1000)]
    refused = dict.fromkeys(range(100, 1000, 2), "no")
    pieces, reasons = partition(steps, ["v999"], refused, lambda name: True)
    assert_runnable(pieces, ["v999"])
    assert MAX_PIECES - 2 <= len(pieces) <= MAX_PIECES
    assert len(pieces[0].steps) == 100
    assert str(MAX_PIECES) in reasons[101]


def test_among_many_pieces_with_free_shapes_only_those_with_weights_stay():
    kinds = ["Relu", "Relu", "Det", *["Relu", "Det"] * CROWDED, "MatMul", "Det", "Relu"]
    steps = [step(index, [f"v{index - 1}" if index else "x"]) for index in range(len(kinds))]
    steps = [dataclasses.replace(each, op_type=kinds[each.index]) for each in steps]
    refused = {index: "no" for index, kind in enumerate(kinds) if kind == "Det"}
    arguments = (steps, steps[-1].writes, refused, lambda name: True)
    assert partition(*arguments)[1] == refused
    pieces, _ = partition(*arguments, free_shapes=True)
    assert_runnable(pieces, steps[-1].writes)
    native = [[each.op_type for each in piece.steps] for piece in pieces if piece.native]
    assert native == [["Relu", "Relu"], ["MatMul"]]
