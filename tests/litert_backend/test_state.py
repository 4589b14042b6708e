"""Models whose results depend on earlier runs, or on chance."""

import copy
import pickle
import warnings

import numpy as np
import psutil
import pytest
from ai_edge_litert import schema_py_generated as schema

import hal
from graphs import random
from hal.tools.folders import run_folder
from hal.tuning.arena import Arena
from production.serving import eventually, gone
from tflite_graphs import Net

ONE = np.ones(1, np.float32)


def load(net, **fields):
    return hal.load(net.content(), context=hal.Context(**fields))


def test_each_request_to_a_recurrent_layer_starts_afresh():
    net, ones = Net(), np.ones((2, 2), np.float32)
    x, state = net.feed(ones), net.feed(ones)
    net.graph.tensors[net.graph.inputs.pop()].isVariable = True
    net.add("RNN", x, ones, ones, ones[0], state, options="RNN")
    with load(net) as session:
        assert [session.run(ones)["t5"].tolist() for _ in range(2)] == [[[3, 3], [3, 3]]] * 2


def running_total(like=ONE):
    """Its first subgraph adds the input to a variable, which the second sets to 0 at the start."""

    def variable(net):
        handle = net.add("VAR_HANDLE", shape=[], options="VarHandle", sharedName="total")
        net.graph.tensors[handle].type = schema.TensorType.RESOURCE
        return handle

    net, start = Net(), Net()
    start.model = net.model
    net.model.subgraphs.append(start.graph)
    start.add("ASSIGN_VARIABLE", variable(start), 0 * like, count=0)
    x = net.feed(like)
    net.add("CALL_ONCE", shape=[], count=0, options="CallOnce", initSubgraphIndex=1)
    handle = variable(net)
    total = net.add("ADD", x, net.add("READ_VARIABLE", handle, shape=like.shape))
    net.add("ASSIGN_VARIABLE", handle, total, count=0)
    net.graph.outputs = [total]
    return net


def total(outputs):
    (array,) = outputs.values()
    return array.item()


@pytest.mark.parametrize("fields", [{}, {"isolate": True}, {"profiling": True}])
def test_a_streaming_model_keeps_its_variables_and_is_not_verified(fields):
    with load(running_total(), **fields) as session:
        assert [total(session.run(k * ONE)) for k in (1, 2, 3, 4)] == [1, 3, 6, 10]
        assert "keeps a state" in session.report["verify"].reason


def test_streams_do_not_split_the_state():
    with pytest.warns(hal.OptionWarning, match="its own state"):
        session = load(running_total(), streams=2, threads=2)
    with session:
        assert list(map(total, session.map([ONE] * 9))) == [*range(1, 10)]
        assert session.report["streams"].status == "unsupported"


def test_a_timeout_does_not_split_the_state():
    choices = [None, hal.RunOptions(timeout=60)] * 2
    with load(running_total()) as session, pytest.warns(hal.OptionWarning, match="isolate=True"):
        assert [total(session.run(ONE, options=each)) for each in choices] == [1, 2, 3, 4]


def test_tuning_on_the_first_request_does_not_lose_it(tmp_path):
    x = np.float32([1, 2])
    update = {"tuned_file": tmp_path / "t.json", "tuning_mode": "update", "tuning_level": "rapid"}
    with load(running_total(x), **update) as session:
        results = [session.run(x) for _ in range(3)]
    assert [y.tolist() for outputs in results for y in outputs.values()] == [[1, 2], [2, 4], [3, 6]]
    assert update["tuned_file"].exists()


def test_tuning_compares_candidates_in_the_same_state(tmp_path, monkeypatch):
    race = Arena.race
    monkeypatch.setattr(Arena, "race", lambda *all: race(*all) and (2, True))
    model, samples = running_total(np.float32([1, 2])).content(), list(random(6, 2))
    settings = {"context": hal.Context(tuning_level="rapid"), "output": tmp_path / "t.json"}
    tuning = hal.tune(model, samples, backend="litert", **settings)
    assert "threads=1" in tuning.entry.candidate
    with pytest.raises(hal.ContextError, match="errors add up"):
        hal.tune(model, samples, min_cosine=0.99, **settings)


@pytest.mark.parametrize("xnnpack", [True, False])
def test_a_refused_shape_leaves_the_state(xnnpack):
    net = running_total(x := np.float32([1, 2]))
    net.graph.tensors[net.graph.inputs[0]].shapeSignature = [-1]
    with load(net, options={"litert": {"xnnpack": xnnpack}}) as session:
        session.run(x)
        with pytest.raises(hal.InputError):
            session.run(np.ones(3, np.float32))
        assert [y.tolist() for y in session.run(x).values()] == [[2, 4]]


def test_what_would_lose_the_state_is_refused():
    with load(running_total()) as session:
        session.run(ONE)
        for action in (copy.copy, pickle.dumps, lambda each: each.set_tuning_results([])):
            with pytest.raises(hal.UnsupportedError, match="would lose"):
                action(session)
        assert total(session.run(ONE)) == 2


def test_each_state_that_is_lost_with_its_worker_is_told_of():
    others = set(psutil.Process().children())

    def lose_the_worker():
        (worker,) = set(psutil.Process().children()) - others
        worker.kill()
        eventually(lambda: gone(worker))

    with load(running_total(), isolate=True) as session:
        with warnings.catch_warnings(record=True, action="default") as told:
            for _ in range(2):
                lose_the_worker()
                assert [total(session.run(ONE)) for _ in range(2)] == [1, 2]
        assert ["state starts afresh" in str(each.message) for each in told] == [True] * 2
        lose_the_worker()
        with warnings.catch_warnings(action="error"):
            with pytest.raises(hal.BackendWarning):
                session.run(ONE)
            assert total(session.run(ONE)) == 1


def test_a_folder_job_refuses_a_streaming_model(tmp_path):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in" / "0.npy", ONE)
    with pytest.raises(hal.UnsupportedError, match="no set order"):
        run_folder(running_total().content(), tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_random_model_is_no_streaming_one():
    net = Net()
    noise = net.add("RANDOM_UNIFORM", np.int32([1]), options="Random", seed=1, seed2=2)
    net.add("ADD", net.feed(ONE), noise)
    with load(net, streams=2, threads=2) as session:
        assert all(1 <= total(outputs) < 2 for outputs in session.map([ONE] * 4))
        assert session.report["streams"].status == "emulated"
        assert "random operators" in session.report["verify"].reason
    assert hal.compare(net.content(), ONE).matches
