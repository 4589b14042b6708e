"""The element types of an ONNX model's values, as far as a few simple rules give them.

ONNX's own inference knows more, but is slow to import. A first look at a model makes do with this.
"""

from collections.abc import Iterator, Mapping

from hal.model.protos import bodies, pb

UNKNOWN = pb.TensorProto.UNDEFINED
"""The type that `typed_nodes` gives where it can't tell."""
_BOOL, _FLOAT, _INT64 = pb.TensorProto.BOOL, pb.TensorProto.FLOAT, pb.TensorProto.INT64


def _table(groups: Mapping[str, int]) -> dict[str, int]:
    return {name: value for names, value in groups.items() for name in names.split()}


# The input whose type each operator's first output has,
LIKE_INPUT = _table(
    {
        """Abs Add Atan AveragePool BatchNormalization Ceil Clip Concat Conv ConvTranspose Cos
        CumSum DepthToSpace Div Dropout Einsum Elu Erf Exp Expand Flatten Floor GRU Gather
        GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool GridSample
        GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization LRN LSTM
        LayerNormalization LeakyRelu Log LogSoftmax LpNormalization MatMul Max MaxPool Mean Min Mish
        Mod Mul Neg PRelu Pad Pow Range Reciprocal ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin
        ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize Round ScatterElements ScatterND
        Selu Sigmoid Sign Sin Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh
        Tile TopK Transpose Trilu Unsqueeze Upsample""": 0,
        "CastLike Where": 1,
    }
)
# or the type that it always has.
FIXED = _table(
    {
        "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor": _BOOL,
        "ArgMax ArgMin NonZero Shape Size": _INT64,
    }
)
_LITERALS = _table({"value_float value_floats": _FLOAT, "value_int value_ints": _INT64})


def _result_type(node: pb.NodeProto, known: Mapping[str, int]) -> int:
    kind = node.op_type
    if node.domain not in ("", "ai.onnx"):
        return UNKNOWN
    if kind in LIKE_INPUT:
        like = node.input[LIKE_INPUT[kind] :]
        return known.get(like[0], UNKNOWN) if like else UNKNOWN
    if kind == "Cast":
        return next((int(item.i) for item in node.attribute if item.name == "to"), UNKNOWN)
    if kind in ("Constant", "ConstantOfShape"):
        types = (item.t.data_type or _LITERALS.get(item.name, UNKNOWN) for item in node.attribute)
        return next(types, _FLOAT)
    return FIXED.get(kind, UNKNOWN)


def typed_nodes(
    graph: pb.GraphProto, outer: Mapping[str, int] | None = None
) -> Iterator[tuple[pb.NodeProto, int, int]]:
    """Each node, those of subgraphs too, with the types of its first input and first output."""
    values = (*graph.value_info, *graph.output, *graph.input)
    known = {**(outer or {}), **{x.name: x.type.tensor_type.elem_type for x in values}}
    known.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
    for node in graph.node:
        for body in bodies(node.attribute):
            yield from typed_nodes(body, known)
        if result := _result_type(node, known):
            known.update(
                dict.fromkeys(node.output[: None if node.op_type == "Split" else 1], result)
            )
        first_input, first_output = (next(iter(names), "") for names in (node.input, node.output))
        yield node, known.get(first_input, UNKNOWN), known.get(first_output, UNKNOWN)
