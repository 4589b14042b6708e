"""A model's nodes in running order, and the pieces that a comparison cuts out of it.

A step is given by its place in that order, and a tensor by its name.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from hal.graph.cutting import Cutter
from hal.model import Model
from hal.model.protos import free_names
from hal.tensors import Feeds, TensorSpec

WINDOW_BYTES = 192 << 20
"""The tensors and weights that are looked at in one load. A few copies of them are alive."""


@dataclass(frozen=True)
class Cut:
    steps: Sequence[int]
    outputs: Sequence[str]
    feeds: Feeds
    proto: Callable[[], onnx.ModelProto]
    """Made when it is needed, since it holds copies of the weights."""


class Flow:
    def __init__(self, model: Model, feeds: Feeds, verbatim: bool = False) -> None:
        shapes = {name: v.shape for name, v in feeds.items() if isinstance(v, np.ndarray)}
        self._cutter = Cutter(model, shapes, verbatim=verbatim)
        self.model, self.feeds, self.steps = model, feeds, self._cutter.steps
        self.makers = {name: at for at, step in enumerate(self.steps) for name in step.writes}
        self._outputs = {spec.name for spec in model.description.outputs}
        self._read = {name for step in self.steps for name in step.reads}
        nodes = model.proto().graph.node
        self._weight_bytes = [
            sum(map(self.size, set(free_names(nodes[step.index])).difference(step.reads, [""])))
            for step in self.steps
        ]

    def size(self, name: str) -> int:
        """In bytes, as far as it can be told before the run."""
        spec = self._cutter.spec(name)
        items = math.prod(size for size in spec.shape or () if isinstance(size, int))
        return items * (1 if spec.dtype is None else spec.dtype.itemsize)

    def fits(self, names: Iterable[str]) -> bool:
        return sum(map(self.size, names)) <= WINDOW_BYTES

    def can_feed(self, name: str) -> bool:
        return name in self.feeds or self._cutter.can_cross(name)

    def made_by(self, steps: Iterable[int]) -> list[str]:
        """What these steps write that is used, and that a model can have as an output."""
        names = (name for at in steps for name in self.steps[at].writes)
        return [
            name
            for name in names
            if name in self._outputs or (name in self._read and self.can_feed(name))
        ]

    def read_by(self, steps: Iterable[int]) -> list[str]:
        names = dict.fromkeys(name for at in steps for name in self.steps[at].reads)
        return list(filter(self.can_feed, names))

    def inputs_of(self, steps: Collection[int]) -> list[str]:
        inside = set(steps)
        return [name for name in self.read_by(steps) if self.makers.get(name) not in inside]

    def leaving(self, steps: Collection[int]) -> list[str]:
        """What these steps write for other steps or for the caller."""
        inside = set(steps)
        read = {
            name for at, step in enumerate(self.steps) if at not in inside for name in step.reads
        }
        return [name for name in self.made_by(steps) if name in read or name in self._outputs]

    def upstream(
        self, names: Iterable[str], stop: Callable[[str], bool] = lambda _: False
    ) -> list[int]:
        """The steps that lead to these tensors from those at which `stop` is true."""
        found, pending = set[int](), list(names)
        while pending:
            name = pending.pop()
            if (at := self.makers.get(name)) is not None and at not in found and not stop(name):
                found.add(at)
                pending += self.steps[at].reads
        return sorted(found)

    def needed(self, outputs: Collection[str], within: Iterable[int]) -> list[int]:
        """The steps of a cut: those allowed, and any that make what can't be an input."""
        allowed = {*within, *(self.makers[name] for name in outputs)}
        return self.upstream(outputs, lambda n: self.makers[n] not in allowed and self.can_feed(n))

    def between(self, steps: Sequence[int]) -> list[int]:
        """The first and the last of these steps, and those of them on a path between the two."""
        found = {steps[0]}
        for at in steps:
            if any(self.makers.get(name) in found for name in self.steps[at].reads):
                found.add(at)
        reads = self.steps[steps[-1]].reads
        return [*self.upstream(reads, lambda name: self.makers[name] not in found), steps[-1]]

    @functools.cached_property
    def repeatable(self) -> frozenset[int]:
        """The steps that draw no random numbers."""
        return frozenset(at for at, step in enumerate(self.steps) if not step.random)

    @functools.cached_property
    def left_to_chance(self) -> frozenset[str]:
        """The tensors that depend on random numbers."""
        found = set[str]()
        for step in self.steps:
            if step.random or not found.isdisjoint(step.reads):
                found.update(step.writes)
        return frozenset(found)

    def windows(self, steps: Iterable[int]) -> Iterator[list[int]]:
        window, taken = list[int](), 0
        for at in steps:
            size = self._weight_bytes[at] + sum(map(self.size, self.steps[at].writes))
            if window and taken + size > WINDOW_BYTES:
                yield window
                window, taken = [], 0
            window.append(at)
            taken += size
        if window:
            yield window

    def cut(self, steps: Sequence[int], outputs: Sequence[str], values: Mapping[str, Any]) -> Cut:
        feeds = {name: values[name] for name in self.inputs_of(steps)}
        chosen = [self.steps[at] for at in steps]
        proto = functools.partial(self._cutter.cut, chosen, outputs, _specs(feeds))
        return Cut(steps, outputs, feeds, proto)

    def apart(self, steps: Sequence[int], outputs: Sequence[str], values: Mapping[str, Any]) -> Cut:
        """A cut in which each step reads `values`, rather than what the steps before it give."""
        whole = self.cut(steps, outputs, values)
        inner = {name: values[name] for name in self.read_by(steps) if name not in whole.feeds}

        def proto() -> onnx.ModelProto:
            model = whole.proto()
            graph = model.graph
            renamed = {name: f"{name} (on its own)" for name in inner}
            for node in graph.node:
                node.output[:] = [renamed.get(name, name) for name in node.output]
            for declared in (*graph.output, *graph.value_info):
                declared.name = renamed.get(declared.name, declared.name)
            for name, array in inner.items():
                number = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(name, number, array.shape))
            return model

        return Cut(steps, outputs, whole.feeds | inner, proto)


def _specs(feeds: Feeds) -> dict[str, TensorSpec]:
    arrays = {name: value for name, value in feeds.items() if isinstance(value, np.ndarray)}
    return {name: TensorSpec(name, array.dtype, array.shape) for name, array in arrays.items()}
