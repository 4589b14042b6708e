"""Reading the metadata keys `ort_config` and `tuning_results`.

The runtime's own reading would throw the caller's settings away, and could write a profile.
"""

import os
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hal.plugin import Model, ModelConfig, ModelError, ResultsFormat, hookimpl
from hal_onnxruntime.options import OnnxRuntimeOptions, OnnxRuntimeRunOptions

_KEY, _VARIABLE = "ort_config", "ORT_LOAD_CONFIG_FROM_MODEL"
_LONGEST_CONFIG = 64 << 10
_MOST_RESULTS = 1024
_Threads = Annotated[int, Field(ge=0, le=1024)]
_Switch = Annotated[int, Field(ge=0, le=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)


class _SessionOptions(_Strict):
    """For threads, 0 stands for the default."""

    intra_op_num_threads: _Threads = 0
    inter_op_num_threads: _Threads = 0
    execution_mode: _Switch | None = None
    graph_optimization_level: int | None = None
    enable_profiling: _Switch = 0


class _Config(_Strict):
    session_options: _SessionOptions = Field(default_factory=_SessionOptions)
    run_options: dict[str, Any] = {}


class _Results(_Strict):
    ep: str
    validators: dict[str, str]
    results: dict[str, dict[str, Annotated[int, Field(ge=-(2**31), lt=2**31, strict=False)]]]


def _cause(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(map(str, problem["loc"]))
    return f"at {where!r:.100}: {problem['msg']}" if where else problem["msg"]


def _parsed(text: str | None) -> _Config:
    if text is None or len(text) > _LONGEST_CONFIG:
        raise ValueError(f"its value is over {_LONGEST_CONFIG >> 10} KiB")
    try:
        return _Config.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(_cause(error)) from None


def _run_options(config: _Config) -> dict[str, Any]:
    """Only the entries that hal knows, since others can name a file or a library."""
    names = OnnxRuntimeRunOptions.model_fields.keys() - OnnxRuntimeRunOptions.tables
    known = {*names, *map(OnnxRuntimeRunOptions.native_name, names)}
    entries = {key: value for key, value in config.run_options.items() if key in known}
    for key, value in entries.items():
        if not isinstance(value, str | int):
            raise ValueError(f"the run option {key!r} needs text or an integer")
    return entries


def _translated(config: _Config) -> ModelConfig:
    session, run_options = config.session_options, _run_options(config)
    unknown = [
        *(config.model_extra or ()),
        *(f"session_options.{key}" for key in session.model_extra or ()),
        *(f"run_options.{key}" for key in config.run_options if key not in run_options),
    ]
    ignored = {ascii(key[:100])[1:-1]: "a model can't set it" for key in unknown}
    if session.enable_profiling:
        reason = "a model can't have files written: set profiling=True"
        ignored["session_options.enable_profiling"] = reason
    options = {
        "inter_op_threads": session.inter_op_num_threads or None,
        "execution_mode": session.execution_mode,
        "graph_optimization_level": session.graph_optimization_level,
    }
    return ModelConfig(
        _KEY,
        fields={"threads": session.intra_op_num_threads} if session.intra_op_num_threads else {},
        options={name: value for name, value in options.items() if value is not None},
        run_options=run_options,
        ignored=ignored,
    )


@hookimpl
def hal_model_config(model: Model, options: OnnxRuntimeOptions) -> ModelConfig | None:
    if _KEY not in model.description.metadata:
        return None
    if options.read_model_config is False:
        return ModelConfig(_KEY, unread="read_model_config is off")
    if not (options.read_model_config or os.environ.get(_VARIABLE) == "1"):
        return ModelConfig(_KEY, unread=f"it is read only with read_model_config or {_VARIABLE}=1")
    try:
        return _translated(_parsed(model.description.metadata[_KEY]))
    except ValueError as error:
        raise ModelError(
            f"the metadata key {_KEY!r} of {model.name} is malformed: {error}"
        ) from None


def _checked_results(listed: Any) -> list[dict[str, Any]]:
    if not isinstance(listed, list) or len(listed) > _MOST_RESULTS:
        raise ValueError(f"expected a list of up to {_MOST_RESULTS} sets of results")
    try:
        parsed = [_Results.model_validate(results) for results in listed]
    except ValidationError as error:
        raise ValueError(_cause(error)) from None
    # CUDA gives a set of results even when nothing was tuned.
    return [x.model_dump(include=set(_Results.model_fields)) for x in parsed if x.results]


@hookimpl
def hal_tuning_results_format() -> ResultsFormat:
    return ResultsFormat("tuning_results", _checked_results, {"tunable_ops": True})
