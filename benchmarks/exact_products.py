"""What exact quantised products cost on ONNX Runtime, against the kernels that fast_math allows."""

import functools
import time
import timeit
from typing import Any

import ml_dtypes
import numpy as np

import hal
from hal_conformance.builder import from_text
from measuring import machine, print_table

WIDTH = 1024
_INTEGER = "(uint8[n, 1024] x) => (int32[n, 1024] y) { y = MatMulInteger(x, w) }"
_WEIGHTS_ONLY = """(float[n, 1024] x) => (float[n, 1024] y) {
    b = DequantizeLinear <axis = 0, block_size = 32> (w, steps) \n y = MatMul(x, b) }"""


def milliseconds(model: Any, rows: int, fast_math: bool) -> float:
    context = hal.Context(threads=1, verify=False, fast_math=fast_math)
    with hal.load(model, context=context) as session:
        run = functools.partial(session.run, np.ones((rows, WIDTH), session.inputs[0].dtype))
        return 1000 * min(timeit.repeat(run, timer=time.process_time, repeat=100, number=1))


def main() -> None:
    w = np.random.default_rng(0).integers(-127, 128, (WIDTH, WIDTH), np.int8)
    steps = np.ones((WIDTH // 32, WIDTH), np.float32)
    models = {
        "uint8 by int8": from_text(_INTEGER, w=w),
        "float by int8": from_text(_WEIGHTS_ONLY, w=w, steps=steps),
        "float by int4": from_text(_WEIGHTS_ONLY, w=(w // 16).astype(ml_dtypes.int4), steps=steps),
    }
    rows = []
    for name, model in models.items():
        times = [milliseconds(model, count, fast) for count in (1, 128) for fast in (False, True)]
        rows.append([name, *(f"{each:.2f}" for each in times)])
    print(machine())
    print_table(["Product", "1 row", "With `fast_math`", "128 rows", "With `fast_math`"], rows)


if __name__ == "__main__":
    main()
