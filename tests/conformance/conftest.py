import os
from pathlib import Path

import pytest

from hal.config import registry
from hal.storage import files


@pytest.fixture(scope="session", autouse=True)
def _kept_node_cases(_own_home, pytestconfig):
    """The tests' home is new each time, and generating the node cases again would be slow."""
    if cache := getattr(pytestconfig, "cache", None):
        files.make_private_folder(files.cache_folder())
        (files.cache_folder() / "conformance").symlink_to(cache.mkdir("node-cases"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs entry points as pip would: through a dist-info folder on the path."""
    site = tmp_path / "site"
    site.mkdir()
    for folder in (site, Path(__file__).with_name("fakes")):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def add(distribution, entry_points, **modules):
        info = site / f"{distribution}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[hal.backends]", *lines]))
        for name, source in modules.items():
            (site / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(site)  # Which also has Python look at the folder again.

    yield add
    monkeypatch.undo()
    registry.names()  # It forgets the entry points that have gone.


@pytest.fixture
def faulty(install):
    """Installs one of the backends in `fakes`, and gives its name."""

    def add(fault):
        install(fault.lower(), {fault.lower(): f"faulty:{fault}"})
        return fault.lower()

    return add
