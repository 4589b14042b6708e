"""The examples in the docs run, and the tables that come from the code are up to date."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import hal
import options_page
from hal.config import registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python|console")], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path):
    shutil.copy(ROOT / "examples" / "digits.onnx", tmp_path / "model.onnx")
    shutil.copy(ROOT / "examples" / "digits.npz", tmp_path / "inputs.npz")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    np.savez(tmp_path / "samples.npz", image=np.float32(load_digits().images[:100, None] / 16))
    for text in blocks(page, "toml"):
        if name := re.match(r"# (\w+\.toml)\n", text):
            (tmp_path / name[1]).write_text(text)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    here = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "check": True}
    subprocess.run([sys.executable, "-c", "\n".join(blocks(page, "python"))], **here)
    for command in re.findall(r"^\$ (hal .*)", "".join(blocks(page, "console")), re.MULTILINE):
        subprocess.run(command, shell=True, **here)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_table_of_options_is_the_contexts_own():
    rows = ["| Field | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in hal.Context.model_fields.items():
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        rows.append(f"| `{name}` | `{default!r}` | {hal.Context.help_for(name)} |")
    table = "\n".join(rows)
    assert table in (ROOT / "docs" / "context.md").read_text(), f"It should be:\n{table}"


@pytest.mark.parametrize("name", options_page.BACKENDS)
def test_the_page_of_options_by_backend_lacks_nothing(name):
    backend, page = registry.plugin(name).backend, options_page.PAGE.read_text()
    own = {**backend.options.model_fields, **backend.run_options.model_fields}
    expected = [
        *(f"| `{field}` |" for field in hal.Context.model_fields if "options" not in field),
        *(f"| `{option}`" for option in own),
        *(
            f"| {kind.help_for(x)} |"
            for kind in (backend.options, backend.run_options)
            for x in kind.model_fields
        ),
        *(f"| `{flag.spelling}" for flag in backend.flags),
        *backend.never_run.values(),
    ]
    assert [text for text in expected if text not in page] == [], "run `make lanes`"
