"""Each option by its effect, and the translation for devices that can't be run here."""

import time

import numpy as np
import pytest

import graphs
import hal
from hal.session import runner
from hal.tuning.target import Target

HARDWARE = {
    "cpu": {"native": "CPU", "types": ["FP32", "FP16"]},
    "gpu:0": {"native": "GPU.0", "types": ["FP32", "FP16"]},
    "gpu:1": {"native": "GPU.1", "types": ["FP32"]},
    "npu:0": {"native": "NPU", "types": ["FP16"], "properties": ["NPU_TURBO"]},
    "npu:1": {"native": "NPU.1", "types": ["FP16"], "properties": []},
}
NAMES = ["Some CPU", "Intel(R) Graphics", "NVIDIA GeForce", "Intel(R) AI Boost", "An older one"]
FACTS = {
    "version": "1",
    "devices": list(HARDWARE),
    "device_names": dict(zip(HARDWARE, NAMES, strict=True)),
    "hardware": HARDWARE,
}
EVERYWHERE = {"INFERENCE_PRECISION_HINT": "f16", "PERF_COUNT": False}


def load(model, **options):
    return hal.load(model, "openvino", hal.Context(verify=False, **options))


@pytest.fixture
def compilations(monkeypatch):
    """Pretends to have HARDWARE. Lists the model, device and properties of each compilation, which
    the CPU then does in fp32."""
    import openvino

    calls, compile_model = [], openvino.Core.compile_model

    def on_the_cpu(core, model, device, properties):
        calls.append((model, device, properties))
        cache = {name: properties[name] for name in properties.keys() & {"CACHE_DIR"}}
        return compile_model(core, model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", **cache})

    monkeypatch.setattr(openvino.Core, "compile_model", on_the_cpu)
    monkeypatch.setattr(runner, "probe", lambda *_: FACTS)
    return calls


def report_after_a_run(**options):
    x = graphs.random(2, 64)
    with load(graphs.mlp(64), isolate=False, **options) as session:
        np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-3)
        return session.report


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
def test_devices_and_precision(compilations, recwarn, options, native, precision):
    report = report_after_a_run(**options)
    ((model, device, properties),) = compilations
    assert (device, properties["INFERENCE_PRECISION_HINT"]) == (native, precision)
    reduced = [report[x].value for x in ("cpu_fp16", "gpu_fp16", "fast_math") if x in report]
    assert any(reduced) == (precision == "f16")
    assert (len(model.outputs) > 1) == (precision == "f16")  # Guards against an overflow.
    assert model.is_dynamic() == (native != "NPU")


def test_tuning_tells_accelerators_apart_by_name(monkeypatch):
    monkeypatch.setattr("hal.tuning.target.runtime_facts", lambda *_: FACTS)
    target = Target.of("openvino", hal.Context(devices=["gpu"], vendor="nvidia"))
    assert "NVIDIA GeForce" in repr(target.hardware)


@pytest.mark.parametrize(
    ("device", "level", "turbo"),
    [("npu:0", 4, {"NPU_TURBO": "YES"}), ("npu:0", 3, {}), ("npu:1", 4, {})],
)
def test_the_highest_npu_frequency_is_turbo(compilations, recwarn, device, level, turbo):
    report = report_after_a_run(devices=[device], npu_frequency=level)
    assert [call[1:] for call in compilations] == [(HARDWARE[device]["native"], EVERYWHERE | turbo)]
    assert report["npu_frequency"].status == ("applied" if turbo else "unsupported")


def test_properties_reach_an_accelerator_as_text(compilations, recwarn, monkeypatch):
    monkeypatch.setattr("openvino.Core.query_model", lambda *_: {})
    properties = {"NPU_TILES": 2, "NPU_QDQ_OPTIMIZATION": True}
    report_after_a_run(devices=["npu"], options={"openvino": {"properties": properties}})
    assert compilations[0][2] == EVERYWHERE | {"NPU_TILES": "2", "NPU_QDQ_OPTIMIZATION": "YES"}


