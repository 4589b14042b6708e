"""Profiles: the arithmetic on made-up events, then each real backend."""

import itertools
import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphs
import hal
from hal.cli import main
from hal.session.profile import Event, Profile, Run

BACKENDS = ["onnxruntime", "armnn", "mindspore-lite", "openvino"]


def node(name, op_type, start, duration):
    return Event("node", name, op_type, "one", "cpu", start, duration)


def made_up_run(start, slowness=1):
    """A piece with two nodes that overlap and a third, then a piece that times no nodes."""
    events = (
        Event("piece", "piece 1", "", "one", "cpu", 1, 10),
        node("a", "Conv", 2, 4 * slowness),
        node("b", "Conv", 4, 3),
        node("c", "Relu", 9, 1),
        Event("piece", "piece 2", "", "other", "gpu:0", 12, 5),
    )
    return Run("tagged", 7, start, 20, events)


PROFILE = Profile("service", (made_up_run(0, slowness=2), made_up_run(30), made_up_run(60))).after(
    1
)


def test_totals_are_means_and_account_for_the_whole_run():
    assert [(t.name, t.backend, t.calls, t.seconds) for t in PROFILE.operators] == [
        ("Conv", "one", 2, 7),
        ("piece 2", "other", 1, 5),
        ("Relu", "one", 1, 1),
    ]
    assert [(t.name, t.share) for t in PROFILE.nodes][:2] == [("piece 2", 0.25), ("a", 0.2)]
    assert [t.seconds for t in PROFILE.pieces] == [10, 5]
    assert (PROFILE.seconds, PROFILE.outside_nodes, PROFILE.outside_pieces) == (20, 4, 5)


def test_a_profile_without_runs_is_empty():
    assert Profile("idle", ()).to_json()["nodes"] == []


def spans_nest(events):
    spans = [(e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"]
    pairs = itertools.permutations(spans, 2)
    return not any(a[0] == b[0] and a[1] < b[1] < a[2] - 0.01 < b[2] - 0.02 for a, b in pairs)


def test_a_trace_has_the_name_the_tags_and_spans_that_nest():
    events = PROFILE.trace()["traceEvents"]
    assert events[0]["args"] == {"name": "service"}
    spans = [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    assert spans[:3] == [("tagged", 30e6, 20e6), ("piece 1", 31e6, 10e6), ("a", 32e6, 4e6)]
    assert spans_nest(events)


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Runs the command on a model whose node `heavy` has nearly all of the work."""
    monkeypatch.chdir(tmp_path)
    text = """(float[1, 4, 24, 24] x) => (float[1, 4, 24, 24] y) {
        [light] a = Conv(x, u) \n [bend] b = Tanh(a) \n [heavy] c = Conv<pads = [3,3,3,3]>(b, v)
        [shrink] y = Conv(c, w) }"""
    shapes = {"u": (32, 4, 1, 1), "v": (32, 32, 7, 7), "w": (4, 32, 1, 1)}
    weights = {name: graphs.random(*shape) / np.float32(9) for name, shape in shapes.items()}
    onnx.save(graphs.model(text, **weights), "m.onnx")

    def run(line):
        arguments = f"profile m.onnx --threads 1 --runs 2 --warm-up 1 {line}".split()
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_gives_one_format(profile, tmp_path, backend):
    found = json.loads(profile(f"-b {backend} --json --trace t.json --name api --tag probe"))
    assert (found["runs"], found["name"]) == (2, "api")
    assert [(p["backend"], p["calls"]) for p in found["pieces"]] == [(backend, 1)]
    if nodes := {n["name"]: n for n in found["nodes"] if n["kind"] == "node"}:
        assert (nodes["heavy"]["op_type"], nodes["heavy"]["calls"]) == ("Conv", 1)
    assert bool(nodes) == (backend != "mindspore-lite")
    parts = sum(o["seconds"] for o in found["operators"]) + found["outside_nodes"]
    assert parts + found["outside_pieces"] == pytest.approx(found["seconds"], rel=0.01)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e.get("cat") == "run"] == ["probe", "probe"]
    assert spans_nest(events)


def test_the_table_shows_each_piece_with_its_backend(profile):
    table = profile("-b armnn --fallback onnxruntime --force-unsupported heavy --top 2")
    rows = [line.split() for line in table.splitlines()]
    backends = [row[2] for row in rows if row[:1] == ["piece"]]
    assert backends == ["armnn", "onnxruntime", "armnn"]
    for row in ("more)", "outside nodes)", "(hal, outside the runtime)", "100.0%"):
        assert row in table


def test_a_session_profiles_only_when_asked():
    with hal.load(graphs.mlp()) as session, pytest.raises(hal.ContextError, match="profiling=True"):
        session.profile()
