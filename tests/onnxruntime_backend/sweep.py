"""Odd inputs and attributes for every operator, tried in processes that may crash.

As a script, it prints a line for each crash or wrong result, and last the number of trials.
"""

import collections
import contextlib
import ctypes
import functools
import os
import resource
import signal
import sys
import warnings

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import graphs
import hal
from hal_conformance.comparison import Tolerance, difference
from hal_conformance.node_cases import node_cases

M_PERTURB, UNSET = -6, 0x5A
# Without an arena, every result is in memory that malloc has just filled with UNSET.
CONTEXT = hal.Context(threads=1, verify=False, cache=False, allocator="system")
# To the runtime, an empty parameter of these is one that was left out. ONNX doesn't say.
LEFT_OPEN = {"NonMaxSuppression", "SplitToSequence", "Squeeze"}
QDQ = "q{0} = QuantizeLinear({0}, s) \n d{0} = DequantizeLinear(q{0}, s) \n"
# What ONNX's cases lack: other paths through a kernel, and the runtime's own operators.
EXTRAS = [
    ('y = Einsum <equation = "bhqd,bhkd->bhqk"> (a, b)', (2, 3, 4, 5), (2, 3, 6, 5)),
    ('y = Einsum <equation = "...d,...d"> (a, b)', (2, 3, 4), (1, 3, 4)),
    ("y = InstanceNormalization(a, b, b)", (2, 3, 4, 5), (3,)),
    ("y = ConvTranspose(a, b)", (2, 1, 4, 5, 6), (1, 2, 3, 3, 3)),
    ("y = Unique <axis = 1> (a)", (2, 3, 4)),
    (QDQ.format("a") + QDQ.format("b") + "y = MatMul(da, db)", (2, 3), (3, 4)),
    (QDQ.format("a") + QDQ.format("b") + "y = Gemm <transB = 1> (da, db)", (2, 3), (4, 3)),
    ("y = com.microsoft.SkipLayerNormalization(a, a2, b)", (2, 3, 4), (4,), (2, 3, 4)),
    ("y = com.microsoft.Inverse(a)", (2, 3, 3)),
    ("y = com.microsoft.MultiHeadAttention <num_heads = 2> (a, b, b)", (2, 3, 4), (2, 5, 4)),
]


def cases(most):
    """`most` is the number of ONNX's cases to take of each operator."""
    for body, *shapes in EXTRAS:
        feeds = {n: abs(graphs.random(*s)) for n, s in zip(("a", "b", "a2"), shapes, strict=False)}
        inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feeds.items())
        model = graphs.model(f"({inputs}) => (float[] y) {{ {body} }}", s=np.float32(0.5))
        model.opset_import.add(domain="com.microsoft", version=1)
        yield body.splitlines()[-1], model, feeds
    seen = collections.Counter()
    for case in node_cases():
        if "expanded" not in case.name and seen[case.operator] < most:
            seen[case.operator] += 1
            yield case.name, *case.read(constant=False)[:2]


