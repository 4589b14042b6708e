"""gevent makes `threading` run greenlets, and keeps native threads in a pool beside them."""

import collections
import sys
import threading
import time
import types

_POLL_SECONDS = 0.0005


def are_threads() -> bool:
    return not isinstance(threading.get_ident, types.BuiltinFunctionType)


def in_thread_pool() -> bool:
    """There, a new `Thread` is a greenlet that stalls once the task ends, so work runs inline."""
    gevent = sys.modules.get("gevent")
    return bool(gevent and are_threads() and not gevent.get_hub().main_hub)


class RLock:
    """gevent's own loses wake-ups between native threads, so those take turns by polling."""

    def __init__(self) -> None:
        self._by_thread = collections.defaultdict[int, "threading.RLock"](threading.RLock)
        self._queue: list[int] = []
        """Native threads: first the holder, once for each time that it acquired the lock."""

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        thread, queue, start = threading.get_native_id(), self._queue, time.monotonic()
        if not self._by_thread[thread].acquire(blocking, timeout):
            return False
        queue.insert(0 if thread in queue else sys.maxsize, thread)
        try:
            while queue[0] != thread and blocking and not 0 <= timeout < time.monotonic() - start:
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self.release()
            raise
        if not (acquired := queue[0] == thread):
            self.release()
        return acquired

    def release(self, *exception: object) -> None:
        thread = threading.get_native_id()
        self._queue.remove(thread)
        self._by_thread[thread].release()

    __enter__, __exit__ = acquire, release
