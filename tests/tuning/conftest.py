from pathlib import Path

import pytest


@pytest.fixture
def card(tmp_path_factory, monkeypatch):
    """Installs the backend that pretends to have two GPUs, for subprocesses too."""
    site = tmp_path_factory.mktemp("site")
    (site / "hal_card").symlink_to(Path(__file__).parent / "fakes" / "hal_card")
    metadata = site / "hal_card-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: hal-card\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[hal.backends]\ncard = hal_card\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
