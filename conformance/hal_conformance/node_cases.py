"""The onnx package's node cases. Generating them is slow, so they are kept in a zip file."""

import contextlib
import functools
import io
import json
import re
import warnings
import zipfile
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from hal.storage import files, npz

_LAYOUT = 3
_INDEX = "index.json"


@dataclass(frozen=True)
class NodeCase:
    name: str
    operator: str
    """For a case that spells out a function's body, the function."""
    rtol: float
    atol: float
    has_constant_form: bool
    float32: bool
    """It has float32 tensors, and no others but indices, shapes and masks."""

    def read(self, constant: bool) -> tuple[onnx.ModelProto, dict[str, Any], list[Any]]:
        """The model, its inputs and the outputs expected."""
        read = _archive().read
        model = onnx.ModelProto.FromString(read(f"{self.name}.onnx"))
        data = npz.read_inputs(read(f"{self.name}.npz"), [])
        graph = model.graph
        names = [value.name for value in graph.input]
        feeds = dict(zip(names, data["inputs"], strict=True))
        if constant:
            model.ir_version = max(model.ir_version, 4)  # Before it, every weight was an input.
            for value in _freezable(model):
                graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
                graph.input.remove(value)
        return model, feeds, data["outputs"]


def depends_on_ml_dtypes(name: str) -> bool:
    """These expect floats out of range to wrap before ml_dtypes 0.7, and to saturate from then."""
    return bool(re.match(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]", name))


def _freezable(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    return [value for value in model.graph.input[1:] if value.type.HasField("tensor_type")]


def _as_arrays(value: Any) -> Any:
    """A case may give a scalar, a TensorProto or bytes where a session takes an array."""
    if value is None or isinstance(value, list):
        return value and list(map(_as_arrays, value))
    if not isinstance(value, onnx.TensorProto):
        value = numpy_helper.from_array(np.asarray(value))
    return numpy_helper.to_array(value)


def _dtypes(value: Any) -> list[np.dtype[Any]]:
    if isinstance(value, list):
        return [dtype for item in value for dtype in _dtypes(item)]
    return [] if value is None else [value.dtype]


def _is_float32(values: list[Any]) -> bool:
    dtypes = {dtype.name for dtype in _dtypes(values)}
    return dtypes - {"int32", "int64", "bool"} == {"float32"}


def _generate() -> bytes:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        generated = collect_testcases(None)  # type: ignore[arg-type, unused-ignore]
    cases: dict[str, Any] = {case.name: case for case in generated}
    content, index = io.BytesIO(), []
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, case in cases.items():
            inputs, outputs = (_as_arrays(list(values)) for values in case.data_sets[0])
            npz.write_to(data := io.BytesIO(), {"inputs": inputs, "outputs": outputs})
            archive.writestr(f"{name}.onnx", case.model.SerializeToString())
            archive.writestr(f"{name}.npz", data.getvalue())
            original = cases.get(re.sub("_expanded.*", "", name), case)
            operator = original.model.graph.node[0].op_type
            traits = bool(_freezable(case.model)), _is_float32([*inputs, *outputs])
            index.append([name, operator, case.rtol, case.atol, *traits])
        archive.writestr(_INDEX, json.dumps(index))
    return content.getvalue()


@functools.cache
def _archive() -> zipfile.ZipFile:
    makers = f"onnx-{onnx.__version__}-ml_dtypes-{ml_dtypes.__version__}"
    path = files.cache_folder() / "conformance" / f"{makers}-{_LAYOUT}.cases"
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
