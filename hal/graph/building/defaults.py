"""Filling in default attributes and automatic padding, so that a node has one canonical form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from hal.graph.nodes import OPSET, dimensions

_Inputs = Sequence[ir.Value | None]
_Attributes = dict[str, Any]


@functools.cache
def declared_defaults(op_type: str, opset: int = OPSET) -> _Attributes:
    values = {
        name: onnx.helper.get_attribute_value(declared.default_value)
        for name, declared in onnx.defs.get_schema(op_type, opset).attributes.items()
        if declared.default_value.type
    }
    return {name: decoded(value) for name, value in values.items()}


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [decoded(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def spans(attrs: _Attributes) -> list[int]:
    """How far a window reaches along each axis."""
    return [(k - 1) * d + 1 for k, d in zip(attrs["kernel_shape"], attrs["dilations"], strict=True)]


def _fixed(sizes: Sequence[Any] | None) -> list[int] | None:
    """The spatial sizes, if they are known."""
    return list(sizes[2:]) if sizes and all(isinstance(n, int) for n in sizes[2:]) else None


def _set_pads(attrs: _Attributes, totals: Sequence[int]) -> None:
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    attrs["pads"] = small + large if attrs["auto_pad"] == "SAME_UPPER" else large + small
    attrs["auto_pad"] = "NOTSET"


def _window_defaults(attrs: _Attributes, weights: ir.Value | None) -> bool:
    if "kernel_shape" not in attrs:
        if (kernel := _fixed(dimensions(weights))) is None:
            return False
        attrs["kernel_shape"] = kernel
    count = len(attrs["kernel_shape"])
    attrs.setdefault("strides", [1] * count)
    attrs.setdefault("dilations", [1] * count)
    if attrs["auto_pad"] in ("VALID", ""):
        attrs["auto_pad"] = "NOTSET"
    if attrs["auto_pad"] == "NOTSET":
        attrs.setdefault("pads", [0] * 2 * count)
    return True


def _window(inputs: _Inputs, attrs: _Attributes, weights: int | None = None) -> None:
    if not _window_defaults(attrs, None if weights is None else inputs[weights]):
        return
    # With a stride of one, the padding is the same for every size.
    sizes = attrs["strides"] if set(attrs["strides"]) == {1} else _fixed(dimensions(inputs[0]))
    if attrs["auto_pad"].startswith("SAME") and sizes:
        axes = zip(sizes, attrs["strides"], spans(attrs), strict=True)
        _set_pads(attrs, [max(span - (size % step or step), 0) for size, step, span in axes])
        if "ceil_mode" in attrs:
            attrs["ceil_mode"] = 0


def _transposed_window(inputs: _Inputs, attrs: _Attributes) -> None:
    if not _window_defaults(attrs, inputs[1]):
        return
    strides, sizes = attrs["strides"], _fixed(dimensions(inputs[0]))
    extra = attrs.setdefault("output_padding", [0] * len(strides))
    if sizes is None or ("output_shape" not in attrs and attrs["auto_pad"] == "NOTSET"):
        return
    wanted = attrs.pop("output_shape", [n * step for n, step in zip(sizes, strides, strict=True)])
    axes = zip(sizes, strides, spans(attrs), extra, wanted[-len(sizes) :], strict=True)
    totals = [step * (size - 1) + span + more - goal for size, step, span, more, goal in axes]
    _set_pads(attrs, [max(total, 0) for total in totals])
    attrs["output_padding"] = [n - min(total, 0) for n, total in zip(extra, totals, strict=True)]


def _transpose(inputs: _Inputs, attrs: _Attributes) -> None:
    if (sizes := dimensions(inputs[0])) is not None:
        attrs.setdefault("perm", list(range(len(sizes)))[::-1])


_IMPLIED: dict[str, Callable[[_Inputs, _Attributes], None]] = {
    "AveragePool": _window,
    "LpPool": _window,
    "MaxPool": _window,
    "Conv": functools.partial(_window, weights=1),
    "ConvInteger": functools.partial(_window, weights=1),
    "QLinearConv": functools.partial(_window, weights=3),
    "ConvTranspose": _transposed_window,
    "Transpose": _transpose,
}


def completed(op_type: str, inputs: _Inputs, given: _Attributes) -> _Attributes:
    attrs = declared_defaults(op_type) | {k: v for k, v in given.items() if v is not None}
    if implied := _IMPLIED.get(op_type):
        implied(inputs, attrs)
    return attrs
