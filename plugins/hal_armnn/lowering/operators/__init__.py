"""Each ONNX operator that is lowered directly. Others arrive through hal's shared rewrites.

An operator belongs here if it takes fewer layers that way, or if Arm NN needs special care with it.
"""

from hal_armnn.lowering.node import Lowering
from hal_armnn.lowering.operators import elementwise, pooling, products, reduction, shaping

LOWERINGS: dict[str, Lowering] = {
    **elementwise.LOWERINGS,
    **pooling.LOWERINGS,
    **products.LOWERINGS,
    **reduction.LOWERINGS,
    **shaping.LOWERINGS,
}
