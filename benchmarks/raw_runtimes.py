"""Time a runtime through its own API alone, once for each line of input.

`overhead.py` starts this under the runtime's interpreter, which may be Python 3.7.
"""

import os
import sys
import tempfile

import numpy as np

from measuring import timer


def mindspore_lite(path):
    os.environ["GLOG_v"] = "3"  # noqa: SIM112
    import mindspore_lite as lite

    converter, model, context = lite.Converter(), lite.Model(), lite.Context()
    converter.save_type = lite.ModelType.MINDIR_LITE
    kind = lite.FmkType.ONNX if path.endswith(".onnx") else lite.FmkType.TFLITE
    with tempfile.TemporaryDirectory() as folder:
        converter.convert(kind, path, os.path.join(folder, "model"))
        model.build_from_file(os.path.join(folder, "model.ms"), lite.ModelType.MINDIR_LITE, context)
    (tensor,) = model.get_inputs()

    def run(x):
        tensor.set_data_from_numpy(x)
        return [output.get_data_to_numpy() for output in model.predict([tensor])]

    return run, tensor.shape


def armnn(path):
    import pyarmnn as ann

    options = ann.CreationOptions()
    with open("/proc/self/maps") as maps:
        library = next(line.split(None, 5)[5] for line in maps if "/libarmnn.so" in line)
    options.m_DynamicBackendsPath = os.path.join(os.path.dirname(library), "armnn33")
    runtime, parser = ann.IRuntime(options), ann.ITfLiteParser()
    network = parser.CreateNetworkFromBinaryFile(path)
    optimised, _ = ann.Optimize(
        network, [ann.BackendId("CpuRef")], runtime.GetDeviceSpec(), ann.OptimizerOptions()
    )
    number, _ = runtime.LoadNetwork(optimised)
    source = parser.GetNetworkInputBindingInfo(0, parser.GetSubgraphInputTensorNames(0)[0])
    result = parser.GetNetworkOutputBindingInfo(0, parser.GetSubgraphOutputTensorNames(0)[0])

    def run(x, keep_alive=(parser, network)):
        outputs = ann.make_output_tensors([result])
        runtime.EnqueueWorkload(number, ann.make_input_tensors([source], [x]), outputs)
        return ann.workload_tensors_to_ndarray(outputs)

    return run, tuple(source[1].GetShape())


def openvino(path):
    import openvino as ov

    compiled = ov.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled, [
        size.get_length() if size.is_static else 1 for size in compiled.input().partial_shape
    ]


def main():
    backend, path, calls = sys.argv[1:]
    run, shape = {"mindspore-lite": mindspore_lite, "armnn": armnn, "openvino": openvino}[backend](
        path
    )
    seconds_each = timer(run, [np.ones(shape, np.float32)] * int(calls))
    for _ in sys.stdin:
        print("seconds", seconds_each(), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
