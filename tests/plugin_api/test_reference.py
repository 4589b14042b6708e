"""docs/plugin-api.md has all that a plugin may import, as it is today."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import api_page

ROOT = Path(__file__).parents[2]
MODULES = api_page.public_modules()


def test_the_page_is_up_to_date():
    assert api_page.PAGE.read_text() == api_page.page(), "run `python tests/api_page.py`"


def test_every_export_and_method_has_a_docstring():
    assert list(api_page.undocumented()) == []


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_export_is_there_with_its_parameters(module):
    """The page is made from the source. This goes by the objects themselves."""
    section = api_page.PAGE.read_text().split(f"\n## `{module.__name__}`\n")[1].split("\n## ")[0]
    for name in module.__all__:
        entry = re.search(rf"^(- |### )`{name}\b.*", section, re.MULTILINE)
        assert entry, name
        if inspect.isfunction(export := getattr(module, name)):
            parameters = re.findall(r"[( *](\w+): ", entry[0])
            assert parameters == list(inspect.signature(export).parameters), name


def test_plugins_import_only_what_is_documented():
    documented = {(module.__name__, name) for module in MODULES for name in module.__all__}
    documented |= {tuple(module.__name__.rsplit(".", 1)) for module in MODULES}
    imported = {
        (statement.module, alias.name)
        for path in (*ROOT.glob("plugins/**/*.py"), *ROOT.glob("examples/*/hal_*/**/*.py"))
        for statement in ast.walk(ast.parse(path.read_text()))
        if isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith("hal.")
        for alias in statement.names
    }
    assert imported
    assert imported <= documented
