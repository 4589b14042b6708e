"""The options that hal carries out around any backend: fallback, dumps, profiles and names."""

import numpy as np

import hal
from hal.config.backend import REFERENCE
from hal.storage import npz
from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, from_text
from hal_conformance.case import OptionTest, expect, option, raises
from hal_conformance.plain import expect_outputs, expect_right


def _another_backend(test: OptionTest) -> str:
    if test.target.backend.name == REFERENCE:
        raise hal.UnsupportedError("the reference has nothing to fall back to")
    return REFERENCE


def _backends_by_operator(session: "hal.Session") -> set[tuple[str, str]]:
    return {(place.op_type, place.backend) for place in session.placement}


@option("force_unsupported", quick=True)
def splits_around_a_node(test: OptionTest) -> None:
    net, own, other = NumpyNet(), test.target.backend.name, _another_backend(test)
    hidden = layers.unary(net, "Relu", layers.matmul(net, net.input(8), 8))
    sample = net.sample(layers.matmul(net, hidden, 4))
    with raises(hal.UnsupportedError, "a forced node with no fallback"):
        test.target.load(sample.model, force_unsupported=["Relu"], fallback=None)
    with test.load(sample.model, force_unsupported=["Relu"], fallback=other) as session:
        expect_right(session, sample)
        found = _backends_by_operator(session)
    expect(found == {("MatMul", own), ("Relu", other)}, f"the nodes ran on {sorted(found)}")


@option("fallback")
def takes_nothing_needlessly(test: OptionTest) -> None:
    sample = plain.mlp()
    with test.load(sample.model, fallback=_another_backend(test)) as session:
        expect_right(session, sample)
        used = {place.backend for place in session.placement}
    expect(used == {test.target.backend.name}, f"a plain model ran on {sorted(used)}")


@option("fallback")
def takes_an_odd_operator(test: OptionTest) -> None:
    model = from_text(
        """(float[2, 3, 3] x) => (float[2] y) {
            doubled = Add(x, x)  determinant = Det(doubled)  y = Mul(determinant, determinant) }"""
    )
    x = np.random.default_rng(0).standard_normal((2, 3, 3), np.float32)
    with test.load(model, fallback=_another_backend(test)) as session:
        right = np.allclose(session.run(x)["y"], np.linalg.det(2 * x) ** 2, rtol=1e-3)
    expect(right, "a model with Det in its middle gave other numbers")


@option("dump_dir", refusable=False, quick=True)
def replays(test: OptionTest) -> None:
    sample, folder = plain.mlp(), test.target.folder / "dumps"
    with test.load(sample.model, dump_dir=folder) as session:
        expect_right(session, sample)
        inputs, outputs = sorted(folder.iterdir())
        expect_outputs(npz.read_arrays(outputs), sample, "in the dump")
        expect_outputs(session.run(npz.read_inputs(inputs, session.inputs)), sample, "on replay")


@option("record_dir", refusable=False)
def records(test: OptionTest) -> None:
    sample, folder = plain.mlp(), test.target.folder / "recording"
    with test.load(sample.model, record_dir=folder) as session:
        expect_right(session, sample)
        (inputs,) = folder.glob("*/*.npz")
        expect_outputs(session.run(npz.read_inputs(inputs, session.inputs)), sample, "on replay")


@option("name", refusable=False)
def marks_dumps_and_profiles(test: OptionTest) -> None:
    sample, folder = plain.mlp(), test.target.folder / "dumps"
    with test.load(sample.model, name="kiosk", dump_dir=folder, profiling=True) as session:
        expect_right(session, sample)
        expect(session.profile().name == "kiosk", "the profile lacks the name")
    named = [path.name.startswith("kiosk-") for path in folder.iterdir()]
    expect(named == [True, True], "the dumps lack the name")


@option("profiling", refusable=False, quick=True)
def times_each_run(test: OptionTest) -> None:
    sample = plain.busy()
    with test.load(sample.model, profiling=True) as session:
        for _ in range(2):
            expect_right(session, sample)
        runs, by_node = session.profile().runs, session.report["profiling"].status == "applied"
    expect(len(runs) == 2, f"2 runs left {len(runs)} in the profile")
    events = runs[-1].events
    expect(any(event.duration > 0 for event in events), "nothing was timed")
    nodes = sum(event.duration for event in events if event.kind == "node")
    expect(nodes or not by_node, "profiling is reported as applied, and no node was timed")
    expect(nodes <= 1.5 * runs[-1].duration, "its nodes took longer than the whole run")


@option("run_options", refusable=False)
def checked_and_reported(test: OptionTest) -> None:
    sample, target = plain.mlp(), test.target
    with raises(hal.ContextError, "an unknown run option"):
        target.load(sample.model, run_options={target.backend.name: {"no_such_option": 1}})
    with target.load(sample.model) as session:
        outputs = session.run(sample.feeds, options=hal.RunOptions(timeout=600, tag="first"))
        expect_outputs(outputs, sample, "with a timeout and a tag")
        for name in ("run.timeout", "run.tag"):
            expect(session.report[name].status != "unsupported", f"{name} had no effect")
