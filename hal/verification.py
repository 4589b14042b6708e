"""The safety net: a session's early runs are also computed by the reference."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hal import files, forking
from hal.backend import REFERENCE
from hal.cache import Entry
from hal.context import PRECISION_FIELDS
from hal.difference import FP16_TOLERANCE, FP32_TOLERANCE, QUANTISED_TOLERANCE, disagreement
from hal.errors import Error, InputError, MismatchError, RunError
from hal.request import Request
from hal.tensors import Feeds

DISTINCT_INPUTS = 3
_CONSTANT_INPUTS = 3
_REMEMBERED_SHAPES = 4096
# One prepared network can be opened in ways that compute differently.
_WAYS_TO_OPEN = {
    *PRECISION_FIELDS,
    "vendor",
    "fallback",
    "force_unsupported",
    "options",
    "run_options",
}


@dataclass
class _Progress:
    distinct: list[str] = field(default_factory=list)
    constant: list[str] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    """The shapes that have been checked."""
    new_shapes: int = 0
    mismatch: str = ""
    no_reference: str = ""


def digest_inputs(value: Any) -> str:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.shape}{files.digest_bytes(value.reshape(-1).view(np.uint8).data)}"
    if isinstance(value, np.ndarray | list):
        return files.digest_json(list(map(digest_inputs, getattr(value, "flat", value))))
    return repr(value)


def is_constant(feeds: Feeds) -> bool:
    arrays = [value for value in feeds.values() if getattr(value, "size", 0) > 1]
    return bool(arrays) and all((array == array.flat[0]).all() for array in arrays)


def _in_effect(request: Request, name: str) -> Any:
    outcome = request.outcomes.get(name)
    return outcome and outcome.value


def lowers_precision(request: Request) -> bool:
    """Whether by request, or by the nature of the device."""
    return request.device.startswith("npu") or any(_in_effect(request, n) for n in PRECISION_FIELDS)


def tolerance_for(request: Request) -> float:
    """The share of an output's scale that rounding can explain."""
    if request.model.description.quantises:
        return QUANTISED_TOLERANCE
    return FP16_TOLERANCE if lowers_precision(request) else FP32_TOLERANCE


def _is_the_reference(request: Request) -> bool:
    return (
        (request.backend, request.device) == (REFERENCE, "cpu")
        and _in_effect(request, f"{REFERENCE}.provider") in (None, "cpu")
        and _in_effect(request, "fallback") in (None, REFERENCE)
        and all(device == "cpu" for device, _ in request.places.values())
        and not lowers_precision(request)
    )


def how_to_compare(request: Request, inputs: Path | None = None) -> str:
    """The end of a MismatchError's message, whose last line is a command."""
    from hal.comparing.command import TUNING, command_line, flags

    model, lacking = request.model.path, []
    if model is None:
        lacking.append("the model as MODEL.onnx")
    if inputs is None:
        lacking.append("the inputs as INPUTS.npz (dump_dir saves them for you)")
    command = command_line(
        *(model or "MODEL.onnx", inputs or "INPUTS.npz", "-b", request.backend),
        *flags(request.context.without(*TUNING), request.backend),
    )
    first = f"save {' and '.join(lacking)}, then " if lacking else ""
    return f"To find the node at fault, {first}run:\n  {command}"


def start_verifying(
    request: Request, entry: Entry | None, reference: Callable[[Feeds], Sequence[Any]], lossy: bool
) -> "Verifier | None":
    """Report what will become of `verify`, and give a verifier if there is work for one."""
    model = request.model
    if not request.context.verify:
        request.applied("verify")
    elif lossy:
        request.emulated("verify", "it was judged by its accuracy budget when it was tuned")
    elif _is_the_reference(request):
        request.applied("verify", "this is the reference itself")
    elif model.format != "onnx":
        request.unsupported("verify", f"the reference can't run .{model.format} models", False)
    elif model.description.random:
        request.unsupported("verify", "the model has random operators", False)
    else:
        return Verifier(request, entry, reference)
    return None


