import os

import numpy as np
import pytest
import tflite
from ai_edge_litert.interpreter import Interpreter

import hal

FLOAT_MODEL = "pretrainedResnet"
MODELS = ["ad01_int8", "kws_ref_model", FLOAT_MODEL, "pretrainedResnet_quant", "vww_96_float"]
FP16 = hal.Context(cpu_fp16=True)


@pytest.fixture
def tiny(data):
    return lambda name: data / "mlperf-tiny" / f"{name}.tflite"


def sample(session, seed=0):
    (spec,) = session.inputs
    generator = np.random.default_rng(seed)
    if spec.dtype.kind == "f":
        return generator.random(spec.shape, dtype=np.float32)
    return generator.integers(-128, 128, spec.shape, dtype=spec.dtype)


def litert(path, x):
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def only(outputs):
    (value,) = outputs.values()
    return value


@pytest.mark.parametrize("name", MODELS)
def test_mlperf_tiny_agrees_with_litert(tiny, name):
    with hal.load(tiny(name), "armnn") as session:
        for seed in range(2):
            x = sample(session, seed)
            got, expected = only(session.run(x)), litert(tiny(name), x)
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            allowed = 1e-3 if got.dtype.kind == "f" else 3
            assert np.abs(got.astype(float) - expected).max() <= allowed
            assert x.flags.writeable


def test_from_memory_with_a_cache_whose_path_is_not_utf8(tiny, tmp_path):
    context = hal.Context(cache_dir=tmp_path / os.fsdecode(b"caf\xe9 cache"))
    with hal.load(tiny("ad01_int8").read_bytes(), "armnn", context) as session:
        x = sample(session)
        assert np.abs(only(session.run(x)).astype(int) - litert(tiny("ad01_int8"), x)).max() <= 3


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_relu_would_hide_is_refused(tiny, value):
    with hal.load(tiny(FLOAT_MODEL), "armnn") as session:
        x = sample(session)
        x[0, 3, 3, 0] = value
        with pytest.raises(hal.InputError, match="holds NaN, infinity"):
            session.run(x)


def amplified(path, factor):
    """The model, with the weights of its first layer multiplied."""
    content = bytearray(path.read_bytes())
    model = tflite.Model.GetRootAs(content)
    graph = model.Subgraphs(0)
    weights = model.Buffers(graph.Tensors(graph.Operators(0).Inputs(1)).Buffer())
    weights.DataAsNumpy().view(np.float32)[:] *= factor
    return content


def test_fp16_changes_the_numbers_a_little(tiny):
    with hal.load(tiny(FLOAT_MODEL), "armnn", FP16) as session:
        x = sample(session) * 32
        assert session.report["cpu_fp16"].status == "applied"
        assert 1e-5 < np.abs(only(session.run(x)) - litert(tiny(FLOAT_MODEL), x)).max() < 0.02


def test_fp16_overflow_is_an_error_even_behind_a_softmax(tiny):
    with hal.load(amplified(tiny(FLOAT_MODEL), 1e4), "armnn", FP16) as session:
        x = sample(session)
        assert np.isfinite(only(session.run(x))).all()
        with pytest.raises(hal.InputError, match="overflows fp16"):
            session.run(x * 1e4)
        with pytest.raises(hal.InputError, match=r"input .* overflows fp16"):
            session.run(x * 1e5)


def test_fp16_refuses_a_weight_that_it_cannot_hold(tiny):
    with pytest.raises(hal.UnsupportedError, match=r"a weight of size .* overflows fp16"):
        hal.load(amplified(tiny(FLOAT_MODEL), 1e8), "armnn", FP16)


def test_fp16_is_unsupported_for_an_int8_model(tiny):
    with pytest.raises(hal.UnsupportedError, match="doesn't compute in float32"):
        hal.load(tiny("ad01_int8"), "armnn", FP16.replace(strict=True))
