"""Seeded damage to models and to JSON. As a script, it tries a range of models on one backend."""

import copy
import math
import random
import resource
import sys
import warnings

import numpy as np

import graphs
import hal
from hal.runtime.remote import reuse_workers
from hal.tools.random_inputs import random_inputs
from hal_conformance.builder import NumpyNet
from hal_conformance.random_networks import random_network
from production import flatbuffer, oversized

INTEGERS = [0, 1, 2, 3, 7, -1, -2, 255, 2**31 - 1, -(2**31)]
LONG_INTEGERS = [*INTEGERS, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e30, math.inf, math.nan]
TEXTS = ["", " ", "x", "../x", "\0", "\x1b[2J", "模型", "9" * 5000]
OPERATORS = "Add Concat Constant Conv Expand Gather If Pad Reshape Slice Split Tile Transpose"


def with_bytes_changed(content, chance):
    damaged = bytearray(content)
    at = chance.randrange(len(damaged))
    removed, added = chance.choice([(1, 1), (1, 1), (4, 4), (1, 0), (0, 1), (len(damaged), 0)])
    damaged[at : at + removed] = chance.randbytes(added)
    return bytes(damaged)


def _places(value):
    """Each container in a tree of lists, dicts and plain objects, with each of its keys."""
    container = getattr(value, "__dict__", value)
    if isinstance(container, list | dict):
        for key in container if isinstance(container, dict) else range(len(container)):
            yield container, key
            yield from _places(container[key])


def with_a_value_changed(document, chance):
    document = copy.deepcopy(document)
    places = list(_places(document))
    (container, key), (other, other_key) = chance.choice(places), chance.choice(places)
    odd = [None, True, [], {}, [[]], {"": {}}, "\ud800", 10**400]
    action = chance.randrange(8)
    if action == 0:
        del container[key]
    elif action == 1:
        container[key] = copy.deepcopy(other[other_key])
    elif action == 2 and isinstance(container, dict):
        container[chance.choice(TEXTS)] = container.pop(key)
    else:
        container[key] = chance.choice(chance.choice([LONG_INTEGERS, FLOATS, TEXTS, odd]))
    return document


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _other_value(field, old, names, chance):
    if field.name == "op_type":
        return chance.choice(OPERATORS.split())
    if isinstance(old, bytes):
        return with_bytes_changed(old or b"\0", chance)
    if field.enum_type:
        return chance.choice(field.enum_type.values).number
    if isinstance(old, str):
        return chance.choice(chance.choice([names, names, TEXTS]))
    wide = field.type == field.TYPE_INT64
    return chance.choice(FLOATS if isinstance(old, float) else LONG_INTEGERS if wide else INTEGERS)


def _change_a_field(model, chance):
    names = [name for node in model.graph.node for name in (*node.input, *node.output)] or [""]
    # Each kind of field is as likely as any other, however few of it there are.
    places = list(_fields(model))
    kind = chance.choice(sorted({field.full_name for _, field in places}))
    message, field = chance.choice([place for place in places if place[1].full_name == kind])
    value, action = getattr(message, field.name), chance.randrange(4)
    if not field.is_repeated:
        if field.message_type or action == 0:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, _other_value(field, value, names, chance))
        return
    at = chance.randrange(len(value))
    if action == 0 or (field.message_type and action == 1):
        del value[at]
    elif action == 1 or field.message_type:
        value.append(value[at])
    else:
        value[at] = _other_value(field, value[at], names, chance)


def _shaping():
    text = """(float[2, 6] x, int64[2] i) => (float[n, m] y, float[2, 6] z) {
        r = Reshape(x, shape)  t = Transpose<perm=[1, 0]>(r)  s = Slice(t, zero, two, zero)
        p = Pad(s, pads)  e = Tile(p, repeats)  y = Gather<axis=1>(e, i)
        c = Constant<value=bool {1}>()
        z = If(c) <then_branch = a () => (float[2, 6] u) { u = Neg(x) },
                   else_branch = b () => (float[2, 6] v) { v = Abs(x) }> }"""
    return graphs.model(text, shape=[3, 4], zero=[0], two=[2], pads=[0, 1, 0, 1], repeats=[2, 1])


def onnx_mutant(seed):
    chance = random.Random(seed)
    others = [graphs.mlp, _shaping, _shaping, lambda: oversized.called_twice(2)]
    if seed % 2:
        model = chance.choice(others)()
    else:
        model = random_network(NumpyNet(seed, batch=1, dynamic=seed % 3 == 0)).model
    if seed % 5 == 0:
        return with_bytes_changed(model.SerializeToString(), chance)
    for _ in range(chance.randint(1, 2)):
        _change_a_field(model, chance)
    return model.SerializeToString()


def tflite_mutant(seed):
    chance = random.Random(seed)

    def change(model):
        places = [(c, key) for c, key in _places(model) if type(c[key]) is int]
        container, key = chance.choice(places)
        container[key] = chance.choice(INTEGERS)

    while seed % 2:
        try:
            return flatbuffer.dense(change)
        except TypeError:  # The number doesn't fit its field.
            continue
    return with_bytes_changed(flatbuffer.dense(), chance)


def outcome(content, backend):
    context = hal.Context(threads=1, load_timeout=60)
    try:
        with hal.load(content, backend, context) as session:
            if any(math.prod(spec.static_shape or ()) > 1 << 20 for spec in session.inputs):
                return "loaded"
            outputs = session.run(random_inputs(session.inputs))
    except hal.Error as error:
        return type(error).__name__
    assert list(outputs) == list(dict.fromkeys(spec.name for spec in session.outputs))
    for spec in session.outputs:
        array = outputs[spec.name]
        assert isinstance(array, np.ndarray)
        assert spec.dtype is None or array.dtype == spec.dtype
    return "ran"


def main(kind, backend, start, stop):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    warnings.simplefilter("ignore")
    mutant = {"onnx": onnx_mutant, "tflite": tflite_mutant}[kind]
    with reuse_workers():
        for seed in range(int(start), int(stop)):
            print(seed, end=" ", flush=True)  # First, so that a crash shows its seed.
            print(outcome(mutant(seed), backend))


if __name__ == "__main__":
    main(*sys.argv[1:])
