"""Reading the backend's options, and their effects on the CPU."""

import os
import subprocess
import sys
import tempfile
import textwrap
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner

import graphs
import hal
from device_cases import run_options
from hal.cli import main
from hal_onnxruntime import driver, native_keys

SHRINK = "memory.enable_memory_arena_shrinkage"
X = graphs.random(2, 8)


def context(own=(), **fields):
    return hal.Context(options={"onnxruntime": dict(own)}, **fields)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"provider": "TensorrtExecutionProvider"}, {"provider": "trt"}),
        ({"provider": "CUDA"}, {"provider": "cuda"}),
        ({"cudnn_conv_algo_search": 0}, {"cudnn_conv_algo_search": "exhaustive"}),
        ({"cudnn_conv_algo_search": "2"}, {"cudnn_conv_algo_search": "default"}),
        ({"cudnn_conv_algo_search": "HEURISTIC"}, {"cudnn_conv_algo_search": "heuristic"}),
        ({"graph_optimization_level": 99}, {"graph_optimization_level": "all"}),
        ({"session.a_b": True}, {"raw": {"session.a_b": "1"}}),
        ({"session": {"a": {"b": 2}}, "raw": {"c": "d"}}, {"raw": {"session.a.b": "2", "c": "d"}}),
        ({"raw": '{"plain": 1}'}, {"raw": {"plain": "1"}}),
        ({"provider_options.trt_x": True}, {"provider_options": {"trt_x": "True"}}),
    ],
)
def test_spellings(given, meant):
    assert context(given).options["onnxruntime"] == meant
    assert context(meant) == context(given)


@pytest.mark.parametrize(
    "own",
    [
        {"cudnn_conv_algo_search": 3},
        {"trt_max_workspace_size": -1},
        {"trt_max_partition_iterations": -1},
        {"trt_min_subgraph_size": True},
        {"trt_engine_cache_path": "a\0b"},
        {"provider": ""},
        {"provider": {"name": "cuda"}},
        {"device_id": -1},
        {"spining": False},
        {"unknown": {}},
        {"raw": {"": "1"}},
        {"raw": "not a table"},
        {"session.a": None},
        {"session.a": "b\0c"},
        {"session.a": "\udcff"},
        {"session.intra_op.allow_spinning": "0"},
        {"provider_options": {"use_tf32": 1}},
    ],
)
def test_bad_options(own):
    with pytest.raises(hal.ContextError):
        context(own)


@pytest.mark.parametrize(
    "entries",
    [
        {SHRINK: "npu:0"},
        {SHRINK: "cpu:0;"},
        {"gpu_graph_id": 0},
        {"gpu_graph_id": -2},
        {"raw": {"gpu_graph_id": 0}},
        {"qnn.htp_perf_mode": "fast"},
        {"qnn": {"htp_perf_mode_post_run": "fast"}},
        {"qnn.rpc_control_latency": -1},
        {"qnn.htp_perf_mod": "burst"},
        {"qnn.htp_perf_mode": "burst", "htp_perf_mode": "default"},
        {"disable_synchronize_execution_providers": "perhaps"},
    ],
)
def test_bad_run_options(entries):
    with pytest.raises(hal.ContextError):
        run_options(**entries)


def test_raw_entries_have_the_runtimes_own_limits():
    key, value = "a." + "k" * (native_keys.LONGEST_KEY - 2), "v" * native_keys.LONGEST_VALUE
    with hal.load(graphs.mlp(), context=context({key: value})) as session:
        session.run(X, options=run_options(**{key: value}))
        for name in (f"onnxruntime.{key}", f"run.onnxruntime.{key}"):
            assert "not checked" in session.report[name].reason
            assert session.report[name].source == "caller"
    for longer in ((key + "k", value), (key, value + "v")):
        with pytest.raises(RuntimeError):
            ort.RunOptions().add_run_config_entry(*longer)
        with pytest.raises(hal.ContextError):
            run_options(**dict([longer]))


def test_a_raw_entry_takes_effect_whatever_is_cached(tmp_path):
    path, x = tmp_path / "gelu.onnx", np.linspace(-3, 3, 64, dtype=np.float32).reshape(8, 8)
    text = """(float[8, 8] x) => (float[8, 8] y) {
        p = MatMul(x, w) \n a = Add(p, b) \n d = Div(a, root) \n e = Erf(d)
        s = Add(e, one) \n m = Mul(a, s) \n y = Mul(m, half) }"""
    weights = {"w": np.eye(8), "b": np.full(8, 0.1), "root": 2**0.5, "one": 1, "half": 0.5}
    onnx.save(graphs.model(text, 17, **{k: np.float32(v) for k, v in weights.items()}), path)
    results = []
    for own in ({}, {"optimization.enable_gelu_approximation": True}, {}):
        with hal.load(path, context=context(own)) as session:
            results.append(session.run(x)["y"])
    assert 1e-5 < abs(results[1] - results[0]).max() < 1e-2
    assert np.array_equal(results[2], results[0])


