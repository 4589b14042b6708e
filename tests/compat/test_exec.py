"""`hal exec` is invisible to a program, but for where its models run."""

import os
import signal
import subprocess
import sys
import venv

import pytest

import hal

PYTHON = sys.executable
APPLICATION = """
import multiprocessing, os, sys
from onnxruntime import InferenceSession

def describe():
    print(InferenceSession(sys.argv[1]).session.context.to_json(), flush=True)

if __name__ == "__main__":
    os.chdir("/")
    child = multiprocessing.get_context("spawn").Process(target=describe)
    child.start()
    child.join()
"""


@pytest.fixture
def hal_exec(tmp_path):
    def run(*arguments, **variables):
        command = [PYTHON, "-m", "hal", "exec", *map(str, arguments)]
        env = os.environ | variables
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)

    return run


def test_flags_reach_the_children_of_a_module(hal_exec, mlp, tmp_path):
    (tmp_path / "app.py").write_text(APPLICATION)
    flags = "--threads 1 --bind-mode higher_cpu --cache-dir cache --no-verify --isolate"
    flags += " --option onnxruntime.spinning=false -b onnxruntime"
    done = hal_exec(*flags.split(), "--", PYTHON, "-m", "app", mlp, PYTHONPATH=str(tmp_path))
    assert done.stderr == f"hal: {mlp} runs on onnxruntime (cpu), not tuned\n"
    assert hal.Context.from_json(done.stdout) == hal.Context(
        threads=1,
        bind_mode="higher_cpu",
        cache_dir=tmp_path / "cache",
        verify=False,
        isolate=True,
        options={"onnxruntime": {"spinning": False}},
    )


def test_a_program_without_the_runtime_sees_no_difference(hal_exec, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 'mine'")
    program = "import sys, sitecustomize as s; print(s.MINE, sys.argv, sys.path, *sys.modules)"
    command = [PYTHON, "-c", f"{program}; sys.exit(7)", "--threads", "--trt-fp16-enable", "--"]
    variables = {"PYTHONPATH": str(tmp_path / "site")}
    plain = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    for separator in (["--"], []):
        done = hal_exec(*separator, *command, **variables)
        assert (done.returncode, done.stdout, done.stderr) == (7, plain.stdout, "")


def test_a_program_in_an_environment_without_hal_borrows_it(hal_exec, mlp, tmp_path):
    import onnxruntime

    venv.create(tmp_path / "other", symlinks=True)
    packages = os.path.dirname(os.path.dirname(onnxruntime.__file__))
    program = f"import onnxruntime; print(onnxruntime.InferenceSession({mlp!r}).session.backend)"
    done = hal_exec("-q", tmp_path / "other/bin/python", "-c", program, PYTHONPATH=packages)
    assert (done.stdout, done.stderr) == ("onnxruntime\n", "")


def test_signals_act_as_without_hal(hal_exec):
    assert hal_exec("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("no-such-program", 127, "can't run no-such-program"),
        ("-b openvin true", 1, "did you mean 'openvino'"),
        ("--tuned-file absent.json true", 2, "no tuned file"),
    ],
)
def test_a_mistake_is_told_before_the_program_starts(hal_exec, arguments, status, cause):
    done = hal_exec(*arguments.split())
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr
