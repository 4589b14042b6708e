"""The operator support page of the docs."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from hal.errors import printable
from hal_conformance.results import WITHOUT_THE_RUNTIME, Run, Support, by_operator, count

_INTRODUCTION = """\
# Operator support

What each backend makes of the node cases of onnx {onnx}, from the
[conformance suite](conformance.md). This page is generated, by:

```sh
hal conformance {names} --markdown docs/operators.md
```

Each case runs as shipped, and again with all but its first input made constant, as weights are.
What a backend can't run, it refuses with an `UnsupportedError`.
"""
_LEGEND = f"""\
## By operator

A cell gives the cases that pass in at least one form, out of the operator's cases. A float32 case
has no other types but int32, int64 and bool. Many cases use rare attributes, so an operator with a
low count may still serve an ordinary model.

- †: some pass only with constant inputs.
- ~N: N more differ in a way that ONNX permits, such as a random draw.
- A dash: every case is refused.

{textwrap.fill(WITHOUT_THE_RUNTIME, 100)}
"""


def _text(value: object) -> str:
    plain = printable(str(value)).replace("\n", " ")
    return re.sub(r"[\\`*_\[\]<>|&]", lambda match: f"\\{match[0]}", plain)


def _table(corner: str, runs: Sequence[Run], rows: Iterable[tuple[str, Iterable[object]]]) -> str:
    lines = [
        [corner, *(_text(run.backend) for run in runs)],
        ["---", *["---:"] * len(runs)],
        *([_text(label), *map(_text, cells)] for label, cells in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(support: Support) -> str:
    if not (support.passing or support.permitted or support.failing):
        return "-" if support.total else "not run"
    marks = {
        " †": support.needs_constants,
        f" ~{support.permitted}": support.permitted,
        f", {support.failing} FAILING": support.failing,
    }
    return f"{support.passing}/{support.total}" + "".join(m for m, on in marks.items() if on)


def _totals(run: Run) -> dict[str, object]:
    shipped, constant = (
        count(result for result in run.results if result.form == form)
        for form in ("shipped", "constant")
    )
    return {
        "Version": run.version,
        "Run": run.caveats or "the whole suite",
        "Pass as shipped": f"{shipped['pass']} of {sum(shipped.values())}",
        "Pass with constant inputs": f"{constant['pass']} of {sum(constant.values())}",
        "Pass in at least one form": run.pass_in_either_form,
        "Wrong, crash or hang": sum(bool(result.form) for result in run.failures),
    }


def render(runs: Sequence[Run]) -> str:
    runs = [run for run in runs if run.has_node_cases] or runs
    totals = [_totals(run) for run in runs]
    summary = ((label, [column[label] for column in totals]) for label in totals[0])
    float32, others = (
        _table("Operator", runs, ((name, map(_cell, row)) for name, row in table.items()))
        for table in (by_operator(runs, float32=True), by_operator(runs, float32=False))
    )
    introduction = _INTRODUCTION.format(
        onnx=_text(", ".join(sorted({run.onnx for run in runs}))),
        names=" ".join(_text(run.backend) for run in runs),
    )
    tables = ("### In float32\n", float32, "### In other types\n", others)
    parts = (introduction, _table("", runs, summary), _LEGEND, *tables)
    return "\n".join(parts)
