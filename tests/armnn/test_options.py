import numpy as np
import pytest

import hal
from graphs import mlp, mlp_result, model, random
from hal.plugin import Request
from hal_armnn import hal_tuning_candidates
from hal_armnn.options import ArmNNOptions, configure

FP16 = hal.Context(cpu_fp16=True, verify=False)
ON_REFERENCE = hal.Context(options={"armnn": {"compute": "CpuRef"}})
X86 = {"compute": ["CpuRef"], "fp16_instructions": False}
ARM = {"compute": ["CpuAcc", "CpuRef"], "fp16_instructions": False}


def configured(runtime, compute=None, **fields):
    """The settings and the report, for an Arm NN that describes itself so."""
    context = hal.Context(**fields)
    options = ArmNNOptions(compute=compute) if compute else ArmNNOptions()
    sources = dict.fromkeys(fields, "caller")
    threads = fields.get("threads", 4)
    request = Request("armnn", None, context, options, runtime, "cpu", threads, None, True, sources)
    return configure(request), request.outcomes


def test_the_reference_backend_is_reported_as_slow_and_single_threaded():
    with hal.load(mlp(), "armnn", ON_REFERENCE) as session:
        assert session.report["armnn.compute"].value == ("CpuRef",)
        assert "slow reference" in session.report["armnn.compute"].reason
        assert (session.report["threads"].value, session.report["threads"].status) == (1, "applied")


@pytest.mark.parametrize("fields", [{"threads": 2}, {"fast_math": True}, {"verbose": True}])
def test_what_it_cannot_do_raises_under_strict(fields):
    with pytest.raises(hal.UnsupportedError, match=next(iter(fields))):
        hal.load(mlp(), "armnn", ON_REFERENCE.replace(strict=True, **fields))


@pytest.mark.parametrize("compute", ["CpuAc", [], ["CpuRef", "GpuAcc"]])
def test_compute_takes_only_known_names(compute):
    with pytest.raises(hal.ContextError, match="compute"):
        hal.load(mlp(), "armnn", hal.Context(options={"armnn": {"compute": compute}}))


def test_a_missing_compute_backend_is_passed_over_only_for_one_that_is_listed():
    with pytest.raises(hal.BackendUnavailableError, match="no CpuAcc, only CpuRef"):
        configured(X86, "CpuAcc")
    settings, report = configured(X86, "CpuAcc, CpuRef")
    assert settings.open["compute"] == ["CpuRef"]
    assert "no CpuAcc" in report["armnn.compute"].reason


@pytest.mark.parametrize(("asked", "given", "status"), [(8, 8, "applied"), (65, 64, "unsupported")])
def test_cpuacc_takes_up_to_64_threads(asked, given, status):
    settings, report = configured(ARM, threads=asked)
    assert settings.open["acceleration"]["NumberOfThreads"] == report["threads"].value == given
    assert report["threads"].status == status


def test_cpuacc_without_fp16_instructions_stays_in_fp32_and_says_so():
    settings, report = configured(ARM, cpu_fp16=True)
    assert (settings.prepare["fp16"], report["cpu_fp16"].status) == (False, "unsupported")


def test_only_cpuacc_is_worth_tuning():
    assert hal_tuning_candidates(ARM) is None
    with pytest.raises(hal.UnsupportedError, match="slow reference"):
        hal_tuning_candidates(X86)


def test_there_is_no_gpu():
    with pytest.raises(hal.BackendUnavailableError, match="no gpu"):
        hal.load(mlp(), "armnn", hal.Context(devices=["gpu"]))


def test_fp16_changes_the_numbers():
    x, errors = random(4, 8), []
    for context in (hal.Context(), FP16):
        with hal.load(mlp(), "armnn", context) as session:
            errors.append(np.abs(session.run(x)["y"] - mlp_result(x)).max())
    assert errors[0] < 1e-5 < errors[1] < 2e-2


def saturating(weight):
    text = "(float[1, 2] x) => (float[1, 2] y) { h = MatMul(x, w) \n y = Tanh(h) }"
    return model(text, w=np.full((2, 2), weight, np.float32))


def test_fp16_refuses_a_weight_that_it_cannot_hold():
    with pytest.raises(hal.UnsupportedError, match="70000, which overflows fp16"):
        hal.load(saturating(70000), "armnn", FP16)


@pytest.mark.parametrize(("weight", "value"), [(300, 300), (-300, 300), (1e-4, 70000)])
def test_fp16_overflow_is_an_error_even_where_a_later_node_would_hide_it(weight, value):
    with hal.load(saturating(weight), "armnn", FP16) as session:
        with pytest.raises(hal.RunError, match=r"MatMul.* overflows fp16"):
            session.run(np.float32([[value, 1]]))
        assert np.isfinite(session.run(np.float32([[1, 1]]))["y"]).all()


def test_fp16_leaves_indices_exact():
    table = np.arange(5000, dtype=np.float32)
    lookup = model("(int64[2] i) => (float[2] y) { y = Gather(table, i) }", table=table)
    with hal.load(lookup, "armnn", FP16) as session:
        assert session.run(np.int64([4097, -1]))["y"].tolist() == [4097, 4999]
