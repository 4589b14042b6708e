"""Writes docs/plugin-api.md from the signatures and docstrings of all that a plugin may import."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import hal.hookspecs
import hal.plugin

PAGE = Path(__file__).parent.parent / "docs" / "plugin-api.md"
INTRODUCTION = """# Plugin API

Every hook, and all that a plugin may import. [Writing a plugin](plugins.md) is the manual. This
page is generated from the docstrings, by `python tests/api_page.py`. `ir` is the `onnx_ir` package.
"""
DOCUMENTED_ELSEWHERE = {"Context": "context.md"}
MADE_BY_HAL = {"Builder", "Preparation", "Options", "WithNativeKeys"}
# No plugin imports these, but exports give them.
RESULTS = {
    "hal.plugin": {"Description": "hal.model.description"},
    "hal.plugin.graph": {
        "RangeCheck": "hal.graph.analysis.hazards",
        "ValueRange": "hal.graph.analysis.ranges",
    },
}
# Members that only hal itself uses. They may change in any release.
INTERNAL = {
    "Backend": "options_in",
    "BackendOptions": "lossy_fields lossy_among",
    "Builder": "add allowance discard make memo origin",
    "Derivation": "lower",
    "Description": "declared digest_without_metadata from_json to_json tuning",
    "ErrorPatterns": "classified cleaned",
    "Guard": "check",
    "Interpreter": "current",
    "Model": "check_unchanged digests metadata snapshot with_side_file",
    "Options": "from_json help_for model_config to_json",
    "Preparation": "run",
    "Request": "places report report_unmentioned",
    "RunRequest": "report report_unmentioned",
    "Splicer": "add ops",
    "TFLiteGraph": "column onnx_names unfuse",  # As in Skeleton.
    "TensorSpec": "from_json to_json",
    "ValueRange": "cut_to",
}


def public_modules():
    found = pkgutil.iter_modules(hal.plugin.__path__, "hal.plugin.")
    modules = [hal.plugin, *(importlib.import_module(module.name) for module in found)]
    return [module for module in modules if hasattr(module, "__all__")]


@functools.cache
def _statements(module):
    return ast.parse(inspect.getsource(importlib.import_module(module))).body


def _definitions(statements):
    """Each name that the statements define, with its statement and its docstring."""
    for statement, following in zip(statements, [*statements[1:], None], strict=True):
        if isinstance(statement, ast.If):
            yield from _definitions(statement.orelse or statement.body)
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name, statement, ast.get_docstring(statement) or ""
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            text = ""
            match following:
                case ast.Expr(ast.Constant(str(found))):
                    text = inspect.cleandoc(found)
            target = getattr(statement, "target", None) or statement.targets[0]
            yield re.sub(r"^self\.|[()]", "", ast.unparse(target)), statement, text


def _look_up(module, name):
    """The module that defines a name, its statement there and its docstring, through imports."""
    for found, statement, text in _definitions(_statements(module)):
        if found == name:
            return module, statement, text
    for statement in _statements(module):
        for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name and statement.module.startswith("hal."):
                return _look_up(statement.module, alias.name)
    return None


def _all_members(module, definition):
    for name, statement, text in _definitions(definition.body):
        yield name, statement, text
        for inner in _definitions(statement.body) if name == "__init__" else ():
            if ast.unparse(inner[1]).startswith("self."):
                yield inner
    for base in map(ast.unparse, definition.bases):
        if base.startswith("_") and (found := _look_up(module, base)):
            yield from _all_members(*found[:2])


def _members(module, definition):
    """The public ones of a class and of its private bases."""
    hidden = INTERNAL.get(definition.name, "").split()
    special = {"__call__"} if definition.name in MADE_BY_HAL else {"__call__", "__init__"}
    return [
        (definition.name if name == "__init__" else name, statement, text)
        for name, statement, text in _all_members(module, definition)
        if name in special or not (name.startswith("_") or name in hidden)
    ]


def _exports(module):
    homes = dict.fromkeys(module.__all__, module.__name__) | RESULTS.get(module.__name__, {})
    return {name: _look_up(home, name) for name, home in homes.items()}


def _signature(name, statement):
    if isinstance(statement, ast.FunctionDef):
        returns = ast.unparse(statement.returns)
        if any("property" in ast.unparse(each) for each in statement.decorator_list):
            return f"{name}: {returns}"
        arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(statement.args))
        arguments = re.sub(r"=_\w+", "=...", arguments).replace("=", " = ")
        return f"{name}({arguments})" + ("" if returns == "None" else f" -> {returns}")
    if isinstance(statement, ast.AnnAssign):
        plain = statement.value and not isinstance(statement.target, ast.Attribute)
        default = f" = {ast.unparse(statement.value)}" if plain else ""
        default = re.sub(r"field\(default_factory=(\w+).*", r"\1()", default)
        default = re.sub(r" = (field\(repr=False\)|_\w+)$", "", default)
        return f"{name}: {ast.unparse(statement.annotation)}{default}"
    plain = isinstance(statement.targets[0], ast.Name) and len(ast.unparse(statement.value)) < 90
    return f"{name} = {ast.unparse(statement.value)}" if plain else name


def _item(name, statement, text):
    return f"- `{_signature(name, statement)}`" + (text and f":\n{textwrap.indent(text, '  ')}")


def _class(name, module, definition, text, known):
    bases = [base for base in map(ast.unparse, definition.bases) if base in known]
    yield f"### `{name}{''.join(f'({base})' for base in bases)}`\n"
    yield f"{text}\n"
    if name in DOCUMENTED_ELSEWHERE:
        yield f"It has [its own page]({DOCUMENTED_ELSEWHERE[name]}).\n"
        return
    items = [_item(*member) for member in _members(module, definition)]
    yield from ["\n".join(items) + "\n"] if items else ()


def undocumented():
    """The exports, and the methods of exported classes, that have no docstring."""
    for module in public_modules():
        for name, (home, statement, text) in _exports(module).items():
            if not text:
                yield name
            if isinstance(statement, ast.ClassDef) and name not in DOCUMENTED_ELSEWHERE:
                for member, inner, doc in _members(home, statement):
                    if isinstance(inner, ast.FunctionDef) and not doc and member != name:
                        yield f"{name}.{member}"


def page():
    hooks = [x for x in _definitions(_statements("hal.hookspecs")) if x[0].startswith("hal_")]
    parts = [INTRODUCTION, "## Hooks\n", inspect.getdoc(hal.hookspecs) + "\n"]
    parts.append("\n".join(_item(*hook) for hook in hooks) + "\n")
    for module in public_modules():
        parts += [f"## `{module.__name__}`\n", inspect.getdoc(module) + "\n"]
        found = _exports(module)
        classes = {name: x for name, x in found.items() if isinstance(x[1], ast.ClassDef)}
        if others := [_item(name, *x[1:]) for name, x in found.items() if name not in classes]:
            parts.append("\n".join(others) + "\n")
        for name, definition in classes.items():
            parts += _class(name, *definition, classes)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
