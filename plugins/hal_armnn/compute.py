"""Which of Arm NN's own backends a session uses, and where each node ends up."""

from collections.abc import Mapping, Sequence
from typing import Any

from hal.plugin import BackendUnavailableError, Context, ContextError, Request, first_present
from hal_armnn.options import ArmNNOptions

SLOW = "CpuRef is Arm NN's slow reference"
_DEVICES = {"GpuAcc": "gpu", "CpuAcc": "cpu", "CpuRef": "cpu"}
_DEFAULTS = {"gpu": ("GpuAcc", "CpuAcc", "CpuRef"), "cpu": ("CpuAcc", "CpuRef")}


def _present(wanted: Sequence[str], runtime: Mapping[str, Any]) -> list[str]:
    return [name for name in dict.fromkeys(wanted) if name in runtime["compute"]]


def _why_missing(wanted: Sequence[str], runtime: Mapping[str, Any]) -> str:
    missing = [name for name in dict.fromkeys(wanted) if name not in runtime["compute"]]
    why = f" ({runtime['no_gpu']})" if "GpuAcc" in missing else ""
    return f"this Arm NN has no {' or '.join(missing)}{why}" if missing else ""


def choose_device(context: Context, options: ArmNNOptions, runtime: Mapping[str, Any]) -> str:
    wanted = ["gpu" if device == "gpu:0" else device for device in context.devices]
    if options.compute is None:
        try:
            return first_present("armnn", wanted, runtime["devices"])
        except BackendUnavailableError as error:
            why = f". {runtime['no_gpu']}" if "gpu" in wanted else ""
            raise BackendUnavailableError(f"{error}{why}") from None
    if not (compute := _present(options.compute, runtime)):
        raise BackendUnavailableError(
            f"{_why_missing(options.compute, runtime)}, only {', '.join(runtime['compute'])}: "
            "list that in `compute` too"
        )
    device = _DEVICES[compute[0]]
    if "devices" in context.given() and device not in wanted:
        raise ContextError(
            f"compute would run the model on {compute[0]}, but devices doesn't list the {device}"
        )
    return device


def preferences(request: Request) -> list[str]:
    """Each layer runs on the first of these that has it."""
    return _present(request.options.compute or _DEFAULTS[request.device], request.runtime)


def report_preferences(request: Request) -> None:
    compute = preferences(request)
    notes = [_why_missing(request.options.compute or _DEFAULTS[request.device], request.runtime)]
    if "CpuRef" in compute:
        notes.append(SLOW if compute[0] == "CpuRef" else f"{SLOW}, for layers that the others lack")
    request.applied("compute", "; ".join(filter(None, notes)), tuple(compute))
    if compute[0] == "CpuRef" and not request.options.compute:
        request.warn(
            f"{SLOW}, and the only CPU backend that it has here. "
            "Set the option compute='CpuRef' if that is what you want"
        )


def report_placement(request: Request, backends: Mapping[str, Sequence[str]]) -> None:
    """`backends` has those that run each node's layers."""
    compute, slow = preferences(request), []
    for node, used in backends.items():
        last = max(used, key=compute.index)
        if last != compute[0]:
            part = "it" if len(used) == 1 else "part of it"
            request.place(node, _DEVICES[last], f"{compute[0]} leaves {part} to {last}")
            slow += [node] if last == "CpuRef" else []
    if slow and not request.options.compute:
        others = f" and {len(slow) - 1} more" if len(slow) > 1 else ""
        request.warn(f"{SLOW}, and it runs node {slow[0]!r}{others}: see session.placement")
