import pickle

import numpy as np
import pytest

import graphs
import hal

X = np.float32([1, 2])


def entries(**own):
    return hal.RunOptions(options={"fake": own})


@pytest.fixture(params=[False, True], ids=["here", "worker"])
def session(load_fake, request):
    return load_fake(verify=False, isolate=request.param)


def test_entries_hold_for_one_run_by_either_name(session):
    native = hal.RunOptions(options={"Fake": {"output.offset": "10"}})
    assert native == entries(offset=10) == pickle.loads(pickle.dumps(native))
    assert session.run(X, options=native)["y"].tolist() == [12, 14]
    assert session.run(X)["y"].tolist() == [2, 4]
    assert session.run(X, options=entries(offset=20))["y"].tolist() == [22, 24]
    outcome = session.report["run.fake.output.offset"]
    assert (outcome.value, outcome.status, outcome.source) == (20, "applied", "caller")
    session.run(X, options=native)
    assert session.report["run.fake.output.offset"].value == 10


def test_a_runs_entries_lie_over_the_contexts(load_fake):
    session = load_fake(verify=False, run_options={"fake": {"offset": 1, "scale": 10}})
    assert session.report["run.fake.scale"].value == 10
    assert session.run(X)["y"].tolist() == [21, 41]
    assert session.submit(X).result()["y"].tolist() == [21, 41]
    assert session.run(X, options=entries(offset=5))["y"].tolist() == [25, 45]


@pytest.mark.parametrize("streams", [1, 2])
def test_requests_with_other_options_are_never_joined(load_fake, streams):
    session = load_fake(verify=False, streams=streams, max_batch=8)
    futures = [session.submit(X, options=entries(offset=n % 3)) for n in range(60)]
    assert [future.result()["y"][0] for future in futures] == [2 + n % 3 for n in range(60)]
    assert {y["y"][0] for y in session.map([X] * 20, options=entries(offset=7))} == {9}


def test_an_entry_without_effect_warns_once_or_raises_each_time(load_fake):
    session, strict = load_fake(), load_fake(strict=True)
    with pytest.warns(hal.OptionWarning, match=r"run\.fake\.colour") as caught:  # noqa: PT031
        for tag in "abc":
            session.run(X, options=hal.RunOptions(tag=tag, options={"fake": {"colour": "red"}}))
    assert [warning.filename for warning in caught] == [__file__]
    for _ in range(2):
        with pytest.raises(hal.UnsupportedError, match="colour"):
            strict.run(X, options=entries(colour="red"))


def test_entries_for_another_backend_are_reported_quietly(fake, doubler):
    with hal.load(doubler, context=hal.Context(strict=True)) as session:
        assert session.run(X, options=entries(offset=1))["y"].tolist() == [2, 4]
        assert "runs on onnxruntime" in session.report["run.fake.output.offset"].reason


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timeout": 0}, "timeout"),
        ({"tag": "a\x1b"}, "printable"),
        ({"timeuot": 1}, "did you mean 'timeout'"),
        ({"options": {"fake": {"output.ofset": 1}}}, "did you mean 'output.offset'"),
        ({"options": {"fake": {"scale": "big"}}}, "scale"),
        ({"options": {"nothing": {}}}, "unknown backend"),
    ],
)
def test_a_bad_value_is_a_context_error(fake, fields, message):
    with pytest.raises(hal.ContextError, match=message):
        hal.RunOptions(**fields)


def test_options_must_be_run_options(session):
    with pytest.raises(hal.ContextError, match="RunOptions"):
        session.run(X, options={"timeout": 1})


@pytest.mark.parametrize("isolate", [None, True])
def test_a_timeout_ends_a_run_that_holds_the_interpreter(load_fake, workers, isolate):
    session = load_fake("hang", isolate=isolate)
    with pytest.raises(hal.RunTimeoutError, match=r"0\.5"):
        session.run(np.float32([13]), options=hal.RunOptions(timeout=0.5))
    assert session.run(X, options=hal.RunOptions(timeout=60))["y"].tolist() == [2, 4]
    assert session.report["run.timeout"].status == "emulated"
    session.close()
    assert workers() == []


def test_a_timeout_without_a_worker_is_reported(load_fake, workers):
    session = load_fake(isolate=False)
    with pytest.warns(hal.OptionWarning, match=r"run\.timeout"):
        session.run(X, options=hal.RunOptions(timeout=60))
    assert workers() == []


def test_a_device_that_fails_to_open_gives_way_only_to_a_listed_one(load_fake):
    with pytest.raises(hal.BackendUnavailableError, match="firmware"):
        load_fake("no npu:0", devices=["npu"])
    with pytest.raises(hal.BackendUnavailableError, match="firmware"):
        load_fake("no npu:0", devices=["npu", "gpu"])
    session = load_fake("no npu:0", devices=["npu", "cpu"])
    assert {place.device for place in session.placement} == {"cpu"}
    assert "firmware" in session.report["devices"].reason


def test_a_setting_for_a_device_that_is_not_in_use_is_reported(load_fake):
    with pytest.warns(hal.OptionWarning, match=r"kiosk: .*gpu_fp16 \(this session runs on the cpu"):
        load_fake(gpu_fp16=True, name="kiosk")


def test_a_profile_is_bounded_and_shared_by_the_streams(monkeypatch):
    monkeypatch.setattr("hal.session.profiler.MAX_EVENTS", 50)
    x = graphs.random(1, 8)
    with hal.load(graphs.mlp(), context=hal.Context(profiling=True, streams=2)) as session:
        for number in range(100):
            session.submit(x, options=hal.RunOptions(tag=str(number))).result()
        tags = [int(run.tag) for run in session.profile().runs]
    assert tags == list(range(100))[-len(tags) :]
    assert 1 < len(tags) <= 25
    with hal.load(graphs.mlp()) as session, pytest.raises(hal.ContextError, match="profiling"):
        session.profile()
