"""Each ONNX operator that is lowered directly. Others arrive through hal's shared rewrites."""

from hal_armnn.lowering.node import Lowering
from hal_armnn.lowering.operators import (
    conversion,
    elementwise,
    indexing,
    pooling,
    products,
    reduction,
    resizing,
    shaping,
)

LOWERINGS: dict[str, Lowering] = {
    **conversion.LOWERINGS,
    **elementwise.LOWERINGS,
    **indexing.LOWERINGS,
    **pooling.LOWERINGS,
    **products.LOWERINGS,
    **reduction.LOWERINGS,
    **resizing.LOWERINGS,
    **shaping.LOWERINGS,
}
