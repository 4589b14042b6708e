"""The scoreboard: one HTML file that needs no other.

It is built as a tree of elements, so that no name or reason can ever be read as markup.
"""

from collections.abc import Iterable, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from hal.errors import printable
from hal_conformance.results import (
    OUTCOMES,
    WITHOUT_THE_RUNTIME,
    Result,
    Run,
    Support,
    by_cause,
    by_operator,
)

_REFUSAL_SHOWN = 300
_COLOURS = {
    "pass": ("pass", "The right answer."),
    "permitted": ("permitted", "Another answer that ONNX allows, and that the plugin lists."),
    "wrong": ("wrong, crash, hang", "A failure."),
    "refused": ("refused", "The backend declines it cleanly. That is no failure, and no pass."),
}
_CELLS = (
    "A cell counts the cases that pass, as shipped or with constant inputs, and fail in neither "
    "form. Its bar shows all of the cases. A † means that some pass only with constant inputs. "
    f"Open a cell for the reasons. {WITHOUT_THE_RUNTIME}"
)


def _tag(name: str, *content: Element | str, css: str = "", **attributes: str) -> Element:
    element = Element(name, attributes | ({"class": css} if css else {}))
    for item in content:
        if isinstance(item, Element):
            element.append(item)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(item)
        else:
            element.text = (element.text or "") + printable(item)
    return element


def _table(heads: Iterable[str], rows: Iterable[tuple[str, Iterable[Element]]]) -> Element:
    head = _tag("thead", _tag("tr", *(_tag("th", text) for text in heads)))
    body = _tag("tbody", *(_tag("tr", _tag("th", label), *cells) for label, cells in rows))
    return _tag("table", head, body)


def _card(run: Run) -> Element:
    rows = (
        (
            label,
            [
                _tag("td", f"{n:,}" if n else "·", css=outcome if n else "")
                for outcome, n in row.items()
            ],
        )
        for label, row in run.breakdown().items()
    )
    verdict = _tag("span", run.verdict, css="badge wrong" if run.failures else "badge pass")
    facts = [run.version, f"onnx {run.onnx}", run.flags, run.caveats]
    passing = f"{run.pass_in_either_form:,} node cases pass in at least one form."
    return _tag(
        "article",
        _tag("h3", run.backend, verdict),
        _tag("p", " · ".join(filter(None, facts))),
        _table(["", *OUTCOMES], rows),
        *[_tag("p", passing)] * run.has_node_cases,
    )


def _reason(result: Result) -> Element:
    reason = result.reason
    if not result.failed and len(reason) > _REFUSAL_SHOWN:
        reason = f"{reason[:_REFUSAL_SHOWN]}…"
    return _tag("pre", reason)


def _causes(results: Iterable[Result]) -> Element:
    """For each cause, the reason of one case and the names of all."""
    items = []
    for alike in by_cause(results).values():
        first, names = alike[0], ", ".join(result.id for result in alike)
        item = _tag(
            "li", _tag("b", first.outcome, css=first.outcome), f" {first.id}", _reason(first)
        )
        if first.command:
            item.append(_tag("pre", f"$ {first.command}"))
        if len(alike) > 1:
            summary = _tag("summary", f"{len(alike)} results have this cause")
            item.append(_tag("details", summary, _tag("pre", names)))
        items.append(item)
    return _tag("ul", *items)


def _failures(run: Run) -> Element:
    title = _tag("summary", f"{run.backend}: {run.verdict}")
    return _tag("details", title, _causes(run.failures), css="failures", open="")


def _legend() -> Element:
    entries = (
        _tag("li", _tag("i", css=css), _tag("b", name, css=css), f" {meaning}")
        for css, (name, meaning) in _COLOURS.items()
    )
    return _tag("ul", *entries, css="legend")


def _operator_cell(support: Support) -> Element:
    if not support.total:
        return _tag("td", "not run", css="absent")
    numbers = support.passing, support.permitted, support.failing, support.refused
    segments = (
        _tag("i", css=css, style=f"flex:{number}")
        for css, number in zip(_COLOURS, numbers, strict=True)
        if number
    )
    label = f"{support.passing}/{support.total}{' †' * support.needs_constants}"
    notes = {"permitted": (support.permitted, "permitted"), "wrong": (support.failing, "failing")}
    marks = [_tag("b", f" {n} {word}", css=css) for css, (n, word) in notes.items() if n]
    summary: list[Element | str] = [_tag("span", *segments, css="bar"), label, *marks]
    others = [result for result in support.results if result.outcome != "pass"]
    if not others:
        return _tag("td", _tag("div", *summary, css="plain"))
    return _tag("td", _tag("details", _tag("summary", *summary), _causes(others)))


def _case_cell(result: Result | None) -> Element:
    if result is None:
        return _tag("td", "not run", css="absent")
    if not result.reason:
        return _tag("td", _tag("div", result.outcome, css=f"plain {result.outcome}"))
    summary = _tag("summary", result.outcome, css=result.outcome)
    return _tag("td", _tag("details", summary, _reason(result)))


def _section(title: str, note: str, table: Element, *legend: Element) -> list[Element]:
    if not len(table[1]):
        return []
    return [_tag("section", _tag("h2", title), _tag("p", note), *legend, table, css="matrix")]


def _cases(runs: Sequence[Run], group: str) -> Element:
    columns = [{r.id: r for r in run.results if r.group == group} for run in runs]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = (
        (name.removeprefix(f"{group}."), [_case_cell(column.get(name)) for column in columns])
        for name in names
    )
    return _table(["Case", *(run.backend for run in runs)], rows)


def _operators(runs: Sequence[Run], float32: bool) -> Element:
    runs = [run for run in runs if run.has_node_cases]
    rows = ((name, map(_operator_cell, row)) for name, row in by_operator(runs, float32).items())
    return _table(["Operator", *(run.backend for run in runs)], rows)


def render(runs: Sequence[Run]) -> str:
    search = Element("input", type="search", placeholder="Filter operators and cases")
    search.set("aria-label", "Filter")
    main = _tag(
        "main",
        _tag("h1", "hal conformance"),
        _legend(),
        _tag("section", *map(_card, runs), css="cards"),
        *(_failures(run) for run in runs if run.failures),
        search,
        *_section(
            "Operators in float32",
            f"Cases with no other types but int32, int64 and bool. {_CELLS}",
            _operators(runs, True),
            _legend(),
        ),
        *_section("Operators in other types", _CELLS, _operators(runs, False), _legend()),
        *_section("Contract", "What a caller may count on.", _cases(runs, "contract")),
        *_section("Options", "Each shows its effect, or is refused.", _cases(runs, "options")),
        *_section("Graphs", "Whole networks, against NumPy.", _cases(runs, "graphs")),
    )
    page = resources.files(__package__).joinpath("scoreboard.html").read_text(encoding="utf-8")
    return page.replace("<main></main>", tostring(main, encoding="unicode", method="html"))
