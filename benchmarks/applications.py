"""Tune models on what real applications send them, and time them as `tuned.py` does."""

import functools

import recordings
import tuned


def recorded(name, measure, models, data, **settings):
    path, samples = recordings.load(name, models, data)
    return tuned.Workload(path, samples, measure, **settings)


def distilgpt2(models, data):
    work = recorded("distilgpt2", "agreement", models, data, transformer=True, outputs=("logits",))
    # The tuner gets every other sample, and must see none of the passages that judge it.
    half = len(work.samples) // 2
    work.samples = [
        x for pair in zip(work.samples[:half], work.samples[half:], strict=True) for x in pair
    ]
    return work


WORKLOADS = {
    "fastembed": functools.partial(recorded, "fastembed", "cosine", transformer=True),
    "fastembed-exact": functools.partial(recorded, "fastembed", "largest error", transformer=True),
    "ocr-detector": functools.partial(recorded, "detector", "cosine"),
    "ocr-recogniser": functools.partial(recorded, "recogniser", "cosine"),
    "distilgpt2": distilgpt2,
    "piper": functools.partial(recorded, "piper", "cosine", in_mean=False),
}

if __name__ == "__main__":
    tuned.main(WORKLOADS, __doc__)
