"""A built model that follows the shapes of its inputs, and the memory that it holds."""

from __future__ import annotations

import operator
import resource
from typing import Any

from .models import predict


def private_memory() -> int:
    with open("/proc/self/statm") as file:
        resident, shared = map(int, file.read().split()[1:3])
    return (resident - shared) * resource.getpagesize()


class Instance:
    """A built model, which follows the shapes of its inputs.

    Its memory pool never frees a block, and reuses one only for a tensor that fits. So each shape
    that is larger than all before it adds its own working memory to theirs.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._shapes = {tensor.name: tuple(tensor.shape) for tensor in model.get_inputs()}
        self._largest: list[list[int]] = []  # The sizes that no other run's have covered.
        self._pool = self._most_for_a_run = 0

    def _covers(self, arrays: dict[str, Any]) -> bool:
        sizes = _sizes(arrays)
        return any(all(map(operator.le, sizes, seen)) for seen in self._largest)

    def is_bloated_for(self, arrays: dict[str, Any], slack: int) -> bool:
        """Whether the pool would have to grow, though most of it is left over from other shapes."""
        left_over = self._pool - self._most_for_a_run
        return left_over > max(slack, self._most_for_a_run) and not self._covers(arrays)

    def compute(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """The results are views that the next run overwrites."""
        shapes = {  # The network may take an input with an extra leading axis.
            name: (1,) * (len(shape) - arrays[name].ndim) + arrays[name].shape
            for name, shape in self._shapes.items()
        }
        if shapes == self._shapes and self._largest:
            return predict(self.model, arrays)
        before = private_memory()
        if shapes != self._shapes:
            self.model.resize(self.model.get_inputs(), list(map(list, shapes.values())))
            self._shapes = shapes
        views = predict(self.model, arrays)
        growth = private_memory() - before
        self._pool += growth
        self._most_for_a_run = max(self._most_for_a_run, growth)
        if not self._covers(arrays):
            sizes = _sizes(arrays)
            self._largest = [x for x in self._largest if not all(map(operator.le, x, sizes))]
            self._largest.append(sizes)
        return views


def _sizes(arrays: dict[str, Any]) -> list[int]:
    return [size for array in arrays.values() for size in array.shape]
