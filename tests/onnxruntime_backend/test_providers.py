"""Choosing and configuring providers, on machines that are only described.

These see what the runtime is asked for. What it then does is for tests/lanes and tests/cuda.
"""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.plugin import Preparation
from hal.runtime.local import LocalRuntime
from hal.session import runner
from hal.storage.cache import Cache
from hal_onnxruntime.driver import hardware, opening, providers, sessions
from hal_onnxruntime.driver.hardware import CUDA, QNN, TENSORRT, WEBGPU


def offer(provider, device, vendor, **more):
    kind, _, index = device.partition(":")
    return hardware._offer(provider, kind, int(index or 0), vendor, "a chip", **more)


WORKSTATION = [
    *(offer(CUDA, f"gpu:{index}", "nvidia") for index in (0, 1)),
    *(offer(TENSORRT, f"gpu:{index}", "nvidia", automatic=False) for index in (0, 1)),
    offer(WEBGPU, "gpu", "amd"),
    offer(QNN, "npu", "qualcomm"),
]


@pytest.fixture(autouse=True)
def _workstation(monkeypatch):
    facts = hardware.probe()
    offers = [*facts["offers"], *WORKSTATION]
    described = facts | {"offers": offers, "providers": [item["provider"] for item in offers]}
    monkeypatch.setattr(runner, "probe", lambda *_: described)


class Asked(BaseException):
    pass


@pytest.fixture
def asked(monkeypatch):
    """Gives the arguments with which a load would open its network."""

    def stop(self, arguments):
        raise Asked(arguments())

    monkeypatch.setattr(LocalRuntime, "open", stop)

    def arguments(own=(), model=None, **fields):
        context = hal.Context(options={"onnxruntime": dict(own)}, **fields)
        with pytest.raises(Asked) as caught:
            hal.load(model or graphs.mlp(), context=context)
        return caught.value.args[0]

    return arguments


@pytest.fixture
def chain(asked):
    return lambda *given, **fields: dict(asked(*given, **fields)["device"]["chain"])


