"""Talks to Arm NN, in whichever process and interpreter has pyarmnn."""

import contextlib
import ctypes
import functools
import io
import json
import os
import platform
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_OLDEST_ABI = 33  # Arm NN 23.08
_AT_HWCAP, _HWCAP_ASIMDHP = 16, 1 << 10

# It announces its deprecation, and each parser that it lacks, on being imported.
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    import pyarmnn

    if int(pyarmnn.GetMajorVersion()) < _OLDEST_ABI:
        raise ImportError(
            f"pyarmnn {pyarmnn.GetVersion()} is too old: "
            f"hal needs Arm NN 23.08 (pyarmnn {_OLDEST_ABI}) or later"
        )
    # The package itself leaves out newer layers, and its tensors make arrays read-only.
    from pyarmnn._generated import pyarmnn as ann

_TYPES = {"float32": "Float32", "float16": "Float16", "int32": "Signed32"}
Record = dict[str, Any]


@functools.cache
def _runtime() -> Any:
    options = ann.CreationOptions()
    # Debian keeps each backend in a library of its own, in /usr/lib/<triplet>/armnn<ABI>.
    libraries = Path(pyarmnn.__file__).parent.parent.parent.parent
    for folder in libraries.glob(f"{platform.machine()}-*/armnn{pyarmnn.GetMajorVersion()}"):
        options.m_DynamicBackendsPath = str(folder)
    runtime = ann.IRuntime(options)
    runtime.thisown = False  # Never destroyed: that would unregister the backends for everyone.
    return runtime


def _has_fp16_instructions() -> bool:
    arm = platform.machine() == "aarch64"
    return arm and bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDHP)


def probe() -> dict[str, Any]:
    present = {str(backend) for backend in _runtime().GetDeviceSpec().GetSupportedBackends()}
    compute = [name for name in ("CpuAcc", "CpuRef") if name in present]
    if not compute:
        raise ImportError("Arm NN has neither of its CPU backends, CpuAcc and CpuRef")
    return {
        "version": pyarmnn.GetVersion(),
        "devices": ["cpu"],
        "compute": compute,
        "fp16_instructions": _has_fp16_instructions(),
    }


def _shape(sizes: Sequence[int]) -> Any:
    return ann.TensorShape(tuple(sizes))


def _info(layer: Record, constant: bool = False) -> Any:
    kind = getattr(ann, f"DataType_{_TYPES[layer['dtype']]}")
    return ann.TensorInfo(_shape(layer["shape"]), kind, 0.0, 0, constant)


_FIELD_TYPES: dict[str, Callable[[Any], Any]] = {
    "TargetShape": _shape,
    "InputShape": _shape,
    "DimMappings": lambda axes: ann.PermutationVector(tuple(axes)),
    "PadList": lambda pairs: [tuple(pair) for pair in pairs],
}


def _descriptor(kind: str, fields: Record) -> Any:
    if kind == "Concat":
        shapes = [_shape(shape) for shape in fields["Shapes"]]
        return ann.CreateDescriptorForConcatenation(shapes, fields["Axis"])
    descriptor = getattr(ann, f"{kind}Descriptor")()
    for name, value in fields.items():
        if isinstance(value, str):
            value = getattr(ann, value)
        elif name in _FIELD_TYPES:
            value = _FIELD_TYPES[name](value)
        setattr(descriptor, f"m_{name}", value)
    return descriptor


def _replay(folder: Path, plan: Record) -> tuple[Any, list[int], list[int]]:
    """Build the listed layers. Gives the network and the bindings of its inputs and outputs."""
    network, layers = ann.INetwork(), plan["layers"]
    weights: Any = np.memmap(folder / "weights.bin", mode="r") if plan["weight_bytes"] else None
    slots: list[Any] = []

    def tensor(layer: Record) -> Any:
        return ann.ConstTensor(_info(layer, True), weights.data[layer["offset"] :])

    for number, layer in enumerate(layers):
        kind, sources = layer["kind"], layer["inputs"]
        arguments = [_descriptor(kind, layer["fields"])] if layer["fields"] else []
        if kind == "Input":
            arguments = [number]
        elif kind == "Constant":
            arguments = [tensor(layer)]
        elif kind == "TransposeConvolution2d":  # Its weights are an argument, not an input.
            sources, arguments = sources[:1], [*arguments, tensor(layers[sources[1]])]
        added = getattr(network, f"Add{kind}Layer")(*arguments)
        for position, source in enumerate(sources):
            slots[source].Connect(added.GetInputSlot(position))
        slots.append(added.GetOutputSlot(0))
        slots[-1].SetTensorInfo(_info(layer, kind == "Constant"))
    results = [*plan["outputs"], *plan["guards"]]
    for binding, result in enumerate(results):
        slots[result["layer"]].Connect(network.AddOutputLayer(binding).GetInputSlot(0))
    return network, [port["layer"] for port in plan["inputs"]], list(range(len(results)))


