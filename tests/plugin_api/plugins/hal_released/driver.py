import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator


def probe():
    return {"version": onnx.__version__, "devices": ["cpu"]}


class Network:
    def __init__(self, path, watches):
        self.evaluator, self.watches = ReferenceEvaluator(path), watches

    def run(self, feeds, settings=None):
        assert all(array.dtype != np.int64 for array in feeds.values())
        with np.errstate(all="ignore"):
            values = self.evaluator.run(None, feeds, intermediate=True)
        for name, limit, problem in self.watches:
            if not (abs(values[name]) <= limit).all():
                raise ValueError(problem)
        offset = settings["offset"] if settings else 0
        return [values[name] + offset for name in self.evaluator.output_names]


def open_network(path, watches, threads):
    return Network(path, watches)
