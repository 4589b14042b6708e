"""The suite catches each kind of fault, and for the right reason."""

from pathlib import Path

import psutil
import pytest

from hal.system import cpu
from hal_conformance.suite import Suite

NEEDS_TWO_CORES = {"AlwaysOneThread", "AlwaysTwoThreads", "EscapesItsCores"}
CAUGHT = [
    ("AlwaysOneThread", "options.threads.two", "wrong", "is 2 in the report, and 1 worked"),
    ("AlwaysTwoThreads", "options.threads.one", "wrong", "is 1 in the report, and 2 worked"),
    ("EscapesItsCores", "options.cores.last_core", "wrong", "a thread worked on cores"),
    ("ClaimsFp16", "options.cpu_fp16.lowers_precision", "wrong", "changed no number"),
    ("ClaimsVerbose", "options.verbose.shows_a_log", "wrong", "nothing was printed"),
    ("Chatters", "options.verbose.quiet", "wrong", "printed with verbose off: running!"),
    ("ReusesOutputs", "contract.outputs_belong_to_the_caller", "wrong", "after later runs"),
    ("SwapsLayout", "contract.channels_first", "wrong", "[[2, 4, 4, 4]], output 'conv0' differs"),
    ("SortsOutputs", "contract.names_and_order", "wrong", "output 'mul0' differs"),
    ("ComputesInFp16", "contract.true_fp32", "wrong", "no lower precision asked for"),
    ("NarrowsIntegers", "contract.dtype_int64", "wrong", "need the whole type"),
    ("WidensOutputs", "contract.scalars", "wrong", "is float64[], expected float32[]"),
    ("ChangesItsInput", "contract.inputs_are_left_alone", "wrong", "changed the caller's input"),
    ("RemembersItsInput", "contract.refilled_input", "wrong", "new values in the same array"),
    ("Races", "contract.many_threads_on_one_session", "wrong", "several threads at once"),
    ("SharesWeights", "contract.two_sessions", "wrong", "with two sessions open"),
    ("HidesNan", "contract.nan_through_relu", "wrong", "a NaN came out as [0.0]"),
    ("ClampsIndices", "contract.index_out_of_range", "wrong", "10 rows raised no error"),
    ("BreaksAfterFork", "contract.fork", "wrong", "in the child process"),
    ("LeaksThreads", "contract.loads_leak_nothing", "wrong", "4 more threads"),
    ("RefusesEverything", "contract.closing", "wrong", "refuses what it must support"),
    ("RefusesSoftmax", "declared.Softmax", "wrong", "declares Softmax and refuses"),
    ("RefusesSoftmax", "graphs.lenet", "wrong", "a graph of operators that it declares"),
    ("IgnoresAlpha", "declared.Gemm", "wrong", "some of its cases\ntest_gemm_al"),
    ("RefusesFloat32", "declared.Add", "wrong", "refuses all of its float32 cases"),
    ("ConvertingWithAGuard", "test_relu", "refused", "no negative number such as -"),
    ("ConvertingWithAGuard", "contract.closing", "wrong", "refuses what it must support"),
    ("ConvertingWithAGuard", "graphs.perceptron", "wrong", "operators that it declares or must"),
    ("RejectsValidInputs", "test_relu", "crash", "InputError"),
    ("DeclaresNonsense", "declared.Sofmax", "wrong", "no ONNX operator"),
    ("FailsUncleanly", "test_relu", "crash", "RunError: failsuncleanly: 'oops'"),
    ("OffByOne", "graphs.random.000", "wrong", "differs in"),
    ("StaleExcuse", "test_quantizelinear", "wrong", "remove it from known_differences"),
    ("BadExcuse", "test_quantizelinear", "wrong", "can't excuse this"),
]


def results(backend, *patterns, **settings):
    groups = {p.partition(".")[0] for p in patterns}
    groups = {g if g in ("contract", "options", "graphs") else "operators" for g in groups}
    return Suite(backend, groups=[*groups], patterns=patterns, **settings).run(jobs=1).results


