"""detect_voice.py RESULTS.npz SOUNDS.npz: find the speech in 16 kHz sounds with faster-whisper."""

import sys

import numpy as np
from faster_whisper.vad import get_speech_timestamps, get_vad_model

target, sounds = sys.argv[1:]
results = {}
for name, sound in np.load(sounds).items():
    print(name, get_speech_timestamps(sound))
    results[name] = get_vad_model()(sound[: len(sound) // 512 * 512])
np.savez(target, **results)
