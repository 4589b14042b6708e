"""Giving a session its providers. The runtime would go on without one that fails to load."""

import contextlib
import ctypes
import importlib
import io
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime as ort

from . import hardware, tensorrt, vulkan
from .causes import cause_of
from .hardware import CUDA, QNN, TENSORRT, WEBGPU
from .sessions import CPU, Source, new_session, session_options

Chain = list[tuple[str, dict[str, str]]]
"""Providers with their options. Each is offered the nodes that those before it leave."""
Place = tuple[str, int]
"""A kind of device, and its number."""

RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_ERROR = 3
_STDOUT, _STDERR = 1, 2
# A whole ONNX model: (float[1] x) => (float[1] y) { y = Relu(x) }
_TRIAL = bytes.fromhex(
    "08083a330a0c0a0178120179220452656c751201745a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a0208014202100d"
)
_SOFTWARE, _TF32 = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "NVIDIA_TF32_OVERRIDE"
_CHATTER = re.compile(r"\[[VIWE]:onnxruntime|# LIBNATIVE|artificially reduced|^\x1b\[m$")
_LOG_PREFIX = re.compile(r"\x1b\[[0-9;]*m|\d{4}-\d\d-\d\d \S+ \[[^\]]*\] ")
_starting = threading.Lock()
_started: dict[str, dict[str, Any]] = {}


def session_on(chain: Chain, place: Place, source: Source, options: Any) -> Any:
    first, settings = chain[0]
    plugged = hardware.plugged_devices(first)
    if plugged and first not in (CUDA, TENSORRT):  # By name, those two get the right GPU.
        if first == QNN and "backend_type" not in settings:
            library = importlib.import_module(hardware.PACKAGES[QNN]).get_qnn_htp_path()
            settings = {"backend_path": library, **settings}
        # An emulator is listed as a CPU, and WebGPU picks its adapter by an option.
        kind, index = place
        suitable = [item for item in plugged if item.device.type.name == kind.upper()] or plugged
        device = suitable[0 if first == WEBGPU else index]
        options.add_provider_for_devices([device], settings)
        session = new_session(source, options, None)
    else:
        session = new_session(source, options, list(map(tuple, chain)))
    if missing := [name for name, _ in chain if name not in session.get_providers()]:
        raise ImportError(f"the runtime left out {missing[0]}")
    return session


def assignment(session: Any) -> list[Any] | None:
    """Each provider's part of the graph. Versions before 1.24 don't tell."""
    tells = hasattr(session, "get_provider_graph_assignment_info")
    return list(session.get_provider_graph_assignment_info()) if tells else None


@contextlib.contextmanager
def _holding_back(stream: int, said: list[str], verbose: bool) -> Iterator[None]:
    """A provider chatters as it starts, and only there says why it failed. The rest is let out."""
    with tempfile.TemporaryFile() as held, open(os.dup(stream), "wb") as real:
        os.dup2(held.fileno(), stream)
        try:
            yield
        finally:
            if os.name == "posix":
                ctypes.CDLL(None).fflush(None)
            os.dup2(real.fileno(), stream)
            held.seek(0)
            for line in held:
                said.append(line.decode(errors="replace"))
                if not _CHATTER.search(said[-1]) or (verbose and stream == _STDERR):
                    real.write(line)


def _ready_cuda(index: int) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()  # Those that pip installed are on no search path.
    return {}


def _ready_webgpu(index: int) -> dict[str, Any]:
    adapter: dict[str, Any] = {}
    if sys.platform == "linux":
        if not (found := vulkan.adapters()[index:]):
            raise ImportError("Vulkan has no such adapter: install libvulkan and the GPU's driver")
        adapter = {"hardware": found[0][0], "emulated": found[0][1]}
    if WEBGPU not in ort.get_available_providers():
        os.putenv(_SOFTWARE, "1")
        try:
            hardware.register(hardware.PACKAGES[WEBGPU], "hal-webgpu-in-software")
        finally:
            os.unsetenv(_SOFTWARE)
    return adapter


_READIERS: dict[str, Callable[[int], dict[str, Any]]] = {
    CUDA: _ready_cuda,
    TENSORRT: _ready_cuda,
    WEBGPU: _ready_webgpu,
}


def _try(chain: Chain, place: Place, verbose: bool) -> dict[str, Any]:
    name, options = chain[0][0], session_options({RECORD_ASSIGNMENT: "1"})
    options.log_severity_level = _ERROR
    said: list[str] = []
    failure = []
    try:
        with _holding_back(_STDOUT, said, verbose), _holding_back(_STDERR, said, verbose):
            facts = _READIERS[name](place[1]) if name in _READIERS else {}
            session = session_on(chain, place, {"model": _TRIAL}, options)
            idle = all(part.ep_name == CPU for part in assignment(session) or ())
    except Exception as error:
        failure = [str(error)]
    errors = [_LOG_PREFIX.sub("", line) for line in said if "[E:" in line][:1]
    # QNN stays listed when its backend fails, and takes no node.
    if failure or (idle and errors):
        causes = "; ".join(cause_of(RuntimeError(text)) for text in (*errors, *failure))
        raise ImportError(f"{name} doesn't start: {causes}")
    return facts


def _leave_without_teardown() -> None:
    """At a child's exit, a device's libraries would free what only the parent has, and crash."""
    if hardware.started_in and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # It runs after Python has finished, and before them.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_without_teardown)


def refuse_after_fork(chain: Chain) -> None:
    if chain[0][0] not in ("AzureExecutionProvider", "XnnpackExecutionProvider"):
        if hardware.started_in - {os.getpid()}:
            raise ChildProcessError(
                "a device can't be used after fork, once the parent has used it"
            )
        hardware.started_in.add(os.getpid())


def start(chain: Chain, place: Place, tf32: bool, verbose: bool) -> dict[str, Any]:
    """Raise ImportError unless the providers work, whatever the model. Gives what is learnt."""
    if chain[0][0] == TENSORRT and not tf32:
        os.environ[_TF32] = "0"  # Its only switch, and it must stay: engines are built late.
    chain = [(provider, tensorrt.without_files(native)) for provider, native in chain]
    key = repr([chain, place])
    with _starting:
        if key not in _started:
            hardware.probe()  # This process may not be the one that was asked for the devices.
            _started[key] = _try(chain, place, verbose)
    return {**_started[key], "tf32_barred": os.environ.get(_TF32) == "0"}
