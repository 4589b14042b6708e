"""Writing an ONNX model into a cache entry, with weights that other entries can share."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from hal.storage.weights import store_weights

# Shape inference reads small constants, and not from external data.
_SMALLEST_EXTERNAL = 1 << 10


def save_model(model: ir.Model, path: Path) -> None:
    """Write an ONNX file, with weights that the entries for other shapes can share.

    Its initializers become references to external data beside `path`. Those files are hard links,
    which `onnx.load` refuses.
    """
    values: list[Any] = [
        value
        # Not a subgraph's: ONNX's checker looks at those files, and refuses hard links.
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and not isinstance(tensor, ir.ExternalTensor)
        and tensor.nbytes >= _SMALLEST_EXTERNAL
    ]
    places = store_weights(path.parent, [_bytes(value.const_value) for value in values])
    for value, (file, offset) in zip(values, places, strict=True):
        tensor = value.const_value
        value.const_value = ir.ExternalTensor(
            file, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=value.name
        )
    ir.save(model, path)


def _bytes(tensor: ir.TensorProtocol) -> bytes | memoryview:
    """Without a copy where that can be, as all of them are held at once."""
    array = tensor.numpy()
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return array.ravel().view("u1").data
