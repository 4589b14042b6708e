"""I/O binding on the CPU, by copying."""

import ctypes
import math
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from hal.compat import errors
from hal.compat.bridge import Bridge
from hal.compat.native import MethodCall, import_runtime
from hal.errors import InputError, RunError, suggest
from hal.tensors import Array

ort = import_runtime()

# By ONNX's number for each. The runtime can't turn other types into arrays.
_DTYPES = {
    1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4",
    7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8",
}  # fmt: skip
_PLAIN_TYPE = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")


def fits_ortvalues(bridge: Bridge, names: Sequence[str] | None) -> bool:
    """Whether an OrtValue can be made of each of these outputs."""
    wanted = [x for x in bridge.outputs if not names or x.name in names]
    return bridge.session is not None and all(_PLAIN_TYPE.fullmatch(x.type) for x in wanted)


def _memory(device: str, element_type: Any, shape: Sequence[int], address: int) -> Array | None:
    """A view of the caller's own buffer, if NumPy can have one."""
    known = _DTYPES.get(element_type) if isinstance(element_type, int) else element_type
    if device.lower() != "cpu" or known is None or (dtype := np.dtype(known)).hasobject:
        return None
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise errors.also_native(InputError("a bound buffer's pointer is null"))
    buffer = (ctypes.c_char * size).from_address(address or 0)
    return np.ndarray(shape, dtype, memoryview(buffer))


def view_of(value: Any) -> Array | None:
    if not value.is_tensor() or value.element_type() not in _DTYPES:
        return None
    return _memory(value.device_name(), value.element_type(), value.shape(), value.data_ptr())


_ALLOCATE: Any = object()


class IOBinding(ort.IOBinding):  # type: ignore[misc, name-defined]
    """Keeps each call, to repeat it on a plain session if any memory is out of hal's reach."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self._inputs: dict[str, tuple[MethodCall, Any]] = {}
        self._outputs: dict[str, tuple[MethodCall, Any]] = {}
        self._results: list[Any] = []
        self._on_plain: Any = None

    def _bind(self, method: str, memory: Any, name: str, *arguments: Any) -> None:
        bridge, is_input = self.bridge, method.endswith("input")
        known = [*bridge.inputs, *bridge.overridable] if is_input else bridge.outputs
        if name not in (names := [x.name for x in known]):
            side = "input" if is_input else "output"
            raise errors.also_native(InputError(f"unknown {side} {name!r}: {suggest(name, names)}"))
        bound = self._inputs if is_input else self._outputs
        bound[name] = MethodCall(method, (name, *arguments)), memory

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._bind("bind_cpu_input", arr_on_cpu, name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        buffer = element_type, shape, buffer_ptr
        memory = _memory(device_type, *buffer)
        self._bind("bind_input", memory, name, device_type, device_id, *buffer)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind("bind_ortvalue_input", view_of(ortvalue), name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: Any = None,
    ) -> None:
        buffer = element_type, shape, buffer_ptr
        if buffer_ptr is None:
            memory = _ALLOCATE if device_type.lower() == "cpu" else None
        elif element_type is None or shape is None:
            raise ValueError("a buffer for an output needs its `element_type` and `shape`")
        else:
            memory = _memory(device_type, *buffer)
        self._bind("bind_output", memory, name, device_type, device_id, *buffer)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._bind("bind_ortvalue_output", view_of(ortvalue), name, ortvalue)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Nothing is ever under way between runs."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[Any]:
        """Before the first run, they are the OrtValues that were bound."""
        calls = [call for call, _ in self._outputs.values()]
        bound = [call.arguments[1] for call in calls if call.method == "bind_ortvalue_output"]
        return list(self._results or bound)

    @property
    def _iobinding(self) -> Any:
        """Private in the runtime's class, but libraries get their outputs through it."""
        return SimpleNamespace(get_outputs=self.get_outputs_as_ortvaluevector)

    def get_outputs_as_ortvaluevector(self) -> Any:
        vector = ort.capi.onnxruntime_pybind11_state.OrtValueVector()
        for value in self._results:
            vector.push_back(value._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        if self._on_plain:
            return list(self._on_plain.copy_outputs_to_cpu())
        return [value.numpy().copy() for value in self._results]

    def run(self, run_options: Any) -> None:
        bound = [*self._inputs.values(), *self._outputs.values()]
        names = list(self._outputs)
        if not names:
            raise errors.also_native(RunError("no output is bound"), RuntimeError)
        if any(memory is None for _, memory in bound) or not fits_ortvalues(self.bridge, names):
            self._run_plain([call for call, _ in bound], run_options)
            return
        feeds = {name: memory for name, (_, memory) in self._inputs.items()}
        results = self.bridge.run(names, feeds, run_options)
        self._results, self._on_plain = list(map(self._deliver, names, results)), None

    def _deliver(self, name: str, result: Array) -> Any:
        call, memory = self._outputs[name]
        if memory is _ALLOCATE:
            return owning_ortvalue(result)
        if (memory.shape, memory.dtype) != (result.shape, result.dtype):
            came, bound = (f"{x.dtype}{list(x.shape)}" for x in (result, memory))
            raise errors.also_native(InputError(f"output {name!r} is {came}, and bound to {bound}"))
        memory[...] = result
        if call.method == "bind_ortvalue_output":
            return call.arguments[1]
        return ort.OrtValue.ortvalue_from_numpy(memory)

    def _run_plain(self, calls: list[MethodCall], run_options: Any) -> None:
        plain = self.bridge.plain_for("bindings on a device, or of types that NumPy lacks")
        binding = self._on_plain or plain.io_binding()
        binding.clear_binding_inputs()
        binding.clear_binding_outputs()
        for method, arguments in calls:
            getattr(binding, method)(*arguments)
        binding.synchronize_inputs()
        plain.run_with_iobinding(binding, run_options)
        binding.synchronize_outputs()
        self._results, self._on_plain = binding.get_outputs(), binding


def owning_ortvalue(array: Any) -> Any:
    """One made from the array would dangle in a binding or a vector, which don't keep that."""
    if not isinstance(array, np.ndarray):  # A sparse constant, which is declared as a tensor.
        return ort.OrtValue.ort_value_from_sparse_tensor(ort.SparseTensor(array))
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), array.dtype)
    if array.size:
        view_of(value)[...] = array  # type: ignore[index]
    return value
