"""ONNX Runtime with one fault added. Each subclass of `Sound` is a backend of its own."""

import ctypes
import os
import threading
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument


class Sound:
    def __init__(self, model, threads):
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        try:
            self.session = ort.InferenceSession(model, options)
        except Exception as error:
            raise NotImplementedError(error) from None

    def run(self, feeds):
        try:
            return self.session.run(None, feeds)
        except InvalidArgument as error:
            raise ValueError(error) from None


class AlwaysOneThread(Sound):
    def __init__(self, model, threads):
        super().__init__(model, 1)


class AlwaysTwoThreads(Sound):
    def __init__(self, model, threads):
        super().__init__(model, 2)


class EscapesItsCores(Sound):
    def run(self, feeds):
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
        return super().run(feeds)


class ReusesOutputs(Sound):
    buffers = None

    def run(self, feeds):
        results = super().run(feeds)
        self.buffers = self.buffers or results
        for buffer, result in zip(self.buffers, results, strict=True):
            buffer[...] = result
        return self.buffers


class SwapsLayout(Sound):
    def run(self, feeds):
        return [y.transpose(0, 2, 3, 1).reshape(y.shape) for y in super().run(feeds)]


class SortsOutputs(Sound):
    def run(self, feeds):
        return self.session.run(sorted(y.name for y in self.session.get_outputs()), feeds)


class ComputesInFp16(Sound):
    def run(self, feeds):
        return super().run({k: x.astype(np.float16).astype(x.dtype) for k, x in feeds.items()})


class NarrowsIntegers(Sound):
    def run(self, feeds):
        return super().run({k: x.astype(np.int32).astype(x.dtype) for k, x in feeds.items()})


class WidensOutputs(Sound):
    def run(self, feeds):
        return [y.astype(np.float64) for y in super().run(feeds)]


class ChangesItsInput(Sound):
    def run(self, feeds):
        results = super().run(feeds)
        for x in feeds.values():
            x[...] = 0
        return results


class RemembersItsInput(Sound):
    last = (None, None)

    def run(self, feeds):
        if feeds["x"] is not self.last[0]:
            self.last = (feeds["x"], super().run(feeds))
        return [y.copy() for y in self.last[1]]


class Races(Sound):
    def run(self, feeds):
        self.feeds = feeds
        time.sleep(0.001)
        return super().run(self.feeds)


class SharesWeights(Sound):
    def __init__(self, model, threads):
        super().__init__(model, threads)
        SharesWeights.session = self.__dict__.pop("session")


class HidesNan(Sound):
    def run(self, feeds):
        return [np.nan_to_num(y) for y in super().run(feeds)]


class KernelsHideNan:
    kernels = ("Relu", "Softmax", "MaxPool")

    def __init__(self, model, threads):
        from onnx.reference import ReferenceEvaluator

        self.evaluator = ReferenceEvaluator(model)
        for node in self.evaluator.rt_nodes_:
            if node.op_type in self.kernels:
                node.run = lambda *xs, run=node.run: run(*map(np.nan_to_num, xs))

    def run(self, feeds):
        with np.errstate(all="ignore"):
            return [np.array(y) for y in self.evaluator.run(None, feeds)]


class AssumesNoNan(KernelsHideNan):
    """As with -ffast-math, its comparisons take NaN for a number."""

    kernels = (*KernelsHideNan.kernels, "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


class ClampsIndices(Sound):
    def run(self, feeds):
        return super().run({name: x.clip(0, 9) for name, x in feeds.items()})


class BreaksAfterFork(Sound):
    born_in = os.getpid()

    def run(self, feeds):
        return [y + (os.getpid() != self.born_in) for y in super().run(feeds)]


class LeaksThreads(Sound):
    def __init__(self, model, threads):
        super().__init__(model, threads)
        threading.Thread(target=threading.Event().wait, daemon=True).start()


class Chatters(Sound):
    def run(self, feeds):
        os.write(1, b"running!\n")
        return super().run(feeds)


class RefusesEverything(Sound):
    def __init__(self, model, threads):
        raise NotImplementedError("no")


class RefusesSoftmax(Sound):
    def __init__(self, model, threads):
        if b"Softmax" in model:
            raise NotImplementedError("no Softmax")
        super().__init__(model, threads)


class FailsUncleanly(Sound):
    def run(self, feeds):
        raise KeyError("oops")


class OffByOne(Sound):
    def run(self, feeds):
        return [y + y.dtype.type(1) for y in super().run(feeds)]


class SlightlyOff(Sound):
    def run(self, feeds):
        return [y * np.float32(1.0003) for y in super().run(feeds)]


class IgnoresAlpha(Sound):
    def __init__(self, model, threads):
        super().__init__(model, threads)
        self.factor = np.float32(2 if b"alpha" in model else 1)

    def run(self, feeds):
        return [y * self.factor for y in super().run(feeds)]


class RefusesFloat32(Sound):
    def __init__(self, model, threads):
        super().__init__(model, threads)
        if self.session.get_inputs()[0].type == "tensor(float)":
            raise NotImplementedError("no float32")


class RejectsValidInputs(Sound):
    def run(self, feeds):
        raise ValueError("I don't like these")


class EchoesItsInput(Sound):
    """It takes even the models that ONNX Runtime can't."""

    def __init__(self, model, threads):
        pass

    def run(self, feeds):
        return [next(iter(feeds.values())).copy()]


class FailsToLoad(Sound):
    def __init__(self, model, threads):
        raise RuntimeError(f"the converter gave up after {len(model)} bytes")


class HasABanner(Sound):
    def __init__(self, model, threads):
        print("Python banner")
        os.write(1, b"unbuffered banner\n")
        ctypes.CDLL(None).puts(b"buffered banner")
        super().__init__(model, threads)


class CrashesOnAbs(Sound):
    def __init__(self, model, threads):
        if b"Abs" in model:
            ctypes.string_at(0)
        super().__init__(model, threads)


class HangsOnAbs(Sound):
    def __init__(self, model, threads):
        if b"Abs" in model:
            ctypes.PyDLL(None).sleep(3600)  # With the GIL held, as a native runtime would.
        super().__init__(model, threads)


class SpoiltByAbs(Sound):
    spoilt = False

    def __init__(self, model, threads):
        super().__init__(model, threads)
        self.error = SpoiltByAbs.spoilt
        SpoiltByAbs.spoilt |= b"Abs" in model

    def run(self, feeds):
        return [y + self.error for y in super().run(feeds)]


def probe():
    return {"version": "1.0", "devices": ["cpu"]}


def open_network(fault, model, threads):
    return globals()[fault](model, threads)
