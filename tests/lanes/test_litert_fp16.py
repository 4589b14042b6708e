"""LiteRT's fp16 kernels, which only Arm CPUs have, under qemu."""

import subprocess
import sys
from pathlib import Path

import ai_edge_litert
import numpy as np
import pytest

import hal
from arm64_lane import arm64_python

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]


def test_fp16_changes_the_numbers_a_little_and_overflow_is_an_error(tmp_path, monkeypatch):
    (lanes := ROOT / "build" / "lanes").mkdir(parents=True, exist_ok=True)
    emulated = arm64_python(lanes)
    version = subprocess.check_output([emulated, "-V"], text=True).split()[1]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    pip += ["--platform", "manylinux_2_27_aarch64", "--python-version", version]
    subprocess.run([*pip, f"ai-edge-litert=={ai_edge_litert.__version__}"], check=True)
    python = tmp_path / "python"
    python.write_text(Path(emulated).read_text().replace("PYTHONPATH=", f"PYTHONPATH={tmp_path}:"))
    python.chmod(0o700)
    monkeypatch.setattr("hal_litert.preparing.cpu_features", lambda: frozenset({"asimdhp"}))

    path, images = ROOT / "examples" / "digits.tflite", np.load(ROOT / "examples" / "digits.npz")
    with hal.load(path) as session:
        exact = session.run(images["image"])["logits"]
    for fp16, least, most in ((False, 0, 1e-4), (True, 1e-4, 0.1)):
        context = hal.Context(threads=1, cpu_fp16=fp16, options={"litert": {"python": str(python)}})
        with hal.load(path, context=context) as session:
            assert least <= abs(session.run(images["image"])["logits"] - exact).max() < most
            for factor in (1e5, 6e4) if fp16 else ():  # In the input, and then further on.
                with pytest.raises(hal.InputError):
                    session.run(images["image"] * np.float32(factor))