def _parse(folder: Path, plan: Record) -> tuple[Any, list[int], list[int]]:
    parser = pyarmnn.ITfLiteParser()
    # By descriptor, because the parser takes only UTF-8 paths.
    with open(folder / "model.tflite", "rb") as file:
        try:
            network = parser.CreateNetworkFromBinaryFile(f"/dev/fd/{file.fileno()}")
        except RuntimeError as error:
            if "not supported" in str(error).lower() or "unsupported" in str(error).lower():
                raise NotImplementedError(error) from None
            raise
    results = [*plan["outputs"], *plan["guards"]]
    inputs = [parser.GetNetworkInputBindingInfo(0, port["name"])[0] for port in plan["inputs"]]
    outputs = [parser.GetNetworkOutputBindingInfo(0, port["name"])[0] for port in results]
    return network, inputs, outputs


def _load(network: Any, compute: list[str], acceleration: Record, reduce_to_fp16: bool) -> int:
    options = ann.OptimizerOptions()
    options.m_ReduceFp32ToFp16 = reduce_to_fp16
    if "CpuAcc" in compute:
        chosen = ann.BackendOptions(ann.BackendId("CpuAcc"))
        for name, value in acceleration.items():
            chosen.AddOption(ann.BackendOption(name, value))
        options.m_ModelOptions = [chosen]
    backends = [ann.BackendId(name) for name in compute]
    try:
        optimised, _ = ann.Optimize(network, backends, _runtime().GetDeviceSpec(), options)
    except RuntimeError as error:
        if "assign a backend" in str(error):
            raise NotImplementedError(f"a layer can't run on {' or '.join(compute)}") from None
        raise
    return int(_runtime().LoadNetwork(optimised)[0])


def _unload(owner: int, number: int) -> None:
    if os.getpid() == owner:
        _runtime().UnloadNetwork(number)


def _outside(values: Any, port: Record) -> Any:
    """A value that the port's range doesn't allow, if there is one. No range allows NaN."""
    if "range" not in port:
        return None
    low, high = port["range"]
    return next((v for v in (values.min(), values.max()) if not low <= v.item() <= high), None)


class Network:
    def __init__(self, number: int, plan: Record, inputs: list[int], outputs: list[int]) -> None:
        self._number = number
        self._unload = weakref.finalize(self, _unload, os.getpid(), number)
        self._inputs = [
            (port, binding, _runtime().GetInputTensorInfo(number, binding))
            for port, binding in zip(plan["inputs"], inputs, strict=True)
        ]
        results = [*plan["outputs"], *plan["guards"]]
        self._results = [
            (port, binding, _runtime().GetOutputTensorInfo(number, binding))
            for port, binding in zip(results, outputs, strict=True)
        ]
        self._output_count = len(plan["outputs"])
        for _, _, info in self._inputs:
            info.SetConstant(True)
        # Arm NN takes bare pointers, so a buffer of another size would be overrun.
        for port, _, info in (*self._inputs, *self._results):
            if info.GetNumBytes() != np.prod(port["shape"]) * np.dtype(port["dtype"]).itemsize:
                raise NotImplementedError(f"it gives {port['name']!r} another size than the model")

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        if not self._unload.alive:
            raise RuntimeError("the network is closed")
        arrays = [self._taken(feeds[port["name"]], port) for port, _, _ in self._inputs]
        results = [np.empty(port["shape"], port["dtype"]) for port, _, _ in self._results]
        _runtime().EnqueueWorkload(
            self._number,
            self._bound(ann.ConstTensor, self._inputs, arrays),
            self._bound(ann.Tensor, self._results, results),
        )
        for (port, _, _), values in zip(self._results, results, strict=True):
            if _outside(values, port) is not None:
                raise ArithmeticError(port["problem"])
        return results[: self._output_count]

    @staticmethod
    def _taken(array: Any, port: Record) -> Any:
        if list(array.shape) != port["shape"]:
            raise ValueError(f"{port['name']!r} must be {port['shape']}, not {list(array.shape)}")
        if (value := _outside(array, port)) is not None:
            raise ValueError(f"input {port['name']!r} holds {value}, and {port['problem']}")
        return np.require(array, port["dtype"], ["C_CONTIGUOUS", "ALIGNED"])

    @staticmethod
    def _bound(tensor: Any, ports: list[Any], arrays: list[Any]) -> list[Any]:
        pairs = zip(ports, arrays, strict=True)
        return [(binding, tensor(info, array.data)) for (_, binding, info), array in pairs]

    def close(self) -> None:
        self._unload()


def open_network(folder: str, compute: list[str], acceleration: Record) -> Network:
    plan = json.loads(Path(folder, "plan.json").read_text())
    network, inputs, outputs = (_replay if "layers" in plan else _parse)(Path(folder), plan)
    number = _load(network, compute, acceleration, plan.get("reduce_to_fp16", False))
    return Network(number, plan, inputs, outputs)
