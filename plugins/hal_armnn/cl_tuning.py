"""The OpenCL tuner's work-group sizes: in its own file, and as hal's tuning results."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StringConstraints, TypeAdapter, ValidationError

from hal.plugin import ContextError, Request, ResultsFormat, replacing

Table = dict[str, list[int]]
"""By kernel, the three sizes of a work group, and in some files a batch size modifier."""

OPTIONS = (
    "cl_tuned_parameters_file",
    "cl_tuned_parameters_mode",
    "cl_tuning_level",
    "mlgo_cl_tuned_parameters_file",
)
_LARGEST_FILE = 64 << 20
_HEADERS = ("lws", "lws wbsm")
_Kernel = Annotated[str, StringConstraints(pattern=r"^[!-:<-~]{1,4096}$")]
_Size = Annotated[int, Field(ge=0, lt=2**20)]
_Modifier = Annotated[int, Field(gt=-(2**20), lt=2**20)]
_Sizes = tuple[_Size, _Size, _Size] | tuple[_Size, _Size, _Size, _Modifier]
_TABLE: TypeAdapter[Any] = TypeAdapter(dict[_Kernel, _Sizes])


def _checked(table: object) -> Table:
    try:
        checked = {kernel: list(sizes) for kernel, sizes in _TABLE.validate_python(table).items()}
        wrong = [kernel for kernel, sizes in checked.items() if any(sizes[:3]) != all(sizes[:3])]
    except ValidationError as error:
        wrong = [str((*error.errors()[0]["loc"], table)[0])]
    if wrong:
        raise ValueError(f"{wrong[0]!a:.80} isn't a kernel with the three sizes of a work group")
    return checked


def parsed(text: str) -> Table:
    rows = [line.split(";") for line in text.splitlines() if line and line not in _HEADERS]
    return _checked({kernel: sizes for kernel, *sizes in rows})


def _as_text(table: Table) -> str:
    width = max(map(len, table.values()), default=3)
    rows = (";".join(map(str, [kernel, *(*table[kernel], 0)[:width]])) for kernel in sorted(table))
    return "\n".join([_HEADERS[width - 3], *rows, ""])


def _checked_results(results: Any) -> list[dict[str, Any]]:
    if not isinstance(results, list) or not all(isinstance(item, Mapping) for item in results):
        raise ValueError("expected a list of objects")
    table: Table = {}
    for result in results:  # A session has one for each set of shapes.
        table |= _checked(result.get("work_groups"))
    return [{"work_groups": table}] if table else []


RESULTS = ResultsFormat("armnn.tuning_results", _checked_results)


def _read(path: Path) -> Table:
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it isn't a file of at most {_LARGEST_FILE >> 20} MB")
        return parsed(path.read_text("ascii"))
    except (ValueError, OSError) as error:
        raise ContextError(f"cl_tuned_parameters_file {path} is damaged: {error}") from None


def _from_file(request: Request) -> Table:
    path, update = request.options.cl_tuned_parameters_file, _updates(request)
    if not update:
        request.if_set(request.unsupported, cl_tuning_level="it needs a file in update mode")
    if path is None:
        request.if_set(request.unsupported, cl_tuned_parameters_mode="it needs a file")
        return {}
    if update and not os.access(path.parent, os.W_OK):
        raise ContextError(f"cl_tuned_parameters_file can't be written at {path}")
    if not (update or path.exists()):
        raise ContextError(f"cl_tuned_parameters_file {path} is missing: load once in update mode")
    table = _read(path) if path.exists() else {}
    request.applied("cl_tuned_parameters_file", f"it had {len(table)} kernels")
    for name in OPTIONS[1 : 2 + update]:
        request.applied(name)
    return table


def _from_results(request: Request) -> Table:
    try:
        results = _checked_results([*request.tuning_results])
    except ValueError as error:
        raise ContextError(f"the tuning results are malformed: {error}") from None
    table: Table = results[0]["work_groups"] if results else {}
    if table:
        request.applied("tuning_results", f"the work groups of {len(table)} kernels", 1)
    return table


def _updates(request: Request) -> bool:
    options = request.options
    return bool(options.cl_tuned_parameters_file) and options.cl_tuned_parameters_mode == "update"


def settings(request: Request, obstacle: str | None) -> dict[str, Any] | None:
    """For the driver, unless there is an `obstacle` to using the tuner."""
    if obstacle:
        request.if_set(request.unsupported, **dict.fromkeys(OPTIONS, obstacle))
        if request.tuning_results:
            request.unsupported("tuning_results", obstacle, 0)
        return None
    if heuristics := request.options.mlgo_cl_tuned_parameters_file:
        if not heuristics.is_file():
            raise ContextError(f"mlgo_cl_tuned_parameters_file {heuristics} is missing")
        request.applied("mlgo_cl_tuned_parameters_file")
    update = _updates(request)
    return {
        "table": _as_text(_from_results(request) | _from_file(request)),
        "update": update,
        "level": request.options.cl_tuning_level if update else request.context.tuning_level,
        "heuristics": heuristics and str(heuristics),
    }


def opened(request: Request, info: Mapping[str, Any]) -> None:
    """Add what the load has tuned to the file, beside what other sessions have added since."""
    if info["bad_heuristics"]:
        path = request.options.mlgo_cl_tuned_parameters_file
        raise ContextError(f"mlgo_cl_tuned_parameters_file {path} is damaged, or isn't MLGO")
    if info["tuned"] is None:
        return
    import filelock  # Late, as importing it hooks every fork.

    path = request.options.cl_tuned_parameters_file
    try:
        target = path.resolve()  # So that every link to the file takes the same lock.
        with filelock.FileLock(target.with_name(f".{target.name}.lock")):
            before = _read(path) if path.exists() else None
            if (table := parsed(info["tuned"]) | (before or {})) != before:
                with replacing(path) as file:
                    file.write(_as_text(table).encode())
    except OSError as error:
        raise ContextError(
            f"cl_tuned_parameters_file can't be written at {path}: {error}"
        ) from None
