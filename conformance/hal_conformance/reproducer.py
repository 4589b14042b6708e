"""Finding a `hal compare` command that shows a recorded failure, by trying it."""

import json
from pathlib import Path
from typing import Any

from click.testing import CliRunner

from hal.cli import main
from hal.config.command_line import command_line
from hal.session.difference import difference
from hal.storage import npz
from hal_conformance.causes import signature
from hal_conformance.recorder import ACTUAL, EXPECTED, INPUTS, STATE, Answer


def _compare(arguments: list[str]) -> dict[str, Any]:
    """What the command prints as JSON or, if it ends with an error, that under `error`."""
    done = CliRunner().invoke(main, ["compare", *arguments, "--no-search", "--json"])
    try:
        return dict(json.loads(done.stdout))
    except ValueError:
        return {"error": done.stderr.partition("Error: ")[2] or repr(done.exception)}


def _shows(found: dict[str, Any], answer: Answer, reason: str) -> bool:
    """Whether it fails as the case did, and not because the reference can't run the model."""
    if "error" in found:
        return answer == "none" and signature(found["error"]) in signature(reason)
    failure = found["failure"] or ""
    if failure.startswith(f"{found['actual']} fails"):
        return answer == "none"
    if failure:
        return answer == "unchecked" and "raised no error" in reason
    return not found["matches"] and (answer != "none" or "MismatchError" in reason)


def find_command(folder: Path, backend: str, reason: str, limits: list[str]) -> str:
    """The reference comes first, as only a comparison with it can name the node at fault."""
    if not (folder / STATE).exists():
        return ""
    state = json.loads((folder / STATE).read_text())
    if (answer := state["answer"]) == "right":
        return ""
    files = [str(folder / name) for name in (state["model"], INPUTS) if (folder / name).exists()]
    arguments = [*files, "-b", backend, *state["flags"], *limits]
    if _shows(_compare(arguments), answer, reason):
        return command_line(*arguments)
    if not (folder / EXPECTED).exists():
        return ""
    arguments += ["--expected", str(folder / EXPECTED)]
    if _shows(_compare(arguments), answer, reason):
        return command_line(*arguments)
    if answer != "wrong":
        return ""
    # The suite allows less than verification does. Half of the error seen still lets rounding pass.
    actual, expected = (npz.read_arrays(folder / name) for name in (ACTUAL, EXPECTED))
    arguments += ["--tolerance", f"{difference(actual, expected).needs / 2:.1g}"]
    return command_line(*arguments) if _shows(_compare(arguments), answer, reason) else ""
