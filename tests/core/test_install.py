import os
import subprocess
import sys

import pytest


@pytest.fixture
def command(fake, tmp_path, monkeypatch):
    """`hal`, on a machine where the fake backend's runtime has yet to be installed."""
    monkeypatch.setenv("HAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FAKE_RUNTIME", "not_importable")

    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-m", "hal", *arguments],
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    return run


def copies(tmp_path):
    return sorted((tmp_path / "home" / "runtimes" / "fake").glob("copy-*"))


def test_a_missing_runtime_names_the_command_that_then_fixes_it(command, doubler, tmp_path):
    assert "run `hal install fake`" in command("run", doubler, "-b", "fake").stderr
    installed = command("install", "fake")
    assert (installed.stdout, "Downloading" in installed.stderr) == ("fake 1.0 is ready.\n", True)
    assert command("run", doubler, "-b", "fake").returncode == 0

    first = copies(tmp_path)
    assert "Downloading" not in command("install", "fake").stderr
    assert copies(tmp_path) == first
    command("install", "fake", "--force")
    assert len(copies(tmp_path)) == 1
    assert copies(tmp_path) != first


def test_a_copy_that_does_not_work_never_replaces_one_that_does(command, tmp_path):
    command("install", "fake")
    working = copies(tmp_path)
    failed = command("install", "fake", "--force", FAKE_PYTHON="/bin/false")
    assert (failed.returncode, "doesn't work" in failed.stderr) == (1, True)
    assert copies(tmp_path) == working


def test_a_killed_install_counts_for_nothing_and_can_be_repeated(command, doubler, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-m", "hal", "install", "fake"],
        env=os.environ | {"FAKE_INSTALL_SECONDS": "600"},
        stderr=subprocess.PIPE,
    ) as install:
        assert any(b"Downloading" in line for line in install.stderr)
        install.kill()
    assert "isn't installed" in command("run", doubler, "-b", "fake").stderr
    assert command("install", "fake").returncode == 0
    assert len(copies(tmp_path)) == 1
