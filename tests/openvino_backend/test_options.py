"""Each option by its effect, and the translation for devices that can't be run here."""

import dataclasses
import time

import numpy as np
import pytest

import graphs
import hal
import hal_openvino
from hal.plugin.request import Request
from hal_openvino import hal_choose_device
from hal_openvino.options import OpenVinoOptions, configure

HARDWARE = {
    "cpu": {"native": "CPU", "name": "Some CPU", "types": ["FP32", "FP16"]},
    "gpu:0": {"native": "GPU.0", "name": "Intel(R) Graphics", "types": ["FP32", "FP16"]},
    "gpu:1": {"native": "GPU.1", "name": "NVIDIA GeForce", "types": ["FP32"]},
    "npu:0": {
        "native": "NPU",
        "name": "Intel(R) AI Boost",
        "types": ["FP16"],
        "properties": ["NPU_TURBO"],
    },
    "npu:1": {"native": "NPU.1", "name": "An older one", "types": ["FP16"], "properties": []},
}


def load(model, **options):
    return hal.load(model, "openvino", hal.Context(verify=False, **options))


def translated(**options):
    context, runtime = hal.Context(**options), {"hardware": HARDWARE}
    device = hal_choose_device(context, runtime)
    request = Request(
        "openvino", None, context, OpenVinoOptions(), runtime, device, 1, None, True, {}
    )
    return configure(request), request.outcomes


@pytest.mark.parametrize(
    ("options", "native", "precision"),
    [
        ({"cpu_fp16": True}, "CPU", "f16"),
        ({"devices": ["gpu"]}, "GPU.0", "f32"),
        ({"devices": ["gpu"], "gpu_fp16": True}, "GPU.0", "f16"),
        ({"devices": ["gpu"], "gpu_fp16": True, "vendor": "nvidia"}, "GPU.1", "f32"),
        ({"devices": ["npu", "cpu"], "vendor": "nvidia"}, "CPU", "f32"),
        ({"devices": ["npu"]}, "NPU", "f16"),
    ],
)
def test_devices_and_precision(options, native, precision):
    settings, outcomes = translated(**options)
    assert settings.open["device"] == native
    assert settings.open["config"]["INFERENCE_PRECISION_HINT"] == precision
    reduced = [outcomes[x].value for x in ("cpu_fp16", "gpu_fp16", "fast_math") if x in outcomes]
    assert any(reduced) == settings.prepare["fp16"] == (precision == "f16")
    assert settings.prepare["static_shapes"] == (native == "NPU")


@pytest.mark.parametrize(
    ("device", "level", "turbo"), [("npu:0", 4, "YES"), ("npu:0", 3, None), ("npu:1", 4, None)]
)
def test_the_highest_npu_frequency_is_turbo(device, level, turbo):
    settings, outcomes = translated(devices=[device], npu_frequency=level)
    assert settings.open["config"].get("NPU_TURBO") == turbo
    assert outcomes["npu_frequency"].status == ("applied" if turbo else "unsupported")


def test_properties_reach_the_runtime(monkeypatch):
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    def with_properties(properties):
        return load(graphs.mlp(), isolate=False, options={"openvino": {"properties": properties}})

    compiled, compile_model = [], openvino.Core.compile_model
    monkeypatch.setattr(
        openvino.Core,
        "compile_model",
        lambda *a: compiled.append(compile_model(*a)) or compiled[-1],
    )
    with_properties('{"CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE": "0.5"}').close()
    assert compiled[0].get_property("CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE") == 0.5
    with pytest.raises(hal.UnsupportedError, match="NO_SUCH_HINT"):
        with_properties({"NO_SUCH_HINT": True})
    with pytest.raises(hal.ContextError, match="use threads"):
        with_properties({"INFERENCE_NUM_THREADS": 1})


def test_compiled_models_are_cached_and_a_damaged_one_is_compiled_again(tmp_path, monkeypatch):
    assert [translated(devices=[x])[0].open["cache"] for x in ("cpu", "gpu", "npu")] == [0, 1, 1]

    def as_for_a_gpu(request):
        settings = configure(request)
        return dataclasses.replace(settings, open=settings.open | {"cache": True})

    def stamp_after_a_run():
        x = graphs.random(2, 64)
        with load(graphs.mlp(64), cache_dir=tmp_path, isolate=False) as session:
            np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-3)
        (blob,) = tmp_path.rglob("*.blob")
        return blob, blob.stat().st_mtime_ns

    monkeypatch.setattr(hal_openvino, "configure", as_for_a_gpu)
    blob, written = stamp_after_a_run()
    assert stamp_after_a_run() == (blob, written)
    content, middle = blob.read_bytes(), blob.stat().st_size // 2
    blob.chmod(0o600)
    blob.write_bytes(damaged := content[:middle] + b"\x7f" * 64 + content[middle + 64 :])
    assert stamp_after_a_run()[0].read_bytes() != damaged


