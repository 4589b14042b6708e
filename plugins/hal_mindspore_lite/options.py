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
# On Ascend, enforce_fp32 still gives convolutions and matrix products fp16 inputs.
_EXACT = {"cpu": "enforce_fp32", "gpu": "enforce_fp32", "npu": "enforce_origin"}
_Precision = Literal[
    "enforce_fp32", "preferred_fp32", "enforce_fp16", "enforce_origin", "preferred_optimal"
]


class MindSporeLiteOptions(BackendOptions):
    ascend_precision_mode: _Precision | None = None
    """Ascend's precision. Unset, it is enforce_origin, or preferred_optimal with fast_math."""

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


def _fp16(request: Request, switch: str) -> dict[str, Any]:
    obstacle = None
    if switch == "cpu_fp16" and not request.runtime[switch]:
        obstacle = "it needs a build for Arm, and a CPU with fp16 arithmetic"
    elif request.model.format != "onnx":
        obstacle = "an overflow would go unnoticed, except in an ONNX model"
    fp16 = request.apply_unless(switch, obstacle)
    request.if_set(request.unsupported, fast_math="it has no switch for lower-precision shortcuts")
    return {"precision_mode": "preferred_fp16" if fp16 else "enforce_fp32"}


def _ascend(request: Request) -> dict[str, Any]:
    fast, named = request.context.fast_math, request.options.ascend_precision_mode
    settings = {"precision_mode": named or ("preferred_optimal" if fast else _EXACT["npu"])}
    request.applied("ascend_precision_mode", value=settings["precision_mode"])
    reduced = settings["precision_mode"] != _EXACT["npu"]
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
    settings = _ascend(request) if kind == "npu" else _fp16(request, f"{kind}_fp16")
    if kind != "npu":
        elsewhere = f"it is for an Ascend NPU, and this runs on the {kind}"
        request.if_set(request.unsupported, **dict.fromkeys(ASCEND_OPTIONS, elsewhere))
    return {"kind": kind, "settings": settings | ({"device_id": int(number)} if number else {})}


def _report_shared_options(request: Request) -> None:
    request.if_set(
        request.unsupported,
        npu_frequency="only its C++ and Java APIs have it, and only for the Kirin NPU",
        profiling="its Python API takes no callbacks for nodes",
    )
    request.if_set(request.emulated, allocator="the model is rebuilt after a run that leaves 32 MB")
    if request.device != "cpu":
        request.if_set(request.emulated, vendor="its GPUs are NVIDIA's, and its NPUs Huawei's")
    in_process = None if request.isolated else "it is fixed at import: set isolate=True"
    request.apply_unless("verbose", in_process)


def configure(request: Request) -> Settings:
    threads = min(request.threads, request.runtime["cores"])
    capped = "it starts no more threads than the machine has cores"
    request.applied("threads", capped if threads < request.threads else "", threads)
    # With more threads than cores, they share all the cores that the worker is confined to.
    pinned = list(request.cores or ())[:threads]
    device = _device(request)
    _report_shared_options(request)
    fp16 = device["settings"]["precision_mode"] != _EXACT[device["kind"]]
    return Settings(
        {"device": device, "fp16": fp16},
        {
            "device": device,
            "threads": threads,
            "cores": pinned if len(pinned) == threads else [],
            "release": request.context.allocator == "system",
        },
        static_shapes=device["kind"] != "cpu",
    )
