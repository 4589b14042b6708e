"""`trim_padding` against raw ONNX Runtime, on MiniLM and batches of real sentences.

It takes about a minute. With --cpu-time it uses one thread, and is fair on a busy machine.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import hal
import workloads
from measuring import interleaved, machine, print_table, ratio

RAW = "raw"


def batches(data):
    tokenizer = workloads.tokenizer(workloads.MINILM, 128)
    texts = [text for text, _ in workloads.sentences(data)]

    def of(size, count):
        return [workloads.encode(tokenizer, texts[i * size :][:size]) for i in range(count)]

    to_128 = {name: np.pad(x, [(0, 0), (0, 128 - x.shape[1])]) for name, x in of(32, 1)[0].items()}
    return {
        "32 sentences": of(32, 3),
        "32 sentences, padded to 128": [to_128],
        "4 sentences": of(4, 8),
        "2 sentences": of(2, 8),
        "1 sentence": of(1, 16),
    }


def timer(work, clock):
    def seconds():
        began = clock()
        work()
        return clock() - began

    return seconds


def main():
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--tuned-file", type=Path, help="also time this, with trim_padding")
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    path, options = workloads.minilm_path(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(arguments.cpu_time)
    raw = onnxruntime.InferenceSession(path, options)
    context = hal.Context(trim_padding=True, verify=False)
    if arguments.cpu_time:  # A worker's time wouldn't be counted.
        context = context.replace(threads=1, isolate=False)
    sessions = {"trimmed": hal.load(path, arguments.backend, context.replace(max_batch=32))}
    if arguments.tuned_file:
        tuned = context.replace(tuned_file=arguments.tuned_file)
        sessions["tuned and trimmed"] = hal.load(path, context=tuned)

    def row(title, requests, serve):
        contenders = {RAW: timer(lambda: [raw.run(None, x) for x in requests], clock)}
        contenders |= {
            name: timer(lambda session=session: list(serve(session, requests)), clock)
            for name, session in sessions.items()
        }
        times = interleaved(contenders, arguments.rounds)
        real = requests[0]["attention_mask"] == 1
        expected, cells = raw.run(None, requests[0])[0][real], []
        for name, session in sessions.items():
            (states,) = next(iter(serve(session, requests))).values()
            error = np.abs(states[real] - expected).max()
            cells.append(f"{ratio(times[RAW], times[name]):.2f}x, off by {error:.1g}")
        return title, f"{np.mean([x['attention_mask'].mean() for x in requests]):.0%}", *cells

    work = batches(arguments.data)
    rows = [row(title, x, lambda session, x: map(session.run, x)) for title, x in work.items()]
    rows.append(row("`map` of single sentences", work["1 sentence"], hal.Session.map))
    print(machine(), end="\n\n")
    print_table(("Requests", "Real positions", *sessions), rows)


if __name__ == "__main__":
    main()
