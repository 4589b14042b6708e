"""What real applications send to their models, recorded as they work on public data.

Each function gives the model's path and the inputs of every run, in order.
"""

import contextlib
import io
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import measuring  # noqa: F401 - turns telemetry off before the runtime is imported
import workloads

PAGES, UTTERANCES, PASSAGES, TOKENS = 48, 64, 30, 40
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@contextlib.contextmanager
def recorded():
    """The inputs that ONNX Runtime is given meanwhile, by the model's path."""
    from onnxruntime import InferenceSession

    calls, run = {}, InferenceSession.run

    def record(session, outputs, feeds, *arguments):
        copies = {name: np.array(array) for name, array in feeds.items()}
        calls.setdefault(Path(session._model_path), []).append(copies)
        return run(session, outputs, feeds, *arguments)

    with mock.patch.object(InferenceSession, "run", record):
        yield calls


def _texts(data):
    return [text for text, _ in workloads.sentences(data)]


def fastembed(models, data):
    """One call for every 32 sentences. Given them all at once, it would sort them by length."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    texts, source = _texts(data), ModelSource(hf=workloads.MINILM)
    TextEmbedding.add_custom_model(workloads.MINILM, PoolingType.MEAN, True, source, dim=384)
    with recorded() as calls:
        embedder = TextEmbedding(workloads.MINILM, cache_dir=str(models / "fastembed"))
        for first in range(0, len(texts) - 31, 32):
            list(embedder.embed(texts[first : first + 32]))
    return {"fastembed": calls.popitem()}


def _page(texts, photo, fonts, generator):
    """By turns a scanned page or captions on a photo, slightly askew and saved as a JPEG."""
    size, scanned = (960, 736) if generator.random() < 0.5 else (736, 736), generator.random() < 0.5
    paper = tuple(generator.integers(215, 256, 3))
    page = Image.new("RGB", size, paper) if scanned else Image.open(photo).resize(size)
    draw, top = ImageDraw.Draw(page := page.convert("RGB")), 40
    for text in texts:
        font = ImageFont.truetype(generator.choice(fonts), int(generator.integers(20, 36)))
        lines = textwrap.fill(text.capitalize(), int(generator.integers(16, 36)), max_lines=3)
        place = (int(generator.integers(20, 100)), top)
        style = {"fill": "black"} if scanned else {"stroke_width": 2, "stroke_fill": "black"}
        draw.text(place, lines, font=font, spacing=10, **{"fill": "white"} | style)
        top = draw.textbbox(place, lines, font, spacing=10)[3] + 40
    askew = page.rotate(generator.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor=paper)
    askew.save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()


def rapidocr(models, data):
    import matplotlib
    from rapidocr import RapidOCR

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = sorted(str(path) for path in folder.glob("DejaVu*") if "Display" not in path.name)
    photos, texts = sorted((data / "imagenet-sample").glob("*/*.jpg")), _texts(data)
    generator = np.random.default_rng(0)
    with recorded() as calls:
        reader = RapidOCR()
        for number in range(PAGES):
            reader(_page(texts[4 * number : 4 * number + 4], photos[number], fonts, generator))
    parts = {"detector": "_det_", "recogniser": "_rec_"}
    return {
        name: next(call for call in calls.items() if part in call[0].name)
        for name, part in parts.items()
    }


def distilgpt2(models, data):
    """Reads passages a token at a time. Real text is harder to predict than generated text."""
    from onnxruntime import InferenceSession

    path, texts = models / "distilgpt2.onnx", _texts(data)
    tokenizer, session = (
        workloads.tokenizer("distilbert/distilgpt2", TOKENS),
        InferenceSession(path),
    )
    names, steps = [each.name for each in session.get_inputs()[1:]], []
    for number in range(PASSAGES):
        past = [np.zeros((1, 12, 0, 64), np.float32)] * len(names)
        passage = " ".join(texts[8 * number : 8 * number + 8])
        for position, token in enumerate(tokenizer.encode(passage).ids):
            feeds = {"input_ids": np.array([[token]]), **dict(zip(names, past, strict=True))}
            past = session.run(None, feeds)[1:]
            steps += [feeds] * (position >= 8)  # The tokens before stand for a prompt.
    return {"distilgpt2": (path, steps)}


def piper(models, data):
    """Without noise, so that the speech of different runtimes can be compared."""
    from piper import PiperVoice, SynthesisConfig

    path, config = (
        workloads.hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")
    )
    with recorded() as calls:
        voice = PiperVoice.load(path, config)
        for text in [text for text in _texts(data) if len(text) < 80][:UTTERANCES]:
            list(voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0)))
    return {"piper": calls.popitem()}


APPLICATIONS = {
    "fastembed": fastembed,
    "detector": rapidocr,
    "recogniser": rapidocr,
    "distilgpt2": distilgpt2,
    "piper": piper,
}


def load(name, models, data):
    """A model's path and its inputs. They are recorded once, and kept beside the models."""
    folder = models.with_name("recordings")
    if not (folder / name / "model.txt").exists():
        for each, (path, calls) in APPLICATIONS[name](models, data).items():
            (folder / each).mkdir(parents=True, exist_ok=True)
            for number, feeds in enumerate(calls):
                np.savez(folder / each / f"{number:04}.npz", **feeds)
            (folder / each / "model.txt").write_text(str(path.absolute()))
    samples = [dict(np.load(file)) for file in sorted((folder / name).glob("*.npz"))]
    return Path((folder / name / "model.txt").read_text()), samples
