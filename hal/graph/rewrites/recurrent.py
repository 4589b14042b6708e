"""RNN, GRU and LSTM, unrolled over a fixed number of steps."""

from dataclasses import dataclass

from onnx_ir import Node, Value

from hal.graph.building.builder import Builder
from hal.graph.nodes import attribute, integers, operand
from hal.graph.rewrites.steps import add_up, cut, filled, reshape
from hal.graph.rewrites.table import Maybe, Values, known, require, rewrites, shape, size

_MAX_STEPS = 1024
_DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "softsign": "Softsign", "tanh": "Tanh"}


@dataclass(frozen=True)
class _Cell:
    """One direction. The lists have an item for each gate."""

    b: Builder
    node: Node
    activations: list[str]
    weights: list[Value]
    biases: list[Value]
    peepholes: list[Value]

    def recur(self, gate: int, hidden: Value) -> Value:
        return self.b.Add(self.b.MatMul(hidden, self.weights[gate]), self.biases[gate])

    def activate(self, which: int, *terms: Value) -> Value:
        total = add_up(self.b, terms)
        if (limit := attribute(self.node, "clip")) is not None:
            total = self.b.Clip(total, -limit, limit)
        return self.b.op(known(_ACTIVATIONS.get(self.activations[which].lower())), total)

    def rnn(self, fed: list[Value], hidden: Value) -> list[Value]:
        return [self.activate(0, fed[0], self.recur(0, hidden))]

    def gru(self, fed: list[Value], hidden: Value) -> list[Value]:
        b = self.b
        keep, reset = (self.activate(0, fed[i], self.recur(i, hidden)) for i in (0, 1))
        if attribute(self.node, "linear_before_reset"):
            recalled = b.Mul(reset, self.recur(2, hidden))
        else:
            recalled = self.recur(2, b.Mul(reset, hidden))
        fresh = self.activate(1, fed[2], recalled)
        return [b.Add(b.Mul(b.Sub(1, keep), fresh), b.Mul(keep, hidden))]

    def lstm(self, fed: list[Value], hidden: Value, memory: Value) -> list[Value]:
        b = self.b

        def gate(index: int, seen: Value) -> Value:
            peeps = [b.Mul(self.peepholes[index], seen)] if self.peepholes else []
            return self.activate(0, fed[index], self.recur(index, hidden), *peeps)

        admit = gate(0, memory)
        keep = b.Sub(1, admit) if attribute(self.node, "input_forget") else gate(2, memory)
        fresh = self.activate(1, fed[3], self.recur(3, hidden))
        memory = b.Add(b.Mul(keep, memory), b.Mul(admit, fresh))
        squashed = b.op(known(_ACTIVATIONS.get(self.activations[2].lower())), memory)
        return [b.Mul(gate(1, memory), squashed), memory]


def _gates(b: Builder, node: Node, index: int, direction: int, width: int) -> list[Value]:
    """One direction of a parameter, cut into gates. Matrices are ready to multiply by."""
    if (value := operand(node, index)) is None:
        return []
    own = reshape(b, cut(b, value, 0, direction, direction + 1), shape(value)[1:])
    return [b.Transpose(cut(b, own, 0, i, i + width)) for i in range(0, size(own, 0), width)]


def _one_direction(
    b: Builder, node: Node, x: Value, state: list[Value], direction: int
) -> list[Value]:
    """The hidden state after each step, as [steps, 1, batch, width], then the last states."""
    (steps, batch, depth), width = shape(x), size(state[0], 1)
    inward, weights, biases, peepholes = (
        _gates(b, node, i, direction, width) for i in (1, 2, 3, 7)
    )
    biases = biases or [b.constant(filled(x, [width]))] * 2 * len(weights)
    usual = _DEFAULT_ACTIVATIONS[node.op_type]
    activations = attribute(node, "activations", usual * 2)[direction * len(usual) :]
    cell = _Cell(b, node, activations, weights, biases[len(weights) :], peepholes)
    rows = reshape(b, x, [steps * batch, depth])
    fed = [b.Add(b.MatMul(rows, w), bias) for w, bias in zip(inward, biases, strict=False)]
    lengths = operand(node, 4)
    if lengths is not None and set(integers(lengths) or ()) == {steps}:
        lengths = None
    backwards = direction == 1 or attribute(node, "direction") == "reverse"
    outputs = {}
    for step in range(steps)[:: -1 if backwards else 1]:
        now = [cut(b, gate, 0, step * batch, (step + 1) * batch) for gate in fed]
        new = getattr(cell, node.op_type.lower())(now, *state)
        outputs[step] = new[0]
        if lengths is not None:
            going = b.Greater(reshape(b, lengths, [batch, 1]), step)
            outputs[step] = b.Where(going, new[0], 0)
            new = [b.Where(going, *pair) for pair in zip(new, state, strict=True)]
        state = new
    history = b.Concat(*(outputs[step] for step in range(steps)), axis=0)
    finals = [reshape(b, item, [1, batch, width]) for item in state]
    return [reshape(b, history, [steps, 1, batch, width]), *finals]


@rewrites(*_DEFAULT_ACTIVATIONS)
def unrolled(b: Builder, node: Node, x: Value, _: Value, recurrence: Value, *rest: Maybe) -> Values:
    def swap(value: Value) -> Value:
        return b.Transpose(value, perm=[1, 0, 2]) if attribute(node, "layout") else value

    x, (directions, _rows, width) = swap(x), shape(recurrence)
    require(0 < size(x, 0) <= _MAX_STEPS)
    blank = b.constant(filled(x, [directions, size(x, 1), width]))
    given = [operand(node, i) for i in ((5, 6) if node.op_type == "LSTM" else (5,))]
    initial = [blank if value is None else swap(value) for value in given]
    runs = []
    for direction in range(directions):
        state = [reshape(b, cut(b, v, 0, direction, direction + 1), [-1, width]) for v in initial]
        runs.append(_one_direction(b, node, x, state, direction))
    histories, *finals = zip(*runs, strict=True)
    history = b.Concat(*histories, axis=1)
    if attribute(node, "layout"):
        history = b.Transpose(history, perm=[2, 0, 1, 3])
    return [history, *(swap(b.Concat(*final, axis=0)) for final in finals)]
