"""From the host half's settings to a network."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from . import capture, providers, tensorrt
from .causes import cause_of
from .describing import describe
from .hardware import CUDA, DIRECTML, WEBGPU
from .network import DeviceNetwork, Network, ProfiledNetwork, Settings
from .profiler import model_name
from .providers import Chain, Place
from .sessions import COPIES_FILES, CPU, Source, session_options

_CAPTURE_KEYS = {CUDA: "enable_cuda_graph", WEBGPU: "enableGraphCapture"}
_gpu_turn = threading.RLock()
"""WebGPU's sessions share one queue, and other work on CUDA spoils a recording."""

Make = Callable[..., Any]
Opened = tuple[Any, capture.Replayer | None, dict[str, Any]]
"""A session, what replays it if graphs are captured, and facts for the report."""


class ContextError(Exception):
    """hal raises its own error of this name."""


def _session(
    source: Source,
    level: str,
    configured: Callable[[str], Any],
    place: Place,
    chain: Chain,
    **attributes: Any,
) -> Any:
    def attempt(level: str) -> Any:
        options = configured(level)
        for name, value in attributes.items():
            setattr(options, name, value)
        return providers.session_on(chain, place, source, options)

    try:
        session = attempt(level)
    except RuntimeError:  # Its optimiser fails on some models that it can run.
        if chain[0][0] != CPU:
            raise
        session = attempt("disable")
    # An arena never gives back its first region, which would else be as large as the first tensor.
    if hasattr(session, "create_ortvalue_from_shape_and_type"):  # Vendors' builds lack it.
        session.create_ortvalue_from_shape_and_type([1], np.float32, "cpu")
    return session


def _capturing(make: Make, chain: Chain) -> tuple[Any, str]:
    """A session that captures graphs, or why there can't be one."""
    ((name, options),) = chain
    try:
        recorded = [(name, {**options, _CAPTURE_KEYS[name]: "1"})]
        session = make(recorded, enable_mem_pattern=name != WEBGPU)
    except RuntimeError as error:
        if "graph capture" not in str(error).lower():
            raise
        return None, "some of its nodes need the CPU"
    obstacle = capture.obstacle(session)
    return (None if obstacle else session), obstacle


def _despite_caches(make: Make, chain: Chain) -> Any:
    for _ in range(2):  # The engines and the timings may both be damaged.
        try:
            return make(chain)
        except (RuntimeError, OSError) as error:
            if not tensorrt.discard_damaged(error, chain[0][1]):
                raise
    return make(chain)


def _assigned(session: Any, names: Mapping[str, str]) -> dict[str, str] | None:
    """The provider of each of the model's nodes that the runtime still has a name for."""
    if (parts := providers.assignment(session)) is None:
        return None
    found, exact = {}, {}
    for part in sorted(parts, key=lambda part: part.ep_name == CPU):
        for node in part.get_nodes():
            if name := model_name(node.name, names):
                found[name] = part.ep_name
                if name == node.name:  # Where the node runs counts, and not where its checks do.
                    exact[name] = part.ep_name
    return found | exact


