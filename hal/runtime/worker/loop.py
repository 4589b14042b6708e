"""The worker: loads one driver by its path, then answers requests until its parent goes.

This is a script for whichever interpreter has the runtime, so it runs on Python 3.7 and imports
nothing from hal.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import importlib.util
import os
import select
import signal
import sys
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hal.runtime.worker.channel import Channel

_HERE = os.path.dirname(os.path.realpath(__file__))


def _load(name: str, path: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _end_with_parent(lifeline: int) -> None:
    """Nothing is ever written to the lifeline: it is ready only when the parent's end closes."""
    if sys.platform == "linux":
        # The kernel's SIGIO ends this process even while a hung runtime holds the GIL.
        signal.signal(signal.SIGIO, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        poller = select.poll()
        poller.register(lifeline)
        if poller.poll(0):  # It went while this process was starting.
            os._exit(0)
    else:

        def watch() -> None:
            os.read(lifeline, 1)
            os._exit(0)

        threading.Thread(target=watch, daemon=True).start()


class Server:
    """Each public method is a request that the host can make."""

    def __init__(self, driver_path: str) -> None:
        self._driver_path = driver_path
        self._driver: Any = None
        self._networks: dict[int, Any] = {}

    def call(self, function: str, arguments: dict[str, Any]) -> Any:
        if self._driver is None:
            self._driver = _load("hal_driver", self._driver_path)
        return getattr(self._driver, function)(**arguments)

    def open(self, key: int, arguments: dict[str, Any]) -> Any:
        network = self._networks[key] = self.call("open_network", arguments)
        return getattr(network, "info", {})

    def run(self, key: int, settings: dict[str, Any] | None, feeds: dict[str, Any]) -> Any:
        network = self._networks[key]
        return network.run(feeds, settings) if settings else network.run(feeds)

    def ask(self, key: int, method: str) -> Any:
        network = self._networks[key]
        return getattr(network, method)() if hasattr(network, method) else None

    def trim(self) -> None:
        heap = sys.modules.get("hal_heap") or _load("hal_heap", os.path.join(_HERE, "heap.py"))
        heap.trim()

    def close(self, key: int) -> None:
        network = self._networks.pop(key)
        if hasattr(network, "close"):
            network.close()


def serve(channel: Channel, server: Server) -> None:
    log = os.dup(2)
    while True:
        request, *arguments = channel.receive(copy=False)
        # The log then holds only what this request printed, and never grows.
        if os.lseek(log, 0, os.SEEK_END):
            os.ftruncate(log, 0)
        try:
            channel.send([None, getattr(server, request)(*arguments)])
        except Exception as error:
            channel.send([[kind.__name__ for kind in type(error).__mro__], str(error)])


def main() -> None:
    # A service manager signals every process, and the host may still have requests to finish.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    # If the host ignores it, so would this process, and a driver couldn't wait for its converter.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    driver_path = sys.argv[1]
    lifeline, *descriptors = map(int, sys.argv[2:])
    for descriptor in (lifeline, *descriptors):
        os.set_inheritable(descriptor, False)
    _end_with_parent(lifeline)
    # Python 3.14 would add the C stack, which crowds out the runtime's own last words.
    brief: dict[str, Any] = {"c_stack": False} if sys.version_info >= (3, 14) else {}
    faulthandler.enable(**brief)
    os.umask(os.umask(0o077) | 0o022)  # It writes in the cache and in its private runtime.
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != _HERE]
    channel = _load("hal_channel", os.path.join(_HERE, "channel.py")).Channel(*descriptors)
    with contextlib.suppress(EOFError, BrokenPipeError):
        serve(channel, Server(driver_path))
    os._exit(0)  # Runtimes hang or crash in their destructors, and there is nothing left to save.


if __name__ == "__main__":
    main()
