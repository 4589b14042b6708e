"""Running the groups of one request at the same time, on a network each."""

import collections
import contextlib
import threading
from collections.abc import Iterable, Sequence

from hal.session.padding.layout import Outputs, Run
from hal.tensors import Feeds


def run_in_parallel(
    networks: Sequence[Run], isolated: bool, parts: Iterable[Feeds]
) -> list[Outputs]:
    """Each network takes the next part when it is free. The first runs on the caller's thread.

    The threads last for one request, which is cheap beside it and leaves none to a fork or an exit.
    """
    waiting = collections.deque(enumerate(parts))
    results: list[Outputs] = [{}] * len(waiting)
    errors: list[Exception] = []

    def serve(run: Run) -> None:
        while not errors:
            try:
                position, feeds = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = run(feeds)
            except Exception as error:
                errors.append(error)

    threads = []
    try:
        for run in networks[1:]:
            # After Ctrl-C, Python's exit has to wait only for a runtime in its own process.
            thread = threading.Thread(target=serve, args=(run,), name="hal-group", daemon=isolated)
            with contextlib.suppress(RuntimeError):  # Python is exiting, or is out of threads.
                thread.start()
                threads.append(thread)
        serve(networks[0])
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
        return results
    finally:
        waiting.clear()
        errors.clear()  # Their tracebacks have this frame, and would keep the session in a cycle.
