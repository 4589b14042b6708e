"""Checking, on real inputs and the model as written, that padding has no effect."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from hal.errors import InputError
from hal.model import Model
from hal.session.difference import difference
from hal.session.padding.grouping import Group, covering
from hal.session.padding.layout import Layout, Run
from hal.tensors import Array, Feeds

Side = Literal["right", "left", "inner"]
"""Which padding is cut. With inner it is the right again, from rows that keep other padding."""

_TOLERANCE = 1e-4
"""Sums over fewer zeros may be added in another order, and nothing more may change."""
_DECIDING = """ArgMax ArgMin Greater GreaterOrEqual Hardmax Less LessOrEqual LogSoftmax Round
    Sigmoid Sign Softmax TopK""".split()  # noqa: SIM905
_PASSING_ON = ("Cast", "Identity", "Squeeze", "Unsqueeze")


@contextlib.contextmanager
def with_logits(model: Model) -> Iterator[Model]:
    """Also giving the scores behind labels and probabilities, where a wide margin hides a shift."""
    from hal.model.editing import as_model

    proto = model.proto()
    producers = {name: node for node in proto.graph.node for name in node.output}
    own, logits = [value.name for value in proto.graph.output], set()
    for name in own:
        while (node := producers.get(name)) and node.op_type in (*_DECIDING, *_PASSING_ON):
            name = node.input[0]
            if node.op_type in _DECIDING and name in producers and name not in own:
                logits.add(name)
    for name in sorted(logits):
        proto.graph.output.add(name=name)
    with as_model(proto, model) if logits else contextlib.nullcontext(model) as checked:
        del proto, producers  # They hold a copy of the weights.
        yield checked


def spans(real: Array) -> tuple[Array, Array]:
    """Where each row's real positions start and end. A row with none spans the whole length."""
    return real.argmax(axis=1), real.shape[1] - real[:, ::-1].argmax(axis=1)


def _mostly_padding(layout: Layout, feeds: Feeds, real: Array) -> list[Feeds]:
    """Short versions of a row, since the effect of a little padding could pass for rounding.

    One is padded with its last position, as joined requests are, and one as the caller pads.
    """
    kept = np.flatnonzero(real)
    kept = np.r_[kept[:-1][: max(1, len(real) // 4)], kept[-1]]
    fillers = [kept[-1], *np.flatnonzero(~real)[-1:]]
    return [
        layout.gather(feeds, np.r_[kept, [filler] * (len(real) - len(kept))], len(kept))
        for filler in fillers
    ]


def effect_of_padding(
    layout: Layout, feeds: Feeds, side: Side, row: int, splits: bool, run: Run
) -> str | None:
    """How cutting that side changes the results: empty if it doesn't, None if this can't show it.

    `row` is one that has such padding. With `splits`, rows are also run apart from their batch.
    """
    real = layout.real(feeds)
    assert real is not None
    made_up = []
    if splits:
        one, other = (layout.cut(feeds, slice(None), np.array([r])) for r in (row, row - 1))
        if side == "right":
            made_up = _mostly_padding(layout, one, real[row])
        rows = [one, *(made_up or [other])]
        probes = [{name: np.concatenate([each[name] for each in rows]) for name in feeds}]
    else:
        probes = [feeds, *(_mostly_padding(layout, feeds, real[row]) if side == "right" else ())]
    for probe in probes:
        if (effect := _compare(layout, probe, side, splits, run)) != "":
            return effect
    return ""


def _compare(layout: Layout, feeds: Feeds, side: Side, splits: bool, run: Run) -> str | None:
    real = layout.real(feeds)
    assert real is not None
    starts, ends = spans(real)
    if side == "left":
        starts, ends = np.minimum(starts, real.shape[1] - 2), np.full_like(ends, real.shape[1])
    else:
        starts, ends = np.zeros_like(starts), np.maximum(ends, 2)
    groups: Sequence[Group] = [covering(starts, ends)]
    if splits:
        groups = [covering(starts, ends, rows) for rows in np.arange(len(real))[:, None]]
    whole = layout.zero_in_place(real, run(feeds))
    try:
        trimmed = layout.run_groups(functools.partial(map, run), feeds, real, groups)
    except (InputError, LookupError, ValueError) as error:
        return f"the model fails, or its outputs don't fit together ({error})"
    for name, expected in whole.items():
        found = difference(trimmed[name], expected)
        if found.nans[0]:
            return None
        if found.beyond(_TOLERANCE):
            return f"output {name!r} {found}"
    return ""
