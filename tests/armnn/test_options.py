import functools
import json
import subprocess
import sys
import warnings
from types import SimpleNamespace

import filelock
import numpy as np
import onnx
import pytest

import hal
import hal_armnn
from graphs import mlp, mlp_result, model, random
from hal.config import registry
from hal.plugin import BackendWarning, Request
from hal.runtime.connect import locate
from hal_armnn import cl_tuning, hal_tuning_candidates
from hal_armnn.compute import choose_device, report_placement
from hal_armnn.configuring import configure
from hal_armnn.options import ArmNNOptions
from tflite_graphs import Net

FP16 = hal.Context(cpu_fp16=True, verify=False)
ON_REFERENCE = hal.Context(options={"armnn": {"compute": "CpuRef"}})
X86 = {"compute": ["CpuRef"], "devices": ["cpu"], "no_gpu": "GpuAcc isn't installed"}
X86 |= dict.fromkeys(["fp16_instructions", "fp16_kernels", "fp32_shortcuts"], False)
ARM = X86 | {"compute": ["CpuAcc", "CpuRef"]}
MALI = ARM | {"compute": ["GpuAcc", "CpuAcc", "CpuRef"], "devices": ["cpu", "gpu"]}
MALI |= {"gpu_fp16_kernels": True, "gpu_tuner": True}


def requested(runtime, own=None, source="caller", **fields):
    """For an Arm NN that describes itself so."""
    context, options = hal.Context(**fields), ArmNNOptions(**own or {})
    sources = dict.fromkeys([*fields, *(f"armnn.{name}" for name in own or {})], source)
    device, threads = choose_device(context, options, runtime), fields.get("threads", 4)
    network = SimpleNamespace(format="onnx")
    return Request(
        "armnn", network, context, options, runtime, device, threads, None, True, sources
    )


def configured(runtime, own=None, **fields):
    request = requested(runtime, own, **fields)
    return configure(request), request.outcomes


def test_the_reference_backend_is_reported_as_slow_and_single_threaded():
    with hal.load(mlp(), "armnn", ON_REFERENCE) as session:
        assert session.report["armnn.compute"].value == ("CpuRef",)
        assert "slow reference" in session.report["armnn.compute"].reason
        assert (session.report["threads"].value, session.report["threads"].status) == (1, "applied")


def test_the_reference_backend_is_warned_of_unless_it_was_named():
    with pytest.warns(BackendWarning, match="CpuRef is Arm NN's slow reference"):
        configured(X86, strict=True)
    with warnings.catch_warnings(action="error"):
        configured(ARM)
        hal.load(mlp(), "armnn", ON_REFERENCE).close()


@pytest.mark.parametrize(
    ("fields", "own", "reason"),
    [
        ({"threads": 2}, {}, "one thread"),
        ({"fast_math": True}, {}, "no shortcuts"),
        ({"gpu_fp16": True}, {}, "runs on the cpu"),
        ({}, {"gpu_profiling": True}, "for GpuAcc"),
        ({}, {"cached_network_file": "kernels"}, "for GpuAcc"),
        ({}, {"cl_tuned_parameters_file": "tuned"}, "for GpuAcc"),
        ({}, {"cl_tuned_parameters_mode": "UpdateTunedParameters"}, "for GpuAcc"),
        ({}, {"cl_tuning_level": "normal"}, "for GpuAcc"),
        ({}, {"mlgo_cl_tuned_parameters_file": "mlgo"}, "for GpuAcc"),
    ],
)
def test_what_it_cannot_do_raises_under_strict(fields, own, reason):
    context = hal.Context(strict=True, options={"armnn": {"compute": "CpuRef", **own}}, **fields)
    with pytest.raises(hal.UnsupportedError, match=f"{next(iter(fields | own))} .*{reason}"):
        hal.load(mlp(), "armnn", context)


@pytest.mark.parametrize("compute", ["CpuAc", [], ["CpuRef", "EthosNAcc"]])
def test_compute_takes_only_known_names(compute):
    with pytest.raises(hal.ContextError, match="compute"):
        hal.load(mlp(), "armnn", hal.Context(options={"armnn": {"compute": compute}}))


def test_a_missing_compute_backend_is_passed_over_only_for_one_that_is_listed():
    with pytest.raises(hal.BackendUnavailableError, match="no CpuAcc, only CpuRef"):
        configured(X86, {"compute": "CpuAcc"})
    settings, report = configured(X86, {"compute": "GpuAcc, CpuAcc, CpuRef"})
    assert settings.open["compute"] == ["CpuRef"]
    assert "no GpuAcc or CpuAcc" in report["armnn.compute"].reason


