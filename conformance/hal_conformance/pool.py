"""Running cases in child processes."""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, cast

from hal_conformance.case import Case
from hal_conformance.results import Result

_START_SECONDS = 300
_GRACE_SECONDS = 5
_LAST_WORDS = 1200
# A run with more failures than this has plainer things to fix than their order.
_SECOND_TRIES = 10
_HISTORY_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a child is started with."""

    backend: str
    verify: bool
    timeout: float
    base: dict[str, Any]
    alone: bool = False


class Child:
    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.timeout
        self._scratch = tempfile.TemporaryDirectory(prefix="hal-", ignore_cleanup_errors=True)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by `close`
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hal_conformance.child", json.dumps(vars(settings))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                "TMPDIR": self._scratch.name,
                "OPENBLAS_NUM_THREADS": "1",  # NumPy's own threads are not the backend's.
            },
        )
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.history: list[str] = []

    def _read(self) -> None:
        with cast(IO[str], self._process.stdout) as lines:
            for line in lines:
                self._answers.put(line)
        self._answers.put("")

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def run(self, case: Case) -> Result:
        self._log.truncate(0)
        with contextlib.suppress(OSError):
            print(json.dumps([case.group, case.id]), file=self._process.stdin, flush=True)
        answer = self._answer(_START_SECONDS)
        start = time.monotonic()
        answer = answer and self._answer(self._timeout + _GRACE_SECONDS)
        seconds = time.monotonic() - start
        if answer:
            outcome, reason = json.loads(answer)
        else:
            outcome, reason = self._autopsy(hung=answer is None or seconds >= self._timeout * 0.98)
        self.history.append(case.id)
        return Result(
            case.id, case.group, outcome, reason, case.form, case.operator, round(seconds, 3)
        )

    def _answer(self, seconds: float) -> str | None:
        """A line, or "" if the child has gone, or None if it is silent."""
        try:
            return self._answers.get(timeout=seconds)
        except queue.Empty:
            return None

    def _autopsy(self, hung: bool) -> tuple[str, str]:
        self.kill()
        code = self._process.wait()
        self._log.seek(0)
        words = self._log.read().decode(errors="replace").strip()
        # A dump of the stack starts with what matters, and anything else ends with it.
        start = max(words.rfind("Fatal Python error"), words.rfind("Timeout ("))
        words = words[start:][:_LAST_WORDS] if start >= 0 else words[-_LAST_WORDS:]
        if hung:
            return "hang", f"no answer within {self._timeout:g} s\n{words}".strip()
        ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        return "crash", f"the process ended with {ending}\n{words}".strip()

    def kill(self) -> None:
        """Its workers end with it, and its process group holds any fork that it made."""
        if self.alive:
            with contextlib.suppress(OSError):
                if sys.platform != "win32":
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            cast(IO[str], self._process.stdin).close()
        self._log.close()
        self._scratch.cleanup()


class Pool:
    """Each of its threads keeps a child for as long as that lives."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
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
            if key in self._children and (fresh or not self._children[key].alive):
                self._children.pop(key).close()
            if key not in self._children:
                self._children[key] = Child(dataclasses.replace(self._settings, alone=alone))
            return self._children[key]

    def run(self, case: Case) -> Result:
        child = self._child(case.alone, fresh=case.alone)
        before = child.history[-_HISTORY_SHOWN:]
        result = child.run(case)
        if case.alone:
            child.kill()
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
            for child in self._children.values():
                child.kill()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.close()
