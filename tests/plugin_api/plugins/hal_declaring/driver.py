import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

FAULTS = {
    "": lambda results: results,
    "too few": lambda results: results[1:],
    "a None": lambda results: [None, *results[1:]],
    "no memory": lambda results: bytes(2**62),
    "no list": lambda results: results[0],
}


def probe():
    return {"version": onnx.__version__, "devices": ["cpu"]}


class ReduceMax(OpRun):
    def _run(self, x, **attributes):
        return (np.fmax.reduce(x, keepdims=True),)


class Network:
    def __init__(self, path, fault):
        self.evaluator = ReferenceEvaluator(path, new_ops=[ReduceMax])
        names = {"inputs": self.evaluator.input_names, "outputs": self.evaluator.output_names}
        spec = {"dtype": "float32", "shape": [2]}
        self.info = {side: [{"name": name, **spec} for name in names[side]] for side in names}
        self.spoil = FAULTS[fault]

    def run(self, feeds):
        with np.errstate(all="ignore"):
            return self.spoil([np.array(x) for x in self.evaluator.run(None, feeds)])


def open_network(path, fault):
    return Network(path, fault)
