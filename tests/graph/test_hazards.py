"""Which values are watched for NaN: all that need it, and few."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphs
from hal.graph import assemble, simplify
from hal.graph.analysis.hazards import Hazards
from hal.model import read_model
from hal.storage.cache import Cache

CONSTANTS = {
    "w": graphs.random(4, 4),
    "two": np.float32(2),
    "small": np.float32(1e-5),
    "huge": graphs.random(4, 4) * np.float32(1e12),
    "lowest": np.finfo(np.float32).min,
    "last": [-1],
}


def model_of(body):
    text = f"(float[4, 4] x, int64[4] i) => (float[4, 4] y) {{ {body.replace(';', chr(10))} }}"
    return graphs.model(text, **CONSTANTS)


def watches(model):
    graph = assemble(simplify(read_model(model, Cache(None)))).graph
    hazards = Hazards(graph)
    for node in graph:
        if node.op_type in ("Relu", "Softmax"):
            hazards.require(node.inputs[0], node)
        hazards.note(node)
    return {watch.value.name: watch.limit for watch in hazards.watches}


NORMALISED = """m = ReduceMean(p, last); c = Sub(p, m); s = Pow(c, two); v = ReduceMean(s, last);
e = Add(v, small); d = Sqrt(e); n = Div(c, d)"""


@pytest.mark.parametrize(
    ("body", "watched"),
    [
        ("l = Log(x); y = MatMul(l, w)", []),
        ("p = MatMul(x, w); r = Relu(p); q = MatMul(r, w); y = Relu(q)", ["x"]),
        ("t = Transpose(x); s = Mul(t, two); p = MatMul(s, w); y = Relu(p)", ["x"]),
        (f"p = MatMul(x, w); {NORMALISED}; q = MatMul(n, w); y = Softmax(q)", ["x"]),
        ("p = MatMul(x, w); l = Log(p); q = MatMul(l, w); y = Relu(q)", ["l", "x"]),
        ("p = MatMul(x, huge); y = Relu(p)", ["x"]),
        ("p = MatMul(x, huge); q = MatMul(p, huge); y = Relu(q)", ["q", "x"]),
        ("t = Div(x, small); s = Div(t, small); p = MatMul(s, huge); y = Relu(p)", ["p"]),
        (f"p = MatMul(x, huge); {NORMALISED}; q = MatMul(n, huge); y = Relu(q)", ["x"]),
        ("s = Mul(x, x); p = MatMul(s, w); y = Relu(p)", ["s"]),
        ("n = IsNaN(x); k = Where(n, two, x); y = Relu(k)", []),
        ("f = Cast<to=1>(i); m = Mul(f, lowest); s = Add(w, m); y = Softmax(s)", ["m"]),
    ],
)
def test_what_is_watched(body, watched):
    assert sorted(watches(model_of(body))) == watched


UNARY = "Abs Cos Exp Log Neg Reciprocal Sigmoid Sqrt Tanh Transpose"
BINARY = "Add Div MatMul Max Mul Pow Sub"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(150))
def test_no_nan_reaches_a_relu_unnoticed(seed):
    random, names, nodes = np.random.default_rng(seed), ["x"], []
    for index in range(4):
        operator = random.choice([*UNARY.split(), *BINARY.split()])
        other = random.choice([*names, "w", "huge", "huge", *["two"] * (operator != "MatMul")])
        operands = [names[-1], other][:: random.choice([1, -1])]
        given = names[-1] if operator in UNARY.split() else ", ".join(operands)
        nodes.append(f"v{index} = {operator}({given})")
        names.append(f"v{index}")
    model = model_of(";".join([*nodes, "y = Relu(v3)"]))
    limits, reference = watches(model), ReferenceEvaluator(model)
    for number in (0, -1, 1, 1e-30, 200, -200, 1e10, 1e19, 3e38, np.inf, -np.inf, np.nan):
        feeds = {"x": np.full((4, 4), number, np.float32), "i": np.zeros(4, np.int64)}
        values = reference.run(None, feeds, intermediate=True)
        noticed = any(not (np.abs(values[x]) <= limit).all() for x, limit in limits.items())
        assert noticed or not np.isnan(values["v3"]).any(), onnx.printer.to_text(model.graph)
