"""`hal exec` is invisible to a program, but for where its models run."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import hal
from hal.compat.startup.sitecustomize import OLDEST_RUNTIME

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


def test_an_older_runtime_leaves_the_work_to_hals_own(hal_exec, mlp, tmp_path):
    import onnxruntime

    venv.create(tmp_path / "other", symlinks=True)
    (site,) = tmp_path.glob("other/lib/*/site-packages")
    (site / "onnxruntime").mkdir()
    (real,) = onnxruntime.__path__
    source = Path(onnxruntime.__file__).read_text()
    older = f"__path__ = [{real!r}]\n{source}\n__version__ = '1.20.1'"
    (site / "onnxruntime/__init__.py").write_text(older)
    (site / "rest.pth").write_text(os.path.dirname(real))
    program = f"import onnxruntime, psutil; session = onnxruntime.InferenceSession({mlp!r})"
    program += "; print(any(worker.is_running() for worker in psutil.Process().children()))"
    done = hal_exec("-q", tmp_path / "other/bin/python", "-c", program)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_the_oldest_runtime_is_the_one_that_hal_requires():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert '"onnxruntime>={}.{}"'.format(*OLDEST_RUNTIME) in project


WRAPPERS = {
    "function": "ort.InferenceSession = lambda path: Session(path, one_thread())",
    "subclass": """
class Forced(Session):
    def __init__(self, path):
        super().__init__(path, one_thread())
ort.InferenceSession = Forced
""",
    "constructor": """
construct = Session.__init__
Session.__init__ = lambda self, path: construct(self, path, one_thread())
""",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_program_may_wrap_the_runtimes_classes_itself(hal_exec, mlp, wrapper):
    program = f"""
import numpy as np, onnxruntime as ort
Session, Options = ort.InferenceSession, ort.SessionOptions
def one_thread():
    options = Options()
    options.intra_op_num_threads = 1
    return options
ort.SessionOptions = one_thread
{WRAPPERS[wrapper]}
session = ort.InferenceSession({mlp!r})
session.run(None, dict(x=np.ones((1, 8), "f")))
print(session.session.report["threads"].source, type(session._sess).__name__)
"""
    done = hal_exec("-q", PYTHON, "-c", program)
    assert (done.stdout, done.stderr) == ("application InferenceSession\n", "")


def test_a_script_without_its_interpreter_gets_a_hint(hal_exec, tmp_path):
    (tmp_path / "app.py").touch()
    assert "hal exec -- python app.py" in hal_exec("app.py").stderr


def test_a_programs_own_module_called_hal_is_named(hal_exec, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/hal.py").touch()
    (tmp_path / "app/main.py").write_text("import onnxruntime")
    done = hal_exec(PYTHON, "app/main.py")
    assert done.returncode == 1
    assert "app/hal.py, which is another module" in done.stderr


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
