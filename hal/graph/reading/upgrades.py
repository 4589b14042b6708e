"""Bringing a node of any opset to the form that it has in the newest.

onnx's version converter copes with the node cases, which are nearly all in recent opsets. But of
35 models in old ones, it gives two Resize-10 other results and breaks four: GroupNormalization-18,
Cast-1, and the old broadcasting of Add and PRelu. It also fails a whole model for one node.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.graph.building.builder import Builder, NotApplicableError
from hal.graph.building.defaults import declared_defaults
from hal.graph.building.inference import declared_attributes, schema
from hal.graph.nodes import constant, dimensions, static_shape


@dataclass
class NodeSpec:
    """A node that is yet to be made."""

    op_type: str
    inputs: list[Any]
    attrs: dict[str, Any]
    outputs: int
    reshape_like: ir.Value | None = None


_Step = Callable[[Builder, NodeSpec], None]


def _rank(value: ir.Value) -> int:
    if (sizes := dimensions(value)) is None:
        raise NotApplicableError("its old form needs the rank of its input, which is unknown")
    return len(sizes)


def _to_inputs(*names: str) -> _Step:
    def step(b: Builder, spec: NodeSpec) -> None:
        spec.inputs += [spec.attrs.pop(name, None) for name in names]

    return step


def _drop(*names: str) -> _Step:
    def step(b: Builder, spec: NodeSpec) -> None:
        for name in names:
            spec.attrs.pop(name, None)

    return step


def _translate(name: str, spellings: dict[Any, Any]) -> _Step:
    def step(b: Builder, spec: NodeSpec) -> None:
        value = spec.attrs.get(name)
        spec.attrs[name] = spellings.get(value, value)

    return step


def _refuse(b: Builder, spec: NodeSpec) -> None:
    raise NotApplicableError("this old form of it has no modern equal: export the model again")


def _aligned(b: Builder, x: ir.Value, y: ir.Value, axis: int) -> ir.Value:
    """`y`, ready to broadcast against `x` from that axis on."""
    missing = _rank(x) - axis % max(_rank(x), 1) - _rank(y)
    return b.Unsqueeze(y, list(range(-missing, 0))) if missing > 0 else y


def _broadcast(b: Builder, spec: NodeSpec) -> None:
    axis = spec.attrs.pop("axis", None)
    if spec.attrs.pop("broadcast", 0) and axis is not None:
        spec.inputs[1] = _aligned(b, spec.inputs[0], spec.inputs[1], axis)


def _slope_per_channel(b: Builder, spec: NodeSpec) -> None:
    x, slope = spec.inputs
    if _rank(slope) == 1:
        spec.inputs[1] = _aligned(b, x, slope, 1)


def _flattened(b: Builder, spec: NodeSpec) -> None:
    """Softmax and its kin used to span every axis from `axis` on."""
    x, axis = spec.inputs[0], spec.attrs["axis"]
    if axis != -1 and (x.shape is None or axis != len(x.shape) - 1):
        spec.inputs, spec.reshape_like = [b.Flatten(x, axis=axis)], x
    spec.attrs["axis"] = -1


def _cast_to_name(b: Builder, spec: NodeSpec) -> None:
    if isinstance(spec.attrs["to"], str):
        spec.attrs["to"] = ir.DataType[spec.attrs["to"].upper()]


def _batch_norm(b: Builder, spec: NodeSpec) -> None:
    if spec.outputs > 1 or not spec.attrs.pop("spatial", 1):
        _refuse(b, spec)
    spec.attrs.pop("is_test", None)


def _test_mode(b: Builder, spec: NodeSpec) -> None:
    if not spec.attrs.pop("is_test"):
        raise NotApplicableError("it is in training mode: export the model for inference")


def _group_norm(b: Builder, spec: NodeSpec) -> None:
    """Its scale and bias used to be per group."""
    x, *parameters = spec.inputs
    repeats = b.Div(b.Shape(x, start=1, end=2), spec.attrs["num_groups"])
    target = b.Concat([1], repeats, axis=0)
    spec.inputs[1:] = [b.Reshape(b.Expand(b.Unsqueeze(p, [1]), target), [-1]) for p in parameters]


def _paddings(b: Builder, spec: NodeSpec) -> None:
    spec.attrs["pads"] = spec.attrs.pop("paddings")


def _split_count(b: Builder, spec: NodeSpec) -> None:
    spec.inputs[1:] = [v for v in spec.inputs[1:] if getattr(v, "shape", None) != (0,)]
    if len(spec.inputs) < 2 or spec.inputs[1] is None:
        spec.attrs["num_outputs"] = spec.outputs


def _split_sizes(b: Builder, spec: NodeSpec) -> None:
    if len(spec.inputs) > 1:
        spec.inputs[1] = b.Cast(spec.inputs[1], to=ir.DataType.INT64)
    else:
        spec.inputs.append(spec.attrs.pop("split", None))


def _top_k(b: Builder, spec: NodeSpec) -> None:
    spec.inputs.append([spec.attrs.pop("k")])


def _squeeze(b: Builder, spec: NodeSpec) -> None:
    spec.inputs.append(spec.attrs.pop("axes", None) or None)


def _upsample(b: Builder, spec: NodeSpec) -> None:
    if "height_scale" in spec.attrs:
        spec.attrs["scales"] = [1, 1, spec.attrs.pop("height_scale"), spec.attrs.pop("width_scale")]
    if "scales" in spec.attrs:
        spec.inputs.append(b.constant(spec.attrs.pop("scales"), np.float32))
    mode = spec.attrs["mode"].replace("bilinear", "linear")
    spec.op_type, spec.inputs = "Resize", [spec.inputs[0], None, spec.inputs[1]]
    spec.attrs = {
        "mode": mode,
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }


def _first_resize(b: Builder, spec: NodeSpec) -> None:
    """Its nearest neighbour was the one before when enlarging, and the one after when shrinking."""
    _upsample(b, spec)
    if spec.attrs["mode"] != "nearest":
        return
    if (scales := constant(spec.inputs[2])) is None:
        raise NotApplicableError("in opset 10 its rounding depends on scales that aren't constant")
    if (scales < 1).any():
        if (scales > 1).any():
            spec.inputs[0] = b.Resize(spec.inputs[0], None, np.maximum(scales, 1), **spec.attrs)
        spec.inputs[2], spec.attrs["nearest_mode"] = b.constant(np.minimum(scales, 1)), "ceil"


def _resize(b: Builder, spec: NodeSpec) -> None:
    """Inputs that aren't used had to be given, empty."""
    if spec.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        _refuse(b, spec)
    spec.inputs[1:] = [None if static_shape(v) == (0,) else v for v in spec.inputs[1:]]


