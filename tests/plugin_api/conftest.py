from pathlib import Path

import pytest

from hal.config import registry


@pytest.fixture
def plugins(tmp_path_factory, monkeypatch):
    """Installs the plugins in this folder."""
    site = tmp_path_factory.mktemp("site")
    metadata = site / "plugins-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1\n")
    names = "released = hal_released\ndeclaring = hal_declaring\n"
    (metadata / "entry_points.txt").write_text(f"[hal.backends]\n{names}")
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(Path(__file__).with_name("plugins"))
    yield
    monkeypatch.undo()
    registry.names()  # It forgets the entry points.
