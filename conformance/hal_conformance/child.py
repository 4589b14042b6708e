"""What a worker of the suite does. It is loaded there as a driver is."""

import contextlib
import faulthandler
import functools
import os
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hal
from hal.config import registry
from hal.runtime.remote import reuse_workers
from hal_conformance import recorder
from hal_conformance.case import Case, Permitted, Target, Wrong, is_refusal
from hal_conformance.known_differences import with_ineligible_entries
from hal_conformance.results import Group

_until_exit = contextlib.ExitStack()


def judge(case: Case, target: Target) -> tuple[str, str]:
    try:
        case.check(target)
    except Permitted as excuse:
        return "permitted", str(excuse)
    except Wrong as complaint:
        return "wrong", str(complaint)
    except hal.MismatchError as error:
        return "wrong", f"MismatchError: {error}"
    except hal.RunTimeoutError as error:
        return "hang", str(error)
    except hal.Error as error:
        if not is_refusal(error):
            return "crash", f"{type(error).__name__}: {error}"
        if case.refusable:
            return "refused", str(error)
        return "wrong", f"it refuses what it must support: {error}"
    except Exception as error:
        return "crash", "".join(traceback.format_exception(error, limit=-3))
    return "pass", ""


def start(scratch: str, alone: bool) -> None:
    """Whatever it leaves goes in `scratch`, as it may be killed. None of it need reach a disk."""
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    os.fsync = lambda _: None  # type: ignore[assignment]
    if not alone:
        _until_exit.enter_context(reuse_workers())


@functools.cache
def _cases_by_id(backend: str, group: Group) -> dict[str, Case]:
    cases = with_ineligible_entries(registry.plugin(backend).backend, group)
    return {case.id: case for case in cases}


def find(backend: str, group: Group) -> None:
    """Apart from `run`, so that generating the cases doesn't count against a case's time."""
    _cases_by_id(backend, group)


def run(
    backend: str, verify: bool, base: Mapping[str, Any], group: Group, case: str, dump: str = ""
) -> tuple[str, str]:
    with (
        recorder.recording(Path(dump), backend) if dump else contextlib.nullcontext(),
        warnings.catch_warnings(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        for category in (hal.OptionWarning, hal.BackendWarning):
            warnings.simplefilter("ignore", category)
        found = _cases_by_id(backend, group)[case]
        target = Target(registry.plugin(backend).backend, found.name, verify, Path(folder), base)
        return judge(found, target)


def find_command(dump: str, backend: str, reason: str, limits: list[str]) -> str:
    from hal_conformance import reproducer

    return reproducer.find_command(Path(dump), backend, reason, limits)


def run_watched(stack: str, timeout: float, **arguments: Any) -> tuple[str, str]:
    """If the case crashes or hangs, the file `stack` says where, and this process ends."""
    with open(stack, "w") as file:
        faulthandler.enable(file)
        faulthandler.dump_traceback_later(timeout, exit=True, file=file)
        try:
            return run(**arguments)
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.enable()
