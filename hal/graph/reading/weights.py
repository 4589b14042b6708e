"""Stored tensors as arrays. External data is mapped rather than read."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from hal.errors import ModelError
from hal.tensors import Array


class Weights:
    def __init__(self, external_files: Mapping[str, Path]) -> None:
        self._files = external_files
        self._mapped: dict[str, Array] = {}

    def dense(self, tensor: onnx.TensorProto) -> Array:
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor)
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise ModelError(f"tensor {tensor.name!r} is damaged ({error})") from None

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            array.flat[indices] = values
        else:
            array[tuple(indices.T)] = values
        return array

    def _external(self, tensor: onnx.TensorProto) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        dtype, shape = ir.DataType(tensor.data_type), tuple(tensor.dims)
        size = math.ceil(math.prod(shape) * dtype.bitwidth / 8)
        if not size:
            return np.empty(shape, dtype.numpy())
        location, start = fields["location"], int(fields.get("offset", 0))
        if start < 0 or int(fields.get("length", size)) < size:
            raise ValueError("its place in the external data doesn't fit its shape")
        if location not in self._mapped:
            self._mapped[location] = np.asarray(np.memmap(self._files[location], mode="r"))
        raw = self._mapped[location][start : start + size]
        if dtype.bitwidth >= 8:
            return raw.view(dtype.numpy()).reshape(shape)
        packed = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw.tobytes())
        return onnx.numpy_helper.to_array(packed)