def test_an_absent_device_is_an_error():
    with pytest.raises(hal.BackendUnavailableError, match="npu:7"):
        load(graphs.mlp(), devices=["npu:7"])


def test_cpu_fp16_changes_numbers_exactly_where_it_is_reported(recwarn):
    x = graphs.random(8, 256)
    with load(graphs.mlp(256), cpu_fp16=True) as session:
        error = np.abs(session.run(x)["y"] - graphs.mlp_result(x)).max()
        assert (session.report["cpu_fp16"].status == "applied") == (error > 1e-3)


@pytest.fixture
def fp16_guards(monkeypatch):
    """They go by the size of a number, so they work alike where fp32 does the computing."""
    from hal_openvino import nodes

    adapt = nodes.adapt
    monkeypatch.setattr(nodes, "adapt", lambda graph, fp16, careful: adapt(graph, True, careful))


@pytest.mark.parametrize("ending", ["y = Relu(p)", "y = Div(x, p)", "y = Tanh(p)"])
def test_an_overflow_of_fp16_is_an_error(fp16_guards, ending):
    text = f"(float[1, 4] x) => (float[1, 4] y) {{ p = MatMul(x, w) \n {ending} }}"
    with load(graphs.model(text, w=np.full((4, 4), 100, "f"))) as session:
        assert np.isfinite(session.run(np.full((1, 4), 100, "f"))["y"]).all()
        for too_large in (200, 1e5):
            with pytest.raises(hal.InputError, match="overflows fp16"):
                session.run(np.full((1, 4), too_large, "f"))


def test_weights_are_not_clamped_to_fp16(fp16_guards):
    with pytest.raises(hal.UnsupportedError, match="'w' holds 70000"):
        load(graphs.model("(float[1] x) => (float[1] y) { y = Mul(x, w) }", w=np.float32(7e4)))


@pytest.mark.parametrize(
    ("rows", "body"),
    [
        ("n", "a = MatMul(x, w) \n b = CumSum(a, one) \n y = MatMul(b, w)"),
        ("1600000", "a = MatMul(x, w) \n b = CumSum(a, one) \n y = MatMul(b, w)"),
        ("n", "a = MatMul(x, wide) \n b = CumSum(a, one) \n y = ReduceMean(b)"),
    ],
)
def test_the_system_allocator_gives_memory_back(workers, rows, body):
    weights = {"w": graphs.random(32, 32), "wide": graphs.random(32, 5000), "one": 1}
    model = graphs.model(f"(float[{rows}, 32] x) => (float[a, b] y) {{ {body} }}", **weights)
    x = np.ones((10_000 if "wide" in body else 1_600_000, 32), np.float32)
    with load(model, allocator="system") as session:
        (worker,) = workers()
        before = worker.memory_info().rss
        for _ in range(2):
            assert np.isfinite(session.run(x)["y"]).all()
            assert worker.memory_info().rss - before < 50e6


def test_nodes_are_timed_for_each_run_under_the_models_names():
    model = graphs.model(
        """(float[n, 512] x) => (float[n, 512] y) {
            [product] p = MatMul(x, w) \n s = Add(p, b) \n r = Relu(s)
            \n [sums] y = CumSum(r, one) }""",
        w=graphs.random(512, 512),
        b=graphs.random(512),
        one=1,
    )
    with load(model, profiling=True) as session:
        for rows in (4000, *[1] * 110):
            session.run(graphs.random(rows, 512))
        runs = session.profile().runs
    for run in runs:
        nodes = [event for event in run.events if event.kind == "node"]
        assert [(x.name, x.op_type) for x in nodes] == [("product", "MatMul"), ("sums", "CumSum")]
        # The runtime's own figures are means, which the first run would keep far too high.
        assert sum(node.duration for node in nodes) < run.duration + 5e-4
    assert runs[0].events[1].duration > 1e-3


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose(capfd, verbose):
    with load(graphs.mlp(), verbose=verbose) as session:
        session.run(graphs.random(1, 8))
    assert ("FullyConnected" in "".join(capfd.readouterr())) == verbose


def test_idle_threads_do_not_spin(workers):
    with load(graphs.mlp(512), threads=2) as session:
        session.run(graphs.random(512, 512))
        before = sum(workers()[0].cpu_times()[:2])
        time.sleep(0.3)
        assert sum(workers()[0].cpu_times()[:2]) - before < 0.05
