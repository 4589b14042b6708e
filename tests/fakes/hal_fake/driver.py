import ctypes
import os
import sys
import time

# In a tuning trial, time passes only as this runtime says, so that no test depends on a timing.
clock = [0.0]
if "hal_driver" in sys.modules and "hal" in sys.modules:
    time.perf_counter = lambda: clock[0]


def probe():
    return {"version": "1.0", "devices": ["cpu", "npu:0"]}


def crash(x):
    print("the fake runtime's last words", flush=True)
    ctypes.string_at(0)


def hang(x):
    ctypes.PyDLL(None).sleep(600)  # Holds the GIL, as some runtimes do.


def fail(x):
    raise RuntimeError("the fake runtime failed")


def slow(x):
    time.sleep(2)
    return x


def chatter(x):
    os.write(1, b"noise\n" * 50_000)
    return x


FAULTS = {
    "crash": crash,
    "hang": hang,
    "fail": fail,
    "slow": slow,
    "chatter": chatter,
    "miscompute": lambda x: x + 1,
}


class Network:
    def __init__(self, factor, fault, hurry, crash, nan, error):
        self.factor = factor * (float("nan") if nan else 1 + error)
        self.fault, self.crash = fault, crash
        self.seconds = 0.01 if hurry else 0.05
        self.compiles, self.shapes = hurry and "FAKE_HURRY_COMPILES" in os.environ, set()
        if (nan or error) and "FAKE_LOSSY_IS_QUICKER" in os.environ:
            self.seconds /= 2

    def run(self, feeds, settings=None):
        x = next(iter(feeds.values()))
        clock[0] += self.seconds + 0.1 * (self.compiles and x.shape not in self.shapes)
        self.shapes.add(x.shape)
        if self.crash:
            crash(x)
        if self.fault and x.size and x.flat[0] == 13:
            x = FAULTS[self.fault](x)
        if settings:
            return [x * self.factor * settings.get("scale", 1) + settings.get("offset", 0)]
        return [x * self.factor]


class SlowToStart(Network):
    """Like a real runtime, it forgets an interruption that comes before it has begun."""

    def run(self, feeds):
        time.sleep(0.5)
        self.interrupted = False
        for _ in range(3000):
            time.sleep(0.01)
            if self.interrupted:
                raise InterruptedError
        return super().run(feeds)

    def interrupt(self):
        self.interrupted = True


def open_network(factor_file, fault, device, **options):
    if fault == f"no {device}":
        raise ImportError("its firmware is missing")
    if fault == f"killed on {device}":
        os.kill(os.getpid(), 9)
    if fault == f"no memory on {device}":
        raise MemoryError
    if fault == "hang at load":
        hang(None)
    with open(factor_file) as file:
        kind = SlowToStart if fault == "slow to start" else Network
        return kind(int(file.read()), fault, **options)