def _hamming(b: Builder, spec: NodeSpec) -> None:
    spec.attrs |= {"alpha": 25 / 46, "beta": 21 / 46}


def _ranks(rank: int, *positions: int) -> _Step:
    """Exporters pass a vector of one for a scalar, and the like, and runtimes let them."""

    def step(b: Builder, spec: NodeSpec) -> None:
        for index, value in enumerate(spec.inputs):
            chosen = index in positions and isinstance(value, ir.Value)
            sizes = dimensions(value) if chosen else None
            if sizes is not None and len(sizes) != rank and (rank or set(sizes) == {1}):
                spec.inputs[index] = b.Reshape(value, [-1] * rank)

    return step


def _real_signal(b: Builder, spec: NodeSpec) -> None:
    """Runtimes take a real signal without its last axis of one."""
    if len(dimensions(spec.inputs[0]) or ()) == 2:
        spec.inputs[0] = b.Unsqueeze(spec.inputs[0], [-1])


def _pad_axes(b: Builder, spec: NodeSpec) -> None:
    """ONNX allows int32 axes, and its inference then fails to read them."""
    spec.inputs[3:] = [b.Cast(v, to=ir.DataType.INT64) for v in spec.inputs[3:] if v is not None]


def _scatter(b: Builder, spec: NodeSpec) -> None:
    spec.op_type = "ScatterElements"


