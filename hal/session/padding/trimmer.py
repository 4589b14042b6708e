"""Running a request without its padding, once that has been shown to change nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hal.errors import (
    BackendUnavailableError,
    InputError,
    ModelError,
    RunError,
    RunTimeoutError,
    UnsupportedError,
    WorkerError,
)
from hal.session.engine import PerShape
from hal.session.padding import grouping
from hal.session.padding.grouping import Group
from hal.session.padding.layout import (
    SHORTEST_PROBE,
    Layout,
    Outputs,
    Run,
    RunAll,
    axes_as_long_as,
    probe_layout,
)
from hal.session.padding.masks import Mask, find_mask
from hal.session.padding.parallel import run_in_parallel
from hal.session.padding.probing import Side, effect_of_padding, spans, with_logits
from hal.session.runner import Runner, open_runner
from hal.session.verification import reference_plan
from hal.storage import files
from hal.storage.cache import CacheEntry
from hal.storage.fingerprint import own_code
from hal.system import forking
from hal.tensors import Array, Feeds

_OPTION = "trim_padding"
_EXACT_LENGTHS = 2
_SIDES = {
    "right": "padding on the right",
    "left": "padding on the left",
    "inner": "padding after a gap in the mask",
}


def _pads_on_the_right(real: Array) -> bool:
    """Whether every row has its real positions first, and then only padding."""
    return bool(real.all() or (real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all()))


def start_trimming(runner: Runner, resources: contextlib.ExitStack) -> Trimmer | None:
    """Report what will become of `trim_padding`, and give a trimmer if there is work for one."""
    model, request = runner.plan.model, runner.request
    # What is learnt holds for the model on any backend, and for those that tuning derives from it.
    entry = runner.factories[0].cache.fetch(
        files.digest_json([_OPTION, model.digest, own_code()]),
        lambda _: {"mask": find_mask(model)},
        model=model.name,
        backend="",
    )
    resources.callback(entry.release)
    mask = entry.record["mask"] and Mask(*entry.record["mask"])
    shapes = {spec.name: spec.shape for spec in model.description.inputs}
    if not mask:
        reason = "no input of an ONNX model masks positions out of attention or a sum"
    elif (shape := shapes[mask.name]) and isinstance(shape[1], int):
        reason = f"the mask {mask.name!r} has a fixed length"
    elif model.description.random:
        reason = "the model has random operators, so the effect of padding can't be checked"
    elif model.description.quantises_dynamically:
        reason = "padding affects the scales of the model's own dynamic quantisation"
    else:
        return Trimmer(runner, mask, entry)
    request.unsupported(_OPTION, reason)
    return None


class Trimmer:
    def __init__(self, runner: Runner, mask: Mask, entry: CacheEntry) -> None:
        self._request = request = runner.request
        self._model, self._mask, self._entry = runner.plan.model, mask, entry
        self._static_shapes = isinstance(runner.engine, PerShape) or any(
            factory.plugin.backend.static_shapes for factory in runner.factories
        )
        threads = max(1, request.threads // request.context.streams)
        self._overhead = grouping.run_overhead(
            mask.weights,
            len(self._model.description.nodes),
            threads if request.device == "cpu" else grouping.ACCELERATOR_THREADS,
            request.isolated,
        )
        self._lock = forking.Lock()
        learnt: dict[str, Any] = entry.read_note("checks") or {}
        self.layout = Layout(mask, *learnt["axes"]) if learnt else None
        self._splits: bool = learnt.get("splits", False)
        """Rows may run apart from their batch."""
        self._passed: dict[Side, int] = learnt.get("passed", {})
        """The length up to which each side's check holds."""
        self._failed: dict[Side, str] = {}
        self._lengths: set[int] = set()
        """The first few that came, which are never rounded up."""
        self._attempts = 0
        self._warned = False
        self._report()

    def run(self, run: Run, feeds: Feeds, parallel: Sequence[Run]) -> Outputs:
        """`run` has all the threads, and `parallel` are networks that share them."""
        real = self._real(feeds)
        if real is not None and (longer := self._rounded_up(feeds, real)) and self.layout:
            with contextlib.suppress(InputError):  # It may be too long for the model.
                outputs = self._trim(run, longer, self._real(longer), parallel)
                for name in outputs.keys() & self.layout.outputs.keys():
                    outputs[name] = self.layout.crop(name, outputs[name], real.shape[1]).copy()
                return outputs
        return self._trim(run, feeds, real, parallel)

    def _rounded_up(self, feeds: Feeds, real: Array) -> Feeds | None:
        """Once lengths prove to vary, since a backend that compiles each shape keeps only a few."""
        if not self._static_shapes:
            return None
        length, counts = real.shape[1], real.sum(axis=1)
        if len(self._lengths) < _EXACT_LENGTHS:
            self._lengths.add(length)
        if length in (*self._lengths, grouping.bucket(length)) or not _pads_on_the_right(real):
            return None
        allowed = self._allows("right", feeds, counts)
        if not (allowed and self.layout and self._real(feeds) is not None):
            return None
        longer = self.layout.pad(feeds, grouping.bucket(length))
        return longer if self._allows("right", longer, counts) else None

    def _trim(self, run: Run, feeds: Feeds, real: Array | None, parallel: Sequence[Run]) -> Outputs:
        if real is None or real.all():
            return run(feeds)
        length, counts = real.shape[1], real.sum(axis=1)
        starts, ends = spans(real)
        right = counts.any() and self._allows("right", feeds, np.where(counts, ends, length + 1))
        left = starts.any() and self._allows("left", feeds, -starts)
        if not (self.layout and (right or left or (self._passed and not counts.any()))):
            self._warn_if_declined()
            return run(feeds)
        if not left:
            starts[:] = 0
        gapped = (counts < ends - starts) & (ends < length)
        if not right:
            ends[:] = length
        elif gapped.any() and not self._allows("inner", feeds, np.where(gapped, ends, length)):
            ends[gapped] = length
        if all(spec.name in self.layout.outputs for spec in self._model.description.outputs):
            ends[counts == 0] = 0  # Otherwise a pooled output of such a row depends on its length.
        # A length of 1 might be squeezed or broadcast.
        starts, ends = np.minimum(starts, max(length - 2, 0)), np.maximum(ends, min(length, 2))
        overhead = self._overhead if self._can_split(feeds) else np.inf
        group = functools.partial(self._groups, starts, ends, length)
        run_all: RunAll
        networks = len(parallel) if overhead < np.inf else 0
        if groups := grouping.balanced_groups(group, overhead, networks):
            run_all = functools.partial(run_in_parallel, parallel, self._request.isolated)
        else:
            groups, run_all = group(overhead), functools.partial(map, run)
        if len(groups) > 1 or groups[0].positions != slice(0, length):
            with contextlib.suppress(InputError):  # It may only be too short for the model.
                return self.layout.run_groups(run_all, feeds, real, groups)
        return self.layout.zero_in_place(real, run(feeds))

    def _groups(self, starts: Array, ends: Array, length: int, overhead: float) -> list[Group]:
        if self._static_shapes:
            return grouping.bucketed_groups(starts, ends, length, overhead)
        return grouping.cheapest_groups(starts, ends, overhead)

    def _can_split(self, feeds: Feeds) -> bool:
        return self._splits and len({len(array) for array in feeds.values()}) == 1

    def _real(self, feeds: Feeds) -> Array | None:
        if type(feeds) is not dict or {"right", "left"} <= self._failed.keys():
            return None
        if self.layout:
            return self.layout.real(feeds)
        real = Layout(self._mask, {}, {}).real(feeds)
        if real is None:
            self._report("a mask that is empty, or holds more than zeros and ones, is not cut")
        elif not axes_as_long_as(self._mask, self._model.description.inputs, feeds):
            self._report("a mask longer than the other inputs, as with a KV cache, is not cut")
        else:
            return real
        return None

    def joinable_groups(self, requests: Mapping[int, Feeds]) -> list[list[int]]:
        """The keys of requests that may be padded to one length, and are worth joining."""
        had_layout = self.layout is not None
        reals = {
            position: real
            for position, feeds in requests.items()
            if (real := self._real(feeds)) is not None
            if _pads_on_the_right(real)
        }
        if len(reals) < 2:
            return []
        positions = np.array(list(reals))
        rows, lengths = np.array([real.shape for real in reals.values()]).T
        longest = positions[lengths.argmax()]
        allowed = self._allows("right", requests[longest], reals[longest].sum(axis=1))
        if not (allowed and self.layout):
            self._warn_if_declined()
            return []
        if not had_layout:  # Only now can it tell which requests fit.
            return self.joinable_groups(requests)
        if self._static_shapes:  # `run` cuts it into the few shapes that are compiled.
            return [positions.tolist()]
        parts = grouping.partition(lengths, rows, self._overhead)
        return [positions[part].tolist() for part in parts]

    def joined_length(self, longest: int) -> int:
        return grouping.next_power_of_two(longest) if self._static_shapes else longest

    def _allows(self, side: Side, feeds: Feeds, ranks: Array) -> bool:
        """Whether that side may be cut. If a check is due, it is made on the lowest-ranked row."""
        length = feeds[self._mask.name].shape[1]

        def is_due() -> bool:
            return side not in self._failed and self._passed.get(side, 0) < length

        if length >= SHORTEST_PROBE and is_due():
            with self._lock:
                self._attempts += 1
                # Requests that settle nothing, such as bad ones, mustn't each cost a check.
                if is_due() and (self._attempts < 4 or self._attempts.bit_count() == 1):
                    with contextlib.suppress(InputError, RunError, WorkerError, RunTimeoutError):
                        self._check(side, feeds, int(ranks.argmin()))
                if not is_due():
                    self._attempts = 0
                    self._report()
        return side not in self._failed and not is_due()

    def _check(self, side: Side, feeds: Feeds, row: int) -> None:
        try:
            with self._reference() as run:
                layout = self.layout or self._learn_layout(feeds, row, run)
                if layout.real(feeds) is None:
                    return
                effect = effect_of_padding(layout, feeds, side, row, self._can_split(feeds), run)
        except (BackendUnavailableError, ModelError, UnsupportedError) as error:
            self._failed[side] = f"{_SIDES[side]} can't be checked: {error}"
            return
        if effect:
            self._failed[side] = f"{_SIDES[side]} affects the results: without it, {effect}"
        elif effect is not None:
            # Models change their behaviour at round lengths, so each doubling is checked again.
            self._passed[side] = grouping.next_power_of_two(feeds[self._mask.name].shape[1])
            axes = [layout.inputs, layout.outputs]
            learnt = {"axes": axes, "splits": self._splits, "passed": self._passed}
            self._entry.write_note("checks", learnt)

    def _learn_layout(self, feeds: Feeds, row: int, run: Run) -> Layout:
        from hal.graph.analysis.rows import why_rows_interact

        with contextlib.suppress(ModelError):
            shapes = {name: getattr(value, "shape", ())[1:] for name, value in feeds.items()}
            # Where the analysis can't follow an operator, the check on real rows has to do.
            self._splits = not why_rows_interact(self._model, shapes, trusting=True)
        if self._can_split(feeds):
            feeds = {name: array[row : row + 1] for name, array in feeds.items()}
        self.layout = probe_layout(self._mask, self._model.description.inputs, feeds, run)
        return self.layout

    @contextlib.contextmanager
    def _reference(self) -> Iterator[Run]:
        """The model as written, since int8 or fp16 noise could hide an effect."""
        with with_logits(self._model) as model:
            runner = open_runner(reference_plan(model, self._request.context))
            with contextlib.closing(runner):
                names = [spec.name for spec in model.description.outputs]
                yield lambda feeds: dict(zip(names, runner.compute(feeds), strict=True))

    def _warn_if_declined(self) -> None:
        if not self._warned and not self._request.took_effect(_OPTION):
            self._warned = True
            self._request.report.warn_or_raise_unsupported(_OPTION)

    def _report(self, *notes: str) -> None:
        passed = [side for side in self._passed if side not in self._failed]
        if self._failed and not passed:
            self._request.unsupported(_OPTION, next(iter(self._failed.values())))
            if self._request.context.parallel_groups > 1:
                self._request.unsupported("parallel_groups", "padding isn't trimmed")
            return
        state = "was shown to have no effect" if passed else "is checked on the first real inputs"
        how = f"the padding that {self._mask.name!r} marks {state}"
        if passed and not self._splits:
            notes += ("rows aren't independent, so only what they all pad is cut",)
        self._request.emulated(_OPTION, "; ".join([how, *self._failed.values(), *notes]))
