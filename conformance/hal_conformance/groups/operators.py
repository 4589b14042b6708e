"""ONNX's node cases: as shipped, and with all but the first input made constant."""

import dataclasses
import functools
from collections.abc import Iterator

import onnx

import hal
from hal.config import registry
from hal.config.backend import REFERENCE, Backend
from hal_conformance import recorder
from hal_conformance.case import CLEAN_ERRORS, Case, Permitted, Target, Wrong, expect
from hal_conformance.comparison import Tolerance, is_permitted, outputs_difference, rounding_of
from hal_conformance.node_cases import NodeCase, node_cases
from hal_conformance.results import FORMS

_DRAWS = 5
_QUICK = {
    "test_add_bcast",
    "test_argmax_keepdims_example_select_last_index",
    "test_averagepool_2d_pads",
    "test_bernoulli",
    "test_concat_2d_axis_1",
    "test_conv_with_strides_padding",
    "test_elu_default",
    "test_gather_0",
    "test_gemm_all_attributes",
    "test_hardswish",
    "test_maxpool_2d_ceil",
    "test_mod_mixed_sign_int32",
    "test_reduce_mean_default_axes_keepdims_example",
    "test_relu",
    "test_reshape_allowzero_reordered",
    "test_softmax_axis_1",
    "test_transpose_default",
}


def check(case: NodeCase, constant: bool, target: Target) -> None:
    used: set[str] = set()
    if not (fallback := target.base.get("fallback")):
        return _check(case, constant, target, used)
    base = {name: value for name, value in target.base.items() if name != "fallback"}
    alone = dataclasses.replace(target, base=base, verify=False)
    other = dataclasses.replace(alone, backend=registry.plugin(fallback).backend, base={})
    excuses = {**other.backend.known_differences, **target.backend.known_differences}
    both = dataclasses.replace(target.backend, known_differences=excuses)
    try:
        _check(case, constant, dataclasses.replace(target, backend=both), used)
    except CLEAN_ERRORS as error:
        for side in (other, alone):
            expect(
                not _passes(case, constant, side), f"{side.backend.name} passes it alone: {error}"
            )
        raise
    needless = used != {target.backend.name} and _passes(case, constant, alone)
    return expect(not needless, "it fell back, and it passes without a fallback")


def _passes(case: NodeCase, constant: bool, target: Target) -> bool:
    try:
        _check(case, constant, target, set())
    except (*CLEAN_ERRORS, hal.ModelError, Permitted):
        return False
    return True


def _check(case: NodeCase, constant: bool, target: Target, used: set[str]) -> None:
    """The backends that compute any of it are added to `used`."""
    model, feeds, expected = case.read(constant)
    everything = [*case.read(constant=False)[1].values(), *expected]
    tolerance = Tolerance(case.rtol, case.atol, rounding_of(everything))
    names = (output.name for output in model.graph.output)
    recorder.expect(model, feeds, dict(zip(names, expected, strict=True)), tolerance)
    excuse = target.backend.known_differences.get(case.name)
    # Where ONNX permits two answers, verification may find the other in the reference.
    two_answers = excuse or case.name in registry.plugin(REFERENCE).backend.known_differences
    permitted = False
    for verify in (False, True) if target.verify and not two_answers else (False,):
        with target.load(model, verify=verify) as session:
            # A random operator can match by luck, which mustn't make its entry look stale.
            for _ in range(_DRAWS if excuse else 1):
                outputs = session.run(feeds)
                if how := outputs_difference(outputs, expected, tolerance):
                    break
            used.update(place.backend for place in session.placement)
        if not how:
            continue
        if not is_permitted(model, case.operator, feeds, [*outputs.values()], expected, tolerance):
            raise Wrong(how + (". known_differences can't excuse this" if excuse else ""))
        if not excuse:
            raise Wrong(f"{how}. ONNX permits this: list {case.name} in known_differences")
        permitted = True
    if permitted:
        raise Permitted(excuse)


def _forms(case: NodeCase) -> Iterator[Case]:
    for form in FORMS if case.has_constant_form else FORMS[:1]:
        run, quick = functools.partial(check, case, form == "constant"), case.name in _QUICK
        yield Case(
            case.name, "operators", run, form, case.operator, quick=quick, float32=case.float32
        )


def _unknown(operator: str, target: Target) -> None:
    raise Wrong(f"it declares {operator}, which is no ONNX operator")


def cases(backend: Backend) -> Iterator[Case]:
    if "onnx" not in backend.formats:
        return
    nodes = [form for case in node_cases() for form in _forms(case)]
    yield from nodes
    for operator in sorted(backend.operators):
        own = [case for case in nodes if case.operator == operator and "_expanded" not in case.name]
        if own or not onnx.defs.has(operator):
            yield Case(
                f"declared.{operator}",
                "operators",
                functools.partial(_unknown, operator),
                operator=operator,
                quick=operator == "Relu",
                parts=tuple([case for case in own if case.float32] or own),
            )
