"""Each runtime as it comes, and each vendor's int8 recipe at its defaults, kept in `target`."""

import logging

import measuring  # noqa: F401 - turns telemetry off before the runtimes are imported

# isort: split
import nncf
import onnx
import onnxruntime
import openvino
from onnxruntime import quantization

logging.disable(logging.WARNING)


def raw_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda feeds: session.run(None, feeds)[0]


def raw_openvino(model):
    compiled = openvino.compile_model(model, "CPU")
    return lambda feeds: compiled(feeds)[0]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def onnxruntime_int8(path, samples, transformer, target):
    """Its docs advise dynamic quantisation for transformers, and static for the rest."""
    if not target.exists():
        model = onnx.load(path)
        del model.graph.value_info[:]  # The quantiser trips over those that PyTorch writes.
        if transformer:
            quantization.quantize_dynamic(model, target)
        else:
            quantization.quantize_static(model, target, Reader(samples))
    return raw_onnxruntime(target)


def nncf_int8(path, samples, transformer, target):
    if not target.exists():
        quantised = nncf.quantize(
            openvino.Core().read_model(path),
            nncf.Dataset(samples),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        )
        openvino.save_model(quantised, target, compress_to_fp16=False)
    return raw_openvino(target)
