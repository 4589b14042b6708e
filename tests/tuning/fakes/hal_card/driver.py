import sys
import time

# In a tuning trial, time passes only as this runtime says, so that no test depends on a timing.
clock = [0.0]
if "hal_driver" in sys.modules and "hal" in sys.modules:
    time.perf_counter = lambda: clock[0]


def probe():
    return {"version": "1.0", "devices": ["cpu", "gpu:0", "gpu:1"]}


class Network:
    """fp16 and the other layout are each slower alone, and quick together."""

    def __init__(self, on, results):
        self.on, self.results = set(on), results

    def run(self, feeds):
        if "search_kernels" in self.on:
            self.results = [{"kernel": 7}]
        seconds = {0: 0.4, 1: 0.8, 2: 0.2}[len(self.on & {"fp16", "layout"})]
        seconds /= 3 if "graph" in self.on else 1
        seconds /= 2 if "kernels" in self.on and self.results else 1
        clock[0] += seconds
        x = next(iter(feeds.values()))
        return [2 * (x.astype("float16").astype(x.dtype) if "fp16" in self.on else x)]

    def tuning_results(self):
        return self.results


open_network = Network
