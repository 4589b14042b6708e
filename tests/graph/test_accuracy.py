"""Rewrites keep their digits at the ends of float32's range, and near zero."""

import math

import numpy as np
import pytest

from graph.lowered import Fixed, lowered, run, single, small_runtime
from graphs import random

POSITIVE = np.geomspace(1e-20, 1e37, 3000)
ANY = np.concatenate([-POSITIVE, [0], POSITIVE, np.linspace(-12, 12, 4001)])
UNIT = np.concatenate([ANY[np.abs(ANY) < 1], 1 - np.geomspace(1e-7, 0.1, 99)])
FUNCTIONS = {
    "Erf": (np.vectorize(math.erf), ANY),
    "Tanh": (np.tanh, ANY),
    "Atan": (np.arctan, ANY),
    "Asin": (np.arcsin, np.append(UNIT, [1, -1])),
    "Acos": (np.arccos, np.append(UNIT, [1, -1])),
    "Asinh": (np.arcsinh, ANY),
    "Acosh": (np.arccosh, 1 + POSITIVE),
    "Atanh": (np.arctanh, UNIT),
    "Sinh": (np.sinh, np.append(ANY[np.abs(ANY) < 89], 89.3)),
    "Cosh": (np.cosh, np.append(ANY[np.abs(ANY) < 89], 89.3)),
    "Log1p": (np.log1p, np.append(ANY[ANY > -1], [-1, np.inf])),
    "Expm1": (np.expm1, ANY[ANY < 88]),
    "Softplus": (lambda x: np.logaddexp(x, 0), ANY[ANY > -80]),
    "Sigmoid": (lambda x: np.exp(-np.logaddexp(-x, 0)), ANY[ANY > -80]),
}


def computed(op_type, *inputs, **attributes):
    proto, feeds = single(op_type, *inputs, opset=29, **attributes)
    return run(lowered(proto, small_runtime), feeds)["out0"]


@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_relative_error_is_a_few_roundings(op_type):
    function, points = FUNCTIONS[op_type]
    x = points.astype(np.float32)
    with np.errstate(divide="ignore"):
        expected = function(x.astype(np.float64))
    np.testing.assert_allclose(computed(op_type, x), expected, rtol=8e-7)


@pytest.mark.parametrize(
    "op_type", ["LayerNormalization", "InstanceNormalization", "MeanVarianceNormalization"]
)
def test_a_large_mean_does_not_cancel_the_variance(op_type):
    x = random(1, 1, 64) + np.float32(3000)
    parameters = [Fixed([1], np.float32), Fixed([0], np.float32)]
    if op_type == "MeanVarianceNormalization":
        got = computed(op_type, x, axes=[2])
    else:
        got = computed(op_type, x, *parameters)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(got, (exact - exact.mean()) / exact.std(), atol=1e-3)


def test_log_softmax_keeps_a_tiny_loss_and_a_huge_one():
    got = computed("LogSoftmax", np.float32([[0, -20, -1e4], [5, 5, -np.inf]]))
    half = math.log(0.5)
    np.testing.assert_allclose(got, [[-math.exp(-20), -20, -1e4], [half, half, -np.inf]], rtol=1e-6)
