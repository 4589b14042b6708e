import os
from pathlib import Path

import onnx
import psutil
import pytest

import graphs
import hal
from hal import files

# Tests also use the runtimes directly, as references.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

ROOT = Path(__file__).parent.parent
FAKES = ROOT / "tests" / "fakes"


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """An empty cache, beside the runtimes that `hal install` made."""
    home = tmp_path_factory.mktemp("home")
    (home / "runtimes").symlink_to(files.data_folder() / "runtimes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAL_HOME", str(home))
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public photos, sentences and MLPerf Tiny models."""
    folder = Path(os.environ.get("HAL_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public test data is absent: set HAL_TEST_DATA to its folder")
    return folder


@pytest.fixture(scope="session")
def exported():
    """Gives the path of a model that `make models` has exported."""

    def path_of(name):
        path = ROOT / "build" / "models" / f"{name}.onnx"
        if not path.exists():
            pytest.skip(f"{name} hasn't been exported: run `make models`")
        return path

    return path_of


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
