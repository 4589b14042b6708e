"""Naming the node at fault in a ResNet-18, with the backend in `planted`."""

import onnx
import pytest

import graphs
import hal
import resnet
from hal.tools.compare import flow

NARROW = resnet.resnet18(width=8, side=64)
PIXELS = graphs.random(1, 3, 64, 64)
POSITIONS = resnet.positions(NARROW)
# The last barely shows in the outputs.
FAULTS = [{"amount": 0.5}, {"fault": "nan"}, {"fault": "shift", "amount": 0.2}, {"amount": 0.01}]


def named(comparison):
    return comparison.divergence.node, comparison.divergence.cause


@pytest.mark.parametrize(
    "place",
    [pytest.param(i, marks=[pytest.mark.full] * (i not in (0, 6, 13, 19))) for i in range(20)],
)
def test_a_planted_fault_is_named_in_three_loads(planted, sized, place):
    model, pixels = sized(lambda: (NARROW, PIXELS), lambda: (resnet.resnet18(), None))()
    pixels = graphs.random(1, 3, 224, 224) if pixels is None else pixels
    node = POSITIONS[place]
    comparison = hal.compare(model, pixels, planted.side(node=node, **FAULTS[place % len(FAULTS)]))
    assert named(comparison) == (node, "node")
    assert comparison.mismatched == ("logits",)
    assert (comparison.divergence.nodes, comparison.divergence.others) == ((node,), ())
    assert planted.loads == [49, 49, 1]


@pytest.mark.full
@pytest.mark.parametrize("place", range(20))
def test_a_planted_fault_is_named_in_the_exported_model(planted, exported, place):
    path = exported("resnet18")
    node = resnet.positions(onnx.load(path, load_external_data=False))[place]
    side = planted.side(node=node, **FAULTS[-1 - place % len(FAULTS)])
    assert named(hal.compare(path, graphs.random(1, 3, 224, 224), side)) == (node, "node")


def test_a_sound_backend_matches_without_a_search(planted):
    comparison = hal.compare(NARROW, PIXELS, "planted")
    assert comparison.matches
    assert comparison.outputs["logits"].relative < 1e-5
    assert planted.loads == [49]


def test_the_first_of_several_faults_is_named_whichever_side_has_them(planted):
    faulty = planted.side(node="block5/add,block1/conv2", fault="edge")
    comparison = hal.compare(NARROW, PIXELS, faulty, "planted")
    assert named(comparison) == ("block1/conv2", "node")
    assert comparison.divergence.others == ("block5/add",)


def test_a_fault_that_the_outputs_hide_is_found_when_asked_for(planted):
    model = graphs.model("(float[4] x) => (float[4] y) { [a] h = Abs(x) \n [b] y = Sign(h) }")
    side, x = planted.side(node="a"), graphs.random(4)
    assert hal.compare(model, x, side).matches
    searched = hal.compare(model, x, side, search=True)
    assert (named(searched), searched.mismatched, searched.matches) == (("a", "node"), (), False)
    assert "Each node agrees" in str(hal.compare(model, x, "planted", search=True))


@pytest.mark.parametrize(
    "pair", [("conv", "relu"), ("block4/conv2", "block4/add"), ("flatten", "classify")]
)
def test_a_fault_that_needs_two_fused_nodes_is_found_by_cutting(planted, pair):
    comparison = hal.compare(NARROW, PIXELS, planted.side(fused_with=pair[0], node=pair[1]))
    assert named(comparison) == (pair[1], "fusion")
    assert comparison.divergence.nodes == pair
    assert len(planted.loads) <= 13
    assert sum(planted.loads) < 5 * 49


def test_a_fusion_may_reach_far_back(planted):
    far = planted.side(fused_with="block0/conv1", node="block7/conv2")
    nodes = hal.compare(NARROW, PIXELS, far).divergence.nodes
    assert (nodes[0], nodes[-1]) == ("block0/conv1", "block7/conv2")


@pytest.mark.parametrize(
    "fault", ["raise", "crash", pytest.param("crash at load", marks=pytest.mark.full)]
)
def test_a_node_that_fails_or_crashes_is_named(planted, fault):
    comparison = hal.compare(NARROW, PIXELS, planted.side(node="block3/relu1", fault=fault))
    assert named(comparison) == ("block3/relu1", "failure")
    assert comparison.failure
    assert not comparison.outputs


def test_a_failure_against_stored_outputs_names_one_side(planted):
    side = planted.side(node="block3/relu1", fault="raise")
    failure = hal.compare(NARROW, PIXELS, side, outputs={"y": PIXELS}).failure
    assert " fails: " in failure
    assert "expected outputs" not in failure


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "node"), ({"fused_with": "block3/conv1"}, "fusion")]
)
def test_a_backend_that_cannot_expose_every_tensor_is_searched_by_cuts(planted, options, cause):
    side = planted.side(node="block3/relu1", most_outputs=3, **options)
    assert named(hal.compare(NARROW, PIXELS, side)) == ("block3/relu1", cause)


@pytest.mark.parametrize("options", [{}, {"fused_with": "block6/conv1"}])
def test_a_large_model_is_searched_a_part_at_a_time(planted, monkeypatch, options):
    monkeypatch.setattr(flow, "WINDOW_BYTES", 200_000)
    comparison = hal.compare(NARROW, PIXELS, planted.side(node="block6/relu1", **options))
    assert comparison.divergence.node == "block6/relu1"
    assert max(planted.loads[1:]) < 35


def test_a_finding_that_no_cut_confirms_says_so(planted):
    found = hal.compare(NARROW, PIXELS, planted.side(node="pool", fewest_nodes=49)).divergence
    assert (found.node, found.nodes) == ("pool", ())
    assert "No cut of the model confirms it" in found.explanation


def test_a_fault_in_a_node_that_folds_away_is_found(planted):
    model = graphs.model(
        "(float[4] x) => (float[4] y) { [weights] v = Neg(w) \n [sum] y = Add(x, v) }",
        w=graphs.random(4),
    )
    comparison = hal.compare(model, graphs.random(4, seed=1), planted.side(node="weights"))
    assert named(comparison) == ("weights", "node")