def reshaped(model, feeds=None):
    """With the shapes of these inputs, or with free ones."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for value in (*model.graph.input, *model.graph.output):
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            size.Clear()
            if feeds and value.name in feeds:
                size.dim_value = feeds[value.name].shape[axis]
    return model


def emptied(feeds):
    """Each axis with a size of 0: alone, and with the axes that may have to match it."""
    shapes = {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}
    axes = [
        (size, at, at - len(shape), name)
        for name, shape in shapes.items()
        for at, size in enumerate(shape)
    ]
    groups = {
        frozenset((other[3], other[1]) for other in axes if all(other[i] == axis[i] for i in same))
        for axis in axes
        for same in ((1, 3), (0, 1), (0, 2), (0,))
    }
    for group in sorted(map(sorted, groups)):
        changed = dict(feeds)
        for name, at in group:
            changed[name] = changed[name].take([], at)
        yield changed


def wrong(model, feeds, results):
    for result in results:
        if isinstance(result, np.ndarray) and bytes([UNSET] * 4) in result.tobytes():
            return "a result is unset"
    try:
        expected = ReferenceEvaluator(model).run(None, feeds)
    except Exception:  # It is no better with empty inputs.
        return None
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, np.ndarray) and wanted.shape == np.shape(result):
            undefined = wanted != wanted  # Such as the mean of nothing.
            result, wanted = result[~undefined], wanted[~undefined]
        wanted = wanted if isinstance(wanted, list) else np.asarray(wanted)
        if how := difference(result, wanted, Tolerance(rtol=1e-2, atol=1e-3)):
            return how
    return None


def empty_trials(model, feeds, every):
    free = reshaped(model)
    shared = functools.cache(lambda: hal.load(free, context=CONTEXT))

    @functools.cache
    def can_judge():
        results = list(shared().run(feeds).values())
        return model.graph.node[0].op_type not in LEFT_OPEN and not wrong(free, feeds, results)

    def trial(empty, fixed):
        session = hal.load(reshaped(model, empty), context=CONTEXT) if fixed else shared()
        results = list(session.run(empty).values())
        return can_judge() and wrong(free, empty, results)

    variants = list(emptied(feeds))
    step = 1 + len(variants) // (4 if every else 1)  # Fixed shapes take a load each.
    for index, empty in enumerate(variants):
        shapes = [value.shape for value in empty.values() if isinstance(value, np.ndarray)]
        for fixed in (False, True) if index % step == 0 else (False,):
            yield f"{shapes}, fixed={fixed}", functools.partial(trial, empty, fixed)


def run(model, feeds):
    hal.load(model, context=CONTEXT).run(feeds)


def attribute_trials(model, feeds, every):
    node = model.graph.node[0]
    given = {item.name: len(item.ints) for item in node.attribute}
    declared = (
        onnx.defs.get_schema(node.op_type, domain=node.domain).attributes if not node.domain else {}
    )
    for name, declaration in declared.items():
        count = given.get(name, 2)
        numbers = (0, -1, -100, 2**32, -(2**63)) if every else (0, -100)
        values = {"INT": numbers, "INTS": [*([n] * count for n in numbers), [1] * (count + 1)]}
        for value in values.get(declaration.type.name, ()) if name != "max_skip_count" else ():
            changed = reshaped(model, feeds)
            attributes = changed.graph.node[0].attribute
            if name in given:
                del attributes[list(given).index(name)]
            attributes.append(onnx.helper.make_attribute(name, value))
            yield f"{name}={value}", functools.partial(run, changed, feeds)


def try_all(name, trials):
    """One child takes them in turn, and after a crash another goes on."""
    while trials:
        read, write = os.pipe()
        if not (child := os.fork()):
            for label, trial in trials:
                signal.alarm(60)
                with contextlib.suppress(hal.Error):
                    if how := trial():
                        print(f"{name} with {label}: {how}", flush=True)
                os.write(write, b".")
            os._exit(0)
        os.close(write)
        with open(read, "rb") as progress:
            done = len(progress.read())
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            print(f"{name} with {trials[done][0]}: the process ended with {status}", flush=True)
        trials = trials[done + 1 :]


def main(kind, size):
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))  # Some valid models ask for more.
    warnings.simplefilter("ignore")
    every, count = size == "full", 0
    make, most = {"empty": (empty_trials, 1000), "attributes": (attribute_trials, 6)}[kind]
    found = list(cases(most if every else 1))
    # So that each child needn't import everything.
    run(*found[0][1:])
    ReferenceEvaluator(found[0][1])
    ctypes.CDLL(None).mallopt(M_PERTURB, UNSET ^ 0xFF)
    for name, model, feeds in found:
        trials = list(make(model, feeds, every))
        try_all(name, trials)
        count += len(trials)
    print(count)


if __name__ == "__main__":
    main(*sys.argv[1:])
