"""Which axes of a model's inputs and outputs run along its padding mask."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hal.errors import InputError, ModelError, RunError, UnsupportedError
from hal.model import Model
from hal.session.padding.grouping import Group
from hal.session.padding.masks import Mask, find_mask
from hal.tensors import Array, Feeds, TensorSpec

Outputs = dict[str, Any]
Run = Callable[[Feeds], Outputs]
RunAll = Callable[[Iterable[Feeds]], Iterable[Outputs]]
Axes = Mapping[str, Sequence[int]]
"""The position axes of each tensor that has any."""

SHORTEST_PROBE = 3
"""It must be cut to a length above 1, which would broadcast."""
_MOST_INPUT_AXES = 6


def index(axes: Sequence[int], positions: slice, rows: Any = slice(None)) -> tuple[Any, ...]:
    """Picks these rows, and these positions on each of the axes."""
    last = max(axes, default=0)
    return (rows, *(positions if axis in axes else slice(None) for axis in range(1, last + 1)))


@dataclass(frozen=True)
class Layout:
    mask: Mask
    inputs: Axes
    outputs: Axes

    def real(self, feeds: Feeds) -> Array | None:
        """True at real positions. None if the request doesn't fit, as a step with a KV cache."""
        mask = feeds[self.mask.name]
        if mask.ndim != 2 or not mask.size:
            return None
        for name, axes in self.inputs.items():
            if any(feeds[name].shape[axis : axis + 1] != mask.shape[1:] for axis in axes):
                return None
        if np.count_nonzero(ones := mask == 1) != np.count_nonzero(mask):
            return None
        return np.asarray(~ones if self.mask.padding else ones)

    def real_positions(self, feeds: Feeds, name: str, output: Array) -> Array | None:
        """True where this output's value isn't for padding. None if that is everywhere."""
        if name not in self.outputs or (real := self.real(feeds)) is None:
            return None
        kept = np.ones((), bool)
        for axis in self.outputs[name]:
            kept = kept & np.expand_dims(real, [a for a in range(1, output.ndim) if a != axis])
        return np.broadcast_to(kept, output.shape)

    def zero_in_place(self, real: Array, outputs: Outputs) -> Outputs:
        for name, array in outputs.items():
            for axis in self.outputs.get(name, ()):
                array.swapaxes(1, axis)[~real] = 0
        return outputs

    def cut(self, feeds: Feeds, positions: slice, rows: Array | None = None) -> Feeds:
        """With no `rows`, it keeps them all, and inputs need no batch axis."""
        cut = dict(feeds)
        for name in self.inputs if rows is None else feeds:
            where = index(self.inputs.get(name, ()), positions)
            whole = feeds[name] if rows is None else feeds[name][rows]
            cut[name] = np.ascontiguousarray(whole[where])
        return cut

    def run_groups(
        self, run: RunAll, feeds: Feeds, real: Array, groups: Sequence[Group]
    ) -> Outputs:
        """Run each group's part of a request, and put the results back into their whole shapes."""
        outputs: Outputs = {}
        parts = run(self.cut(feeds, positions, rows) for rows, positions in groups)
        for (rows, positions), part in zip(groups, parts, strict=True):
            chosen = slice(None) if rows is None else rows
            for name, array in self.zero_in_place(real[chosen, positions], part).items():
                axes = self.outputs.get(name, ())
                if rows is None and not axes:
                    outputs[name] = array
                    continue
                if name not in outputs:
                    sizes = {0: len(real), **dict.fromkeys(axes, real.shape[1])}
                    shape = [sizes.get(axis, size) for axis, size in enumerate(array.shape)]
                    outputs[name] = np.zeros(shape, array.dtype)
                outputs[name][index(axes, positions, chosen)] = array
        return outputs

    def pad(self, feeds: Feeds, length: int) -> Feeds:
        """Its last position is repeated, since that is sure to hold values that the model takes."""
        own = feeds[self.mask.name].shape[1]
        return self.gather(feeds, np.arange(length).clip(max=own - 1), own)

    def crop(self, name: str, output: Array, length: int) -> Array:
        return np.asarray(output[index(self.outputs.get(name, ()), slice(length))])

    def gather(self, feeds: Feeds, positions: Array, real: int) -> Feeds:
        """A request made of these positions, of which all after the first `real` are padding."""
        gathered = dict(feeds)
        for name, axes in self.inputs.items():
            for axis in axes:
                gathered[name] = gathered[name].take(positions, axis)
        gathered[self.mask.name][:, real:] = self.mask.padding
        return gathered


def axes_as_long_as(mask: Mask, specs: Sequence[TensorSpec], feeds: Feeds) -> list[tuple[str, int]]:
    """The other inputs' free axes that have the mask's length in this request."""
    return [
        (spec.name, axis)
        for spec in specs
        if spec.name != mask.name
        for axis, size in enumerate(getattr(feeds[spec.name], "shape", ()))
        if axis and size == feeds[mask.name].shape[1]
        if spec.shape is None or not isinstance(spec.shape[axis], int)
    ]


def probe_layout(mask: Mask, specs: Sequence[TensorSpec], feeds: Feeds, run: Run) -> Layout:
    """Raise UnsupportedError if the model has no shorter form of this request.

    Names of dimensions can't be trusted: a decoder's input may share one with the encoder's mask.
    So the inputs that follow the mask are the fewest that have to be cut with it for a run to work.
    """
    rows, length = feeds[mask.name].shape
    feeds = {**feeds, mask.name: np.full_like(feeds[mask.name], 1 - mask.padding)}
    whole, short = run(feeds), max(2, length // 2)
    axes = axes_as_long_as(mask, specs, feeds)
    always = [(mask.name, 1), *(pair for pair in axes if pair[0] in mask.unused_inputs)]
    open_axes = [pair for pair in axes if pair not in always][:_MOST_INPUT_AXES]
    for count in range(1, len(open_axes) + 1):
        for chosen in itertools.combinations(open_axes, count):
            inputs: dict[str, list[int]] = {}
            for name, axis in (*always, *chosen):
                inputs.setdefault(name, []).append(axis)
            with contextlib.suppress(InputError, ModelError, RunError):
                cut = run(Layout(mask, inputs, {}).cut(feeds, slice(short)))
                found = {n: _output_axes(n, whole[n], cut[n], rows, length, short) for n in whole}
                return Layout(mask, inputs, {name: axes for name, axes in found.items() if axes})
    raise UnsupportedError(f"the model doesn't run with a shorter {mask.name!r}")


def _output_axes(name: str, whole: Any, cut: Any, rows: int, length: int, short: int) -> list[int]:
    if isinstance(whole, np.ndarray) and whole.ndim == cut.ndim:
        axes = [axis for axis in range(whole.ndim) if whole.shape[axis] != cut.shape[axis]]
        follow = all((whole.shape[axis], cut.shape[axis]) == (length, short) for axis in axes)
        if not axes or (follow and 0 not in axes and len(whole) == rows and whole.dtype != object):
            return axes
    raise UnsupportedError(f"output {name!r} has neither a value for each position nor a set shape")


def find_layout(model: Model, feeds: Feeds, run: Run) -> Layout | None:
    """For a model with a padding mask, given a real request and a way to run the model on it."""
    mask = None if model.description.random else find_mask(model)  # No session would trim it.
    if mask is None or feeds[mask.name].ndim != 2 or feeds[mask.name].shape[1] < SHORTEST_PROBE:
        return None
    try:
        return probe_layout(mask, model.description.inputs, feeds, run)
    except UnsupportedError:
        return None
