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
from hal_conformance.results import Result

_START_SECONDS = 300
_GRACE_SECONDS = 5
_STACK_SHOWN = 1200
# A run with more failures than this has plainer things to fix than their order.
_SECOND_TRIES = 10
_HISTORY_SHOWN = 5


class Child:
    """One worker, and the cases that it has run."""

    def __init__(self, settings: dict[str, Any], timeout: float, alone: bool) -> None:
        self._settings, self._timeout, self._alone = settings, timeout, alone
        self._scratch = tempfile.TemporaryDirectory(prefix="hal-", ignore_cleanup_errors=True)
        self.worker = Worker(Launch("conformance", Interpreter.current(), Path(child.__file__)))
        self.history: list[str] = []

    def _call(self, function: str, limit: float, **arguments: Any) -> Any:
        return self.worker.request(["call", function, arguments], limit, "timeout")

    def run(self, case: Case) -> Result:
        dump, began = Path(self._scratch.name, "stack"), time.monotonic()
        dump.write_text("")
        try:
            if not self.history:
                self._call("start", _START_SECONDS, scratch=self._scratch.name, alone=self._alone)
            self._call("find", _START_SECONDS, backend=self._settings["backend"], group=case.group)
            began, limit = time.monotonic(), self._timeout + _GRACE_SECONDS
            task = self._settings | {"group": case.group, "case": case.id, "dump": str(dump)}
            outcome, reason = self._call("run_or_dump", limit, timeout=self._timeout, **task)
        except (DriverFailure, RunTimeoutError, WorkerError) as error:
            self.worker.stop()
            stack = dump.read_text(errors="replace")[:_STACK_SHOWN]
            outcome, reason = "crash", f"{error}\n{stack}".strip()
            if isinstance(error, RunTimeoutError) or stack.startswith("Timeout ("):
                outcome, reason = "hang", f"no answer within {self._timeout:g} s\n{stack}".strip()
        self.history.append(case.id)
        return case.result(outcome, reason, began)

    def close(self) -> None:
        self.worker.stop()
        self._scratch.cleanup()


class Pool:
    """Each of its threads keeps a child for as long as that lives."""

    def __init__(self, backend: str, verify: bool, timeout: float, base: dict[str, Any]) -> None:
        self._settings: dict[str, Any] = {"backend": backend, "verify": verify, "base": base}
        self._timeout = timeout
        self._children: dict[tuple[int, bool], Child] = {}
        self._second_tries = threading.Semaphore(_SECOND_TRIES)
        self._lock = threading.Lock()
        self._stopped = False
        self._threads: ThreadPoolExecutor | None = None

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

    def run(self, case: Case) -> Result:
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

    def run_all(self, cases: Sequence[Case], jobs: int) -> Iterator[Result]:
        """The results come in the order of the cases."""
        first = {case.id: self.run(case) for case in cases if case.exclusive}
        self._threads = ThreadPoolExecutor(jobs)
        return self._threads.map(lambda case: first.get(case.id) or self.run(case), cases)

    def close(self) -> None:
        """Safe while cases run, as after Ctrl-C."""
        with self._lock:
            self._stopped = True
            for each in self._children.values():
                each.worker.kill()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        for each in self._children.values():
            each.close()
