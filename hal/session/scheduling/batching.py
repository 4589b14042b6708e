"""Joining requests along the batch axis, where that can't change their results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.errors import ModelError
from hal.session.difference import FP32_TOLERANCE, QUANTISED_TOLERANCE, disagreement
from hal.session.input_ranges import out_of_range
from hal.session.runner import Runner
from hal.session.verification.tolerance import lossy_options
from hal.storage import files
from hal.tensors import Array, Feeds, Shapes

if TYPE_CHECKING:
    from hal.session.padding.layout import Layout
    from hal.session.padding.trimmer import Trimmer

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


def _concatenate(arrays: list[Array]) -> Array:
    """NumPy's own lets go of the GIL for each array, and then streams queue to get it back."""
    dtype, shape = arrays[0].dtype, arrays[0].shape
    if dtype.hasobject or dtype.isbuiltin != 1 or 0 in shape:
        return np.concatenate(arrays)
    buffers: list[Any] = arrays
    return np.frombuffer(bytearray().join(buffers), dtype).reshape(-1, *shape[1:])


def _split(array: Array, rows: list[int]) -> Iterable[Array]:
    if rows.count(rows[0]) == len(rows):
        return array.reshape(len(rows), rows[0], *array.shape[1:])
    return np.split(array, list(itertools.accumulate(rows[:-1])))


class Batcher:
    """Reports what becomes of `max_batch`, and runs requests together where it may."""

    def __init__(self, runner: Runner, trimmer: Trimmer | None) -> None:
        self._request = request = runner.request
        self._entry = runner.engine.entry
        self._trimmer, self._ranges = trimmer, runner.plan.input_ranges
        description = request.model.description
        self._names = [spec.name for spec in description.inputs]
        self.size = request.context.max_batch
        rough = runner.plan.lossy or description.quantises
        reduced = request.context.cpu_fp16 or request.context.fast_math or lossy_options(request)
        self._tolerance = QUANTISED_TOLERANCE if rough or reduced else FP32_TOLERANCE
        self._proved = False
        self._compared: set[Hashable] = set()
        if self.size == 1:
            return
        if request.model.format != "onnx" or not self._names:
            self._give_up("only an ONNX model's inputs can be joined")
        elif description.quantises_dynamically:
            self._give_up(
                "dynamic int8 shares its scales across a batch, so a request could spoil another"
            )
        else:
            request.emulated("max_batch", "requests are joined once their rows prove independent")
            trial_shapes = {
                spec.name: tuple(n if isinstance(n, int) else _TRIAL_SIZE for n in shape[1:])
                for spec in description.inputs
                if (shape := spec.shape)
            }
            self._prove(trial_shapes, real=False)

    def _give_up(self, reason: str) -> None:
        self.size = 1
        self._request.unsupported("max_batch", reason)

    def _prove(self, row_shapes: Shapes, real: bool) -> None:
        note = f"rows-{files.digest_json(row_shapes)}"
        reason = self._entry.read_note(note) if self._entry else None
        if reason is None:
            from hal.graph.analysis.rows import why_rows_interact

            try:
                reason = why_rows_interact(self._request.model, row_shapes)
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
        self._request.emulated("max_batch", "the rows of a batch are independent")

    def run_all(self, run: Run, requests: Sequence[Feeds]) -> Results:
        """A result or an error for each request, in order."""
        if self.size == 1 or len(requests) == 1:
            return [_alone(run, feeds) for feeds in requests]
        results: list[Any] = [None] * len(requests)
        for positions, layout in self._groups(requests):
            group = [requests[position] for position in positions]
            if len(group) > 1 and (joined := self._together(run, group, layout)):
                if len(group) == len(requests) and positions == sorted(positions):
                    return [*joined]
                for position, outputs in zip(positions, joined, strict=True):
                    results[position] = outputs
        # After a failure each runs alone, so that only the bad request fails.
        return [
            _alone(run, feeds) if result is None else result
            for feeds, result in zip(requests, results, strict=True)
        ]

    def _groups(self, requests: Sequence[Feeds]) -> list[tuple[list[int], Layout | None]]:
        """The positions of requests that can be joined, with a layout if they need padding."""
        plain = [position for position, feeds in enumerate(requests) if type(feeds) is dict]
        columns = [[requests[position][name].shape for position in plain] for name in self._names]
        if len(plain) > 1 and all(column.count(column[0]) == len(plain) for column in columns):
            by_shapes = {tuple(column[0] for column in columns): plain}
        else:
            by_shapes = {}
            for position, shapes in zip(plain, zip(*columns, strict=True), strict=True):
                by_shapes.setdefault(shapes, []).append(position)
        by_row: dict[Hashable, list[int]] = {}
        for shapes, positions in by_shapes.items():
            if len({shape[0] for shape in shapes}) == 1:
                by_row.setdefault(tuple(shape[1:] for shape in shapes), []).extend(positions)
        groups = list(by_row.values())
        if not (self._trimmer and len(groups) > 1):
            return [(group, None) for group in groups]
        padded = self._trimmer.joinable_groups({p: requests[p] for group in groups for p in group})
        taken = set(itertools.chain(*padded))
        return [
            *((group, self._trimmer.layout) for group in padded),
            *(([p for p in group if p not in taken], None) for group in groups),
        ]

    def _together(
        self, run: Run, group: list[Feeds], layout: Layout | None
    ) -> list[Outputs] | None:
        if not self._proved and self.size > 1:
            self._prove({name: group[0][name].shape[1:] for name in self._names}, real=True)
            self._request.report.warn_or_raise_unsupported("max_batch")
        if self.size == 1:
            return None
        try:
            results = self._join_and_split(run, group, layout)
        except Exception:
            return None
        if results is None:
            self._give_up("a request gave another result in a batch than alone")
            self._request.report.warn_or_raise_unsupported("max_batch")
        return results

    def _join_and_split(
        self, run: Run, group: list[Feeds], layout: Layout | None
    ) -> list[Outputs] | None:
        padded = group
        if layout and self._trimmer:
            lengths = [feeds[layout.mask.name].shape[1] for feeds in group]
            length = self._trimmer.joined_length(max(lengths))
            padded = [layout.pad(feeds, length) for feeds in group]
        first = self._names[0]
        rows = [len(feeds[first]) for feeds in group]
        batch = {name: _concatenate([feeds[name] for feeds in padded]) for name in self._names}
        if out_of_range(batch, self._ranges):
            return []  # Each runs alone, so that only those at fault go to the original model.
        outputs = run(batch)
        if any(len(array) != len(batch[first]) for array in outputs.values()):
            return None
        results: list[Outputs] = [{} for _ in group]
        for name, array in outputs.items():
            parts = _split(array, rows)
            if layout:
                parts = [layout.crop(name, *pair) for pair in zip(parts, lengths, strict=True)]
            for result, part in zip(results, parts, strict=True):
                result[name] = part.copy()  # A view would keep, and expose, the whole batch.
        shapes = tuple(array.shape[: 1 if layout else None] for array in batch.values())
        if shapes not in self._compared:
            # No value crosses rows, but the model may use the batch's size or a row's place.
            if disagreement(results[-1], run(group[-1]), self._tolerance):
                return None
            if len(self._compared) >= _REMEMBERED:
                self._compared.clear()
            self._compared.add(shapes)
        return results
