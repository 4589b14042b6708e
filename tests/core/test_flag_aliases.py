import json

import numpy as np
import pytest
from click.testing import CliRunner

from hal.cli import main


@pytest.fixture
def run(fake, doubler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=np.float32([1]))

    def run(*flags):
        return CliRunner().invoke(main, ["run", *flags, str(doubler), "x.npz", "-o", "y.npz"])

    return run


@pytest.mark.parametrize(
    ("flags", "y"),
    [
        (["--fake-error"], 4),
        (["--fake-error=2"], 6),
        (["--run-option", "fake.output.offset=5"], 7),
        (["--context", "c.toml", "--run-option", "fake.output.offset=5"], 25),
    ],
)
def test_flags_reach_the_backend(run, tmp_path, flags, y):
    (tmp_path / "c.toml").write_text("[run-options.fake]\nscale = 10\noffset = 1\n")
    result = run("-b", "fake", "--no-verify", *flags)
    assert result.exit_code == 0, result.output
    assert np.load("y.npz")["y"] == [y]


@pytest.mark.parametrize(
    ("flags", "threads"),
    [
        (["--fakeThreads", "3"], 3),
        (["--fake-many"], 2),
        (["--fake-many", "--fakeThreads=3"], 3),
        (["--threads", "3", "--fakeThreads=3"], 3),
    ],
)
def test_a_value_wins_over_a_bare_flag(run, flags, threads):
    assert json.loads(run("--json", *flags).stdout)["report"]["threads"]["value"] == threads


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threads", "1", "--fakeThreads=3"], "disagree"),
        (["--fake-error=much"], "--fake-error"),
        (["--fakeThreads=0"], "threads"),
    ],
)
def test_bad_usage(run, flags, message):
    result = run(*flags)
    assert (result.exit_code, message in result.output) == (2, True)


@pytest.mark.parametrize("command", ["run", "tune", "bench", "compare", "profile", "exec"])
def test_help_lists_each_kind_of_flag_under_its_own_heading(fake, command):
    text = CliRunner().invoke(main, [command, "--help"]).output
    order = ["\nOptions:", "--help", "\nContext options:", "--threads", "Compute threads."]
    order += ["\nOptions of fake:", "--fake-error", "\nOptions of onnxruntime:", "--provider VALUE"]
    places = [text.rindex(part) if part == "--help" else text.index(part) for part in order]
    assert places == sorted(places)