@pytest.mark.parametrize(
    ("runtime", "fields", "own", "device", "compute"),
    [
        (MALI, {}, {}, "cpu", ["CpuAcc", "CpuRef"]),
        (MALI, {"devices": ["gpu:0"]}, {}, "gpu", ["GpuAcc", "CpuAcc", "CpuRef"]),
        (MALI, {"devices": ["npu", "cpu", "gpu"]}, {}, "cpu", ["CpuAcc", "CpuRef"]),
        (MALI, {}, {"compute": "GpuAcc,CpuRef"}, "gpu", ["GpuAcc", "CpuRef"]),
        (ARM, {"devices": ["gpu", "cpu"]}, {}, "cpu", ["CpuAcc", "CpuRef"]),
    ],
)
def test_devices_and_compute_decide_each_other(runtime, fields, own, device, compute):
    request = requested(runtime, own, **fields)
    assert (request.device, configure(request).open["compute"]) == (device, compute)


def test_compute_never_puts_the_cpu_in_place_of_a_gpu_that_was_asked_for():
    with pytest.raises(hal.ContextError, match="CpuAcc, but devices doesn't list the cpu"):
        requested(ARM, {"compute": "GpuAcc,CpuAcc"}, devices=["gpu"])


def test_nodes_that_the_gpu_leaves_are_placed_on_the_cpu():
    request = requested(MALI, devices=["gpu"])
    with pytest.warns(BackendWarning, match="slow reference, and it runs node 'c'"):
        report_placement(request, {"a": ["GpuAcc"], "b": ["CpuAcc"], "c": ["CpuRef", "GpuAcc"]})
    assert request.places == {
        "b": ("cpu", "GpuAcc leaves it to CpuAcc"),
        "c": ("cpu", "GpuAcc leaves part of it to CpuRef"),
    }


@pytest.mark.parametrize(("asked", "given", "status"), [(8, 8, "applied"), (65, 64, "unsupported")])
def test_cpuacc_takes_up_to_64_threads(asked, given, status):
    settings, report = configured(ARM, threads=asked)
    assert settings.open["backend_options"]["CpuAcc"]["NumberOfThreads"] == given
    assert (report["threads"].value, report["threads"].status) == (given, status)


@pytest.mark.parametrize(
    ("fields", "own", "halved"),
    [({"gpu_fp16": True}, {}, True), ({"cpu_fp16": True}, {}, False), ({}, {"fp16": True}, True)],
)
def test_fp16_goes_by_the_device(fields, own, halved):
    assert configured(MALI, own, devices=["gpu"], **fields)[0].prepare["fp16"] is halved


@pytest.mark.parametrize("name", ["fp16", "save_cached_network"])
def test_a_tuned_file_can_neither_lower_precision_unseen_nor_have_a_file_written(name):
    with pytest.raises(hal.ContextError, match=f"only the caller can set {name}"):
        configured(ARM, {name: True}, source="tuned file")


@pytest.mark.parametrize(("save", "problem"), [(False, "is missing"), (True, "can't be written")])
def test_a_cached_network_that_cannot_be_had_is_an_error(tmp_path, save, problem):
    own = {"cached_network_file": tmp_path / "absent" / "kernels", "save_cached_network": save}
    with pytest.raises(hal.ContextError, match=problem):
        configured(MALI, own, devices=["gpu"])


