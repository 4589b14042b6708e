"""Tune trained models, and time them beside the raw runtimes and the vendors' int8 recipes.

The tuner gets every other sample. Accuracy and speed are measured on the rest.
"""

import argparse
import itertools
import json
import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import hal
import vendors
import workloads
from measuring import interleaved, machine, print_table, ratio, timer

RAW, OPENVINO, TUNED = "ONNX Runtime", "OpenVINO", "tuned hal"
COLUMNS = (OPENVINO, "ONNX Runtime int8", "NNCF int8", TUNED)
BUDGETS = {
    "agreement": ("min_agreement", 0.95),
    "cosine": ("min_cosine", 0.99),
    "largest error": ("max_error", 1e-4),
}
VENDOR_CALIBRATION = 32
SLICE_SECONDS, ROUNDS, WARM_UP = 0.3, 11, 24


@dataclass
class Workload:
    path: Path
    samples: list
    measure: str = "agreement"
    transformer: bool = False
    goal: str = "latency"
    outputs: tuple | None = None
    """Those that the budget judges. The benchmark itself judges the first."""
    in_mean: bool = True


def images(name, normalisation=workloads.IMAGENET, transformer=False):
    def build(models, data):
        samples = [inputs for inputs, _ in workloads.photos(data, None, normalisation)]
        return Workload(models / f"{name}.onnx", samples, transformer=transformer)

    return build


def texts(data, repository, most_tokens, token_types):
    tokenizer = workloads.tokenizer(repository, most_tokens)
    return [
        workloads.encode(tokenizer, [text], token_types) for text, _ in workloads.sentences(data)
    ]


def minilm(models, data):
    return Workload(workloads.minilm_path(), list(workloads.passages(data, 128)), "cosine", True)


def distilbert(models, data):
    samples = texts(data, workloads.DISTILBERT, 128, token_types=False)
    return Workload(models / "distilbert-sst2.onnx", samples, transformer=True)


def short_texts(models, data):
    samples = [x for x in texts(data, workloads.MINILM, 16, True) if x["input_ids"].size == 16]
    return Workload(workloads.minilm_path(), samples, "cosine", True, "throughput")


