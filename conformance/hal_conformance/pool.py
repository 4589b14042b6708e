"""Running cases in workers, so that a crash or a hang costs one case and no more."""

import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hal.errors import RunTimeoutError, WorkerError
from hal.runtime.worker.process import DriverFailure, Launch, Worker
from hal.system.interpreter import Interpreter
from hal_conformance import child
from hal_conformance.case import Case
from hal_conformance.results import BROKEN_PROMISE, Result

_START_SECONDS = 300
_GRACE_SECONDS = 5
_STACK_SHOWN = 1200
# A run with more failures than this has plainer things to fix than their order.
_SECOND_TRIES = 10
_HISTORY_SHOWN = 5
_HANG_SECONDS = 10


class Child:
    """One worker, and the cases that it has run."""

    def __init__(self, settings: dict[str, Any], timeout: float, alone: bool) -> None:
        self._settings, self._timeout, self._alone = settings, timeout, alone
        self._scratch = tempfile.TemporaryDirectory(prefix="hal-", ignore_cleanup_errors=True)
        self.worker = Worker(Launch("conformance", Interpreter.current(), Path(child.__file__)))
        self.history: list[str] = []

    def _call(self, function: str, limit: float, **arguments: Any) -> Any:
        return self.worker.request(["call", function, arguments], limit, "timeout")

    def _start(self) -> None:
        if not self.history:
            self._call("start", _START_SECONDS, scratch=self._scratch.name, alone=self._alone)

    def run(self, case: Case, dump: str = "") -> Result:
        trace, began = Path(self._scratch.name, "stack"), time.monotonic()
        trace.write_text("")
        try:
            self._start()
            self._call("find", _START_SECONDS, backend=self._settings["backend"], group=case.group)
            began, limit = time.monotonic(), self._timeout + _GRACE_SECONDS
            task = self._settings | {"group": case.group, "case": case.id, "dump": dump}
            task |= {"stack": str(trace), "timeout": self._timeout}
            outcome, reason = self._call("run_watched", limit, **task)
        except (DriverFailure, RunTimeoutError, WorkerError) as error:
            self.worker.stop()
            stack = trace.read_text(errors="replace")[:_STACK_SHOWN]
            outcome, reason = "crash", f"{error}\n{stack}".strip()
            if isinstance(error, RunTimeoutError) or stack.startswith("Timeout ("):
                outcome, reason = "hang", f"no answer within {self._timeout:g} s\n{stack}".strip()
        self.history.append(case.id)
        return case.result(outcome, reason, began)

    def find_command(self, **task: Any) -> str:
        try:
            self._start()
            self.history.append("hal compare")
            return str(self._call("find_command", _START_SECONDS, **task))
        except (DriverFailure, RunTimeoutError, WorkerError):
            self.worker.stop()
            return ""

    def close(self) -> None:
        self.worker.stop()
        self._scratch.cleanup()


def _summed_up(case: Case, parts: Sequence[Result]) -> Result:
    """Node cases go far beyond ordinary use, so a declared operator may refuse all but one."""
    began, kind = time.monotonic(), "float32 cases" if parts[0].float32 else "cases"
    if failed := [part.id for part in parts if part.failed]:
        reason = f"{BROKEN_PROMISE}\n{', '.join(failed)}"
    elif all(part.outcome == "refused" for part in parts):
        reason = f"it declares {case.operator} and refuses all of its {kind}: {parts[0].reason}"
    else:
        return case.result("pass", "", began)
    return case.result("wrong", reason, began)


class Pool:
    """Each of its threads keeps a child for as long as that lives."""

    def __init__(
        self, backend: str, verify: bool, timeout: float, base: dict[str, Any], jobs: int = 1
    ) -> None:
        self._settings: dict[str, Any] = {"backend": backend, "verify": verify, "base": base}
        self._timeout = timeout
        self._children: dict[tuple[int, bool], Child] = {}
        self._second_tries = threading.Semaphore(_SECOND_TRIES)
        self._lock = threading.Lock()
        self._stopped = False
        self._threads = ThreadPoolExecutor(jobs)
        self._results: dict[str, Result] = {}

    def _child(self, alone: bool, fresh: bool) -> Child:
        key = (threading.get_ident(), alone)
        with self._lock:
            if self._stopped:
                raise InterruptedError
            if key in self._children and (fresh or not self._children[key].worker.alive):
                self._children.pop(key).close()
            if key not in self._children:
                self._children[key] = Child(self._settings, self._timeout, alone)
            return self._children[key]

    def _run(self, case: Case) -> Result:
        if os.name != "posix":  # It has no workers, so a crash or a hang there ends the whole run.
            with self._lock:
                began = time.monotonic()
                outcome, reason = child.run(**self._settings, group=case.group, case=case.id)
                return case.result(outcome, reason, began)
        used = self._child(case.alone, fresh=case.alone)
        before = used.history[-_HISTORY_SHOWN:]
        result = used.run(case)
        if case.alone:
            used.worker.stop()
        worth_a_try = before and result.failed and result.outcome != "hang"
        if not (worth_a_try and self._second_tries.acquire(blocking=False)):
            return result
        alone = self._child(alone=False, fresh=True).run(case)
        if alone.failed:
            return alone
        rerun = " ".join(f"-k {name}" for name in (*before, case.id))
        note = f"Alone it didn't fail, so it is random or needs what ran before: --jobs 1 {rerun}"
        return dataclasses.replace(result, reason=f"{result.reason}\n{note}")

    def run_all(self, cases: Sequence[Case]) -> Iterator[Result]:
        """The results come in the order of the cases. None runs twice, even as another's part."""
        single = {part.id: part for case in cases for part in case.parts or (case,)}
        due = [case for case in single.values() if case.id not in self._results]
        self._results |= {case.id: self._run(case) for case in due if case.exclusive}
        running = self._threads.map(self._run, [case for case in due if not case.exclusive])
        for case in cases:
            parts = case.parts or (case,)
            while any(part.id not in self._results for part in parts):
                result = next(running)
                self._results[result.id] = result
            results = [self._results[part.id] for part in parts]
            yield _summed_up(case, results) if case.parts else results[0]

    def _record(self, case: Case, failure: Result, folder: Path) -> str:
        limit = f"{min(self._timeout, _HANG_SECONDS):g}"
        limits = ["--timeout", limit, "--load-timeout", limit] if failure.outcome == "hang" else []
        backend, dump = self._settings["backend"], str(folder)
        task = {"dump": dump, "backend": backend, "reason": failure.reason, "limits": limits}
        if os.name != "posix":
            with self._lock:
                child.run(**self._settings, group=case.group, case=case.id, dump=dump)
                return child.find_command(**task)
        if self._child(case.alone, fresh=case.alone).run(case, dump).outcome == "pass":
            return ""
        return self._child(alone=False, fresh=False).find_command(**task)

    def record_all(self, failures: Sequence[tuple[Case, Path]]) -> Iterator[str]:
        """Run each again and save it. Gives a `hal compare` command that shows it, if any does."""

        def record(case: Case, folder: Path) -> str:
            worst = max(case.parts or (case,), key=lambda part: self._results[part.id].failed)
            return self._record(worst, self._results[worst.id], folder)

        return self._threads.map(lambda failure: record(*failure), failures)

    def close(self) -> None:
        """Safe while cases run, as after Ctrl-C."""
        with self._lock:
            self._stopped = True
            for each in self._children.values():
                each.worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for each in self._children.values():
            each.close()
