"""Whole graphs against NumPy: small networks of the usual designs, and random ones."""

import functools
from collections.abc import Callable, Iterator

import onnx

import hal
from hal.config.backend import Backend
from hal_conformance import plain, whole_networks
from hal_conformance.builder import NumpyNet, Sample
from hal_conformance.case import Case, Target, Wrong
from hal_conformance.comparison import Tolerance
from hal_conformance.random_networks import random_network

RANDOM_GRAPHS = 120
_TOLERANCE = Tolerance(rtol=0, atol=1e-5, rounding=3e-4)


def _check(build: Callable[[NumpyNet], Sample], seed: int, dynamic: bool, target: Target) -> None:
    batches = (1, 3) if dynamic else (1 + seed % 2,) * 2
    samples = [
        build(NumpyNet(seed, batch=batch, draw=draw, dynamic=dynamic))
        for draw, batch in enumerate(batches)
    ]
    model = samples[0].model
    try:
        for verify in (False, True) if target.verify else (False,):
            with target.load(model, verify=verify, threads=1 + seed // 2 % 2) as session:
                for sample in samples:
                    plain.expect_right(session, sample, tolerance=_TOLERANCE)
    except Wrong as complaint:
        raise Wrong(f"{complaint}\n{_shown(model)}") from None
    except hal.UnsupportedError as error:
        used = {node.op_type for node in model.graph.node}
        if used <= target.backend.operators | plain.OPERATORS:
            promise = "it refuses a graph of operators that it declares or must support"
            raise Wrong(f"{promise}: {error}\n{_shown(model)}") from None
        raise


def _shown(model: onnx.ModelProto) -> str:
    graph = model.graph
    bare = onnx.helper.make_graph(graph.node, graph.name, graph.input, graph.output)
    return onnx.printer.to_text(bare)


def cases(backend: Backend) -> Iterator[Case]:
    for build in whole_networks.ALL:
        for dynamic in (False, True):
            name = f"graphs.{build.__name__}{'.dynamic' * dynamic}"
            check = functools.partial(_check, build, 2 * dynamic, dynamic)
            yield Case(name, "graphs", check, quick=build.__name__ == "resnet" and not dynamic)
    for seed in range(RANDOM_GRAPHS):
        check = functools.partial(_check, random_network, seed, seed % 5 == 4)
        yield Case(f"graphs.random.{seed:03}", "graphs", check, quick=seed < 3)
