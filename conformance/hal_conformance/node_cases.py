"""The onnx package's node cases. Generating them is slow, so they are kept in a zip file."""

import contextlib
import functools
import io
import json
import re
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from hal.storage import files

_LAYOUT = 1
_INDEX = "index.json"


@dataclass(frozen=True)
class NodeCase:
    name: str
    operator: str
    """For a case that spells out a function's body, the function."""
    rtol: float
    atol: float
    has_constant_form: bool

    def read(self, constant: bool) -> tuple[onnx.ModelProto, dict[str, Any], list[Any]]:
        """The model, its inputs and the outputs expected."""
        read = _archive().read
        model = onnx.ModelProto.FromString(read(f"{self.name}/model"))
        graph = model.graph
        names = [value.name for value in graph.input]
        feeds = dict(zip(names, _decode(read(f"{self.name}/inputs")), strict=True))
        if constant:
            model.ir_version = max(model.ir_version, 4)  # Before it, every weight was an input.
            for value in _freezable(model):
                graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
                graph.input.remove(value)
        return model, feeds, _decode(read(f"{self.name}/outputs"))


def _freezable(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    return [value for value in model.graph.input[1:] if value.type.HasField("tensor_type")]


def _tensor(value: Any) -> onnx.TensorProto:
    if isinstance(value, onnx.TensorProto):
        return value
    return numpy_helper.from_array(np.asarray(value))


def _encode(values: Sequence[Any]) -> bytes:
    encoded = onnx.SequenceProto()
    for value in values:
        item = encoded.optional_values.add()
        if isinstance(value, list):
            item.sequence_value.elem_type = onnx.SequenceProto.TENSOR
            item.sequence_value.tensor_values.extend(map(_tensor, value))
        elif value is not None:
            item.tensor_value.CopyFrom(_tensor(value))
    return bytes(encoded.SerializeToString())


def _value(item: onnx.OptionalProto) -> Any:
    if item.HasField("sequence_value"):
        return [numpy_helper.to_array(tensor) for tensor in item.sequence_value.tensor_values]
    return numpy_helper.to_array(item.tensor_value) if item.HasField("tensor_value") else None


def _decode(content: bytes) -> list[Any]:
    return [_value(item) for item in onnx.SequenceProto.FromString(content).optional_values]


def _generate() -> bytes:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        generated = collect_testcases(None)  # type: ignore[arg-type, unused-ignore]
    cases: dict[str, Any] = {case.name: case for case in generated}
    content, index = io.BytesIO(), []
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, case in cases.items():
            inputs, outputs = case.data_sets[0]
            archive.writestr(f"{name}/model", case.model.SerializeToString())
            archive.writestr(f"{name}/inputs", _encode(inputs))
            archive.writestr(f"{name}/outputs", _encode(outputs))
            original = cases.get(re.sub("_expanded.*", "", name), case)
            operator = original.model.graph.node[0].op_type
            index.append([name, operator, case.rtol, case.atol, bool(_freezable(case.model))])
        archive.writestr(_INDEX, json.dumps(index))
    return content.getvalue()


@functools.cache
def _archive() -> zipfile.ZipFile:
    path = files.cache_folder() / "conformance" / f"onnx-{onnx.__version__}-{_LAYOUT}.cases"
    with contextlib.suppress(OSError):
        seal, _, content = path.read_bytes().partition(b"\n")
        if seal == files.digest_bytes(content).encode():
            return zipfile.ZipFile(io.BytesIO(content))
    content = _generate()
    with contextlib.suppress(OSError):  # Without the file, the next run is only slower.
        files.make_private_folder(path.parent)
        with files.replacing(path) as file:
            file.write(files.digest_bytes(content).encode() + b"\n" + content)
    return zipfile.ZipFile(io.BytesIO(content))


@functools.cache
def node_cases() -> list[NodeCase]:
    return [NodeCase(*fields) for fields in json.loads(_archive().read(_INDEX))]
