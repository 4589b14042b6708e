"""The scoreboard: one HTML file that needs no other.

It is built as a tree of elements, so that no name or reason can ever be read as markup.
"""

from collections.abc import Iterable, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from hal.errors import printable
from hal_conformance.results import OUTCOMES, Result, Run, Support, by_operator

_REFUSAL_SHOWN = 300


def _tag(name: str, *content: Element | str, style: str = "", css: str = "") -> Element:
    element = Element(name, {k: v for k, v in {"class": css, "style": style}.items() if v})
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
        (label, [_tag("td", f"{n:,}", css=outcome if n else "zero") for outcome, n in row.items()])
        for label, row in run.breakdown().items()
    )
    failed = len(run.failures)
    verdict = _tag("span", f"{failed} failed" if failed else "no failures")
    verdict.set("class", "badge wrong" if failed else "badge pass")
    facts = [run.version, f"onnx {run.onnx}", run.caveats]
    return _tag(
        "article",
        _tag("h3", run.backend, verdict),
        _tag("p", " · ".join(filter(None, facts))),
        _table(["", *OUTCOMES], rows),
        _tag("p", f"{run.pass_in_either_form:,} node cases pass in at least one form."),
    )


def _reason(result: Result) -> Element:
    reason = result.reason
    if not result.failed and len(reason) > _REFUSAL_SHOWN:
        reason = f"{reason[:_REFUSAL_SHOWN]}…"
    return _tag("pre", reason)


def _item(result: Result, prefix: str = "") -> Element:
    outcome = _tag("b", result.outcome, css=result.outcome)
    return _tag("li", outcome, f" {prefix}{result.id}", _reason(result))


def _failures(runs: Sequence[Run]) -> list[Element]:
    items = [_item(result, f"{run.backend}: ") for run in runs for result in run.failures]
    listing = _tag("details", _tag("summary", f"Failures ({len(items)})"), _tag("ul", *items))
    return [_tag("section", listing, css="failures")] if items else []


def _operator_cell(support: Support) -> Element:
    if not support.total:
        return _tag("td", "not run", css="zero")
    shares = {"pass": support.passing, "permitted": support.permitted, "wrong": support.failing}
    segments = (
        _tag("i", css=outcome, style=f"width:{100 * number / support.total:.1f}%")
        for outcome, number in shares.items()
        if number
    )
    label = f"{support.passing}/{support.total}{' †' * support.needs_constants}"
    failing = [_tag("b", f" {support.failing} failing", css="wrong")] if support.failing else []
    summary: list[Element | str] = [_tag("span", *segments, css="bar"), label, *failing]
    others = [_item(result) for result in support.results if result.outcome != "pass"]
    if not others:
        return _tag("td", _tag("div", *summary, css="plain"))
    return _tag("td", _tag("details", _tag("summary", *summary), _tag("ul", *others)))


def _case_cell(result: Result | None) -> Element:
    if result is None:
        return _tag("td", "not run", css="zero")
    if not result.reason:
        return _tag("td", _tag("div", result.outcome, css=f"plain {result.outcome}"))
    summary = _tag("summary", result.outcome, css=result.outcome)
    return _tag("td", _tag("details", summary, _reason(result)))


def _section(title: str, note: str, table: Element) -> list[Element]:
    if not len(table[1]):
        return []
    return [_tag("section", _tag("h2", title), _tag("p", note), table, css="matrix")]


def _cases(runs: Sequence[Run], group: str) -> Element:
    columns = [{r.id: r for r in run.results if r.group == group} for run in runs]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = (
        (name.removeprefix(f"{group}."), [_case_cell(column.get(name)) for column in columns])
        for name in names
    )
    return _table(["Case", *(run.backend for run in runs)], rows)


def render(runs: Sequence[Run]) -> str:
    rows = ((name, map(_operator_cell, row)) for name, row in by_operator(runs).items())
    operators = _table(["Operator", *(run.backend for run in runs)], rows)
    legend = (
        "Node cases that pass in at least one form. † marks an operator that needs constant inputs "
        "for some. Grey is refused, and amber a difference that ONNX permits. Open a cell for why."
    )
    search = Element("input", type="search", placeholder="Filter operators and cases")
    search.set("aria-label", "Filter")
    main = _tag(
        "main",
        _tag("h1", "hal conformance"),
        _tag("section", *map(_card, runs), css="cards"),
        *_failures(runs),
        search,
        *_section("Operators", legend, operators),
        *_section("Contract", "What a caller may count on.", _cases(runs, "contract")),
        *_section("Options", "Refused means reported as unsupported.", _cases(runs, "options")),
        *_section("Graphs", "Whole networks, against NumPy.", _cases(runs, "graphs")),
    )
    page = resources.files(__package__).joinpath("scoreboard.html").read_text(encoding="utf-8")
    return page.replace("<main></main>", tostring(main, encoding="unicode", method="html"))
