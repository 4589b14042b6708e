"""Small TensorFlow Lite models for tests, and LiteRT as their reference."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class Net:
    """Tensors are numbers, and an array among an operator's inputs becomes a constant."""

    def __init__(self):
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.model = schema.ModelT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.feeds = {}

    def _tensor(self, shape, dtype):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def feed(self, array):
        self.graph.inputs.append(self._tensor(array.shape, array.dtype))
        self.feeds[self.graph.tensors[-1].name] = array
        return self.graph.inputs[-1]

    def _constant(self, array):
        index, buffer = self._tensor(array.shape, array.dtype), schema.BufferT()
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def add(self, kind, *inputs, shape=None, dtype=np.float32, options=None, count=1, **fields):
        """`shape` is by default the first input's. `fields` belong to the class `options`."""
        operator, code = schema.OperatorT(), schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs = [x if isinstance(x, int) else self._constant(x) for x in inputs]
        shape = self.graph.tensors[operator.inputs[0]].shape if shape is None else shape
        operator.outputs = self.graph.outputs = [self._tensor(shape, dtype) for _ in range(count)]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            for name, value in fields.items():
                assert hasattr(operator.builtinOptions, name)
                setattr(operator.builtinOptions, name, value)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return operator.outputs[0] if count else None

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _invoked(self):
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        litert = Interpreter(model_content=self.content(), experimental_op_resolver_type=kernels)
        litert.allocate_tensors()
        for index, array in zip(self.graph.inputs, self.feeds.values(), strict=True):
            litert.set_tensor(index, array)
        litert.invoke()
        return litert

    def expected(self):
        return self._invoked().get_tensor(self.graph.outputs[0])

    def settle(self):
        """Give the outputs the shapes that LiteRT works out, and return their values."""
        results = list(map(self._invoked().get_tensor, self.graph.outputs))
        for index, result in zip(self.graph.outputs, results, strict=True):
            self.graph.tensors[index].shape = list(result.shape)
        return results