def test_the_android_drivers_flags(tmp_path):
    onnx.save(mlp(), tmp_path / "mlp.onnx")
    x = random(4, 8)
    np.savez(tmp_path / "x.npz", x=x)
    flags = """
        --compute CpuRef --fp16-enabled --number-of-threads 0 --verbose-logging --service-name cam
        --request-inputs-and-outputs-dump-dir dumps --asyncModelExecution --armnn-threads 3
        --cl-tuned-parameters-mode UseTunedParameters --cl-tuning-level exhaustive
        --unsupported-operations 1,2 --fallback onnxruntime mlp.onnx x.npz -o y.npz --json
    """
    done = subprocess.run(
        [sys.executable, "-m", "hal", "run", "-b", "armnn", *flags.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)["report"]
    assert report["streams"]["value"] == 3
    assert report["armnn.cl_tuning_level"]["status"] == "unsupported"
    assert 1e-5 < np.abs(np.load(tmp_path / "y.npz")["y"] - mlp_result(x)).max() < 2e-2
    assert "FullyConnected runs on CpuRef" in done.stderr
    assert "Info: Execution time" in done.stderr
    assert report["force_unsupported"]["status"] == "emulated"
    assert list((tmp_path / "dumps").rglob("cam*.npz"))


def on_mali(own, runtime=MALI, **fields):
    request = requested(runtime, own, devices=["gpu"], **fields)
    return request, configure(request).open["tuner"]


def test_update_mode_keeps_what_the_file_has_or_has_gained(tmp_path):
    path = tmp_path / "parameters"
    own = {"cl_tuned_parameters_file": path}
    with pytest.raises(hal.ContextError, match="parameters is missing"):
        on_mali(own)
    updating = {"cl_tuned_parameters_mode": "UpdateTunedParameters", "cl_tuning_level": "normal"}
    request, tuner = on_mali(own | updating)
    assert tuner == {"table": "lws\n", "update": True, "level": "normal", "heuristics": None}
    path.write_text("other;0;0;0\r\n")
    cl_tuning.opened(request, {"bad_heuristics": False, "tuned": "lws\nnew;8;2;1\n"})
    assert path.read_text() == on_mali(own)[1]["table"] == "lws\nnew;8;2;1\nother;0;0;0\n"


def test_a_link_to_the_file_takes_the_same_lock(tmp_path, monkeypatch):
    path, link = tmp_path / "parameters", tmp_path / "link"
    link.symlink_to(path)
    request, _ = on_mali({"cl_tuned_parameters_file": link, "cl_tuned_parameters_mode": "update"})
    monkeypatch.setattr(filelock, "FileLock", functools.partial(filelock.FileLock, timeout=0))
    with (
        filelock.FileLock(tmp_path / ".parameters.lock"),
        pytest.raises(hal.ContextError, match="could not be acquired"),
    ):
        cl_tuning.opened(request, {"bad_heuristics": False, "tuned": "lws\nnew;8;2;1\n"})


@pytest.mark.parametrize(
    "content", [b"a;1;2", b"a;1;2;x", b"a;1;0;1", b"a;-1;1;1", b";1;1;1", b"\xff", b"\0" * 9, b"{}"]
)
def test_a_damaged_file_of_parameters_is_refused_by_name(tmp_path, content):
    (path := tmp_path / "parameters").write_bytes(b"lws\ngood;1;1;1\n" + content)
    for mode in ("use", "update"):
        with pytest.raises(hal.ContextError, match="parameters is damaged"):
            on_mali({"cl_tuned_parameters_file": path, "cl_tuned_parameters_mode": mode})


def test_another_builds_tuner_is_unsupported():
    request, tuner = on_mali({"cl_tuned_parameters_file": "x"}, MALI | {"gpu_tuner": False})
    assert tuner is None
    assert request.outcomes["armnn.cl_tuned_parameters_file"].status == "unsupported"


IN_PLACE = {"compute": "CpuRef", "enable_import": True, "enable_export": True}


@pytest.mark.parametrize("own", [{}, IN_PLACE])
def test_import_and_export_spare_the_copies(own):
    python = locate(registry.plugin("armnn")).interpreter
    code = f"""if True:
        import pathlib, sys, numpy
        sys.path.insert(0, {hal_armnn.__path__[0]!r})
        from driver.loaded import LoadedNetwork
        row = dict(name="row", shape=[64], dtype="float32", fields=dict())
        layers = [row | dict(kind="Input", inputs=[]), row | dict(kind="Floor", inputs=[0])]
        plan = dict(layers=layers, inputs=[row | dict(layer=0)], outputs=[row | dict(layer=1)])
        network = LoadedNetwork(pathlib.Path(), plan, ["CpuRef"], dict(), in_place={list(own)})
        network.profiler().EnableProfiling(True)
        network.run([numpy.ones(64, "f")])
        print(network.profiler().as_json())
    """
    profile = subprocess.check_output([*python.command, "-c", code], env=python.full_environment())
    assert (b"CopyMem" in profile) == (not own)


def test_buffers_used_in_place_stay_the_callers():
    inputs = [random(4, 8, seed=seed) for seed in range(3)]
    with hal.load(mlp(), "armnn", hal.Context(strict=True, options={"armnn": IN_PLACE})) as session:
        results = [session.run(x)["y"] for x in inputs]
        assert session.report["armnn.enable_export"].status == "applied"
    np.testing.assert_allclose(results, list(map(mlp_result, inputs)), atol=1e-5)


@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
def test_outputs_that_cannot_be_exported_are_still_right():
    text = """(float[4] x) => (float[4] same, float[4] fixed, float[4] y, float[4] again) {
        same = Identity(x)  fixed = Identity(w)  y = Abs(x)  again = Identity(y)
    }"""
    context, x = hal.Context(verify=False, options={"armnn": IN_PLACE}), random(4)
    with hal.load(model(text, w=np.float32([1, 2, 3, 4])), "armnn", context) as session:
        for _ in range(2):
            results = list(session.run(x).values())
            np.testing.assert_array_equal(results, [x, [1, 2, 3, 4], abs(x), abs(x)])


def uneven():
    """One of its nodes has hundreds of times the work of the others."""
    text = """(float[64, 128] x) => (float[64, 128] y) {
        [light] a = Abs(x)  [heavy] b = MatMul(a, w)  [last] y = Relu(b)
    }"""
    return model(text, w=random(128, 128))


def test_the_profile_has_each_node_under_its_own_name_however_many_runs_there_are():
    x = random(64, 128)
    with hal.load(uneven(), "armnn", hal.Context(profiling=True)) as session:
        results = [session.run(x)["y"] for _ in range(40)]
        runs = session.profile().runs
    np.testing.assert_array_equal(results[0], results[-1])
    slowest = []
    for run in runs:
        ((piece, nodes),) = run.pieces()
        named = [(node.name, node.op_type) for node in nodes]
        assert named == [("light", "Abs"), ("heavy", "MatMul"), ("last", "Relu")]
        assert 0 < sum(node.duration for node in nodes) <= piece.duration
        assert 0 < nodes[0].start < nodes[1].start < nodes[2].start
        slowest.append(max(nodes, key=lambda node: node.duration).name)
    assert slowest.count("heavy") > len(runs) / 2


def test_the_profile_of_a_tflite_model_has_the_names_of_its_placement():
    net = Net()
    total = net.add(
        "ADD", net.feed(random(4, 4)), random(4, 4), options="Add", fusedActivationFunction=1
    )
    net.add("TANH", net.add("ABS", total))
    with hal.load(net.content(), "armnn", hal.Context(profiling=True)) as session:
        session.run(net.feeds)
        ((_, nodes),) = session.profile().runs[0].pieces()
        assert [(n.name, n.op_type) for n in nodes] == [
            (n.name, n.op_type) for n in session.placement
        ]


@pytest.mark.parametrize("allocator", ["arena", "system"])
def test_the_system_allocator_gives_working_memory_back(workers, allocator):
    text = """(float[3000, 1] x, float[1, 3000] z) => (float[3000, 1] y) {
        a = Add(x, z)  b = Abs(a)  y = ReduceSum(b, last)
    }"""
    feeds = {"x": random(3000, 1), "z": random(1, 3000)}
    context = hal.Context(allocator=allocator, verify=False)
    with hal.load(model(text, last=[1]), "armnn", context) as session:
        (worker,) = workers()
        before = worker.memory_info().rss
        for _ in range(2):
            y = session.run(feeds)["y"]
            expected = np.abs(feeds["x"] + feeds["z"]).sum(1, keepdims=True)
            np.testing.assert_allclose(y, expected, rtol=1e-4)
        kept = worker.memory_info().rss - before
    assert kept < 20e6 if allocator == "system" else kept > 30e6


def test_only_cpuacc_is_worth_tuning():
    assert hal_tuning_candidates(ARM) is None
    with pytest.raises(hal.UnsupportedError, match="slow reference"):
        hal_tuning_candidates(X86)


def test_there_is_no_gpu():
    with pytest.raises(hal.BackendUnavailableError, match="no gpu"):
        hal.load(mlp(), "armnn", hal.Context(devices=["gpu"]))


def test_fp16_changes_the_numbers():
    x, errors = random(4, 8), []
    for context in (hal.Context(), FP16):
        with hal.load(mlp(), "armnn", context) as session:
            errors.append(np.abs(session.run(x)["y"] - mlp_result(x)).max())
    assert errors[0] < 1e-5 < errors[1] < 2e-2


def saturating(weight):
    text = "(float[1, 2] x) => (float[1, 2] y) { h = MatMul(x, w) \n y = Tanh(h) }"
    return model(text, w=np.full((2, 2), weight, np.float32))


def test_fp16_refuses_a_weight_that_it_cannot_hold():
    with pytest.raises(hal.UnsupportedError, match="70000, which overflows fp16"):
        hal.load(saturating(70000), "armnn", FP16)


@pytest.mark.parametrize(("weight", "value"), [(300, 300), (-300, 300), (1e-4, 70000)])
def test_fp16_overflow_is_an_error_even_where_a_later_node_would_hide_it(weight, value):
    with hal.load(saturating(weight), "armnn", FP16) as session:
        with pytest.raises(hal.InputError, match=r"MatMul.* overflows fp16"):
            session.run(np.float32([[value, 1]]))
        assert np.isfinite(session.run(np.float32([[1, 1]]))["y"]).all()


def test_fp16_leaves_indices_exact():
    table = np.arange(5000, dtype=np.float32)
    lookup = model("(int64[2] i) => (float[2] y) { y = Gather(table, i) }", table=table)
    with hal.load(lookup, "armnn", FP16) as session:
        assert session.run(np.int64([4097, -1]))["y"].tolist() == [4097, 4999]
