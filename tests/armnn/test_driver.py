"""The driver as `isolate=False` uses it: among an application's threads, forks and garbage."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hal
from graphs import mlp, mlp_result, model, random
from hal.config import registry
from hal.runtime.connect import locate

APPLICATION = """
import gc, os, random, signal, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np

sys.path.append(os.path.dirname(os.path.dirname(sys.argv[1])))
import driver
folder, x, expected = sys.argv[2], np.load("x.npy"), np.load("y.npy")
backend = next(name for name in driver.probe()["compute"] if name != "GpuAcc")
settings = {"compute": [backend], "backend_options": {"CpuAcc": {"NumberOfThreads": 3}}}
if backend != "CpuAcc":
    settings["backend_options"] = {}
settings |= dict.fromkeys(["cached_network", "gpu_profiling", "profiling", "verbose"], False)
settings |= {"free_memory": False, "tuner": None, "in_place": [], "log": False}

def opened():
    return driver.open_network(folder, settings)

def check(network):
    np.testing.assert_allclose(network.run({"x": x})[0], expected, atol=1e-4)
    assert x.flags.writeable

def churn(seed):
    choices, networks = random.Random(seed), []
    for _ in range(20):
        networks += [opened(), opened()]
        check(choices.choice(networks))
        dropped = networks.pop(choices.randrange(len(networks)))
        if choices.random() < 0.5:
            dropped.close()
    return networks

first = opened()
with ThreadPoolExecutor(4) as pool:
    survivors = sum(pool.map(churn, range(4)), [])
first.close()
first.close()
gc.collect()
for network in survivors:
    check(network)
for network, feed, error in ((first, x, RuntimeError), (survivors[0], x.T, ValueError)):
    np.testing.assert_raises(error, network.run, {"x": feed})
if os.fork() == 0:
    signal.alarm(60)
    check(opened())
    sys.exit()
assert os.wait()[1] == 0
check(survivors[0])
"""


def test_networks_come_and_go_in_any_order_and_it_prints_nothing(tmp_path):
    x = random(30, 64)
    with hal.load(mlp(64), "armnn", hal.Context(cache_dir=tmp_path)) as session:
        session.run(x)
    (plan,) = tmp_path.rglob("plan.json")
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", mlp_result(x))
    plugin = registry.plugin("armnn")
    python = locate(plugin).interpreter
    done = subprocess.run(
        [*python.command, "-Wignore", "-c", APPLICATION, plugin.backend.driver, plan.parent],
        env=python.full_environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_more_shapes_than_stay_open():
    with hal.load(mlp(), "armnn", hal.Context(verify=False)) as session:
        for batch in [*range(1, 12), 1, 11, 5]:
            x = random(batch, 8, seed=batch)
            np.testing.assert_allclose(session.run(x)["y"], mlp_result(x), atol=1e-5)


def test_an_old_pyarmnn_is_refused(tmp_path):
    (tmp_path / "pyarmnn.py").write_text(
        "GetVersion = lambda: '22.0.0'\nGetMajorVersion = lambda: '22'\n"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o700)
    context = hal.Context(options={"armnn": {"python": os.fspath(python)}})
    with pytest.raises(hal.BackendUnavailableError, match=r"22\.0\.0 is too old.*23\.08"):
        hal.load(mlp(), "armnn", context)


def test_a_window_longer_than_any_small_input():
    text = "(float[1, 1, n] x) => (float[1, 2, m] y) { y = Conv<strides=[160]>(x, w) }"
    w, x = random(2, 1, 512), random(1, 1, 832, seed=1)
    windows = np.lib.stride_tricks.sliding_window_view(x[0, 0], 512)[::160]
    with hal.load(model(text, 17, w=w), "armnn", hal.Context(verify=False)) as session:
        np.testing.assert_allclose(session.run(x)["y"][0], w[:, 0] @ windows.T, atol=1e-4)
