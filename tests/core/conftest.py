from pathlib import Path

import onnx
import psutil
import pytest

import graphs
import hal

FAKES = Path(__file__).parent.parent / "fakes"


@pytest.fixture
def fake(tmp_path_factory, monkeypatch):
    """Installs the fake backend, for subprocesses too, and gives its plugin module."""
    site = tmp_path_factory.mktemp("site")
    metadata = site / "hal_fake-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: hal-fake\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[hal.backends]\nfake = hal_fake\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(FAKES)
    monkeypatch.setenv("PYTHONPATH", f"{site}:{FAKES}")
    import hal_fake

    hal_fake.preparations.clear()
    return hal_fake


@pytest.fixture
def doubler(tmp_path):
    """The one model that the fake backend gets right."""
    path = tmp_path / "doubler.onnx"
    onnx.save(graphs.model("(float[n] x) => (float[n] y) { y = Add(x, x) }"), path)
    return path


@pytest.fixture
def load_fake(fake, doubler, tmp_path):
    sessions = []

    def load(fault="", **fields):
        fields = {"cache_dir": tmp_path / "cache", "options": {"fake": {"fault": fault}}} | fields
        sessions.append(hal.load(doubler, "fake", hal.Context(**fields)))
        return sessions[-1]

    yield load
    for session in sessions:
        session.close()


@pytest.fixture
def workers():
    """Lists the processes that have been started since the test began."""
    before = set(psutil.Process().children())
    return lambda: [child for child in psutil.Process().children() if child not in before]
