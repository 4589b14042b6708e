"""From one run's options to the runtime's entries, with an account of each."""

from collections.abc import Callable, Mapping
from typing import Any

from hal.plugin import ContextError, Request, RunRequest
from hal_onnxruntime.native_keys import as_text
from hal_onnxruntime.options import OnnxRuntimeRunOptions
from hal_onnxruntime.providers import Choice, choose

SHRINK = OnnxRuntimeRunOptions.native_name("shrink_arenas")
_UNCHECKED = "it is passed to the runtime, and not checked"


def pass_through(request: Request | RunRequest, table: str, entries: Mapping[str, str]) -> Any:
    """Report a table of native keys, and each key under its own name."""
    if entries:
        request.applied(table, "its entries are passed to the runtime, and not checked")
        source = next(x.source for key, x in request.outcomes.items() if key.endswith(f".{table}"))
        for key, value in entries.items():
            # A plain key could be taken for the option of that name.
            name = key if table == "raw" and "." in key else f"{table}.{key}"
            request.applied(name, _UNCHECKED, value, source)
    return dict(entries)


def _not_in_use(*providers: str) -> Callable[[Request, Choice], str]:
    reason = f"it is for {' and '.join(providers)}, and the provider is"
    return lambda _, choice: "" if choice.provider in providers else f"{reason} {choice.provider}"


def _not_capturing(session: Request, choice: Choice) -> str:
    capturing = session.took_effect(f"{session.backend}.graph_capture")
    return "" if capturing else "this session captures no graphs: that takes graph_capture on a GPU"


# For each option, why this session can't use it, if so.
_OBSTACLES: dict[str, Callable[[Request, Choice], str]] = {
    "skip_synchronize": _not_in_use("cuda", "trt", "webgpu"),
    "htp_perf_mode": _not_in_use("qnn"),
    "htp_perf_mode_post_run": _not_in_use("qnn"),
    "rpc_control_latency": _not_in_use("qnn"),
    "gpu_graph_id": _not_capturing,
}


def _arena_obstacle(arena: str, request: RunRequest, choice: Choice) -> str:
    session = request.session
    if arena == "cpu:0":
        return "" if request.settings.open["arena"] else "allocator='system' has no arena"
    if choice.provider not in ("cuda", "trt") or arena != f"gpu:{choice.index}":
        return f"this session has no arena on {arena}"
    return "" if _not_capturing(session, choice) else "captured graphs need the GPU's arena whole"


def _arenas(request: RunRequest, choice: Choice) -> list[str]:
    """Those to shrink. The runtime would fail the run for any that it doesn't have."""
    asked = request.options.shrink_arenas.split(";")
    obstacles = {arena: _arena_obstacle(arena, request, choice) for arena in asked}
    if obstacles.get("cpu:0") and request.sources.get("shrink_arenas") == "caller":
        raise ContextError(f"{SHRINK} can't shrink cpu:0, as {obstacles['cpu:0']}")
    usable = [arena for arena in asked if not obstacles[arena]]
    if usable == asked:
        request.applied("shrink_arenas")
    else:
        reason = "; ".join(filter(None, obstacles.values()))
        request.unsupported("shrink_arenas", reason, ";".join(usable) or None)
    return usable


def configure_run(request: RunRequest) -> dict[str, Any]:
    session, options = request.session, request.options
    choice = choose(session.context, session.options, session.runtime)
    entries = pass_through(request, "raw", options.raw)
    for name, obstacle_to in _OBSTACLES.items():
        if (value := getattr(options, name)) is None or value is False:
            continue
        if obstacle := obstacle_to(session, choice):
            request.unsupported(name, obstacle)
        else:
            request.applied(name)
            entries[options.native_name(name)] = as_text(name, value)
    if options.shrink_arenas and (arenas := _arenas(request, choice)):
        entries[SHRINK] = ";".join(arenas)
    if request.timeout:
        request.applied("timeout", "without a worker it acts only between nodes")
    if request.tag:
        request.applied("tag", "the runtime's log, dumps and traces show it")
    settings = {"entries": entries, "tag": request.tag, "timeout": request.timeout}
    return {name: value for name, value in settings.items() if value}
