"""A network for the runtime, with its wiring, and the guards for one that it takes as it is."""

import math
from typing import Any, NamedTuple

from hal.plugin import Guard
from hal.plugin.skeleton import Skeleton, index_guards, nan_guards, place_guards

_SOUND = """Abs Add BatchNormalization Concat Conv ConvTranspose Div Embedding Equal Expand Gather
GatherElements GatherND Greater Less MatMul Mul Neg Pad ReduceMean ReduceSum Reshape Scale Shape
Slice Split Square Squeeze Sub Tile Transpose Where"""
_LARGEST = float.fromhex("0x1.fffffep127")
_DOMAINS = {
    "Softmax": (-math.inf, _LARGEST),  # Masks are often -inf.
    "Sqrt": (0, _LARGEST),
    **dict.fromkeys(("Log", "Rsqrt"), (math.ulp(0), _LARGEST)),
    **dict.fromkeys(("Max", "Min", "Relu", "Relu6"), (-math.inf, math.inf)),
}


class Wired(NamedTuple):
    content: bytes
    """The file for the converter or the runtime."""
    wiring: dict[str, Any]
    """For the driver. `inputs` maps the network's names to the model's, and `outputs` lists the
    network's names: the model's outputs in order, and then those that only guards read.
    `batch_axes` is from dialect/batches.py."""
    guards: list[Guard]


def guards_of(graph: Skeleton, from_end: bool) -> list[Guard]:
    """The tensors that they need become further outputs. A bad index would give zeros."""
    guards = [*index_guards(graph, from_end), *nan_guards(graph, _SOUND.split(), _DOMAINS)]
    return place_guards(graph, guards)
