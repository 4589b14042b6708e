"""A plugin's own lossy options, and recipes that write something other than ONNX."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphs
import hal
from hal.cli import main
from hal.config import registry
from hal.model import read_model
from hal.plugin import Lossy, Recipe
from hal.session.session import runner_of
from hal.storage.cache import Cache
from hal.tools.folders.upload import Upload
from hal.tuning import guest, tuned_file
from hal.tuning.arena import Arena
from hal.tuning.embedding import embed
from hal.tuning.entry import Hardware, Split, TunedEntry, serialise

X = graphs.random(5)
SAMPLES = list(graphs.random(40, 5))
FIXED = hal.Context(threads=1, bind_mode="no_bind", tuning_level="rapid")


@pytest.fixture(autouse=True)
def _lossy_backend(install_fake, doubler, tmp_path, monkeypatch):
    install_fake("lossy")
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(Path(doubler).read_bytes())


def factor(session):
    (y,) = session.run(X).values()
    return round(float(np.median(y / X)), 4)


def load(backend="lossy", options=None, **fields):
    own = {"options": {"lossy": options}} if options else {}
    return hal.load("m.onnx", backend, hal.Context(**own, **fields))


def write_entry(side_file=None, name="own.factor", **fields):
    if side_file:
        Path(name).write_text(side_file)
        fields["derived"] = derived = tuned_file.name_derived(Path("t.json"), Path(name))
        Path(name).rename(derived.file)
    where = {"hardware": Hardware.here(), "backend": "lossy", "runtime_version": "1.0"}
    identity = read_model("m.onnx", Cache(None)).identity
    entry = TunedEntry(model=identity, goal="latency", **where, **fields)
    Path("t.json").write_bytes(serialise([entry]))
    return entry


def test_a_lossy_option_is_verified_within_its_tolerance():
    with load(options={"error": 0.03}) as session:
        assert factor(session) == 2.06
        assert "within 0.05" in session.report["verify"].reason
        assert "lossy.error lowers precision" in session.report["verify"].reason
    with load() as session:
        assert factor(session) == 2
        assert "lowers precision" not in session.report["verify"].reason


@pytest.mark.filterwarnings("ignore:.*absent:hal.OptionWarning")
@pytest.mark.parametrize(
    "options", [{"error": 0.08}, {"undeclared": 0.03}, {"undeclared": 0.03, "absent": True}]
)
def test_an_error_that_no_lossy_option_in_effect_explains_is_a_mismatch(options):
    with load(options=options) as session, pytest.raises(hal.MismatchError):
        session.run(X)


def test_a_models_configuration_needs_consent_to_set_a_lossy_option():
    model = onnx.load("m.onnx")
    onnx.helper.set_model_props(model, {"lossy": json.dumps({"error": 0.03})})
    onnx.save(model, "m.onnx")
    with pytest.warns(hal.OptionWarning, match="error .*embedded_tuning='all'"):
        session = load()
    with session:
        assert factor(session) == 2
    with load(embedded_tuning="all") as session:
        assert (factor(session), session.report["lossy.error"].source) == (2.06, "model")


def test_an_embedded_entry_needs_consent_to_set_a_lossy_option(monkeypatch):
    monkeypatch.setenv("LOSSY_VARIANT", "1")
    write_entry(options={"error": 0.01}, lossy=True)
    embed(read_model("m.onnx", Cache(None)), Path("t.json"), Path("m.onnx"))
    for consent, expected in (({}, 2), ({"embedded_tuning": "all"}, 2.02)):
        with load(**consent) as session:
            assert factor(session) == expected
    write_entry(options={"error": 0.01}, lossy=False)
    embed(read_model("m.onnx", Cache(None)), Path("t.json"), Path("m.onnx"))
    with pytest.raises(hal.ModelError, match="can't set 'error'"):
        load()


def test_a_caller_who_switches_a_lossy_option_off_is_not_given_its_entry(monkeypatch):
    monkeypatch.setenv("LOSSY_VARIANT", "1")
    write_entry(options={"error": 0.01}, lossy=True)
    with pytest.warns(hal.OptionWarning, match="conflicts with lossy.error=0"):
        session = load(options={"error": 0}, tuned_file="t.json")
    with session:
        assert factor(session) == 2
        assert "checked against the reference" in session.report["verify"].reason


def test_tuning_tries_a_lossy_option_only_under_a_budget(monkeypatch):
    monkeypatch.setenv("LOSSY_VARIANT", "1")
    how = {"backend": "lossy", "context": FIXED, "time_limit": 500}
    assert hal.tune("m.onnx", SAMPLES, "t.json", **how).entry.options == {}
    entry = hal.tune("m.onnx", SAMPLES, "t.json", max_error=0.5, **how).entry
    assert (entry.options, entry.lossy) == ({"error": 0.01}, True)
    how["context"] = FIXED.replace(options={"lossy": {"error": 0.01}})
    with pytest.raises(hal.ContextError, match=r"lossy\.error can't be set"):
        hal.tune("m.onnx", SAMPLES, "t.json", **how)


@pytest.mark.parametrize("variant", [False, True])
def test_a_backend_that_is_slow_in_fp32_still_wins_by_its_lossy_candidate(monkeypatch, variant):
    def race(_, *contenders, **__):
        one, other = (
            10 if x.candidate.lossy else 0.01 if x.candidate.backend == "lossy" else 1
            for x in contenders[:2]
        )
        return one / other, True

    if variant:
        monkeypatch.setenv("LOSSY_VARIANT", "1")
    monkeypatch.setattr(Arena, "race", race)
    monkeypatch.setattr(registry, "names", lambda: ["onnxruntime", "lossy"])
    monkeypatch.setattr("hal.system.cpu.features", frozenset)  # So that bf16 is no candidate.
    entry = hal.tune("m.onnx", SAMPLES, "t.json", context=FIXED, max_error=0.5).entry
    assert entry.candidate == f"lossy, {'rough' if variant else 'own format'}"


def test_the_tuned_file_carries_what_a_recipe_wrote_in_its_own_format():
    how = {"backend": "lossy", "context": FIXED, "time_limit": 500, "max_error": 0.5}
    entry = hal.tune("m.onnx", SAMPLES, "t.json", **how).entry
    assert entry.candidate == "lossy, own format"
    assert Path(entry.derived.file).read_text() == "2" + " " * 10  # One for each sample.
    assert list(entry.input_ranges) == ["x"]
    assert hal.tune("m.onnx", SAMPLES, "t.json", **how).entry.derived == entry.derived
    del how["max_error"]
    assert hal.tune("m.onnx", SAMPLES, "t.json", **how).entry.derived is None
    assert not Path(entry.derived.file).exists()


def test_each_side_file_is_prepared_apart_and_outlives_its_file(tmp_path):
    for content in "34":
        entry = write_entry(content, lossy=True)
        with load(None, tuned_file="t.json", cache_dir=tmp_path / "cache", streams=2) as session:
            with pickle.loads(pickle.dumps(session)) as copy:
                assert factor(copy) == int(content)
            Path(entry.derived.file).unlink()
            for result in session.map([X] * 8):
                np.testing.assert_array_equal(*result.values(), X * int(content))
    with load(cache_dir=tmp_path / "cache") as session:
        assert factor(session) == 2


def test_a_lossy_side_file_gets_neither_nan_nor_inputs_unlike_the_samples():
    write_entry("3", lossy=True, input_ranges={"x": (-5, 5, 0)})
    with load(tuned_file="t.json") as session:
        with pytest.raises(hal.InputError, match="NaN"):
            session.run(X * np.nan)
        with pytest.warns(hal.BackendWarning, match="original model"):
            np.testing.assert_allclose(*session.run(X * 100).values(), X * 200)


def test_a_lossless_side_file_is_verified(monkeypatch):
    monkeypatch.setenv("LOSSLESS", "1")
    write_entry("2")
    with load(tuned_file="t.json") as session:
        assert factor(session) == 2
    write_entry("3")
    with load(tuned_file="t.json") as session, pytest.raises(hal.MismatchError):
        session.run(X)


def test_a_side_file_is_neither_given_to_the_fallback_nor_claimed_when_nodes_fall_back():
    split = {"fallback": "onnxruntime", "force_unsupported": [0]}
    write_entry("3", lossy=True, split=Split(fallback="onnxruntime", forced=[0]))
    with pytest.warns(hal.BackendWarning), pytest.warns(hal.OptionWarning, match="side file"):
        session = load(tuned_file="t.json", **split)
    with session:
        assert factor(session) == 2
        assert session.report["tuned_file"].status == "unsupported"
        assert runner_of(session).engine._links[0].engine._factory.model.side_file is None
    write_entry("3", lossy=True)
    with load(tuned_file="t.json", fallback="onnxruntime") as session:
        assert (factor(session), session.report["tuned_file"].status) == (3, "emulated")


@pytest.mark.filterwarnings("ignore:.*nothing of:hal.BackendWarning")
def test_a_side_file_that_goes_unused_is_no_candidate():
    Path("own.factor").write_text("3")
    context = hal.Context(fallback="onnxruntime", force_unsupported=[0]).to_json()
    tuned = {"fields": {}, "options": {}, "lossy": True}
    with pytest.raises(hal.UnsupportedError, match="side file is for the whole model"):
        guest.load("m.onnx", "own.factor", "lossy", context, tuned, [], False)


def test_compare_blames_no_node_for_a_side_file():
    write_entry("3", lossy=True)
    np.savez("x.npz", x=X)
    arguments = ["compare", "m.onnx", "x.npz", "-b", "lossy", "--tuned-file", "t.json"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert "a side file is for the whole model" in " ".join(result.output.split())


def test_an_entry_cannot_call_a_lossy_side_file_lossless():
    write_entry("3", lossy=False)
    with pytest.raises(hal.ContextError, match="doesn't take the side file"):
        load(tuned_file="t.json")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_text("4"), "has changed"),
        (lambda path: path.write_text(""), "has changed"),
        (lambda path: (path.unlink(), path.mkdir()), "is not a file"),
        (lambda path: (path.unlink(), path.symlink_to(__file__)), "a link to somewhere else"),
    ],
)
def test_a_damaged_side_file_is_refused_by_name(damage, cause):
    name = write_entry("3", lossy=True).derived.file
    damage(Path(name))
    with pytest.raises(hal.ContextError, match=f"needs the side file {name} .*{cause}"):
        load(tuned_file="t.json")


def test_a_side_file_that_the_plugin_would_ignore_is_refused():
    write_entry("3", name="own.other", lossy=True)
    with pytest.raises(hal.ContextError, match=r"doesn't take the side file .*\.other"):
        load(tuned_file="t.json")


def test_a_side_file_goes_to_workers_and_not_into_a_model():
    name = write_entry("3", lossy=True).derived.file
    upload = Upload("m.onnx", None, hal.Context(tuned_file="t.json"), None)
    assert (f"tuning/{name}", 0, b"3") in list(upload.pieces())
    with pytest.raises(hal.UnsupportedError, match=f"needs the side file {name}"):
        embed(read_model("m.onnx", Cache(None)), Path("t.json"), Path("m.onnx"))


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Recipe("r", {}, side_file=".json"),
        lambda: Recipe("r", {}, side_file="onnx"),
        lambda: Recipe("r", {}, side_file="json", portable=True),
        lambda: Lossy(tolerance=1),
    ],
)
def test_a_mistaken_declaration_raises(declare):
    with pytest.raises(ValueError, match=r"side.file|tolerance"):
        declare()
