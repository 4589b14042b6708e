"""`hal.patch` reaches every way in which a library can make a session."""

import pickle

import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as ImportedEarlier
from onnxruntime.capi import onnxruntime_inference_collection

import graphs
import hal

X = graphs.random(2, 8)
Y = pytest.approx(graphs.mlp_result(X), abs=1e-5)


class Counting(ort.InferenceSession):
    """It pickles as its path, as the subclasses in several libraries do."""

    def __init__(self, path):
        super().__init__(path, providers=ort.get_available_providers())
        self.path, self.runs = path, 0

    def run(self, *arguments):
        self.runs += 1
        return super().run(*arguments)

    def __getstate__(self):
        return {"path": self.path}

    def __setstate__(self, state):
        self.__init__(state["path"])


class CallsItsBaseByName(ort.InferenceSession):
    def run(self, *arguments):
        return ort.InferenceSession.run(self, *arguments)


def test_every_name_gives_hals_sessions_until_the_block_ends(mlp):
    with hal.patch("openvino", hal.Context(threads=1)):
        for kind in (ImportedEarlier, onnxruntime_inference_collection.InferenceSession):
            session = kind(mlp)
            assert type(session) is hal.InferenceSession
            assert (session.session.backend, session.session.context.threads) == ("openvino", 1)
        with hal.patch():
            assert ort.InferenceSession(mlp).session.backend == "onnxruntime"
        assert hal.InferenceSession(mlp).session.backend == "openvino"
    assert session.run(None, {"x": X})[0] == Y
    assert type(ort.InferenceSession(mlp)) is ImportedEarlier


def test_a_subclass_runs_on_hal_and_pickles(mlp, tmp_path):
    with hal.patch(context=hal.Context(dump_dir=tmp_path / "dumps")):
        session = pickle.loads(pickle.dumps(Counting(mlp)))
        assert isinstance(session, Counting)
        assert (session.run(None, {"x": X})[0], session.runs) == (Y, 1)
        assert CallsItsBaseByName(mlp).run(None, {"x": X})[0] == Y
    assert len(list((tmp_path / "dumps").rglob("*inputs*"))) == 2


def test_a_binding_made_by_its_constructor_runs_on_hal(mlp):
    with hal.patch("openvino"):
        session = ort.InferenceSession(mlp)
        binding = ort.IOBinding(session)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0] == Y


def test_one_line_tells_of_each_model_and_none_of_hals_own_sessions(mlp, capsys):
    with hal.patch():
        for _ in range(2):
            ort.InferenceSession(mlp).run(None, {"x": X})
        assert hal.load(mlp).run(X)["y"] == Y
    with hal.patch("openvino", quiet=True):
        ort.InferenceSession(mlp)
    assert capsys.readouterr() == ("", f"hal: {mlp} runs on onnxruntime (cpu), not tuned\n")


def test_a_mistake_patches_nothing(mlp):
    with pytest.raises(hal.BackendUnavailableError, match="openvino"):
        hal.patch("openvin")
    assert type(ort.InferenceSession(mlp)) is ImportedEarlier