def mlp(models, data):
    """Three layers of 1,024, with random weights."""
    generator = np.random.default_rng(0)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        mlp (float[n, 1024] x) => (float[n, 1024] y) {
            a = Gemm(x, w0, b0) \n r = Relu(a) \n b = Gemm(r, w1, b1) \n s = Relu(b)
            y = Gemm(s, w2, b2) }""")
    for layer in range(3):
        for name, shape in ((f"w{layer}", (1024, 1024)), (f"b{layer}", 1024)):
            values = generator.standard_normal(shape, dtype=np.float32) / 32
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, models / "mlp.onnx")
    samples = [{"x": x} for x in generator.standard_normal((2048, 1, 1024), dtype=np.float32)]
    return Workload(models / "mlp.onnx", samples, "cosine", goal="throughput")


WORKLOADS = {
    "ResNet-18": images("resnet18"),
    "ResNet-50": images("resnet50"),
    "MobileNetV3-small": images("mobilenetv3-small"),
    "ViT-B": images("vit-base", workloads.CENTRED, transformer=True),
    "MiniLM": minilm,
    "DistilBERT": distilbert,
    "MiniLM-16": short_texts,
    "MLP": mlp,
}


def rows(array, feeds):
    """One vector for each row of the batch, without the positions that are padding."""
    mask = feeds.get("attention_mask")
    if mask is not None and array.ndim == 3:
        array = [row[real > 0] for row, real in zip(array, mask, strict=True)]
    return [row.ravel().astype(np.float64) for row in array]


def score(measure, a, b):
    if a.shape != b.shape:
        return math.inf if measure == "largest error" else 0
    if measure == "agreement":
        return a.argmax() == b.argmax()
    if measure == "cosine":
        return a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-300)
    return np.abs(a - b).max()


def accuracy(measure, samples, results, expected):
    scores = [
        float(score(measure, *pair))
        for feeds, a, b in zip(samples, results, expected, strict=True)
        for pair in zip(rows(a, feeds), rows(b, feeds), strict=True)
    ]
    return max(scores) if measure == "largest error" else statistics.fmean(scores)


def misses(result, name):
    found, (keyword, limit) = result["accuracy"][name], BUDGETS[result["measure"]]
    return not (found <= limit if keyword.startswith("max") else found >= limit)


def first_output(outputs):
    return next(iter(outputs.values()))


def latency_rivals(work, seen, unseen, stem):
    """Those that can run every sample, each with its results."""
    calibration = seen[:: max(1, len(seen) // VENDOR_CALIBRATION)][:VENDOR_CALIBRATION]
    recipe = (work.path, calibration, work.transformer)
    makers = {
        OPENVINO: lambda: vendors.raw_openvino(work.path),
        "ONNX Runtime int8": lambda: vendors.onnxruntime_int8(*recipe, Path(f"{stem}.vendor.onnx")),
        "NNCF int8": lambda: vendors.nncf_int8(*recipe, Path(f"{stem}.vendor.xml")),
    }
    for name, make in makers.items():
        try:
            results = list(map(make(), seen[:WARM_UP] + unseen))[-len(unseen) :]
        except Exception as error:
            print(f"{name} fails: {str(error)[:300]}")
        else:
            yield name, make(), results  # A new one, which has no kernels for these shapes yet.


def tune(work, context, time_limit):
    began, (keyword, limit) = time.monotonic(), BUDGETS[work.measure]
    settings = {keyword: limit, "outputs": work.outputs, "time_limit": time_limit}
    tuning = hal.tune(work.path, work.samples[::2], context=context, **settings)
    result = {"choice": tuning.entry.candidate, "tuning_seconds": time.monotonic() - began}
    return result | {"attempts": [vars(attempt) for attempt in tuning.attempts]}


def timer_in_order(run, warm_up, samples, count):
    """Each round has the next samples, so that shapes recur no more than in the application."""
    stream = itertools.cycle(samples)
    return lambda: timer(run, list(itertools.islice(stream, count)), warm_up)()


def measure(work, context, stem):
    seen, unseen = work.samples[::2], work.samples[1::2]
    result = {"goal": work.goal, "measure": work.measure, "in_mean": work.in_mean}
    result |= {"unseen": len(unseen), "accuracy": {}}
    with hal.load(work.path, context=context) as session:
        runs = {RAW: vendors.raw_onnxruntime(work.path)}
        began = time.monotonic()
        expected = [runs[RAW](feeds) for feeds in unseen]
        count = math.ceil(SLICE_SECONDS * len(unseen) / (time.monotonic() - began))
        if work.goal == "latency":
            outputs = {}
            for name, run, results in latency_rivals(work, seen, unseen, stem):
                runs[name], outputs[name] = run, results
            runs[TUNED] = lambda feeds: first_output(session.run(feeds))
            # Past the runs that hal verifies. For all alike, as some keep kernels for each shape.
            for run, feeds in itertools.product(runs.values(), seen[:WARM_UP]):
                run(feeds)
            contenders = {n: timer_in_order(run, seen[0], unseen, count) for n, run in runs.items()}
            outputs[TUNED] = map(runs[TUNED], unseen)
        else:
            whole = timer(lambda requests: list(session.map(requests)), [unseen])
            contenders = {RAW: timer(runs[RAW], unseen), TUNED: lambda: whole() / len(unseen)}
            outputs = {TUNED: map(first_output, session.map(unseen))}
        times = interleaved(contenders, ROUNDS)
        for name, results in outputs.items():
            result["accuracy"][name] = accuracy(work.measure, unseen, results, expected)
    result["raw_ms"] = statistics.median(times[RAW]) * 1000
    result["speedup"] = {name: ratio(times[RAW], seconds) for name, seconds in times.items()}
    return result


def cell(result, name):
    if name not in result["speedup"]:
        return "fails"
    found = format(result["accuracy"][name], ".0e" if "error" in result["measure"] else ".3f")
    return f"{result['speedup'][name]:.2f}x, {found}{' (misses)' * misses(result, name)}"


def report(results):
    print(machine(), end="\n\n")
    for goal, columns in (("latency", COLUMNS), ("throughput", (TUNED,))):
        chosen = {name: result for name, result in results.items() if result["goal"] == goal}
        if not chosen:
            continue
        print_table(
            ("Model", "Judged by", f"{RAW}, ms", *columns, "What tuning chose", "In"),
            (
                (
                    name,
                    f"{r['measure']}, {r['unseen']} samples",
                    f"{r['raw_ms']:.3g}",
                    *(cell(r, column) for column in columns),
                    r["choice"],
                    f"{r['tuning_seconds']:.0f} s",
                )
                for name, r in chosen.items()
            ),
        )
        # A speed that misses its budget is no gain.
        counted = [r for r in chosen.values() if r["in_mean"]]
        gains = [r["speedup"] | ({TUNED: 1} if misses(r, TUNED) else {}) for r in counted]
        if not gains:
            continue
        mean = statistics.geometric_mean(gain[TUNED] for gain in gains)
        print(f"Geometric mean of {len(gains)} for {goal}: {mean:.2f}x {RAW}")
        if goal == "latency":
            mean = statistics.geometric_mean(
                gain[TUNED] / max(1, gain.get(OPENVINO, 0)) for gain in gains
            )
            print(f"Against the faster raw runtime: {mean:.2f}x\n")


def chart(results, path):
    import matplotlib.pyplot as plt

    results = {name: result for name, result in results.items() if result["goal"] == "latency"}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "hal"}
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    colours = ("#b8bec6", "#d9b38c", "#9fbfa8", "#1f5fa8")
    for index, (column, colour) in enumerate(zip(COLUMNS, colours, strict=True)):
        places = np.arange(len(results)) + (index - 1.5) * 0.21
        heights = [result["speedup"].get(column, 0) for result in results.values()]
        bars = axes.bar(places, heights, 0.2, label=column, color=colour)
        missed = [column in r["accuracy"] and misses(r, column) for r in results.values()]
        labels = [f"{h:.2f}{'*' * miss}" for h, miss in zip(heights, missed, strict=True)]
        axes.bar_label(bars, labels, fontsize=7)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(results)), list(results))
    axes.set(ylabel=f"Speed against raw {RAW}", xlabel="* misses the accuracy budget")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(COLUMNS), loc="outside upper center", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(builders, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", type=Path, help="where `make models` put them")
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--only", nargs="*", choices=builders, help="keep the others' results")
    parser.add_argument("--level", default="normal")
    parser.add_argument("--time-limit", type=float, help="for each search, in place of the level's")
    parser.add_argument("--reuse", action="store_true", help="time the last run's tuned files")
    parser.add_argument("--tune-only", action="store_true", help="leave the timing to --reuse")
    parser.add_argument("--chart", type=Path, help="the image to draw")
    arguments = parser.parse_args()
    folder = arguments.models.with_name("tuned")
    folder.mkdir(exist_ok=True)
    for name in builders if arguments.only is None else arguments.only:
        work, search = builders[name](arguments.models, arguments.data), folder / f"{name}.search"
        context = hal.Context(tuned_file=folder / f"{name}.json", tuning_goal=work.goal)
        if not (arguments.reuse and search.exists()):
            print(f"Tuning {name}", flush=True)
            context.tuned_file.unlink(missing_ok=True)  # Or its entry would enter the search.
            found = tune(work, context.replace(tuning_level=arguments.level), arguments.time_limit)
            search.write_text(json.dumps(found, indent=2))
        if not arguments.tune_only:
            print(f"Timing {name}", flush=True)
            result = json.loads(search.read_text()) | measure(work, context, folder / name)
            (folder / f"{name}.result").write_text(json.dumps(result, indent=2))
    saved = {name: folder / f"{name}.result" for name in builders}
    results = {name: json.loads(path.read_text()) for name, path in saved.items() if path.exists()}
    report(results)
    if arguments.chart:
        chart(results, arguments.chart)


if __name__ == "__main__":
    main(WORKLOADS, __doc__)
