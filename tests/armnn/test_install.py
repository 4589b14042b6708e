import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import hal
from hal.progress import silent
from hal.runtime.catalogue import install
from hal_armnn import apt, installer

NOBODY = 65534
# Everything is imported first, since this Python may be one that only root can read.
INSTALL = f"""
import os, pathlib, sys
from hal_armnn import installer
folder, architecture, steps = pathlib.Path(sys.argv[1]), installer.native_architecture(), set()
if os.getuid() == 0:
    os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
installer.install(folder, architecture, lambda step, done=0, total=None: steps.add((step, done)))
print(sorted({{step for step, done in steps if done}}))
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives apt another machine's sources, with no package lists."""

    def configure(sources, settings=""):
        (tmp_path / "sources.list").write_text(sources)
        (tmp_path / "empty").mkdir()
        (tmp_path / "apt.conf").write_text(
            f'Dir::Etc::sourcelist "{tmp_path}/sources.list";\n'
            f'Dir::Etc::sourceparts "{tmp_path}/empty";\n'
            f'Dir::State::lists "{tmp_path}/empty";\n'
            f"{settings}\n"
            'Acquire::AllowInsecureRepositories "true";\n'
            'APT::Get::AllowUnauthenticated "true";\n'
        )
        monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))

    return configure


@pytest.fixture
def open_folder():
    """One that any user can reach and write to, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


def test_an_unprivileged_install_writes_only_in_its_folder_and_runs_no_hook(open_folder):
    folder, elsewhere = open_folder / "Arm NN's 运行时", open_folder / "elsewhere"
    for path in (folder, elsewhere):
        path.mkdir()
        path.chmod(0o777)
    hooks = open_folder / "hooks.conf"
    hooks.write_text(f'APT::Update::Pre-Invoke {{ "touch {elsewhere}/hook"; }};\n')
    environment = os.environ | {"APT_CONFIG": str(hooks)}
    environment |= dict.fromkeys(("HOME", "TMPDIR"), str(elsewhere))
    printed = subprocess.check_output(
        [sys.executable, "-c", INSTALL, folder], env=environment, cwd=elsewhere, text=True
    )
    assert "Downloading" in printed
    assert "Unpacking" in printed
    assert (folder / "root").stat().st_uid != 0
    assert [path.name for path in folder.iterdir()] == ["root"]
    assert not list(elsewhere.iterdir())
    python = installer.interpreter(folder, installer.native_architecture())
    version = subprocess.check_output(
        [*python.command, "-c", "import pyarmnn; print(pyarmnn.GetMajorVersion())"],
        env=python.full_environment(),
    )
    assert version.split()[-1] == b"33"


def test_the_mirror_is_the_machines_own(machine):
    machine(
        "deb http://vendor.invalid/apt stable main\n"
        "deb http://mirror.invalid/debian-security bookworm-security main\n"
        "deb http://mirror.invalid/pub bookworm main contrib\n"
    )
    assert apt.mirrors() == ["http://mirror.invalid/pub/"]


def test_a_machine_that_names_no_debian_mirror_gets_debians_own(machine, monkeypatch):
    machine("deb http://mirror.invalid/ubuntu noble main\n")
    assert apt.mirrors() == [apt.DEFAULT_MIRROR]
    monkeypatch.setenv("HAL_DEBIAN_MIRROR", "http://mirror.invalid/debian")
    assert apt.mirrors() == ["http://mirror.invalid/debian"]


@pytest.fixture
def ubuntu(machine, monkeypatch):
    """It has neither Debian's key nor a Debian mirror. This machine's mirror stands in."""
    monkeypatch.setattr(apt, "DEFAULT_MIRROR", apt.mirrors()[0])
    monkeypatch.setattr(apt, "KEYRING", Path("/nonexistent", apt.KEYRING.name))
    machine("deb http://mirror.invalid/ubuntu jammy main\n")


def test_without_debians_key_it_comes_from_the_mirror(ubuntu, tmp_path):
    with apt.downloaded(["sensible-utils"], "arm64", tmp_path / "a, b", silent) as archives:
        assert [archive.name.partition("_")[0] for archive in archives] == ["sensible-utils"]


def test_a_key_from_the_mirror_must_have_the_known_fingerprint(ubuntu, tmp_path, monkeypatch):
    monkeypatch.setattr(apt, "FINGERPRINT", "0" * 40)
    with (
        pytest.raises(hal.BackendUnavailableError, match="is not signed"),
        apt.downloaded(["sensible-utils"], "arm64", tmp_path / "copy", silent),
    ):
        pass


def test_requests_go_through_the_machines_proxy(machine, tmp_path):
    asked = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        machine(
            "deb http://mirror.invalid/debian bookworm main\n",
            f'Acquire::http::Proxy "http://127.0.0.1:{proxy.server_port}";',
        )
        with pytest.raises(hal.BackendUnavailableError, match="mirror and proxy"):
            installer.install(tmp_path / "copy", installer.native_architecture(), silent)
        proxy.shutdown()
    assert asked[0] == f"http://mirror.invalid/debian/dists/{apt.SUITE}/InRelease"


def test_an_unsigned_mirror_is_refused_even_if_the_machine_allows_one(machine, tmp_path):
    release = tmp_path / "mirror" / "dists" / apt.SUITE / "Release"
    release.parent.mkdir(parents=True)
    release.write_text(f"Codename: {apt.SUITE}\nComponents: main\n")
    machine(f"deb [trusted=yes] file:{tmp_path}/mirror bookworm main\n")
    folder = tmp_path / "copy"
    folder.mkdir()
    with pytest.raises(hal.BackendUnavailableError, match="is not signed"):
        installer.install(folder, installer.native_architecture(), silent)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (sys, "platform", "darwin", "only on Linux"),
        (platform, "machine", lambda: "riscv64", "riscv64"),
        (shutil, "which", lambda name: None, "no apt"),
    ],
)
def test_a_machine_that_cannot_have_it_is_told_what_to_do(
    monkeypatch, tmp_path, owner, name, value, cause
):
    monkeypatch.setenv("HAL_HOME", str(tmp_path))
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(hal.BackendUnavailableError, match=f"{cause}.*HAL_ARMNN_PYTHON"):
        install("armnn")


def test_a_folder_that_the_loader_cannot_search_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("HAL_HOME", str(tmp_path / "a:b"))
    with pytest.raises(hal.BackendUnavailableError, match="set HAL_HOME to another folder"):
        install("armnn")
