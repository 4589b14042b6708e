"""The process that runs cases, so that a crash or a hang costs one of them and no more.

It reads `[group, id]` lines from its standard input and answers each with `[outcome, reason]`.
"""

import contextlib
import faulthandler
import functools
import json
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import hal
from hal.config import registry
from hal.runtime.remote import reuse_workers
from hal_conformance.case import Case, Permitted, Target, Wrong
from hal_conformance.catalogue import cases_of
from hal_conformance.pool import Settings


def judge(case: Case, target: Target) -> tuple[str, str]:
    try:
        case.check(target)
    except Permitted as excuse:
        return "permitted", str(excuse)
    except Wrong as complaint:
        return "wrong", str(complaint)
    except hal.UnsupportedError as error:
        if case.refusable:
            return "refused", str(error)
        return "wrong", f"it refuses what it must support: {error}"
    except hal.MismatchError as error:
        return "wrong", f"MismatchError: {error}"
    except hal.RunTimeoutError as error:
        return "hang", str(error)
    except hal.Error as error:
        return "crash", f"{type(error).__name__}: {error}"
    except Exception as error:
        return "crash", "".join(traceback.format_exception(error, limit=-3))
    return "pass", ""


def main() -> None:
    settings = Settings(**json.loads(sys.argv[1]))
    # Runtimes print to the standard output, so the answers move to a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    for category in (hal.OptionWarning, hal.BackendWarning):
        warnings.simplefilter("ignore", category)
    backend = registry.plugin(settings.backend).backend

    @functools.cache
    def by_id(group: str) -> dict[str, Case]:
        return {case.id: case for case in cases_of(group, backend)}

    with contextlib.nullcontext() if settings.alone else reuse_workers():
        for line in sys.stdin:
            group, case_id = json.loads(line)
            case = by_id(group)[case_id]
            print(json.dumps("started"), file=answers, flush=True)
            # Says where it hung, and ends this process even if the parent is gone by then.
            faulthandler.dump_traceback_later(settings.timeout, exit=True)
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                verdict = judge(case, Target(backend, settings.verify, Path(folder), settings.base))
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), file=answers, flush=True)


if __name__ == "__main__":
    main()
