"""What untuned hal costs over each runtime's own API."""

import argparse
import statistics
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import hal
from hal.config import registry
from hal.runtime.connect import locate
from measuring import difference, interleaved, machine, print_table, ratio, timer

HERE = Path(__file__).parent
IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), dtype=np.float32)


def small_model(folder, name, graph):
    path = folder / f"{name}.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}'), path)
    return path


def row(label, times, unit):
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    raw, ours = (f"{statistics.median(times[name]) * scale:,.1f} {unit}" for name in ("raw", "hal"))
    added = f"{difference(times['hal'], times['raw']) * scale:+,.1f} {unit}"
    return label, raw, ours, added, f"{ratio(times['hal'], times['raw']):.3f}"


def against_onnxruntime(path, inputs, calls, rounds, context=None):
    import onnxruntime

    raw = onnxruntime.InferenceSession(path)
    with hal.load(path, context=context) as session:
        contenders = {
            "raw": timer(lambda feeds: raw.run(None, feeds), [inputs] * calls),
            "hal": timer(lambda feeds: session.run(feeds), [inputs] * calls),
        }
        return interleaved(contenders, rounds)


def against_own_api(backend, path, calls, rounds):
    """The raw side runs under the runtime's own interpreter, and times itself."""
    interpreter = locate(registry.plugin(backend)).interpreter
    command = [*interpreter.command, HERE / "raw_runtimes.py", backend, path, str(calls)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, env=interpreter.full_environment(), **pipes) as raw,
        hal.load(path, backend, hal.Context(verify=False)) as session,
    ):

        def raw_seconds():
            print(file=raw.stdin, flush=True)
            return float(next(line for line in raw.stdout if line.startswith("seconds")).split()[1])

        (spec,) = session.inputs
        x = np.ones([size if isinstance(size, int) else 1 for size in spec.shape], spec.dtype)
        return interleaved({"raw": raw_seconds, "hal": timer(session.run, [x] * calls)}, rounds)


def against_litert(path, calls, rounds):
    from ai_edge_litert.interpreter import Interpreter

    raw = Interpreter(str(path), num_threads=1)
    raw.allocate_tensors()
    (source,), (result,) = raw.get_input_details(), raw.get_output_details()
    fed, read = source["index"], result["index"]

    def invoke(x):
        raw.set_tensor(fed, x)
        raw.invoke()
        return raw.get_tensor(read)

    def median_of(run, request):
        """One interruption would move a mean by more than hal adds."""
        return lambda: statistics.median(
            timeit.repeat(partial(run, request), number=1, repeat=calls)
        )

    random = np.random.default_rng(0)
    inputs = [random.uniform(0, 100, source["shape"]).astype(source["dtype"]) for _ in range(4)]
    with hal.load(path, context=hal.Context(threads=1)) as session:
        feeds = [{source["name"]: x} for x in inputs]
        list(map(session.run, feeds))  # These are verified.
        contenders = {"raw": median_of(invoke, inputs[0]), "hal": median_of(session.run, feeds[0])}
        return interleaved(contenders, rounds)


def litert_rows(data):
    for path in sorted((data / "mlperf-tiny").glob("*.tflite")):
        yield row(f"LiteRT on one thread, {path.stem}", against_litert(path, 200, 31), "µs")


def rows(models, data, folder):
    tiny = small_model(folder, "tiny", "(float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }")
    times = against_onnxruntime(tiny, {"x": np.ones((1, 8), np.float32)}, 5000, 21)
    yield row("ONNX Runtime, tiny model", times, "µs")
    graph = "(float[n, 8] x) => (int64[n, 1] y) { p = Softmax(x) \n y = ArgMax<axis=1>(p) }"
    guarded = small_model(folder, "guarded", graph)
    times = against_onnxruntime(guarded, {"x": np.ones((1, 8), np.float32)}, 5000, 21)
    yield row("ONNX Runtime, tiny model with a guard", times, "µs")
    times = against_onnxruntime(models / "resnet18.onnx", {"pixels": IMAGE}, 5, 61)
    yield row("ONNX Runtime, ResNet-18", times, "ms")
    graph = "(float[1, 3, 224, 224] x) => (float[1, 3, 1, 1] y) { y = GlobalAveragePool(x) }"
    pool = small_model(folder, "pool", graph)
    times = against_onnxruntime(pool, {"x": IMAGE}, 500, 21, hal.Context(isolate=True))
    yield row("ONNX Runtime in a worker, 600 KB input", times, "µs")
    tiny_resnet = data / "mlperf-tiny" / "pretrainedResnet.tflite"
    for backend, label, path, calls, rounds in (
        ("mindspore-lite", "MindSpore Lite, MLPerf Tiny ResNet", tiny_resnet, 100, 21),
        ("mindspore-lite", "MindSpore Lite, ResNet-18", models / "resnet18.onnx", 5, 21),
        ("armnn", "Arm NN (CpuRef), MLPerf Tiny ResNet", tiny_resnet, 1, 11),
        ("openvino", "OpenVINO, MobileNetV3-small", models / "mobilenetv3-small.onnx", 50, 21),
        ("openvino", "OpenVINO, ResNet-18", models / "resnet18.onnx", 5, 21),
    ):
        if backend == "mindspore-lite" and path.suffix == ".onnx":
            path = convertible(path, folder)
        yield row(label, against_own_api(backend, path, calls, rounds), "µs" if calls > 9 else "ms")


def convertible(path, folder):
    """MindSpore Lite's own converter needs these changes to PyTorch's export."""
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    for node in model.graph.node:
        dropped = {"MaxPool": "dilations", "Reshape": "allowzero"}.get(node.op_type)
        kept = [attribute for attribute in node.attribute if attribute.name != dropped]
        del node.attribute[:]
        node.attribute.extend(kept)
        if node.op_type == "ReduceMean":
            node.CopyFrom(onnx.helper.make_node("GlobalAveragePool", node.input[:1], node.output))
    onnx.save(model, folder / path.name)
    return folder / path.name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="where `make models` put them")
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--litert", action="store_true", help="only LiteRT, which takes 25 s")
    arguments = parser.parse_args()
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        found = (
            [] if arguments.litert else list(rows(arguments.models, arguments.data, Path(folder)))
        )
    found += litert_rows(arguments.data)
    print_table(("Case", "Raw", "hal", "Added", "Ratio"), found)


if __name__ == "__main__":
    main()
