"""The driver half. Tensors go in flat, and the network's first layers give them their shapes."""

import ncnn
import numpy as np

# Light mode frees a blob after its first use, which would need a Split layer at each fork.
OFF = ("lightmode", "use_fp16_arithmetic", "use_fp16_packed", "use_fp16_storage")


def probe():
    return {"version": ncnn.__version__, "devices": ["cpu"]}


class Network:
    def __init__(self, layers, outputs, weights, **options):
        self._net, self._outputs = ncnn.Net(), outputs
        for name, value in (dict.fromkeys(OFF, False) | options).items():
            setattr(self._net.opt, name, value)
        self._net.load_param_mem(layers)
        self._net.load_model_mem(weights)

    def run(self, feeds):
        extractor, results = self._net.create_extractor(), []
        for number, array in enumerate(feeds.values()):
            extractor.input(f"blob{number}", ncnn.Mat(array.ravel()).clone())
        for blob, shape in self._outputs:
            status, mat = extractor.extract(blob)
            if status:
                raise RuntimeError(f"ncnn failed with status {status}")
            results.append(np.array(mat).reshape(shape))
        return results


open_network = Network


def largest_magnitudes(samples, **arguments):
    runs = map(Network(**arguments).run, samples)
    return np.max([[abs(y).max() for y in results] for results in runs], 0).tolist()
