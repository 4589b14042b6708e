"""Joining requests along the batch axis, where that can't change their results."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from hal.errors import Error, ModelError
from hal.plugin.request import Request
from hal.session.difference import FP32_TOLERANCE, QUANTISED_TOLERANCE, disagreement
from hal.session.inputs import RelaxedFeeds
from hal.storage import files
from hal.storage.cache import CacheEntry
from hal.tensors import Feeds, Shapes

Outputs = dict[str, Any]
Results = list[Outputs | Exception]
Run = Callable[[Feeds], Outputs]

_TRIAL_SIZE = 32
_REMEMBERED = 4096


def _alone(run: Run, feeds: Feeds) -> Outputs | Exception:
    try:
        return run(feeds)
    except Exception as error:
        return error


def _kind(feeds: Feeds, names: Sequence[str]) -> Hashable:
    """Equal for requests that can be joined, and None for one that has to run alone."""
    shapes = [feeds[name].shape for name in names]
    if type(feeds) is RelaxedFeeds or len({shape[0] for shape in shapes}) != 1:
        return None
    return tuple([shape[1:] for shape in shapes])


class Batcher:
    """Reports what becomes of `max_batch`, and runs requests together where it may."""

    def __init__(
        self, request: Request, entry: CacheEntry | None, lossy: bool, measured: int
    ) -> None:
        """`measured` is the batch size at which a lossy model's accuracy was judged."""
        self._request = request
        self._entry = entry
        self._names = [spec.name for spec in request.model.description.inputs]
        self.size = request.context.max_batch
        operators = request.model.description.operators
        self._shares_scales = "DynamicQuantizeLinear" in operators
        rough = lossy or request.model.description.quantises
        reduced = request.context.cpu_fp16 or request.context.fast_math
        self._tolerance = QUANTISED_TOLERANCE if rough or reduced else FP32_TOLERANCE
        self._proved = False
        self._compared: set[Hashable] = set()
        if self.size == 1:
            return
        if reason := self._obstacle(measured):
            self._give_up(reason)
            return
        request.emulated("max_batch", "requests are joined once their rows prove independent")
        specs = request.model.description.inputs
        self._prove(
            {
                spec.name: tuple(n if isinstance(n, int) else _TRIAL_SIZE for n in shape[1:])
                for spec in specs
                if (shape := spec.shape)
            },
            real=False,
        )

    def _obstacle(self, measured: int) -> str:
        model = self._request.model
        if model.format != "onnx" or not self._names:
            return "only an ONNX model's inputs can be joined"
        for spec in model.description.inputs:
            batched = spec.shape and not isinstance(spec.shape[0], int)
            if spec.kind != "tensor" or spec.optional or not batched:
                return f"input {spec.name!r} ({spec}) has no free batch axis"
        if self._shares_scales and measured != self.size:
            return (
                "dynamic int8 shares its scales across a batch, and its accuracy wasn't measured "
                "at this batch size: tune with this max_batch"
            )
        return ""

    def _give_up(self, reason: str) -> None:
        self.size = 1
        self._request.unsupported("max_batch", reason)

    def _prove(self, row_shapes: Shapes, real: bool) -> None:
        note = f"rows-{files.digest_json(row_shapes)}"
        reason = self._entry.read_note(note) if self._entry else None
        if reason is None:
            from hal.session.scheduling.rows import why_rows_interact

            try:
                reason = why_rows_interact(self._request.model, row_shapes, self._shares_scales)
            except ModelError as error:
                if not real:
                    return  # The made-up sizes don't suit it. Real requests will settle it.
                reason = f"the model doesn't take a larger batch: {error}"
            if self._entry:
                self._entry.write_note(note, reason)
        if reason:
            self._give_up(reason)
            return
        self._proved = True
        scales = ", but for the int8 scales, as when it was tuned" if self._shares_scales else ""
        self._request.emulated("max_batch", f"the rows of a batch are independent{scales}")

    def run_all(self, run: Run, requests: Sequence[Feeds]) -> list[Outputs | Exception]:
        """A result or an error for each request, in order."""
        if self.size == 1 or len(requests) == 1:
            return [_alone(run, feeds) for feeds in requests]
        groups: dict[Hashable, list[int]] = {}
        for position, feeds in enumerate(requests):
            groups.setdefault(_kind(feeds, self._names) or position, []).append(position)
        results: list[Any] = [None] * len(requests)
        for kind, positions in groups.items():
            group = [requests[position] for position in positions]
            joined = self._together(run, group, kind) if len(group) > 1 else None
            # After a failure each runs alone, so that only the bad request fails.
            outcomes = joined or (_alone(run, feeds) for feeds in group)
            for position, outcome in zip(positions, outcomes, strict=True):
                results[position] = outcome
        return results

    def _together(self, run: Run, group: list[Feeds], kind: Hashable) -> list[Outputs] | None:
        if not self._proved and self.size > 1:
            self._prove({name: group[0][name].shape[1:] for name in self._names}, real=True)
            self._request.report.warn_or_raise_unsupported("max_batch")
        if self.size == 1:
            return None
        edges = [0, *itertools.accumulate([len(feeds[self._names[0]]) for feeds in group])]
        batch = {name: np.concatenate([feeds[name] for feeds in group]) for name in self._names}
        try:
            outputs = run(batch).items()
            results = [
                {name: array[start:end].copy() for name, array in outputs}
                for start, end in itertools.pairwise(edges)
            ]
            if (kind, edges[-1]) not in self._compared:
                # No value crosses rows, but the model may use the batch's size or a row's place.
                rows_fit = all(len(array) == edges[-1] for _, array in outputs)
                if not (rows_fit and self._same_alone(run, group[-1], results[-1])):
                    self._give_up("a request gave another result in a batch than alone")
        except Error:
            return None
        if self.size == 1:
            self._request.report.warn_or_raise_unsupported("max_batch")
            return None
        if len(self._compared) >= _REMEMBERED:
            self._compared.clear()
        self._compared.add((kind, edges[-1]))
        return results

    def _same_alone(self, run: Run, feeds: Feeds, joined: Outputs) -> bool:
        return self._shares_scales or not disagreement(joined, run(feeds), self._tolerance)
