"""speak.py RESULTS.npz VOICE.onnx TEXT_FILE: say each line with Piper, without its random noise."""

import sys
from pathlib import Path

import numpy as np
from piper import PiperVoice, SynthesisConfig

target, model, text = sys.argv[1:]
voice, config = PiperVoice.load(model), SynthesisConfig(noise_scale=0, noise_w_scale=0)
results = {}
for number, line in enumerate(Path(text).read_text().splitlines()):
    sound = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(line, config)])
    print(f"{len(sound)} samples")
    results[f"sound{number}"] = sound
np.savez(target, **results)
