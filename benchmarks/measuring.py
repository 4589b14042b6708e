"""Timing that noisy machines can't bias: the contenders take turns, and ratios are of one round."""

import os
import platform
import re
import statistics
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# A runtime's threads spin for a while after a run, and would slow the next contender.
SETTLING_SECONDS = 0.05


def timer(run, requests, warm_up=None):
    """A contender that runs these requests, after a warm-up, and gives the seconds for each."""

    def seconds_each():
        run(requests[0] if warm_up is None else warm_up)
        began = time.perf_counter()
        for request in requests:
            run(request)
        return (time.perf_counter() - began) / len(requests)

    return seconds_each


def interleaved(contenders, rounds):
    """Each contender's result in each round. The first round, a warm-up, is dropped."""
    names, results = list(contenders), {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in names if number % 2 else reversed(names):
            time.sleep(SETTLING_SECONDS)
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators))


def difference(minuends, subtrahends):
    return statistics.median(a - b for a, b in zip(minuends, subtrahends))


def machine():
    text = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    wanted = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp")
    features = [feature for feature in wanted if re.search(rf"\b{feature}\b", text)]
    return (
        f"{name[1] if name else platform.machine()} ({', '.join(features)}), {os.cpu_count()} cores"
    )


def print_table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
