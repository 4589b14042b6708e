from pathlib import Path

import pytest


@pytest.fixture
def install_fake(tmp_path_factory, monkeypatch):
    """Installs a backend from the folder `fakes`, for subprocesses too."""

    def install(name):
        site = tmp_path_factory.mktemp("site")
        (site / f"hal_{name}").symlink_to(Path(__file__).parent / "fakes" / f"hal_{name}")
        metadata = site / f"hal_{name}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: hal-{name}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[hal.backends]\n{name} = hal_{name}\n")
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site))

    return install


@pytest.fixture
def card(install_fake):
    """The backend that pretends to have two GPUs."""
    install_fake("card")