def _dft(b: Builder, spec: NodeSpec) -> None:
    spec.inputs = [*[*spec.inputs, None][:2], spec.attrs.pop("axis")]


_ALWAYS = 10**6
_BINARY = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_RECURRENT = [(7, _drop("output_sequence")), (7, _translate("direction", {"foward": "forward"}))]

# Each step is for the opsets before its number.
_STEPS: dict[str, list[tuple[int, _Step]]] = {
    **{name: [(7, _broadcast)] for name in _BINARY},
    **{f"Reduce{name}": [(18, _to_inputs("axes"))] for name in _REDUCTIONS},
    **{name: [(13, _flattened)] for name in ("Hardmax", "LogSoftmax", "Softmax")},
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _RECURRENT),
    "BatchNormalization": [(14, _batch_norm)],
    "Cast": [(6, _cast_to_name)],
    "Clip": [(11, _to_inputs("min", "max"))],
    "Concat": [(4, _translate("axis", {None: 1}))],
    "ConstantOfShape": [(_ALWAYS, _ranks(1, 0))],
    "DFT": [(20, _dft), (_ALWAYS, _ranks(0, 1, 2))],
    "Dropout": [(7, _test_mode), (12, _drop("ratio")), (_ALWAYS, _ranks(0, 1, 2))],
    "Expand": [(_ALWAYS, _ranks(1, 1))],
    "Gemm": [(7, _drop("broadcast"))],
    "GridSample": [(20, _translate("mode", {"bilinear": "linear", "bicubic": "cubic"}))],
    "GroupNormalization": [(21, _group_norm)],
    "HammingWindow": [(29, _hamming)],
    "PRelu": [(7, _slope_per_channel)],
    "Pad": [
        (2, _paddings),
        (11, _to_inputs("pads", "value")),
        (_ALWAYS, _pad_axes),
        (_ALWAYS, _ranks(1, 1)),
    ],
    "Range": [(_ALWAYS, _ranks(0, 0, 1, 2))],
    "ReduceSum": [(13, _to_inputs("axes"))],
    "Reshape": [(5, _to_inputs("shape"))],
    "Resize": [(11, _first_resize), (_ALWAYS, _resize), (_ALWAYS, _ranks(1, 3))],
    "RoiAlign": [(16, _translate("coordinate_transformation_mode", {None: "output_half_pixel"}))],
    "STFT": [(_ALWAYS, _real_signal), (_ALWAYS, _ranks(0, 1, 3))],
    "Scan": [(9, _refuse)],
    "Scatter": [(_ALWAYS, _scatter)],
    "Slice": [(10, _to_inputs("starts", "ends", "axes"))],
    "Split": [(13, _split_sizes), (18, _split_count)],
    "Squeeze": [(13, _squeeze)],
    "Tile": [(6, _refuse)],
    "TopK": [(10, _top_k)],
    "Unsqueeze": [(13, _to_inputs("axes"))],
    "Upsample": [(_ALWAYS, _upsample)],
}


def upgrade(b: Builder, spec: NodeSpec, opset: int) -> None:
    """Change the spec in place, or raise NotApplicableError with the reason why it can't be."""
    spec.attrs = declared_defaults(spec.op_type, opset) | spec.attrs
    spec.attrs.pop("consumed_inputs", None)
    old = schema(spec.op_type, opset)
    for before, step in _STEPS.get(spec.op_type, ()):
        if opset < before:
            step(b, spec)
    dropped = set(old.attributes if old else ()) - set(declared_attributes(spec.op_type))
    if not dropped.isdisjoint(spec.attrs):
        _refuse(b, spec)