class Verifier:
    def __init__(
        self, request: Request, entry: Entry | None, reference: Callable[[Feeds], Sequence[Any]]
    ) -> None:
        self._request = request
        self._entry = entry
        self._reference = reference
        self._tolerance = tolerance_for(request)
        self._saved_inputs: Path | None = None
        ways = {name: value for name, value in request.context if name in _WAYS_TO_OPEN}
        how = [request.device, self._tolerance, ways, request.tuning_results]
        self._note = f"verified-{files.digest_json(how)}"
        self._progress = _Progress(**(entry and entry.read_note(self._note)) or {})
        self._seen_shapes = set(self._progress.shapes)
        self._lock = forking.Lock()
        self._report()

    def _report(self) -> None:
        if reason := self._progress.no_reference:
            self._request.unsupported("verify", reason, False)
        else:
            checked = len(self._progress.distinct)
            self._request.emulated(
                "verify",
                f"{checked} of the first {DISTINCT_INPUTS} distinct inputs checked against "
                f"{REFERENCE}, within {self._tolerance:g} of each output's scale",
            )

    def check(self, feeds: Feeds, results: Sequence[Any]) -> None:
        progress = self._progress
        # Held during a check, so that no other thread hands out a result before the verdict.
        with self._lock:
            if not (progress.mismatch or progress.no_reference):
                self._check_if_due(feeds, results)
            elif progress.mismatch and self._request.context.dump_dir and not self._saved_inputs:
                self._compare(feeds, results)  # An earlier session found it, and saved nothing.
            if progress.mismatch:
                raise MismatchError(self._message())

    def _message(self) -> str:
        request = self._request
        fallback = _in_effect(request, "fallback")
        return (
            f"{request.backend}{f', with {fallback},' if fallback else ''} miscomputes "
            f"{request.model.name}: against {REFERENCE}, {self._progress.mismatch}. Use another "
            "backend, or verify=False if this difference is acceptable. "
            + how_to_compare(request, self._saved_inputs)
        )

    def _check_if_due(self, feeds: Feeds, results: Sequence[Any]) -> None:
        progress = self._progress
        specs = self._request.model.description.inputs
        values = [feeds[spec.name] for spec in specs]
        shapes = str([getattr(value, "shape", None) for value in values])
        if len(progress.distinct) < DISTINCT_INPUTS:
            digest = digest_inputs(values)
            if digest in progress.distinct or digest in progress.constant:
                return
            # A constant input is checked too, but passing it proves too little to count.
            tally = progress.constant if is_constant(feeds) else progress.distinct
            if tally is progress.constant and len(tally) >= _CONSTANT_INPUTS:
                return
            self._compare(feeds, results)
            tally.append(digest)
            if tally is progress.distinct:
                progress.shapes.append(shapes)
                self._seen_shapes.add(shapes)
        elif shapes in self._seen_shapes:
            return
        else:
            # The 1st, 2nd, 4th, 8th... new shape.
            if (progress.new_shapes + 1).bit_count() == 1:
                if is_constant(feeds):
                    return
                self._compare(feeds, results)
                progress.shapes.append(shapes)
            progress.new_shapes += 1
            if len(self._seen_shapes) >= _REMEMBERED_SHAPES:
                self._seen_shapes.clear()
            self._seen_shapes.add(shapes)
            if progress.new_shapes.bit_count() != 1:
                return
        if self._entry:
            self._entry.write_note(self._note, vars(progress))
        self._report()
        if progress.no_reference:
            self._request.object_to_unsupported("verify")

    def _compare(self, feeds: Feeds, results: Sequence[Any]) -> None:
        request = self._request
        try:
            expected = self._reference(feeds)
        except (InputError, RunError) as error:
            raise InputError(
                f"{request.backend} answered for inputs that the reference rejects: {error}"
            ) from error
        except Error as error:
            request.model.check_unchanged()
            self._progress.no_reference = f"the reference refuses this model: {error}"
            return
        specs = request.model.description.outputs
        for spec, actual, wanted in zip(specs, results, expected, strict=True):
            if how := disagreement(actual, wanted, self._tolerance):
                self._progress.mismatch = f"output {spec.name!r} {how}"
                self._save(feeds)
                return

    def _save(self, feeds: Feeds) -> None:
        """Apart from each request's own dump, since these may be a batch of several requests."""
        if folder := self._request.context.dump_dir:
            from hal import npz

            path = folder / f"mismatch-{digest_inputs(list(feeds.values()))[:12]}.npz"
            with contextlib.suppress(OSError):  # The mismatch matters more.
                npz.write_arrays(path, feeds)
                self._saved_inputs = path
