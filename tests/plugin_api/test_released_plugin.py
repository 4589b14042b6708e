"""A plugin that was written for the first release goes on working."""

import importlib

import numpy as np
import pytest

import graphs
import hal

pytestmark = pytest.mark.usefixtures("plugins")


@pytest.mark.parametrize("isolate", [False, True])
def test_it_rewrites_narrows_and_takes_options(isolate):
    text = "(int64[n] i) => (float[n] y) { g = Gather(w, i) \n y = LeakyRelu<alpha=0.5>(g) }"
    context = hal.Context(isolate=isolate, options={"released": {"fuse": False}}, strict=True)
    with hal.load(graphs.model(text, w=np.float32([-2, 3])), "released", context) as session:
        for _ in range(3):
            assert session.run([1, 0])["y"].tolist() == [3, -1]
        shifted = hal.RunOptions(options={"released": {"output.offset": 1}})
        with pytest.raises(hal.InputError, match="out of range"):
            session.run([2])
    with hal.load(graphs.mlp(), "released", context.replace(verify=False)) as session:
        x = graphs.random(1, 8)
        found = session.run(x, options=shifted)["y"]
        np.testing.assert_allclose(found, graphs.mlp_result(x) + 1, atol=1e-4)


def test_its_driver_checks_the_watches_itself():
    text = "(float[1] x) => (float[1] y) { l = Log(x) \n y = Relu(l) }"
    with hal.load(graphs.model(text), "released") as session:
        assert session.run([1])["y"] == 0
        with pytest.raises(hal.InputError, match="gave NaN, which node 'Relu_1'"):
            session.run([-1])


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (
            "hal.plugin",
            """API_VERSION Array Backend BackendOptions BackendUnavailableError BackendWarning
            BindMode Context ContextError Derivation Error Flag InputError Integer Interpreter
            Listed Location Model ModelConfig ModelError Options Preparation Progress Recipe Refusal
            Request ResultsFormat RunRequest RunTimeoutError Settings TensorSpec UnsupportedError
            Variant WorkerError cpu_features first_present hookimpl kind_of""",
        ),
        (
            "hal.plugin.graph",
            """Builder Hazards Origin Rewrite attribute attributes constant dimensions integers
            narrow non_negative operand origin static_shape subgraphs""",
        ),
    ],
    ids=["plugin", "graph"],
)
def test_all_that_it_could_import_is_still_there(module, names):
    assert set(names.split()) <= set(importlib.import_module(module).__all__)