def test_entries_for_another_provider_are_reported():
    own = {"trt_min_subgraph_size": 5, "graph_capture": True, "device_id": 1}
    with pytest.warns(hal.OptionWarning, match="it is for trt, and the provider is cpu"):
        session = hal.load(graphs.mlp(), context=context(own, vendor="nvidia"))
    entries = {"qnn.htp_perf_mode": "burst", "gpu_graph_id": -1, SHRINK: "CPU:0; gpu:0"}
    with session:
        with pytest.warns(hal.OptionWarning, match="it is for qnn"):
            y = session.run(X, options=run_options(**entries))["y"]
        np.testing.assert_allclose(y, graphs.mlp_result(X), atol=1e-5)
        names = [*(f"onnxruntime.{x}" for x in own), *(f"run.onnxruntime.{x}" for x in entries)]
        assert {session.report[name].status for name in (*names, "vendor")} == {"unsupported"}
        assert session.report[f"run.onnxruntime.{SHRINK}"].value == "cpu:0"


def test_shrinking_the_cpus_arena_needs_one():
    session = hal.load(graphs.mlp(), context=hal.Context(allocator="system"))
    with session, pytest.raises(hal.ContextError, match="no arena"):
        session.run(X, options=run_options(**{SHRINK: "cpu:0"}))


MEMORY = """
    import sys, numpy as np, psutil, graphs, hal

    way, count = sys.argv[1], int(sys.argv[2])
    # 200 MB in `count` tensors that are all alive at once, and as much again in the output.
    names = ", ".join(f"t{n}" for n in range(count))
    nodes = " ".join(f"t{n} = Add(column, r{n})" for n in range(count))
    text = f"(float[n, 1] column) => (float[n, m] y) {{ {nodes} y = Concat<axis = 1>({names}) }}"
    rows = {f"r{n}": np.full((1, 5000 // count), n, np.float32) for n in range(count)}
    context = hal.Context(allocator="system" if way == "system" else "arena")
    session = hal.load(graphs.model(text, **rows), context=context)
    entries = {"memory.enable_memory_arena_shrinkage": "cpu:0"} if way == "shrink" else {}
    options = hal.RunOptions(options={"onnxruntime": entries})
    before, kept = psutil.Process().memory_info().rss, []
    for _ in range(3):
        assert session.run(np.ones((10_000, 1), np.float32), options=options)["y"][-1, -1] == count
        kept.append(psutil.Process().memory_info().rss - before)
    print(max(kept) >> 20)
"""


