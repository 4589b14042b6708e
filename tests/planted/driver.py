import ctypes
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def probe():
    return {"version": onnxruntime.__version__, "devices": ["cpu", "gpu:0", "npu:0"]}


class Network:
    def __init__(self, model, fault):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(model, options)
        self.fault = fault

    def run(self, feeds):
        if self.fault == "crash":
            ctypes.string_at(0)
        if self.fault == "raise":
            raise RuntimeError("the planted kernel failed")
        return self.session.run(None, feeds)


def open_network(model, fault):
    if fault == "crash at load":
        ctypes.string_at(0)
    return Network(model, fault)
