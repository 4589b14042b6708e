"""A small TensorFlow Lite model, and the objects to build damaged ones from."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

import graphs

X, WEIGHTS, BIAS = graphs.random(1, 8), graphs.random(4, 8, seed=1), graphs.random(4, seed=2)
Y = np.maximum(X @ WEIGHTS.T + BIAS, 0)


def _made(kind, **fields):
    made = kind()
    vars(made).update(fields)
    return made


def dense(change=lambda model: None):
    """`y = relu(x @ w.T + b)`. `change` may alter the model before it is packed."""
    arrays = {"x": X, "w": WEIGHTS, "b": BIAS, "s": Y, "y": Y}
    stored = {"w": 1, "b": 2}
    tensors = [
        _made(schema.TensorT, name=name, shape=list(array.shape), buffer=stored.get(name, 0))
        for name, array in arrays.items()
    ]
    product = _made(
        schema.OperatorT,
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
        builtinOptions=schema.FullyConnectedOptionsT(),
    )
    relu = _made(schema.OperatorT, opcodeIndex=1, inputs=[3], outputs=[4])
    graph = _made(
        schema.SubGraphT,
        name="main",
        tensors=tensors,
        inputs=[0],
        outputs=[4],
        operators=[product, relu],
    )
    codes = (schema.BuiltinOperator.FULLY_CONNECTED, schema.BuiltinOperator.RELU)
    model = _made(
        schema.ModelT,
        version=3,
        subgraphs=[graph],
        operatorCodes=[
            _made(schema.OperatorCodeT, builtinCode=n, deprecatedBuiltinCode=n) for n in codes
        ],
        buffers=[
            schema.BufferT(),
            *(_made(schema.BufferT, data=arrays[name].ravel().view(np.uint8)) for name in stored),
        ],
    )
    change(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
