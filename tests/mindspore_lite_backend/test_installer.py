"""The ways in which an install fails. Every other test here runs on one that succeeded."""

import os
import platform
import sys
import zipfile

import pytest

import hal
import hal_mindspore_lite
from hal.config import registry
from hal.progress import silent
from hal.runtime.connect import locate
from hal_mindspore_lite import conda_forge, installer

MIRROR = "https://mirror.invalid/conda"


@pytest.fixture
def condarc(tmp_path, monkeypatch):
    path = tmp_path / "condarc"
    monkeypatch.setattr(conda_forge, "_CONFIGURATION_FILES", ("$CONDARC",))
    monkeypatch.setenv("CONDARC", str(path))
    monkeypatch.delenv("CONDA_CHANNEL_ALIAS", raising=False)
    return path


@pytest.mark.parametrize(
    "text",
    [
        f"channel_alias: {MIRROR}/",
        f"custom_channels:\n  conda-forge: {MIRROR}",
        f"channels: [defaults, {MIRROR}/conda-forge]",
        f"mirrored_channels:\n  conda-forge: [{MIRROR}/conda-forge]",
    ],
)
def test_the_machines_mirror_is_used(condarc, text):
    assert conda_forge.channel() == "conda-forge"
    condarc.write_text(text)
    assert conda_forge.channel() == f"{MIRROR}/conda-forge"


def test_a_mirror_without_python(condarc, tmp_path):
    condarc.write_text(f"channel_alias: {tmp_path.as_uri()}")
    with pytest.raises(hal.BackendUnavailableError, match=r"conda-forge.*hal install"):
        installer.install(tmp_path, silent)


def test_a_wheel_with_other_content_is_rejected(tmp_path, monkeypatch):
    links = tmp_path / "links"
    links.mkdir()
    for name, version in [("mindspore_lite", "2.0.0"), ("numpy", "1.21.6")]:
        with zipfile.ZipFile(links / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", f"Name: {name}")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(links))
    python = locate(registry.plugin("mindspore-lite")).interpreter
    with pytest.raises(hal.BackendUnavailableError, match="Expected sha256"):
        installer._download_wheels(python, tmp_path, silent)


@pytest.mark.full
def test_the_wheels_for_aarch64(tmp_path, monkeypatch):
    python = locate(registry.plugin("mindspore-lite")).interpreter
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    installer._check_machine()
    wheels = installer._download_wheels(python, tmp_path, silent)
    installer._unpack(wheels, tmp_path / "site", silent)
    headers = {path.name: path.read_bytes()[:20] for path in tmp_path.glob("site/**/*.so")}
    assert "_c_lite_wrapper.cpython-37m-aarch64-linux-gnu.so" in headers
    assert {header[18] for header in headers.values()} == {183}  # ELF's number for AArch64.


def test_another_platform(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(hal.BackendUnavailableError, match=r"x86-64.*HAL_MINDSPORE_LITE_PYTHON"):
        installer.install(tmp_path, silent)


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    monkeypatch.delitem(sys.modules, conda_forge.__name__)
    monkeypatch.delattr(hal_mindspore_lite, "conda_forge")
    with pytest.raises(hal.BackendUnavailableError, match=r"inference-hal\[mindspore-lite\]"):
        installer.install(tmp_path, silent)
