import os
import signal
from pathlib import Path

import onnx
import psutil
import pytest

import graphs
import hal
import planted as planted_plugin
from hal.config import registry
from hal.storage import files

# Tests also use the runtimes directly, as references.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# A shell's background job inherits an ignored Ctrl-C, and tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent
FAKES = ROOT / "tests" / "fakes"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Run the long tests, at their full size.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    for item in items:
        if item.get_closest_marker("cuda") and not Path("/dev/nvidiactl").exists():
            item.add_marker(pytest.mark.skip(reason="this machine has no NVIDIA GPU"))


@pytest.fixture(scope="session")
def sized(request):
    """Picks the short size or, under --full, the long one."""
    return lambda short, full: full if request.config.getoption("--full") else short


@pytest.fixture(scope="session")
def lanes_folder():
    """Where tests keep the emulators and tools that they install."""
    folder = ROOT / "build" / "lanes"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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
def planted(tmp_path_factory, monkeypatch):
    """Installs the backend with planted faults, for subprocesses too, and gives its module."""
    site = tmp_path_factory.mktemp("site")
    planted_plugin.install(site)
    for folder in (site, ROOT / "tests"):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    planted_plugin.loads.clear()
    yield planted_plugin
    monkeypatch.undo()
    registry.names()  # It forgets the entry point.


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
