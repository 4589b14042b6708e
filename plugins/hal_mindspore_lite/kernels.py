"""What the kernels do with NaN and bad indices, in a model that the runtime takes as it is."""

import math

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


def guards_of(graph: Skeleton, from_end: bool) -> list[Guard]:
    """The tensors that they need become further outputs. A bad index would give zeros."""
    guards = [*index_guards(graph, from_end), *nan_guards(graph, _SOUND.split(), _DOMAINS)]
    return place_guards(graph, guards)
