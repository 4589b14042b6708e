"""JUnit XML, for CI servers. A refusal or a permitted difference is skipped, never passed."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from hal.errors import printable
from hal_conformance.results import Run

_ELEMENTS = {
    "refused": "skipped",
    "permitted": "skipped",
    "wrong": "failure",
    "crash": "error",
    "hang": "error",
}


def render(runs: Sequence[Run]) -> str:
    root = ElementTree.Element("testsuites")
    for run in runs:
        backend = printable(run.backend)  # XML can't hold control codes, even escaped.
        kinds = Counter(_ELEMENTS.get(result.outcome) for result in run.results)
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=backend,
            tests=str(len(run.results)),
            failures=str(kinds["failure"]),
            errors=str(kinds["error"]),
            skipped=str(kinds["skipped"]),
            time=str(run.seconds),
        )
        for result in run.results:
            case = ElementTree.SubElement(
                suite,
                "testcase",
                classname=f"{backend}.{result.group}",
                name=printable(result.id),
                time=str(result.seconds),
            )
            if element := _ELEMENTS.get(result.outcome):
                reason = printable(result.reason)
                message = f"{result.outcome}: {reason}".partition("\n")[0]
                detail = ElementTree.SubElement(case, element, type=result.outcome, message=message)
                detail.text = reason
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"
