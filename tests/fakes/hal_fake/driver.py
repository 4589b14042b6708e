import ctypes
import os
import time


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
    def __init__(self, factor, fault):
        self.factor, self.fault = factor, fault

    def run(self, feeds):
        x = next(iter(feeds.values()))
        if self.fault and x.size and x.flat[0] == 13:
            x = FAULTS[self.fault](x)
        return [x * self.factor]


def open_network(factor_file, fault):
    if fault == "hang at load":
        hang(None)
    with open(factor_file) as file:
        return Network(int(file.read()), fault)
