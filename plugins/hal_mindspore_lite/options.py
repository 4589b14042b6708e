"""From a Context to the settings of MindSpore Lite's own `Context`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from hal.plugin import (
    BackendOptions,
    BackendUnavailableError,
    Context,
    Integer,
    Request,
    Settings,
    first_present,
    kind_of,
)

ASCEND_OPTIONS = ("ascend_precision_mode", "provider", "rank_id")
_VENDORS = {"gpu": "nvidia", "npu": "huawei"}
_EXACT = ("enforce_fp32", "enforce_origin")
_Precision = Literal[
    "enforce_fp32", "preferred_fp32", "enforce_fp16", "enforce_origin", "preferred_optimal"
]


class MindSporeLiteOptions(BackendOptions):
    ascend_precision_mode: _Precision | None = None
    """The Ascend NPU's precision. Unset, it is enforce_fp32, or preferred_optimal by fast_math."""

    provider: Literal["ge"] | None = None
    """With ge, an Ascend NPU runs the model through the Graph Engine instead of ACL."""

    rank_id: Annotated[Integer, Field(ge=0)] | None = None
    """The Ascend NPU's place in its cluster, counted from 0."""


def device_for(context: Context, runtime: Mapping[str, Any]) -> str:
    others = {kind for kind, maker in _VENDORS.items() if context.vendor not in (None, maker)}
    reasons = runtime["absent"] | {kind: f"it must be {_VENDORS[kind]}'s" for kind in others}
    present = [device for device in runtime["devices"] if kind_of(device) not in others]
    try:
        return first_present("mindspore-lite", context.devices, present)
    except BackendUnavailableError as error:
        kinds = dict.fromkeys(map(kind_of, context.devices))
        why = "".join(
            f". As for the {kind}, {reasons[kind]}" for kind in kinds if reasons.get(kind)
        )
        raise BackendUnavailableError(f"{error}{why}") from None


def _half(request: Request, switch: str) -> dict[str, Any]:
    if getattr(request.context, switch):
        if switch == "cpu_fp16" and not request.runtime[switch]:
            request.unsupported(switch, "it needs a build for Arm, and a CPU with fp16 arithmetic")
        elif request.model.format != "onnx":
            request.unsupported(switch, "an overflow would go unnoticed, except in an ONNX model")
        else:
            request.applied(switch)
    if request.context.fast_math:
        request.unsupported("fast_math", "it has no switch for lower-precision shortcuts")
    return {"precision_mode": "preferred_fp16" if request.took_effect(switch) else "enforce_fp32"}


def _ascend(request: Request) -> dict[str, Any]:
    fast, named = request.context.fast_math, request.options.ascend_precision_mode
    settings = {"precision_mode": named or ("preferred_optimal" if fast else "enforce_fp32")}
    request.applied("ascend_precision_mode", value=settings["precision_mode"])
    reduced = settings["precision_mode"] not in _EXACT
    if fast or reduced:
        say = request.applied if reduced else request.unsupported
        say("fast_math", f"the precision mode is {settings['precision_mode']}", reduced)
    for name in ("provider", "rank_id"):
        if (value := getattr(request.options, name)) is None:
            continue
        if name in request.runtime["ascend"]:
            request.applied(name)
            settings[name] = value
        else:
            request.unsupported(name, f"version {request.runtime['version']} has no such setting")
    return settings


def _device(request: Request) -> dict[str, Any]:
    kind, _, number = request.device.partition(":")
    settings = _ascend(request) if kind == "npu" else _half(request, f"{kind}_fp16")
    for name in ASCEND_OPTIONS if kind != "npu" else ():
        if getattr(request.options, name) is not None:
            request.unsupported(name, f"it is for an Ascend NPU, and this runs on the {kind}")
    return {"kind": kind, "settings": settings | ({"device_id": int(number)} if number else {})}


def _report_unmentioned(request: Request) -> None:
    context = request.context
    if context.npu_frequency:
        reason = "only its C++ and Java APIs have it, for the Kirin NPU; Ascend has no such setting"
        request.unsupported("npu_frequency", reason)
    if context.vendor and request.device != "cpu":
        request.emulated("vendor", "its GPUs are NVIDIA's, and its NPUs Huawei's")
    if context.allocator == "system":
        request.emulated("allocator", "the model is built anew after a run that leaves over 32 MB")
    if context.profiling:
        request.unsupported("profiling", "its Python API takes no callbacks for nodes")
    if context.verbose and request.isolated:
        request.applied("verbose")
    elif context.verbose:
        request.unsupported("verbose", "its log level is fixed at import: set isolate=True")


def configure(request: Request) -> Settings:
    threads = min(request.threads, request.runtime["cores"])
    capped = "it starts no more threads than the machine has cores"
    request.applied("threads", capped if threads < request.threads else "", threads)
    # With more threads than cores, they share all the cores that the worker is confined to.
    pinned = list(request.cores or ())[:threads]
    device = _device(request)
    _report_unmentioned(request)
    fp16 = device["settings"]["precision_mode"] not in _EXACT
    return Settings(
        {"device": device, "fp16": fp16},
        {
            "device": device,
            "threads": threads,
            "cores": pinned if len(pinned) == threads else [],
            "frugal": request.context.allocator == "system",
        },
    )
