"""The cost model, and the groups of rows that it finds quickest to run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hal.tensors import Array

# Round figures are enough: the total changes slowly around the best number of groups.
_POSITIONS_PER_THREAD = 24
"""Each run reads all the weights from memory, which takes about as long as these do."""
_PRODUCTS_PER_SECOND = 25e9
_SECONDS_PER_NODE = 1e-6
_SECONDS_PER_RUN = 50e-6
_SECONDS_PER_RUN_IN_A_WORKER = 250e-6
ACCELERATOR_THREADS = 128
"""What a GPU or NPU counts as."""

_MOST_IMBALANCE = 1.15
"""About what a network loses by sharing each operator among its threads."""

_SMALLEST_BUCKET = 16
_ROWS_IN_A_BUCKET = 8


class Group(NamedTuple):
    rows: Array | None
    """None for all of them, in order."""
    positions: slice


def run_overhead(weights: int, nodes: int, threads: int, isolated: bool) -> float:
    """What one more run costs, as the number of positions that take as long to compute."""
    seconds = _SECONDS_PER_RUN_IN_A_WORKER if isolated else _SECONDS_PER_RUN
    seconds += nodes * _SECONDS_PER_NODE
    # However few the weights, a position has to pass through each node.
    products = weights + 500 * nodes
    return threads * (_POSITIONS_PER_THREAD + seconds * _PRODUCTS_PER_SECOND / products)


def partition(lengths: Array, rows: Array, overhead: float) -> list[Array]:
    """The cheapest grouping of items with these lengths and counts of rows, as their indices.

    A group costs `overhead`, and its rows times its greatest length. Dynamic programming over the
    distinct lengths finds the optimum.
    """
    if (lengths.max() - lengths) @ rows <= overhead:
        return [np.arange(len(lengths))]
    distinct, ranks = np.unique(lengths, return_inverse=True)
    shorter = np.concatenate([[0], np.bincount(ranks, rows).cumsum()])
    costs, firsts = np.zeros(len(shorter)), []
    for count, length in enumerate(distinct, 1):
        options = costs[:count] + (shorter[count] - shorter[:count]) * length
        firsts.append(options.argmin())
        costs[count] = options[firsts[-1]] + overhead
    groups, end = [], len(distinct)
    while end:
        groups.append(np.flatnonzero((firsts[end - 1] <= ranks) & (ranks < end)))
        end = firsts[end - 1]
    return groups


def covering(starts: Array, ends: Array, rows: Array | None = None) -> Group:
    chosen = slice(None) if rows is None else rows
    return Group(rows, slice(int(starts[chosen].min()), int(ends[chosen].max())))


def cheapest_groups(starts: Array, ends: Array, overhead: float) -> list[Group]:
    """For rows that each need the positions from its start to its end."""
    parts = partition(ends - starts, np.ones_like(ends), overhead)
    if len(parts) == 1:
        return [covering(starts, ends)]
    return [covering(starts, ends, rows) for rows in parts]


def bucketed_groups(starts: Array, ends: Array, length: int, overhead: float) -> list[Group]:
    """For a backend that compiles each shape: one count of rows, and lengths in powers of two."""
    parts: list[Array | None] = [None]
    count, spare = divmod(len(ends), _ROWS_IN_A_BUCKET)
    if count > 1 and not spare and overhead < _ROWS_IN_A_BUCKET * _SMALLEST_BUCKET:
        parts = [*np.split(np.argsort(ends - starts), count)]
    groups = []
    for rows, needed in (covering(starts, ends, rows) for rows in parts):
        size = min(length, bucket(needed.stop - needed.start))
        start = min(needed.start, length - size)
        groups.append(Group(rows, slice(start, start + size)))
    return groups


def balanced_groups(
    group: Callable[[float], list[Group]], overhead: float, networks: int
) -> list[Group]:
    """Groups that keep so many networks busy, the largest first. Empty if there aren't such.

    `group` gives the groups for an overhead. Smaller ones are easier to share out evenly.
    """
    for divisor in (2, 8) if networks else ():
        groups = group(overhead / networks / divisor)
        if len(groups) >= networks:
            groups.sort(key=_size, reverse=True)
            loads = np.zeros(networks)
            for each in groups:
                loads[loads.argmin()] += _size(each)
            if loads.max() <= _MOST_IMBALANCE * loads.mean():
                return groups
    return []


def _size(group: Group) -> int:
    assert group.rows is not None
    return len(group.rows) * int(group.positions.stop - group.positions.start)


def bucket(length: int) -> int:
    return max(_SMALLEST_BUCKET, next_power_of_two(length))


def next_power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()
