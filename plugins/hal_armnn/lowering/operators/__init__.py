"""Each ONNX operator that is lowered directly. Others arrive through hal's shared rewrites.

An operator belongs here if it takes fewer layers that way, or if Arm NN needs special care with it.
"""

from hal_armnn.lowering.node import Lowering
from hal_armnn.lowering.operators import (
    conversion,
    elementwise,
    pooling,
    products,
    reduction,
    shaping,
)

LOWERINGS: dict[str, Lowering] = {
    **conversion.LOWERINGS,
    **elementwise.LOWERINGS,
    **pooling.LOWERINGS,
    **products.LOWERINGS,
    **reduction.LOWERINGS,
    **shaping.LOWERINGS,
}
