"""A process of this interpreter for one piece of risky work, so that a crash costs only that."""

import importlib.util
import math
import os
import time
from pathlib import Path
from typing import Any

from hal import errors
from hal.runtime.worker.process import DriverFailure, Launch, Worker
from hal.system.interpreter import Interpreter


class OutOfTime(Exception):
    """The time limit has passed, which is no fault of the candidate at hand."""


class _Here:
    """Stands in on Windows, which has no workers. A crash or a hang there is the caller's too."""

    def __init__(self, guest: Path) -> None:
        spec: Any = importlib.util.spec_from_file_location("hal_guest", guest)
        self._guest = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._guest)
        self.alive = True

    def request(self, message: list[Any], timeout: float | None, limit: str) -> Any:
        _, function, arguments = message
        try:
            return getattr(self._guest, function)(**arguments)
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            raise DriverFailure(kinds, str(error)) from None

    def stop(self) -> None:
        self.alive = False
        for session in self._guest._sessions:  # No process ends, which would free them.
            session.close()


class Trial:
    def __init__(self, name: str, guest: Path, verbose: bool = False) -> None:
        launch = Launch(name, Interpreter.current(), guest, verbose=verbose)
        self._worker = Worker(launch) if os.name == "posix" else _Here(guest)

    @property
    def alive(self) -> bool:
        return self._worker.alive

    def call(
        self,
        function: str,
        *,
        patience: float = math.inf,
        deadline: float = math.inf,
        **arguments: Any,
    ) -> Any:
        """Call a function of the guest. Past `patience` seconds it counts as hung."""
        left = deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        timeout = None if math.isinf(min(patience, left)) else min(patience, left)
        try:
            return self._worker.request(["call", function, arguments], timeout, "patience")
        except errors.RunTimeoutError:
            if left < patience:
                raise OutOfTime from None
            raise errors.RunTimeoutError(f"it gave no answer in {patience:.1f} s") from None
        except DriverFailure as failure:
            known = getattr(errors, failure.kinds[0], None)
            if known and "Error" in failure.kinds:
                raise known(str(failure)) from None
            raise errors.RunError(f"{failure.kinds[0]}: {failure}") from None

    def close(self) -> None:
        self._worker.stop()