@pytest.mark.parametrize(
    ("own", "fields", "provider", "index"),
    [
        ({}, {"devices": "gpu"}, CUDA, 0),
        ({}, {"devices": "gpu:1"}, CUDA, 1),
        ({}, {"devices": ["gpu:2", "npu", "cpu"]}, QNN, 0),
        ({}, {"devices": "gpu", "vendor": "AMD"}, WEBGPU, 0),
        ({}, {"devices": ["gpu", "npu"], "vendor": "qualcomm"}, QNN, 0),
        ({"provider": "trt", "device_id": 1}, {}, TENSORRT, 1),
        ({"provider": "webgpu"}, {"devices": ["npu", "gpu"]}, WEBGPU, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:.*computes floats in fp16")
def test_the_choice(asked, own, fields, provider, index):
    device = asked(own, **fields)["device"]
    assert (device["chain"][0][0], device["index"]) == (provider, index)


def test_the_cpu_is_the_default_beside_any_hardware(asked):
    assert asked()["device"] is None


@pytest.mark.parametrize(
    ("own", "fields"),
    [
        ({}, {"devices": "gpu:2"}),
        ({}, {"devices": "gpu", "vendor": "intel"}),
        ({"provider": "cuda", "device_id": 2}, {}),
        ({"provider": "cuda"}, {"devices": "npu"}),
        ({"provider": "cudda"}, {}),
    ],
)
def test_nothing_stands_in_unasked(own, fields):
    with pytest.raises(hal.BackendUnavailableError, match="cuda on gpu:1"):
        hal.load(graphs.mlp(), context=hal.Context(options={"onnxruntime": own}, **fields))


@pytest.mark.parametrize(
    ("provider", "advice"),
    [
        ("CoreML", "wheel for macOS"),
        ("cudda", "nearest name is cuda"),
        ("rocm", "pip install onnxruntime-rocm`"),
        ("directml", "uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-direc"),
    ],
)
def test_an_absent_provider_comes_with_advice(provider, advice):
    options = {"onnxruntime": {"provider": provider}}
    with pytest.raises(hal.BackendUnavailableError, match=advice):
        hal.load(graphs.mlp(), context=hal.Context(options=options))
    with pytest.warns(hal.OptionWarning, match=f"isn't installed.*{advice}"):
        hal.load(graphs.mlp(), context=hal.Context(options=options, devices=["gpu", "cpu"])).close()


def test_a_wheel_that_was_installed_over_gets_only_the_command_that_restores_it(monkeypatch):
    problems = [*hardware._overwritten(["onnxruntime_openvino-1.24.1.dist-info"], set())]
    monkeypatch.setattr(runner, "probe", lambda *_: hardware.probe() | {"problems": problems})
    context = hal.Context(options={"onnxruntime": {"provider": "openvino"}})
    with pytest.raises(hal.BackendUnavailableError, match="installed over") as caught:
        hal.load(graphs.mlp(), context=context)
    assert str(caught.value).count("pip install") == 1


def test_cuda_is_exact_by_default(chain):
    assert chain(devices="gpu") == {
        CUDA: {
            "device_id": "0",
            "use_tf32": "0",
            "cudnn_conv_algo_search": "HEURISTIC",
            "prefer_nhwc": "0",
            "tunable_op_enable": "0",
            "tunable_op_tuning_enable": "0",
        }
    }
    own = {"cudnn_conv_algo_search": 0, "prefer_nhwc": True, "tune_ops": True}
    values = chain(own, devices="gpu:1", fast_math=True)[CUDA].values()
    assert list(values) == ["1", "1", "EXHAUSTIVE", "1", "1", "1"]


def test_tensorrt_leaves_the_rest_to_cuda_and_has_its_defaults(chain, tmp_path):
    asked = chain({"provider": "trt"}, cache_dir=tmp_path, gpu_fp16=True)
    assert list(asked) == [TENSORRT, CUDA]
    for kind in ("engine", "timing"):
        assert Path(asked[TENSORRT].pop(f"trt_{kind}_cache_path")).is_relative_to(tmp_path)
    assert asked[TENSORRT] == {
        "device_id": "0",
        "trt_max_workspace_size": "2147483647",
        "trt_max_partition_iterations": "10",
        "trt_min_subgraph_size": "5",
        "trt_fp16_enable": "True",
        "trt_detailed_build_log": "False",
        "trt_engine_cache_enable": "True",
        "trt_timing_cache_enable": "True",
        "trt_dump_subgraphs": "False",
    }


@pytest.mark.parametrize("named", [False, True])
def test_no_engine_is_shared_between_weights_or_precisions(chain, named, tmp_path):
    own = {"provider": "trt"} | ({"trt_engine_cache_path": tmp_path / "engines"} if named else {})
    ways = [(0, {}), (1, {}), (0, {"fast_math": True}), (0, {"gpu_fp16": True}), (0, {})]
    *folders, again = (
        chain(own, graphs.mlp(seed=seed), cache_dir=tmp_path, **fields)[TENSORRT][
            "trt_engine_cache_path"
        ]
        for seed, fields in ways
    )
    assert (len(set(folders)), again) == (4, folders[0])
    assert ("engines" in Path(again).parts) == named


@pytest.mark.parametrize("named", [False, True])
def test_models_share_tensorrts_timings(chain, named, tmp_path):
    own = {"provider": "trt"} | ({"trt_timing_cache_path": tmp_path / "timings"} if named else {})
    folders = {
        chain(own, graphs.mlp(seed=seed), cache_dir=tmp_path)[TENSORRT]["trt_timing_cache_path"]
        for seed in (0, 1)
    }
    assert folders == {str(tmp_path / ("timings" if named else "tensorrt-timings.hal-shared"))}


def test_tensorrts_timings_are_listed_evicted_and_cleared(chain, tmp_path, monkeypatch):
    folder = Path(chain({"provider": "trt"}, cache_dir=tmp_path)[TENSORRT]["trt_timing_cache_path"])
    cache = Cache(tmp_path)
    monkeypatch.setenv("HAL_CACHE_MB", "1")
    for remove in (lambda: chain(devices="gpu", cache_dir=tmp_path), cache.clear):
        folder.mkdir()
        (folder / TIMINGS).write_bytes(bytes(2 << 20))
        assert ("(tensorrt-timings)", 2 << 20) in [(x.model, x.bytes) for x in cache.listings()]
        remove()
        assert not folder.exists()


@pytest.fixture
def on_the_cpu(monkeypatch):
    """Opens a device's network on the CPU. `before_load` and `before_run` stand for the device."""

    def open_network(arguments, before_load=list, before_run=list):
        def session_on(chain, place, source, options):
            before_load()
            session = sessions.new_session(source, options)
            run = session.run
            session.run = lambda *given: (before_run(), run(*given))[1]
            return session

        monkeypatch.setattr(providers, "session_on", session_on)
        return opening.open_network(**arguments)

    monkeypatch.setattr(providers, "start", lambda *_: {})
    monkeypatch.setattr(providers, "refuse_after_fork", lambda _: None)
    return open_network


TIMINGS = "TensorrtExecutionProvider_cache_sm90.timing"
NODE = "TensorrtExecutionProvider_TRTKernel_graph_main_123_1_1"
ENGINE = f"{NODE}_fp16_sm90.engine"


@pytest.mark.parametrize(
    ("when", "complaint", "damaged"),
    [
        (
            "before_load",
            f"TensorRT EP could not deserialize engine from cache: x/{ENGINE}",
            "engine",
        ),
        ("before_load", f"TensorRT EP could not create timing cache: x/{TIMINGS}", "timing"),
        (
            "before_run",
            f"Name:'{NODE}' Status Message: TensorRT EP Failed to Build Engine.",
            "engine",
        ),
        ("before_run", f"TensorRT EP could not create timing cache: x/{TIMINGS}", "timing"),
        ("before_load", "CUDA failure 2: out of memory", None),
        ("before_run", "TensorRT EP failed to build engine.", None),
    ],
)
def test_only_a_damaged_cache_is_deleted(asked, on_the_cpu, tmp_path, when, complaint, damaged):
    arguments = asked({"provider": "trt"}, cache_dir=tmp_path)
    native, feeds = arguments["device"]["chain"][0][1], {"x": graphs.random(2, 8)}
    files = {
        kind: Path(native[f"trt_{kind}_cache_path"], name)
        for kind, name in (("engine", ENGINE), ("timing", TIMINGS))
    }
    for path in files.values():
        path.parent.mkdir()
        path.touch()
    (another_gpus := files["timing"].with_name(TIMINGS.replace("90", "86"))).touch()
    (another_parts := files["engine"].with_name(ENGINE.replace("_1_1", "_1_10"))).touch()

    def fail():
        if not damaged or files[damaged].exists():
            raise RuntimeError(complaint)

    network = None
    if damaged and when == "before_load":
        network = on_the_cpu(arguments, fail)
    else:
        with pytest.raises(RuntimeError, match="builds it again" if damaged else complaint):  # noqa: PT012
            network = on_the_cpu(arguments, **{when: fail})
            network.run(feeds)
    assert [kind for kind, path in files.items() if not path.exists()] == [damaged] * bool(damaged)
    assert another_gpus.exists()
    assert another_parts.exists()
    if damaged:
        np.testing.assert_allclose(network.run(feeds)[0], graphs.mlp_result(feeds["x"]), atol=1e-5)


def test_a_damaged_cache_cannot_keep_tensorrt_from_starting(asked, monkeypatch, tmp_path):
    own = {"provider": "trt", "trt_min_subgraph_size": 1, "trt_dump_subgraphs": True}
    chain, tried = asked(own, cache_dir=tmp_path)["device"]["chain"], {}

    def session_on(chain, place, source, options):
        tried.update(chain[0][1])
        return sessions.new_session(source, options)

    monkeypatch.setattr(providers, "session_on", session_on)
    monkeypatch.setattr(providers, "_READIERS", {})
    monkeypatch.setattr(providers, "_started", {})
    providers.start(chain, ("gpu", 0), True, False)
    assert tried["trt_min_subgraph_size"] == "1"
    assert not [name for name in tried if "cache" in name or "dump" in name]


@pytest.fixture
def build(monkeypatch):
    """Describes a vendor's build, by the provider that it adds."""

    def describe(name, intels=("CPU", "GPU.0", "GPU.1", "NPU.AUTO")):
        monkeypatch.setattr(hardware.platform, "machine", lambda: "arm64")
        monkeypatch.setattr(hardware, "started_in", set())
        native = hardware.ort.capi._pybind_state
        monkeypatch.setattr(native, "get_available_openvino_device_ids", lambda: intels, False)
        full = [f"{one}ExecutionProvider" for one in ("CPU", name)]
        offers = [x for one in full for x in hardware._FINDERS.get(one, hardware._other)(one)]
        facts = hardware.probe() | {"offers": offers}
        monkeypatch.setattr(runner, "probe", lambda *_: facts)
        return f"{name}ExecutionProvider"

    return describe


def coreml(units, form):
    return {"MLComputeUnits": units, "ModelFormat": form}


@pytest.mark.parametrize(
    ("name", "own", "fields", "device", "native"),
    [
        ("CoreML", {"provider": "coreml"}, {}, "gpu", coreml("CPUAndGPU", "MLProgram")),
        (
            "CoreML",
            {"provider": "coreml"},
            {"devices": "cpu"},
            "cpu",
            coreml("CPUOnly", "MLProgram"),
        ),
        (
            "CoreML",
            {},
            {"devices": "gpu", "gpu_fp16": True},
            "gpu",
            coreml("CPUAndGPU", "NeuralNetwork"),
        ),
        (
            "CoreML",
            {},
            {"devices": "npu", "fast_math": True},
            "npu",
            coreml("CPUAndNeuralEngine", "NeuralNetwork"),
        ),
        (
            "CoreML",
            {},
            {"devices": "npu,gpu", "fast_math": True},
            "npu",
            coreml("ALL", "NeuralNetwork"),
        ),
        (
            "CoreML",
            {"provider": "coreml", "provider_options": {"MLComputeUnits": "CPUOnly"}},
            {"devices": "gpu,npu,cpu"},
            "cpu",
            coreml("CPUOnly", "MLProgram"),
        ),
        (
            "CoreML",
            {"provider": "coreml", "provider_options": {"MLComputeUnits": "ALL"}},
            {"devices": "gpu"},
            "gpu",
            coreml("ALL", "MLProgram"),
        ),
        ("Dml", {"provider": "directml", "device_id": 2}, {}, "gpu:2", {"device_id": "2"}),
        (
            "Dml",
            {"provider": "dml", "provider_options": {"device_id": 1}},
            {},
            "gpu:1",
            {"device_id": "1"},
        ),
        ("MIGraphX", {}, {"devices": "gpu:1", "vendor": "amd"}, "gpu:1", {"device_id": "1"}),
        (
            "CANN",
            {},
            {"devices": "npu"},
            "npu",
            {"device_id": "0", "precision_mode": "must_keep_origin_dtype"},
        ),
        (
            "OpenVINO",
            {"provider": "openvino"},
            {"devices": "gpu:1"},
            "gpu:1",
            {"device_type": "GPU.1", "precision": "FP32"},
        ),
        (
            "OpenVINO",
            {"provider": "openvino", "device_id": 1},
            {},
            "gpu:1",
            {"device_type": "GPU.1", "precision": "FP32"},
        ),
    ],
)
def test_vendors_providers(asked, build, name, own, fields, device, native):
    provider = build(name)
    given = asked(own, strict=True, **fields)["device"]
    assert given["chain"] == [[provider, native]]
    assert f"{given['kind']}:{given['index']}".removesuffix(":0") == device


def test_the_neural_engine_gets_no_fp16_unasked(chain, build):
    provider = build("CoreML")
    with pytest.warns(hal.BackendWarning, match="keeps float32 nodes off it"):
        assert chain(devices="npu") == {provider: coreml("CPUAndNeuralEngine", "MLProgram")}


@pytest.mark.parametrize("own", [{}, {"provider": "openvino"}])
def test_an_npu_with_only_fp16_is_used_with_a_warning(asked, build, own):
    if own:
        build("OpenVINO")
    for devices in ("npu", "npu,cpu"):
        with pytest.warns(hal.BackendWarning, match="fp16: set fast_math=True"):
            assert asked(own, devices=devices)["device"]["kind"] == "npu"
    assert asked(own, devices="npu", fast_math=True)["device"]["kind"] == "npu"
    with pytest.raises(hal.Error, match="fp16, whatever is asked"):
        asked(own, devices="npu", fast_math=False, strict=True)


def test_openvinos_absent_gpu_is_neither_listed_nor_replaced(asked, build):
    build("OpenVINO", ["CPU"])
    with pytest.raises(hal.BackendUnavailableError, match=r"only cpu, openvino \([^)]*\)(\.|$)"):
        asked({"provider": "openvino", "device_id": 0})


def test_a_listed_cpu_stands_in_for_the_device_type(asked, build):
    build("OpenVINO", ["CPU"])
    own = {"provider": "openvino", "provider_options": {"device_type": "GPU"}}
    assert not asked(own, devices="gpu,cpu")["device"]
    for fields in ({}, {"devices": "gpu"}, {"devices": "cpu"}):
        with pytest.raises(hal.BackendUnavailableError, match="has no gpu for"):
            asked(own, **fields)


def test_a_device_type_may_carry_its_precision(chain, build, monkeypatch, tmp_path):
    provider, native, guards = build("OpenVINO"), {"device_type": "GPU_FP16"}, []
    monkeypatch.setattr(Preparation, "guard", lambda _, *more: guards.extend(more))
    own = {"provider": "openvino", "provider_options": native}
    assert chain(own, cache_dir=tmp_path) == {provider: native}
    assert any("fp16" in guard.problem for guard in guards)


def test_directml_runs_one_call_at_a_time(asked, build, on_the_cpu, tmp_path):
    build("Dml")
    inside = threading.Lock()

    def alone():
        assert inside.acquire(blocking=False)
        time.sleep(0.01)
        inside.release()

    network = on_the_cpu(asked(devices="gpu", cache_dir=tmp_path), before_run=alone)
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(network.run, [{"x": graphs.random(2, 8)}] * 8))) == 8


def test_tensorrt_is_given_no_weight_to_clamp(chain):
    model = graphs.model("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([1, 1e6]))
    assert chain({"provider": "trt"}, model, gpu_fp16=True)[TENSORRT]["trt_fp16_enable"] == "False"


def test_a_real_npus_fp16_is_never_silent(asked, monkeypatch, tmp_path):
    guards = []
    monkeypatch.setattr(Preparation, "guard", lambda _, *more: guards.extend(more))
    with pytest.warns(hal.BackendWarning, match="computes floats in fp16"):
        asked(devices="npu", cache_dir=tmp_path)
    assert (0, -65504, 65504) in [guard[:3] for guard in guards]


def test_each_frequency_has_its_mode(chain):
    for level, mode in enumerate(["power_saver", "balanced", "high_performance", "burst"], 1):
        asked = chain(devices="npu", npu_frequency=level, fast_math=level > 3)[QNN]
        fp16 = str(int(level > 3))
        assert asked == {"enable_htp_fp16_precision": fp16, "htp_performance_mode": mode}


def test_provider_options_are_added_and_override_nothing(chain):
    own = {"provider": "cuda", "provider_options": {"gpu_mem_limit": 1 << 30}}
    assert chain(own)[CUDA]["gpu_mem_limit"] == "1073741824"
    with pytest.raises(hal.ContextError, match="device_id"):
        chain({"provider": "cuda", "provider_options": {"device_id": 1}})


@pytest.mark.usefixtures("on_the_cpu")
def test_provider_options_are_blamed_only_if_it_loads_without_them(asked, monkeypatch, tmp_path):
    def session_on(chain, place, source, options):
        if culprit in chain[0][1]:
            raise ImportError(f"can't parse {culprit}")
        return sessions.new_session(source, options)

    monkeypatch.setattr(providers, "session_on", session_on)
    own = {"provider": "cuda", "provider_options": {"gpu_mem_limit": "x", "sdpa_kernel": 1}}
    arguments, culprit = asked(own, cache_dir=tmp_path), "gpu_mem_limit"
    with pytest.raises(opening.ContextError, match=r"options \{'gpu_mem_limit': 'x'\}: can't"):
        opening.open_network(**arguments)
    culprit = "use_tf32"  # One of hal's own.
    with pytest.raises(ImportError, match="can't parse use_tf32"):
        opening.open_network(**arguments)


def test_a_gpu_gets_standard_operators_and_none_of_the_runtimes_metadata(asked, tmp_path):
    model = graphs.mlp()
    model.metadata_props.add(key="tuning_results", value="[]")
    source = asked(model=model, devices="gpu", gpu_fp16=True, cache_dir=tmp_path)["source"]
    given = onnx.load(source["model"])
    onnx.checker.check_model(given, full_check=True)
    assert not given.metadata_props


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_the_runtime_leaves_out_is_an_error():
    with pytest.raises(ImportError, match="XnnpackExecutionProvider doesn't start"):
        providers.start([("XnnpackExecutionProvider", {})], ("cpu", 0), False, False)


def test_any_installed_provider_can_be_named():
    context = hal.Context(options={"onnxruntime": {"provider": "azure"}})
    with pytest.warns(hal.BackendWarning, match="azure took none of the nodes"):
        session = hal.load(graphs.mlp(), context=context)
    with session:
        x = graphs.random(2, 8)
        np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)
        assert {node.reason for node in session.placement} == {"azure left it to the CPU"}


@pytest.mark.parametrize(
    ("listed", "count"),
    [(None, 4), ("", 0), ("-1", 0), ("2, 0", 2), ("0,7,1", 1), ("GPU-1a,MIG-2b", 2)],
)
def test_cuda_visible_devices(listed, count):
    assert hardware.visible_count(4, listed) == count


@pytest.mark.parametrize(
    ("record", "hidden"),
    [
        ("gpu-1.32.0", True),
        ("directml-1.24.4", True),
        ("migraphx-1.27.1", True),
        ("qnn-1.23.0", True),
        ("qnn-2.9.0", False),
        ("extensions-0.15.0", False),
    ],
)
def test_any_vendors_wheel_that_was_installed_over(record, hidden):
    problems = hardware._overwritten([f"onnxruntime_{record}.dist-info"], {sessions.CPU})
    assert [f"pip install onnxruntime-{record.partition('-')[0]}`" in x for x in problems] == [
        True
    ] * hidden


def test_backends_notices_an_overwritten_gpu_package(tmp_path):
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    code = "from hal.runtime.catalogue import backend_info as f; print(f('onnxruntime').reason)"
    fixes = [
        "pip uninstall -y onnxruntime onnxruntime-gpu"
        in subprocess.check_output([sys.executable, "-c", code], env=os.environ | extra, text=True)
        for extra in ({}, {"PYTHONPATH": str(tmp_path)})
    ]
    assert fixes == [False, True]