def _load_results(session: Any, results: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each, why it was skipped, or nothing."""
    reasons = []
    for result in results:
        try:
            session.set_tuning_results([dict(result)], error_on_invalid=True)
            reasons.append("")
        except Exception as error:
            reasons.append(cause_of(error).rpartition("(index=0). ")[2])
    return reasons


def _with_options(chain: Chain, native: dict[str, str]) -> Chain:
    return [(chain[0][0], native), *chain[1:]]


def _sessions(make: Make, chain: Chain, device: Mapping[str, Any], verbose: bool) -> Opened:
    place, complaint = (device["kind"], device["index"]), None
    try:
        facts = providers.start(chain, place, device["tf32"], verbose)
    except ImportError as error:
        # Some options fit only their own model, such as the shapes of its inputs.
        library = {key: text for key, text in chain[0][1].items() if key.startswith("backend_")}
        if (plain := _with_options(chain, device["defaults"] | library)) == chain:
            raise
        facts, complaint = providers.start(plain, place, device["tf32"], verbose), error
    if facts.get("emulated") and not device["named"]:
        raise ImportError(f"the GPU has no Vulkan driver: there is only {facts['hardware']}")
    try:
        session, obstacle = _capturing(make, chain) if device["capture"] else (None, "")
        replayer = capture.Replayer(session, place[1]) if session else None
        return session or _despite_caches(make, chain), replayer, facts | {"obstacle": obstacle}
    except ImportError as error:  # The provider was left out, and only the trial has heard why.
        raise complaint or error from None


def _blaming_options(attempt: Callable[[Chain], Opened], chain: Chain, defaults: Any) -> Opened:
    """A failure is the fault of `provider_options` if the model loads without them."""
    given = {key: text for key, text in chain[0][1].items() if defaults.get(key) != text}
    try:
        return attempt(chain)
    except Exception as error:
        if not given:
            raise
        try:
            attempt(_with_options(chain, defaults))
        except Exception:
            raise error from None
        named = {key: text for key, text in given.items() if key in str(error)} or given
        raise ContextError(f"the provider refuses provider_options {named}: {error}") from None


def _on_device(make: Make, device: Mapping[str, Any], verbose: bool, *common: Any) -> Network:
    chain = [(name, native) for name, native in device["chain"]]
    for folder in device["folders"]:
        os.makedirs(folder, 0o700, exist_ok=True)
        with contextlib.suppress(OSError):
            os.utime(folder)  # The cache evicts what was used longest ago.
    exclusive = device["capture"] or chain[0][0] == WEBGPU
    own_turn: Any = threading.RLock if chain[0][0] == DIRECTML else contextlib.nullcontext
    turn = _gpu_turn if exclusive else own_turn()
    providers.refuse_after_fork(chain)  # Before the turn, which the parent may have held.
    with turn:
        attempt = functools.partial(_sessions, make, device=device, verbose=verbose)
        session, replayer, facts = _blaming_options(attempt, chain, device["defaults"])
        skipped = _load_results(session, device["tuning_results"])

    def recover(error: Exception) -> Any:
        """With dynamic shapes, TensorRT reads its caches in a run."""
        if not tensorrt.discard_damaged(error, chain[0][1]):
            return None
        _load_results(fresh := _despite_caches(make, chain), device["tuning_results"])
        return fresh

    network = DeviceNetwork(session, replayer, turn, recover, *common)
    assigned = _assigned(session, device["names"])
    network.info |= {**facts, "skipped": skipped, "assigned": assigned}
    return network


def open_network(
    source: Source,
    threads: int,
    entries: Mapping[str, str],
    level: str = "all",
    verbose: bool = False,
    name: str | None = None,
    arena: bool = True,
    parallel_threads: int | None = None,
    run: Settings | None = None,
    device: Mapping[str, Any] | None = None,
    profiled_names: Mapping[str, str] | None = None,
) -> Network:
    """`run` has the defaults of each run. `device` is for any provider but the CPU's own."""
    if device:
        entries = {**entries, providers.RECORD_ASSIGNMENT: "1"}

    def configured(level: str) -> Any:
        options = session_options(entries, level, threads, verbose)
        options.logid = name or ""
        options.enable_cpu_mem_arena = arena
        if parallel_threads:
            options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
            options.inter_op_num_threads = parallel_threads
        return options

    place = (device["kind"], device["index"]) if device else ("cpu", 0)
    make = functools.partial(_session, source, level, configured, place)
    uncopied = [] if COPIES_FILES else source.get("copied", {}).values()
    common = (run or {}, [*source.get("mapped", []), *uncopied])
    on_cpu = functools.partial(make, [(CPU, {})])
    if device:
        network = _on_device(make, device, verbose, *common)
    elif profiled_names is not None:
        network = ProfiledNetwork(on_cpu, profiled_names, *common)
    else:
        network = Network(on_cpu(), *common)
    if source.get("format") == "ORT":
        network.info |= describe(network.session)
    return network