@pytest.mark.parametrize(("way", "count"), [("system", 20), ("shrink", 1), ("shrink", 20), ("", 1)])
def test_memory_goes_back_after_a_large_run(way, count):
    command = [sys.executable, "-c", textwrap.dedent(MEMORY), way, str(count)]
    environment = os.environ | {"PYTHONPATH": os.path.dirname(graphs.__file__)}
    kept = int(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert kept < 50 if way else kept > 150


def threads_started(own, **fields):
    before = set(os.listdir("/proc/self/task"))
    with hal.load(graphs.mlp(), context=context(own, **fields)):
        return len(set(os.listdir("/proc/self/task")) - before)


def test_parallel_branches_get_threads_of_their_own():
    assert threads_started({"execution_mode": "parallel", "inter_op_threads": 4}, threads=1) == 3
    with pytest.warns(hal.OptionWarning, match="needs execution_mode"):
        assert threads_started({"inter_op_threads": 4}, threads=1) == 0


def timed_nodes(model, x, own=(), **fields):
    with hal.load(model, context=context(own, profiling=True, **fields)) as session:
        for _ in range(3):
            session.run(x)
        runs = session.profile().runs
    nodes = [[event for event in run.events if event.kind == "node"] for run in runs]
    for run, events in zip(runs, nodes, strict=True):
        assert all(
            0 <= event.start <= event.start + event.duration <= run.duration for event in events
        )
    first, *others = ([event.name for event in events] for events in nodes)
    assert others == [first, first]
    return first


@pytest.mark.parametrize("isolate", [False, True])
def test_profiles_have_the_models_names_and_leave_no_file(isolate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    text = """(float[1, 16, 8, 8] x) => (float[1, 16, 4, 4] y) {
        [first] a = Conv(x, w) \n b = Relu(a) \n c = Conv(b, w) \n [last] y = Sin(c) }"""
    model = graphs.model(text, w=graphs.random(16, 16, 3, 3))
    model.graph.node[3].name = awkward = 'a "quoted\\" name'
    names = timed_nodes(model, graphs.random(1, 16, 8, 8), isolate=isolate)
    assert [name for name in names if "Reorder" not in name] == ["first", "Conv_2", awkward]
    assert not list(tmp_path.iterdir())


def test_the_optimisation_level_decides_what_is_fused(tmp_path):
    onnx.save(graphs.mlp(), path := tmp_path / "model.onnx")
    assert timed_nodes(path, X) == ["MatMul_0"]
    own = {"graph_optimization_level": "disable"}
    assert timed_nodes(path, X, own) == ["MatMul_0", "Add_1", "Relu_2"]


def test_the_name_and_the_tag_are_in_the_runtimes_log(capfd):
    failing = graphs.model("(int64[1] i) => (float[1] y) { y = Gather(t, i) }", t=X[0])
    with hal.load(failing, context=hal.Context(verbose=True, name="the-service")) as session:
        assert "onnxruntime:the-service" in capfd.readouterr().err
        shrinking = {"onnxruntime": {SHRINK: "cpu:0"}}
        session.run(np.int64([1]), options=hal.RunOptions(tag="the-run", options=shrinking))
    assert "the-run" in capfd.readouterr().err


def endless():
    return graphs.model("""(int64 n, float x) => (float y) {
        y = Loop<body = g (int64 i, bool c, float a) => (bool d, float b) {
            d = Identity(c) \n b = Neg(a) }>(n, , x) }""")


def feeds(count):
    return {"n": np.array(count), "x": np.array(1, np.float32)}


@pytest.mark.parametrize("settings", [None, {"tag": "t"}, {"timeout": 500}])
def test_an_interrupt_ends_only_the_runs_under_way(settings):
    network = driver.open_network({"model": endless().SerializeToString()}, 1, {})
    network.interrupt()
    done = threading.Event()

    def interrupt():
        while not done.wait(0.05):
            network.interrupt()

    (thread := threading.Thread(target=interrupt)).start()
    try:
        with pytest.raises(InterruptedError):
            network.run(feeds(2**60), settings)
    finally:
        done.set()
        thread.join()
    assert network.run(feeds(3), settings) == [-1]


def test_a_timeout_without_a_worker_acts_between_nodes():
    with hal.load(endless(), context=hal.Context(isolate=False)) as session:
        with pytest.raises(hal.RunTimeoutError):
            session.run(feeds(2**60), options=hal.RunOptions(timeout=0.1))
        assert "between nodes" in session.report["run.timeout"].reason
        assert session.run(feeds(3))["y"] == -1


@pytest.mark.parametrize("results", ["[]", '[{"ep": "A", "validators": {}, "results": {"a": {}}}]'])
def test_tuning_results_for_another_provider_do_no_harm(results):
    model = graphs.mlp()
    model.metadata_props.add(key="tuning_results", value=results)
    with hal.load(model, context=hal.Context(strict=True)) as session:
        np.testing.assert_allclose(session.run(X)["y"], graphs.mlp_result(X), atol=1e-5)
        assert session.get_tuning_results() == []
        assert ("onnxruntime.tuning_results" in session.report) == (results != "[]")


def test_the_flags_of_sherpa_onnx(tmp_path):
    onnx.save(graphs.mlp(), path := tmp_path / "model.onnx")

    def run(*flags):
        return CliRunner().invoke(main, ["run", *flags, str(path)])

    assert run("--provider=cpu").exit_code == 0
    missing = run("--provider=trt", "--device=1", "--trt-fp16-enable", "--trt-min-subgraph-size=3")
    assert missing.exit_code == 1
    assert "number 1 for the provider trt" in " ".join(missing.output.split())
    assert run("--cuda-cudnn-conv-algo-search=7").exit_code == 2
    assert run("--trt-max-workspace-size=-1").exit_code == 2


def test_each_run_keeps_its_own_nodes_across_fetches_failures_and_closing():
    model = graphs.model(
        """(float[2] x, int64 i, bool flag) => (float y) { chosen = If(flag) <
            then_branch = yes () => (float[2] a) { a = Neg(x) },
            else_branch = no () => (float[2] b) { b = Abs(x) }>
            y = Gather(chosen, i) }"""
    )
    flags = [number % 3 == 0 for number in range(130)]
    with hal.load(model, context=context(profiling=True)) as session:
        with pytest.raises(hal.InputError):
            session.run({"x": [1, 2], "i": 5, "flag": True})
        for flag in flags:
            session.run({"x": [1, 2], "i": 0, "flag": flag})
    seen = [{"Neg", "Abs"} & {e.op_type for e in run.events} for run in session.profile().runs]
    assert seen == [{"Neg" if flag else "Abs"} for flag in flags]
