import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from hal.cli import main


def command(line):
    return CliRunner().invoke(main, ["run", *line.split()], catch_exceptions=False)


def test_bad_files_are_named_and_the_status_is_1(fill, check):
    inputs = fill(3)
    assert command("m.onnx in -o out").exit_code == 0
    Path("in/\x1b[2J.npz").write_text("bad")
    result = command("m.onnx in -o out")
    assert result.exit_code == 1
    assert "\\x1b[2J.npz: the file isn't a NumPy file" in result.stderr
    assert "1 of 4 inputs failed" in result.stderr
    result = command("m.onnx in -o out --json")
    said = json.loads(result.stdout)
    assert (result.exit_code, said["kept"], said["failed"], said["stopped"]) == (1, 3, 1, None)
    assert [(f["input"], f["error"]) for f in said["failures"]] == [("\x1b[2J.npz", "InputError")]
    assert said["setups"]["here"]["backend"] == "onnxruntime"
    check(inputs)


def test_a_fault_of_every_file_is_one_message(place):
    os.mkdir("in")
    for number in range(100):
        Path(f"in/{number}.npz").write_text("version https://git-lfs")
    result = command("m.onnx in -o out --json")
    assert result.exit_code == 1
    assert result.stderr.count("isn't a NumPy file") == 1
    assert "32 files in a row" in json.loads(result.stdout)["stopped"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("in", 2, "name one for the outputs"),
        ("in -o in", 2, "would overwrite the inputs"),
        ("in -o m.onnx", 2, "is a file"),
        ("in -o out --dim batch=2", 2, "for random inputs"),
        ("in -o out --seed 2", 2, "for random inputs"),
        ("in/0000.npz --scheduler tcp://127.0.0.1:1", 2, "for a folder"),
        ("in -o out --devices gpu", 1, "no gpu here"),
        ("empty -o out", 1, "no .npz or .npy file"),
        ("absent -o out --keep-going", 1, "No such file"),
    ],
)
def test_a_mistake_is_one_message_and_makes_no_folder(fill, line, status, message):
    fill(1)
    os.mkdir("empty")
    result = command(f"m.onnx {line}")
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr
    assert not os.path.exists("out")


@pytest.mark.parametrize("inputs", ["in/0000.npz", "in -o out"])
def test_the_tag_reaches_the_dumps(fill, inputs):
    fill(1)
    assert command(f"m.onnx {inputs} --tag nightly --dump-dir dumps").exit_code == 0
    assert len(list(Path("dumps").glob("*nightly*"))) == 2


@pytest.mark.parametrize("inputs", ["in/0000.npz", "in -o out"])
def test_placement_is_shown_only_when_the_model_is_split(fill, inputs):
    def placement(flags):
        said = json.loads(command(f"m.onnx {inputs} {flags} --json").stdout)
        return said.get("setups", {}).get("here", said).get("placement")

    fill(1)
    split = "-b openvino --fallback onnxruntime --force-unsupported Relu"
    assert placement("") is None
    assert "Nodes" not in command(f"m.onnx {inputs}").stdout
    nodes = placement(split)
    assert [node["backend"] for node in nodes] == ["openvino", "openvino", "onnxruntime"]
    rows = [" ".join(row.split()) for row in command(f"m.onnx {inputs} {split}").stdout.split("\n")]
    assert "openvino cpu 2" in rows
    assert f"onnxruntime cpu 1 1 Relu: {nodes[2]['reason']}" in rows


def test_a_job_resumes_after_ctrl_c_and_after_a_kill(fill, check):
    def written():
        return len(list(Path("out").glob("*.npz")))

    inputs = fill(1500)
    for stop in (signal.SIGINT, signal.SIGKILL):
        before = written()
        job = subprocess.Popen(
            [sys.executable, "-m", "hal", "run", "m.onnx", "in", "-o", "out"],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        # It moves only in short steps, so that it can't finish while this process waits for a core.
        while written() < before + 20 and job.poll() is None:
            job.send_signal(signal.SIGCONT)
            time.sleep(0.01)
            job.send_signal(signal.SIGSTOP)
        job.send_signal(stop)
        job.send_signal(signal.SIGCONT)
        said = job.communicate()[1]
        assert job.returncode != 0
        assert "Traceback" not in said
        assert ("the same command resumes" in said) == (stop == signal.SIGINT)
    kept = written()
    said = json.loads(command("m.onnx in -o out --json").stdout)
    assert (said["kept"], said["written"]) == (kept, 1500 - kept)
    assert 0 < kept < 1500
    assert not list(Path("out").glob(".*.partial"))
    check(inputs)
