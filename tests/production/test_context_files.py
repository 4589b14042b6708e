"""Context files as people save and type them. tests/core/test_context.py has the plainer cases."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import pytest
from pydantic import Field

import hal
from hal.config import registry
from hal.config.options import Location
from hal.plugin import BackendOptions, Options


class Own(BackendOptions):
    log_file: Location | None = None
    libraries: tuple[Path, ...] = ()
    label: str = ""
    search: Literal["EXHAUSTIVE", "low_power"] = "low_power"
    entries: Mapping[str, str] = {}


class OwnRun(Options):
    shrink: str = Field("", alias="memory.enable_shrinkage")
    mode: str = Field("", alias="vendor-x.htp.mode")


@pytest.fixture
def read(fake, tmp_path, monkeypatch):
    """Reads a file by a relative path, from another folder than its own."""
    plugin = registry.plugin("fake")
    backend = dataclasses.replace(plugin.backend, options=Own, run_options=OwnRun)
    monkeypatch.setattr(plugin, "backend", backend)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "etc").mkdir()

    def read(text, name="c.toml"):
        (tmp_path / "etc" / name).write_text(text, encoding="utf-8")
        return hal.Context.from_file(f"etc/{name}")

    return read


def test_every_path_is_relative_to_the_file(read, tmp_path):
    context = read("""
        cache-dir = "a"
        dump_dir = "../b"
        tuned_file = "~/c.json"
        name = "no/path"
        [options.fake]
        log-file = "d 模型"
        libraries = ["e", "/f"]
        python = "env/bin/python"
        label = "no/path"
    """)
    assert context == hal.Context(
        cache_dir=tmp_path / "etc/a",
        dump_dir=tmp_path / "b",
        tuned_file=Path.home() / "c.json",
        name="no/path",
        options={
            "fake": {
                "log_file": tmp_path / "etc/d 模型",
                "libraries": [tmp_path / "etc/e", "/f"],
                "python": str(tmp_path / "etc/env/bin/python"),
                "label": "no/path",
            }
        },
    )
    assert read('options.fake.python = "python3"').options["fake"]["python"] == "python3"


@pytest.mark.parametrize(
    "lines",
    [
        'shrink = "a"\nmode = "b"',
        '"memory.enable_shrinkage" = "a"\n"vendor-x.htp.mode" = "b"',
        'memory.enable-shrinkage = "a"\nvendor-x.htp.mode = "b"',
        'memory = {enable_shrinkage = "a"}\n[run-options.fake.vendor-x.htp]\nmode = "b"',
    ],
    ids=["declared", "quoted", "bare", "tables"],
)
def test_native_keys_read_the_same_quoted_or_not(read, lines):
    assert read(f"[run-options.fake]\n{lines}").run_options == {
        "fake": {"shrink": "a", "mode": "b"}
    }


def test_raw_keys_keep_their_spelling(read):
    context = read('[options.fake.entries]\nep.Some-Key = "1"\n"a-b.c_d" = "2"')
    assert context.options["fake"]["entries"] == {"ep.Some-Key": "1", "a-b.c_d": "2"}


def test_the_real_backends_take_their_native_keys(read):
    context = read('run_options.onnxruntime.memory.enable_memory_arena_shrinkage = "cpu:0"')
    native = {"memory.enable_memory_arena_shrinkage": "cpu:0"}
    assert context == hal.Context(run_options={"onnxruntime": native})


def test_choices_read_the_same_in_any_case(read):
    fields = {"tuning-level": "RAPID", "allocator": " System", "name": "RAPID"}
    context = read(json.dumps(fields | {"options": {"fake": {"search": "exhaustive"}}}), "c.json")
    assert context == hal.Context(
        tuning_level="rapid",
        allocator="system",
        name="RAPID",
        options={"fake": {"search": "EXHAUSTIVE"}},
    )
    assert read('options.fake.search = "Low-Power"').options["fake"]["search"] == "low_power"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('bind-mod = "higher_cpu"', "did you mean 'bind_mode'"),
        ("THREADS = 2", "did you mean 'threads'"),
        ("[option.fake]\nlabel = 'a'", "unknown option 'option': did you mean 'options'"),
        ("[context]\nthreads = 2", "unknown option 'context'"),
        ("options.fake.log-fil = 'a'", "did you mean 'log_file'"),
        ("run_options.fake.memory.enable_shrinkag = 'a'", "did you mean 'memory.enable_shrinkage'"),
        ("[run_options.fake]\nshrink = 'a'\nmemory.enable_shrinkage = 'b'", "given twice"),
        ("[options.fake.entries]\na.b = '1'\n'a.b' = '2'", "given twice"),
        ("[options.fake]\nthreads = 2", "in the options for 'fake': unknown option 'threads'"),
        ("options.fake = 1", "options"),
        ("cache_dir = 1", "cache_dir"),
    ],
)
def test_a_mistake_gets_its_cause(read, text, message):
    with pytest.raises(hal.ContextError, match=message):
        read(text)
