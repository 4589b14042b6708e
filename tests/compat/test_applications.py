"""Applications from PyPI, unchanged, on two backends and through recording and tuning."""

import functools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy.signal import resample_poly

import published
import workloads
from provider_lanes import wheel

HERE = Path(__file__).parent
_LICENSE = " ".join((HERE.parent.parent / "LICENSE").read_text().split())
SENTENCES = [text for text in re.split(r"[.;,] ", _LICENSE) if 20 < len(text) < 100]
_REQUESTS = "requests==2.34.2 certifi==2026.10.19.post1 charset-normalizer==3.5.3 urllib3==2.8.1"


def text_file(folder, count):
    (folder / "text.txt").write_text("\n".join(SENTENCES[:count]))
    return folder / "text.txt"


def embed(folder):
    revision = workloads.REVISIONS[workloads.MINILM]
    for name in ("tokenizer", "tokenizer_config", "special_tokens_map", "config"):
        workloads.hf_hub_download(workloads.MINILM, f"{name}.json", revision=revision)
    return published.path("minilm").parent.parent, text_file(folder, 80)


def detect_voice(folder):
    """Piper's "hello world", at several speeds and volumes, in noise."""
    speech = published.reference("piper", published.inputs("piper")[-1])["output"].ravel()
    random, sounds = np.random.default_rng(0), {}
    for number in range(12):
        said = resample_poly(speech, 26 + number, 44) * random.uniform(0.3, 1)
        sound = np.pad(said, random.integers(4000, 20000, 2))
        sounds[f"sound{number}"] = np.float32(sound + random.normal(0, 0.003, sound.size))
    np.savez(folder / "sounds.npz", **sounds)
    return (folder / "sounds.npz",)


def speak(folder):
    source, member, _ = published.MODELS["piper"]
    workloads.hf_hub_download(source.repository, f"{member}.json", revision=source.revision)
    return published.path("piper"), text_file(folder, 10)


def ocr(folder):
    for number in range(8):
        page, font = Image.new("RGB", (560, 400), "white"), ImageFont.load_default(18 + number)
        text = textwrap.fill(", ".join(SENTENCES[2 * number :][:2]), 36)
        ImageDraw.Draw(page).text((20, 30), text, "black", font, spacing=14)
        page.save(folder / f"{number}.png")
        yield folder / f"{number}.png"


# What each needs beyond the packages of the tests' own environment.
APPLICATIONS = {
    embed: f"fastembed==0.10.1 loguru==0.8.0 mmh3==5.3.2 py-rust-stemmers==0.1.8 {_REQUESTS}",
    detect_voice: "faster-whisper==1.2.1 av==19.2.0 ctranslate2==4.9.5 tokenizers==0.23.3",
    speak: "piper-tts==1.8.0 pathvalidate==3.3.1",
    ocr: "rapidocr==3.10.1 colorlog==6.12.0 omegaconf==2.4.0 opencv-python-headless==5.1.0.95 "
    f"pyclipper==1.4.0 shapely==2.2.0 six==1.17.0 {_REQUESTS}",
}


def cosine(a, b):
    a, b = (np.float64(x).ravel() for x in (a, b))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "prepare",
    [embed, detect_voice, *(pytest.param(x, marks=pytest.mark.full) for x in (speak, ocr))],
)
def test_an_application_runs_unchanged(prepare, lanes_folder, tmp_path):
    site = wheel(lanes_folder, *APPLICATIONS[prepare].split())
    script = HERE / "applications" / f"{prepare.__name__}.py"
    program = [sys.executable, script, "results.npz", *prepare(tmp_path)]
    hal = [sys.executable, "-m", "hal"]
    run = functools.partial(subprocess.run, capture_output=True, text=True, cwd=tmp_path)

    def outcome(*prefix):
        done = run([*prefix, *program], env=os.environ | {"PYTHONPATH": str(site)})
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        lines = re.findall(r"^hal: \S+ runs on (.*)", done.stderr, re.MULTILINE)
        return done.stdout, dict(np.load(tmp_path / "results.npz")), lines

    printed, expected, _ = outcome()
    models = 3 if prepare is ocr else 1
    for backend, flags in (("onnxruntime", "--record-dir samples"), ("openvino", "-b openvino")):
        output, results, lines = outcome(*hal, "exec", *flags.split(), "--")
        assert [line.split()[0] for line in lines] == [backend] * models
        assert output == printed
        for name, values in expected.items():
            assert results[name] == pytest.approx(values, abs=2e-3)

    flags = "--min-cosine 0.99 --tuning-level rapid -o tuned.json"
    tuning = run([*hal, "tune", "samples", *flags.split()])
    assert tuning.returncode == 0, tuning.stderr
    output, results, lines = outcome(*hal, "exec", "--tuned-file", "tuned.json", "--")
    assert [", tuned: " in line for line in lines] == [True] * models
    assert np.mean([cosine(results[name], values) for name, values in expected.items()]) > 0.98