@pytest.mark.parametrize(
    "options",
    [
        {"properties": '{"CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE": "0.5"}'},
        {"properties.CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE": 0.5},
    ],
)
def test_properties_reach_the_runtime(monkeypatch, options):
    import openvino

    compiled, compile_model = [], openvino.Core.compile_model
    monkeypatch.setattr(
        openvino.Core,
        "compile_model",
        lambda *a: compiled.append(compile_model(*a)) or compiled[-1],
    )
    assert (
        report_after_a_run(options={"openvino": options})["openvino.properties"].status == "applied"
    )
    assert compiled[0].get_property("CPU_SPARSE_WEIGHTS_DECOMPRESSION_RATE") == 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NO_SUCH_HINT", True),
        ("PERFORMANCE_HINT", "FAST"),
        ("ENABLE_MMAP", "maybe"),  # OpenVINO's own message lacks the key.
        ("FULL_DEVICE_NAME", "read-only"),
        ("LOG_LEVEL", ["a list"]),
        ("LOG_LEVEL", "\ud800"),
        ("INFERENCE_NUM_THREADS", 1),
        ("CACHE_PATH", "unchecked"),
    ],
)
@pytest.mark.parametrize("context", [{}, {"fallback": "onnxruntime"}])
def test_a_bad_property_is_named(name, value, context):
    properties = {"EXECUTION_MODE_HINT": "ACCURACY", name: value}
    with pytest.raises(hal.ContextError, match=name) as caught:
        load(
            graphs.mlp(), isolate=False, options={"openvino": {"properties": properties}}, **context
        )
    assert ".cpp" not in str(caught.value)


def test_a_bad_property_fails_the_load_even_if_only_a_run_would_compile():
    with pytest.raises(hal.ContextError, match="NO_SUCH_HINT"):
        load(graphs.mlp(), options={"openvino": {"properties.NO_SUCH_HINT": 1, "static_shapes": 1}})


@pytest.mark.parametrize(
    ("options", "cached"),
    [
        ({"devices": ["cpu"]}, False),
        ({"devices": ["gpu"]}, True),
        ({"devices": ["npu"]}, True),
        ({"devices": ["gpu"], "cache": False}, False),
        ({"devices": ["gpu"], "verbose": True}, False),
    ],
)
def test_only_accelerators_get_a_cache(compilations, recwarn, tmp_path, options, cached):
    report_after_a_run(cache_dir=tmp_path, **options)
    folders = [str(blob.parent) for blob in tmp_path.rglob("*.blob")] or [None]
    assert [call[2].get("CACHE_DIR") for call in compilations] == folders
    assert (folders != [None]) == cached


def test_a_damaged_compiled_model_is_compiled_again(compilations, recwarn, tmp_path):
    def stamp_after_a_run():
        report_after_a_run(cache_dir=tmp_path, devices=["gpu"])
        (blob,) = tmp_path.rglob("*.blob")
        return blob, blob.stat().st_mtime_ns

    blob, written = stamp_after_a_run()
    assert stamp_after_a_run() == (blob, written)
    content, middle = blob.read_bytes(), blob.stat().st_size // 2
    blob.chmod(0o600)
    blob.write_bytes(damaged := content[:middle] + b"\x7f" * 64 + content[middle + 64 :])
    again = stamp_after_a_run()
    assert blob.read_bytes() != damaged
    assert stamp_after_a_run() == again


def test_compiling_again_uses_the_cache_while_it_is_unchanged(compilations, recwarn, tmp_path):
    x = np.ones((40_000, 64), np.float32)  # After so large a run, the compiled model is let go.
    options = {"devices": ["gpu"], "allocator": "system", "isolate": False, "cache_dir": tmp_path}
    with load(graphs.mlp(64), **options) as session:
        for _ in range(2):
            session.run(x)
        (blob,) = tmp_path.rglob("*.blob")
        blob.chmod(0o600)
        blob.write_bytes(b"damaged")
        session.run(x)
    assert ["CACHE_DIR" in call[2] for call in compilations] == [True, True, False]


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
