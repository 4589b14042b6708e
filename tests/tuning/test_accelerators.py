"""Tuning for a GPU, on a backend that pretends to have one and keeps its own clock."""

import json

import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import graphs
import hal
from hal.cli import main
from hal.model import read_model
from hal.storage.cache import Cache
from hal.tuning.entry import Hardware

pytestmark = pytest.mark.usefixtures("card")
SAMPLES = list(graphs.random(12, 5))
NO_SEARCH = {"card": {"graph": False, "layout": False, "kernels": False}}


@pytest.fixture(autouse=True)
def _in_the_models_folder(doubler, monkeypatch):
    monkeypatch.chdir(doubler.parent)


def write(*changes):
    suitable = {
        "model": read_model("doubler.onnx", Cache(None)).identity,
        "hardware": {"device": "gpu", "identity": "Model A"},
        "goal": "latency",
        "backend": "card",
        "runtime_version": "1.0",
        "options": {"graph": True},
    }
    with open("t.json", "w") as file:
        json.dump({"format": 1, "entries": [suitable | change for change in changes]}, file)


def load(**fields):
    return hal.load("doubler.onnx", "card", hal.Context(**{"tuned_file": "t.json"} | fields))


def embed(*words):
    result = CliRunner().invoke(main, ["embed", "doubler.onnx", *words], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def metadata():
    return {entry.key: entry.value for entry in onnx.load("doubler.onnx").metadata_props}


def test_the_search_combines_settings_and_keeps_what_the_runtime_found(tmp_path):
    context = hal.Context(
        devices=["gpu", "cpu"],
        threads=1,
        tuning_level="rapid",
        dump_dir="dumps",
        profiling=True,
    )
    tuning = hal.tune(
        "doubler.onnx", SAMPLES, "t.json", context=context, max_error=0.1, time_limit=500
    )
    entry, verdicts = tuning.entry, {a.candidate: a.verdict for a in tuning.attempts}
    assert entry.candidate == "card, graph, layout, gpu_fp16, kernels"
    assert entry.speedup == pytest.approx(12)
    assert (entry.hardware, entry.lossy) == (Hardware(device="gpu", identity="Model A"), True)
    assert entry.context == {"gpu_fp16": True}
    assert entry.options == {"graph": True, "layout": True, "kernels": True}
    assert verdicts["card, graph, layout, fast_math"].startswith("unsupported")
    assert verdicts["onnxruntime"] == "not tried: it would run on the cpu"
    assert not any(word in name for name in verdicts for word in ("int8", "threads", "bind"))
    assert not (tmp_path / "dumps").exists()
    with hal.load(
        "doubler.onnx", context=hal.Context(devices="gpu", tuned_file="t.json")
    ) as session:
        assert session.run([1.0001])["y"].tolist() == [2]
        assert session.get_tuning_results() == [{"kernel": 7}]
        assert session.report["card.tuning_results"].source == "tuned file"


def test_each_device_has_an_entry_of_its_own():
    write(
        {"hardware": Hardware.here().model_dump()},
        {},
        {"hardware": {"device": "gpu", "identity": "Model B"}},
    )
    context = hal.Context(devices="gpu:1", options=NO_SEARCH)
    hal.tune("doubler.onnx", SAMPLES, "t.json", backend="card", context=context)
    for device, graph in (("cpu", True), ("gpu:0", True), ("gpu:1", False)):
        with load(devices=device) as session:
            assert session.report["tuned_file"].status == "emulated"
            assert ("card.graph" in session.report) == graph


def test_a_split_model_is_tuned_as_it_will_run(doubler):
    onnx.save(graphs.model("(float[n] x) => (float[n] y) { d = Add(x, x) \n y = Abs(d) }"), doubler)
    split = {"devices": "gpu", "fallback": "onnxruntime", "force_unsupported": "Abs"}
    context = hal.Context(**split, options={"card": {"layout": False, "kernels": False}})
    tuning = hal.tune(doubler, SAMPLES, "t.json", backend="card", context=context, time_limit=500)
    assert (tuning.entry.options, tuning.entry.split.forced) == ({"graph": True}, ["Abs"])
    with load(**split) as session:
        assert session.run([-1])["y"].tolist() == [2]
        assert [node.backend for node in session.placement] == ["card", "onnxruntime"]
        assert session.report["card.graph"].source == "tuned file"


def test_a_device_that_no_backend_has_is_an_error():
    with pytest.raises(hal.BackendUnavailableError, match="no gpu:7"):
        hal.tune("doubler.onnx", SAMPLES, "t.json", context=hal.Context(devices="gpu:7"))


FP16 = {"context": {"gpu_fp16": True}}


@pytest.mark.parametrize(
    ("changes", "fields", "reason"),
    [
        ({}, {}, r"for the gpu, not the cpu: set devices=\['gpu'\]"),
        (
            {"hardware": Hardware.here().model_dump()},
            {"devices": "gpu"},
            "for the cpu, not the gpu",
        ),
        ({}, {"devices": "gpu:1"}, "gpu, Model A.*gpu, Model B"),
        (FP16, {"devices": "gpu", "gpu_fp16": False}, "conflicts with gpu_fp16=False"),
        (FP16, {"devices": "gpu", "fast_math": False}, "conflicts with fast_math=False"),
        ({}, {"devices": "gpu", "gpu_fp16": True}, "conflicts with gpu_fp16=True"),
        ({"split": {"fallback": "onnxruntime"}}, {"devices": "gpu"}, "fallback='onnxruntime'"),
        ({"split": {"forced": ["Add"]}}, {"devices": "gpu"}, r"force_unsupported=\['Add'\]"),
    ],
)
def test_an_entry_for_another_device_or_precision_is_skipped_whole(changes, fields, reason):
    write(changes | {"tuning_results": [{"kernel": 1}]})
    with pytest.warns(hal.OptionWarning, match=reason):
        session = load(**fields)
    with session:
        assert "card.graph" not in session.report
        assert session.get_tuning_results() == []


def test_the_preferred_device_decides_among_the_entries_of_several_backends():
    on_the_cpu = {
        "hardware": Hardware.here().model_dump(),
        "backend": "onnxruntime",
        "runtime_version": onnxruntime.__version__,
        "options": {},
    }
    write(on_the_cpu, {})
    for devices, backend in (("gpu,cpu", "card"), ("cpu,gpu", "onnxruntime")):
        context = hal.Context(devices=devices, tuned_file="t.json")
        with hal.load("doubler.onnx", context=context) as session:
            assert session.backend == backend


def test_an_entry_serves_the_same_card_in_another_slot_and_ignores_the_cpus_precision():
    write({"hardware": {"device": "gpu", "identity": "Model B"}} | FP16)
    with load(devices="gpu:1", cpu_fp16=False) as session:
        assert session.run([1.0001])["y"].tolist() == [2]


@pytest.mark.parametrize(
    "changes",
    [
        {"options": {"write_engines": True}},
        {"options": {"search_kernels": True}},
        {"options": {"rough": True}, "lossy": False},
        {"context": {"threads": 2}},
        {"context": {"devices": ["gpu:1"]}},
        {"context": {"run_options": {}}},
        {"tuning_results": [{"other": 1}]},
    ],
    ids=str,
)
def test_an_entry_can_set_only_what_the_search_could_have(changes):
    write(changes)
    with pytest.raises(hal.ContextError, match=r"t\.json is damaged"):
        load(devices="gpu")


def test_results_are_embedded_under_the_plugins_key_and_come_out_again(doubler):
    original, identity = doubler.read_bytes(), read_model(doubler, Cache(None)).identity
    for kernel in (1, 2):
        write({"tuning_results": [{"kernel": kernel}]})
        embed("t.json")
    assert json.loads(metadata()["card_kernels"]) == [{"kernel": 2}]
    assert read_model(doubler, Cache(None)).identity == identity
    assert "gpu, Model A" in embed()
    assert json.loads(embed("--json"))["metadata"] == {"card_kernels": [{"kernel": 2}]}
    with load(devices="gpu", tuned_file=None) as session:
        assert session.get_tuning_results() == [{"kernel": 2}]
        assert session.report["card.tuning_results"].source == "model"

    embed("--extract", "copy.json", "--remove")
    assert doubler.read_bytes() == original
    with load(devices="gpu", tuned_file="copy.json") as session:
        assert session.get_tuning_results() == [{"kernel": 2}]


def test_results_that_another_tool_embedded_are_loaded_and_kept(doubler):
    write({"tuning_results": [{"kernel": 1}]})
    model = onnx.load(doubler)
    onnx.helper.set_model_props(model, {"card_kernels": '[{"kernel": 9}]', "author": "someone"})
    onnx.save(model, doubler)
    before = metadata()
    for file, kernel in (("t.json", 1), (None, 9)):
        with load(devices="gpu", tuned_file=file) as session:
            assert session.get_tuning_results() == [{"kernel": kernel}]
    embed("t.json")
    assert json.loads(metadata()["card_kernels"]) == [{"kernel": 1}, {"kernel": 9}]
    embed("--remove")
    assert metadata() == before