@pytest.mark.parametrize(
    ("fault", "case", "outcome", "reason"), CAUGHT, ids=[f"{c[0]}-{c[1]}" for c in CAUGHT]
)
def test_the_fault_is_caught(faulty, fault, case, outcome, reason):
    if fault in NEEDS_TWO_CORES and len(cpu.allowed_cores()) < 2:
        pytest.skip("on one core, this is no fault")
    result, *_ = results(faulty(fault), case)
    assert result.outcome == outcome, result
    assert reason in result.reason


def test_without_its_fault_the_same_backend_fails_none_of_those_cases(faulty):
    found = results(faulty("Sound"), *{case for _, case, _, _ in CAUGHT})
    assert len(found) > 20
    assert [str(result) for result in found if result.failed] == []


@pytest.mark.parametrize(
    ("fault", "outcome", "reason"),
    [
        ("CrashesOnAbs", "crash", "conformance worker was ended by signal 11"),
        ("CrashesInAWorker", "crash", "worker was ended by signal 11"),
        ("HangsOnAbs", "hang", "no answer within 5 s"),
    ],
)
def test_a_crash_or_a_hang_costs_one_case(faulty, fault, outcome, reason):
    before = psutil.Process().children()
    timeout = 5 if outcome == "hang" else 60
    bad, good = results(faulty(fault), "test_abs", "test_relu", verify=False, timeout=timeout)
    assert (bad.outcome, good.outcome) == (outcome, "pass")
    assert reason in bad.reason
    assert "faulty_driver.py" in bad.reason, "it should say where"
    assert set(psutil.Process().children()) <= set(before)


def test_a_failure_that_needs_an_earlier_case_says_how_to_repeat_it(faulty):
    first, second = results(faulty("SpoiltByAbs"), "test_abs", "test_relu", verify=False)
    assert (first.outcome, second.outcome) == ("pass", "wrong")
    assert second.reason.endswith("--jobs 1 -k test_abs -k test_relu")


@pytest.mark.parametrize(
    ("fault", "outcomes", "reason"),
    [
        ("HalvingUnsaid", ["wrong", "wrong"], "precision='low', which isn't declared Lossy"),
        ("HalvingOpenly", ["pass", "wrong"], "with precision='low', output"),
    ],
)
def test_an_option_may_lose_only_the_precision_that_it_declares(faulty, fault, outcomes, reason):
    found = results(faulty(fault), "options.own.half", "options.own.precision")
    assert [result.outcome for result in found] == outcomes
    assert reason in found[1].reason


@pytest.mark.parametrize(
    ("fault", "outcome"), [("ConvertingGuarded", "pass"), ("ConvertingGuardedInVain", "wrong")]
)
def test_guards_that_never_fire_are_caught(faulty, fault, outcome):
    cases = [f"contract.nan_from_log_into_{hider}" for hider in ("relu", "softmax", "max_pool")]
    found = results(faulty(fault), *cases, "contract.nan_in_comparisons")
    assert [result.outcome for result in found] == [outcome] * 4, found


def test_an_ineligible_excuse_fails_even_where_its_case_is_refused(faulty):
    from faulty import INELIGIBLE

    suite = Suite(faulty("IneligibleExcuses"), patterns=["known_differences", "test_gemm_alpha"])
    failed = {r.id.removeprefix("known_differences."): r.reason for r in suite.run(1).failures}
    assert set(failed) == set(INELIGIBLE)
    assert "only one result" in failed["test_gemm_alpha"]
    assert "did you mean 'test_bernoulli'" in failed["test_bernouli"]


def test_a_refusal_is_no_pass_and_no_failure(faulty):
    (result,) = results(faulty("RefusesEverything"), "test_abs")
    assert (result.outcome, result.failed) == ("refused", False)


def test_a_permitted_difference_is_counted_apart_only_when_listed(faulty):
    found = results(faulty("FairExcuse"), "test_training_dropout", "test_training_dropout_mask")
    assert [result.outcome for result in found] == ["permitted"] * 2 + ["wrong"] * 2
    assert "list test_training_dropout_mask in known_differences" in found[-1].reason


def test_the_right_answer_passes_where_the_reference_gives_another_permitted_one(
    install, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "reference-plugin")
    install("example", {"reference": "hal_reference"})
    (result,) = results("reference", "test_cast_FLOAT_to_INT4")
    assert result.outcome == "pass", result
