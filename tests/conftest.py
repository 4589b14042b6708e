import os
from pathlib import Path

import pytest

from hal import files

# Tests also use the runtimes directly, as references.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

ROOT = Path(__file__).parent.parent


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
