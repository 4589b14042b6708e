"""`hal.compare`: running a model on two sides, and judging the outputs."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hal.config.backend import default_backend
from hal.config.context import Context
from hal.errors import ContextError, Error, InputError, UnsupportedError
from hal.model import Model, ModelSource
from hal.model.editing import as_model, with_inputs
from hal.progress import Progress, silent
from hal.runtime.remote import reuse_workers
from hal.session.inputs import InputChecker, RelaxedFeeds
from hal.session.plan import read_for
from hal.session.runner import open_runner
from hal.session.verification.checker import Checker, NoReference, why_no_reference
from hal.tensors import Feeds
from hal.tools.compare.results import Comparison, TensorTolerance, listed
from hal.tools.compare.sides import Choice, Side, SideRun, choice_of

SideSource = str | Context | tuple[str | None, Context] | None
_EXPECTED = "the expected outputs"
_CLOSE_CALL = (
    "Beyond that, the outputs differ only as rounding explains: at a tie or a threshold, in an "
    "order that ONNX leaves open, or by cancellation."
)


def compare(
    model: ModelSource,
    inputs: Any,
    first: SideSource = None,
    second: SideSource = None,
    *,
    tolerance: float | None = None,
    search: bool | None = None,
    save: str | os.PathLike[str] | None = None,
    outputs: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Comparison:
    """Run a model on two sides, and name the first node that diverges.

    A side is a backend's name, a Context, or a pair of them. One alone is compared with the
    reference. `tolerance` is a share of each output's scale, by default what verification allows.
    The search for a node runs if the outputs differ, unless `search` says otherwise. `save` is a
    new or empty folder for the smallest failing model and its inputs. With `outputs`, the expected
    ones by name, one side is compared with those, and there is no search.
    """
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    ):
        raise ContextError(
            f"bad value {tolerance!r:.80} for tolerance: expected a number from 0 up"
        )
    folder = None if save is None else _vacant(Path(save).absolute(), search)
    choices = [choice_of(first), *([] if second is None else [choice_of(second)])]
    source = read_for(model, choices[-1][1], *(name for name, _ in choices))
    if source.description.outputs:
        inputs = InputChecker.for_model(source.description).check(inputs)
    if outputs is not None:
        if second is not None or search or folder:
            raise ContextError("expected outputs take the place of a second side and of the search")
        side = Side.chosen(source, choices[0], progress)
        return _with_stored(side.run_whole(inputs), inputs, outputs, tolerance)
    with reuse_workers(), contextlib.ExitStack() as copies:
        if isinstance(inputs, RelaxedFeeds):
            source = copies.enter_context(as_model(with_inputs(source, inputs.specs), source))
            inputs = dict(inputs)
        expected, actual = (side.run_whole(inputs) for side in _sides(source, choices, progress))
        if expected.error and actual.error:
            raise expected.error
        allowed = _tolerance(tolerance, inputs, expected, actual)
        comparison = _judged(source, inputs, expected, actual, allowed)
        random = _has_random_nodes(source)
        if search or (search is None and (random or not comparison.matches)):
            comparison = _located(comparison, inputs, (expected, actual), allowed, folder)
        elif not (comparison.outputs or comparison.failure):
            raise UnsupportedError(
                "every output is random, so only a search can compare this model"
            )
        if tolerance is None and _is_a_close_call(comparison, inputs, expected, actual):
            agreed = dataclasses.replace(comparison, mismatched=(), divergence=None)
            comparison = _noted(agreed, _CLOSE_CALL)
    if folder and not comparison.saved:
        why = "there is no mismatch" if comparison.matches else "it takes a cut that fails"
        comparison = _noted(comparison, f"No model was saved: {why}.")
    return comparison


def _has_random_nodes(model: Model) -> bool:
    """Only in an ONNX model can their results be followed to the outputs."""
    return model.format == "onnx" and model.description.random


def _with_stored(
    actual: SideRun, feeds: Feeds, outputs: Mapping[str, Any], stated: float | None
) -> Comparison:
    if not actual.error and not (outputs and outputs.keys() <= actual.outputs.keys()):
        raise InputError(
            f"the expected outputs are {[*outputs]}, and the model's {[*actual.outputs]}"
        )
    side = dataclasses.replace(actual.side, label=_EXPECTED)
    stored = dataclasses.replace(actual, side=side, outputs=dict(outputs), error=None)
    allowed = (
        TensorTolerance(actual.precision.tolerance)
        if stated is None
        else TensorTolerance(stated, True)
    )
    return _judged(side.plan.model, feeds, stored, actual, allowed)


def _vacant(folder: Path, search: bool | None) -> Path:
    """Checked before the work, so that neither it nor anyone's files are lost."""
    if search is False:
        raise ContextError("saving a failing model needs the search, which is turned off")
    if not folder.parent.is_dir():
        raise ContextError(f"can't save to {folder}: there is no folder {folder.parent}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ContextError(f"can't save to {folder}: name a new or empty folder")
    return folder


def _sides(model: Model, choices: list[Choice], progress: Progress) -> list[Side]:
    """The one to measure against comes first."""
    sides = [Side.chosen(model, choice, progress) for choice in choices]
    if len(sides) == 2:
        usual = default_backend(model.format)
        return sorted(sides, key=lambda side: (side.label != usual, side.plan.backend != usual))
    reference = Side.reference(model, choices[0][1], progress)
    if sides[0].plan.backend == reference.label:
        reference = dataclasses.replace(reference, label=f"unoptimised {reference.label}")
    return [reference, *sides]


def _tolerance(
    stated: float | None, feeds: Feeds, expected: SideRun, actual: SideRun
) -> TensorTolerance:
    """It is sharp where verification finds an error that huge values hide."""
    if stated is not None:
        return TensorTolerance(float(stated), stated=True)
    precision = max(expected.precision, actual.precision)
    plain, sharp = (
        TensorTolerance(precision.tolerance),
        TensorTolerance(precision.tolerance, sharp=precision),
    )

    def passes(tolerance: TensorTolerance) -> bool:
        return all(map(tolerance.passes, actual.differences(expected, tolerance.measure).values()))

    if passes(plain) and not passes(sharp):
        for result in (actual, expected):
            if not result.side.is_reference and _is_verified(result, feeds) is False:
                return sharp
    return plain


def _is_verified(result: SideRun, feeds: Feeds) -> bool | None:
    """Whether verification accepts these outputs. None if it can't judge them."""
    plan, model = result.side.plan, result.side.plan.model
    unrepeatable = model.description.random or model.description.stateful
    if plan.runs is not model or unrepeatable or why_no_reference(model, plan.context):
        return None
    checker = Checker(plan, result.precision, open_runner, plan.context)
    try:
        return not checker.check(feeds, list(result.outputs.values())).mismatch
    except (Error, NoReference):
        return None
    finally:
        checker.close()


def _is_a_close_call(comparison: Comparison, feeds: Feeds, *results: SideRun) -> bool:
    """Whether both sides are right, though they differ. What fp16 loses is still reported."""
    if not comparison.mismatched or any(result.lowers_precision for result in results):
        return False
    from hal.session.verification.probes import COMPARISONS, SELECTIONS, STEPS

    found, deciding = comparison.divergence, (*COMPARISONS, *SELECTIONS, *STEPS)
    if found and found.cause != "rounding" and found.op_type not in deciding:
        return False
    return all(result.side.is_reference or _is_verified(result, feeds) for result in results)


def _noted(comparison: Comparison, *notes: str) -> Comparison:
    return dataclasses.replace(comparison, notes=(*comparison.notes, *notes))


def _judged(
    model: Model, feeds: Feeds, expected: SideRun, actual: SideRun, tolerance: TensorTolerance
) -> Comparison:
    outputs, notes, failure = actual.differences(expected, tolerance.measure), [], ""
    if _has_random_nodes(model):
        from hal.tools.compare.flow import Flow

        if random := tuple(filter(Flow(model, feeds).left_to_chance.__contains__, outputs)):
            notes.append(f"Not compared, as they depend on random numbers: {listed(random)}.")
            outputs = {name: found for name, found in outputs.items() if name not in random}
    for result, other in ((expected, actual), (actual, expected)):
        if result.error:
            where = "" if other.side.label == _EXPECTED else f" where {other.side.label} doesn't"
            failure = f"{result.side.label} fails{where}: {result.error}"
        plan = result.side.plan
        if plan.lossy:
            accepted = "; ".join(how for took_effect, how in plan.tuning.values() if took_effect)
            notes.append(f"Tuning judged it by its own accuracy budget: {accepted}")
    return Comparison(
        expected=expected.side.label,
        actual=actual.side.label,
        tolerance=tolerance.value,
        outputs=outputs,
        mismatched=tuple(name for name, found in outputs.items() if not tolerance.passes(found)),
        failure=failure,
        notes=tuple(dict.fromkeys(notes)),
    )


def _located(
    comparison: Comparison,
    feeds: Feeds,
    results: tuple[SideRun, SideRun],
    tolerance: TensorTolerance,
    folder: Path | None,
) -> Comparison:
    if (kind := results[0].side.plan.model.format) != "onnx":
        return _noted(comparison, f"No node can be named: hal can't cut a .{kind} model.")
    if any(result.side.plan.runs.side_file for result in results):
        return _noted(comparison, "No node can be named: a side file is for the whole model.")
    from hal.tools.compare.locating import Locator

    locator = Locator(feeds, tolerance, folder)
    try:
        locator.locate(*results, {name: comparison.outputs[name] for name in comparison.mismatched})
    except Error as error:
        locator.notes.append(f"No node can be named, as the search failed: {error}")
    found = dataclasses.replace(comparison, divergence=locator.divergence, saved=locator.saved)
    if found.matches and not (found.outputs or locator.checked_each_node):
        raise UnsupportedError(" ".join(["every output is random.", *locator.notes]))
    return _noted(found, *locator.notes)
