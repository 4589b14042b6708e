"""Talks to ONNX Runtime, in whichever process and interpreter has it."""

import contextlib
import ctypes
import functools
import math
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.

import onnxruntime as ort

ort.disable_telemetry_events()  # The most that can be done if the application imported it first.

Source = dict[str, Any]
"""`model` is a path or bytes. `folder` has the external data. Its files are either `copied` into
memory, by location, or `mapped`. `avoided` names the optimisers to do without."""
Run = Callable[..., list[Any]]

_VERBOSE, _FATAL = 1, 4
_MODEL_CONFIG = "ORT_LOAD_CONFIG_FROM_MODEL"
_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|No Op registered|not a registered|under development|construct locale"
    "|[Nn]ot (yet |currently )?supported|[Uu]nsupported|not defined for"
)
_CPP_TRAIL = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|(?<!\S)\w+\.(cc|h):\d+ \S+ "
    r"|/\S+\.(cc|h|cpp):\d+ .*?\w\(.*?\)(::<lambda.*?>)?( const)?( \[with .*?\])? "
)

# The types that NumPy lacks: ONNX's number for each, its name in ml_dtypes and its bits.
_NARROW_TYPES = {
    "bfloat16": (16, "bfloat16", 16),
    "float8e4m3fn": (17, "float8_e4m3fn", 8),
    "float8e4m3fnuz": (18, "float8_e4m3fnuz", 8),
    "float8e5m2": (19, "float8_e5m2", 8),
    "float8e5m2fnuz": (20, "float8_e5m2fnuz", 8),
    "uint4": (21, "uint4", 4),
    "int4": (22, "int4", 4),
    "float4e2m1": (23, "float4_e2m1fn", 4),
    "float8e8m0": (24, "float8_e8m0fnu", 8),
    "uint2": (25, "uint2", 2),
    "int2": (26, "int2", 2),
}


def probe() -> dict[str, Any]:
    return {"version": ort.__version__, "devices": ["cpu"]}


def _text(error: Exception) -> str:
    """A message that names a path which isn't UTF-8 arrives as a failure to decode it."""
    return os.fsdecode(error.object) if isinstance(error, UnicodeDecodeError) else str(error)


def _cause(error: Exception) -> str:
    return _CPP_TRAIL.sub("", _text(error)).strip()


class _RawPath:
    """A path as bytes, which is how the runtime takes one that isn't UTF-8."""

    def __init__(self, path: str) -> None:
        self._path = os.fsencode(path)

    def __fspath__(self) -> bytes:
        return self._path


_loading: list[str | None] = []
_environment = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_environment.acquire,
        after_in_parent=_environment.release,
        after_in_child=_environment.release,
    )


@contextlib.contextmanager
def _ignoring_model_config() -> Iterator[None]:
    """With the variable set, the model's settings replace all of ours, and no option stops that."""
    with _environment:
        _loading.append(os.environ.pop(_MODEL_CONFIG, None))
    try:
        yield
    finally:
        with _environment:
            value = _loading.pop()  # The last load to end gets what the first one took.
            if value is not None:
                os.environ[_MODEL_CONFIG] = value


def _options(threads: int = 1, optimise: bool = True, **entries: str) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {"load_model_format": "ONNX", **entries}.items():
        options.add_session_config_entry(f"session.{key}", value)
    return options


def _session(source: Source, options: Any) -> Any:
    model = source["model"]
    if avoided := source.get("avoided"):
        options.add_session_config_entry("optimization.disable_specified_optimizers", avoided)
    if folder := source.get("folder"):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, os.fsencode(folder))
    if copied := source.get("copied"):
        contents = [np.memmap(path, mode="r") for path in copied.values()]
        sizes = [content.size for content in contents]
        options.add_external_initializers_from_files_in_memory(list(copied), contents, sizes)
    try:
        with _ignoring_model_config():
            return ort.InferenceSession(
                model if isinstance(model, bytes) else _RawPath(model),
                options,
                providers=["CPUExecutionProvider"],
                enable_fallback=0,
            )
    except Exception as error:
        kind = NotImplementedError if _UNSUPPORTED.search(_text(error)) else RuntimeError
        raise kind(_cause(error)) from None


def try_loading(source: Source) -> None:
    """Raise what opening the model would, at a fraction of the cost."""
    try:
        _session(source, _options(optimise=False, disable_prepacking="1"))
    except RuntimeError:
        _session(source, _options())  # Optimising can remove the node that it can't run.


def optimise(source: Source, target: str) -> bool:
    """Save an optimised copy, and say if it is usable. The runtime can't load all that it saves."""
    options = _options(
        optimized_model_external_initializers_file_name="weights.bin", disable_prepacking="1"
    )
    options.optimized_model_filepath = os.fsencode(target)
    try:
        _session(source, options)
        _session({"model": target}, _options(optimise=False, disable_prepacking="1"))
    except RuntimeError:
        return False
    return True


def simplify(source: Source, target: str, weights: str) -> None:
    """Save a copy with only the optimisations that keep to standard operators."""
    options = _options(optimized_model_external_initializers_file_name=weights)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = os.fsencode(target)
    _session(source, options)


def _narrow_type(value: Any) -> tuple[int, str, int] | None:
    return _NARROW_TYPES.get(value.type.lower().rpartition("(")[2].rstrip(")"))


def _to_value(array: Any, narrow: tuple[int, str, int] | None) -> Any:
    if narrow is None:
        return ort.OrtValue.ortvalue_from_numpy(array)
    number, _, bits = narrow
    data = array.reshape(-1).view(np.uint8)
    if bits < 8:  # NumPy gives each value a byte, and ONNX packs them, lowest bits first.
        rows = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
        data = np.packbits(rows, bitorder="little")
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, number)
    if data.size:
        ctypes.memmove(value.data_ptr(), data.ctypes.data, data.size)
    return value


def _from_value(value: Any, narrow: tuple[int, str, int] | None) -> Any:
    if narrow is None:
        return value.numpy().copy()
    import ml_dtypes  # Only it has these types, and only models that give them need it.

    _, name, bits = narrow
    count = math.prod(value.shape())
    data = np.empty(-(-count * bits // 8), np.uint8)
    if count:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    if bits < 8:
        rows = np.unpackbits(data, count=count * bits, bitorder="little").reshape(count, bits)
        data = np.packbits(rows, axis=1, bitorder="little")
    return data.view(getattr(ml_dtypes, name)).reshape(value.shape())


def _runner(session: Any) -> Run:
    """The session's own `run`, unless the model has types that it can't convert."""
    inputs, outputs = session.get_inputs(), session.get_outputs()
    names = [value.name for value in outputs]
    given = {value.name: _narrow_type(value) for value in inputs}
    wanted = [_narrow_type(value) for value in outputs]
    if not any([*given.values(), *wanted]):
        return functools.partial(session.run, names)
    for value in (*inputs, *outputs):
        plain = value.type.startswith("tensor(") and value.type != "tensor(string)"
        if not plain and (any(wanted) or _narrow_type(value)):
            raise NotImplementedError(
                f"it can't pass {value.name!r}, a {value.type}, together with bfloat16, float8 "
                "or smaller types: cast those inside the model"
            )

    def run(feeds: dict[str, Any], options: Any = None) -> list[Any]:
        values = {
            name: _to_value(array, given[name]) if given[name] or any(wanted) else array
            for name, array in feeds.items()
        }
        if not any(wanted):
            return list(session.run(names, values, options))
        return list(map(_from_value, session.run_with_ort_values(names, values, options), wanted))

    return run


def _until_timeout(run: Run, seconds: float, feeds: dict[str, Any]) -> list[Any]:
    options = ort.RunOptions()
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.start()
    try:
        return run(feeds, options)
    except Exception:
        if options.terminate:
            raise TimeoutError(f"the run took longer than timeout={seconds} s") from None
        raise
    finally:
        timer.cancel()


def _watching(run: Run, paths: list[str]) -> Run:
    """Writing to a mapped file changes the weights. Replacing or deleting it does no harm."""
    descriptors = {path: os.open(path, os.O_RDONLY) for path in paths}
    loaded = {path: os.fstat(descriptor).st_mtime_ns for path, descriptor in descriptors.items()}

    def check() -> None:
        for path, descriptor in descriptors.items():
            if os.fstat(descriptor).st_mtime_ns != loaded[path]:
                raise RuntimeError(f"{path} was written to while in use: load the model again")

    for descriptor in descriptors.values():
        weakref.finalize(check, os.close, descriptor)

    def watched(feeds: dict[str, Any]) -> list[Any]:
        check()
        results = run(feeds)
        check()
        return results

    return watched


def _run_error(error: Exception) -> Exception:
    cause = _cause(error)
    if _UNSUPPORTED.search(str(error)):
        return NotImplementedError(cause)
    # A node of a model that loaded fails because of the values or the shapes that reach it.
    by_input = re.search("INVALID_ARGUMENT|Non-zero status code returned while running", str(error))
    if by_input and not re.search("Failed to allocate|bad_alloc", cause):
        return ValueError(cause.replace("Non-zero status code returned while running", "in the"))
    return RuntimeError(cause)


class Network:
    def __init__(self, run: Run) -> None:
        self._run = run

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        try:
            return self._run(feeds)
        except TimeoutError:
            raise
        except Exception as error:
            raise _run_error(error) from None


def open_network(
    source: Source,
    optimised: bool,
    threads: int,
    entries: dict[str, str],
    verbose: bool,
    timeout: float | None,
) -> Network:
    def session(optimise: bool) -> Any:
        options = _options(threads, optimise, **entries)
        options.log_severity_level = _VERBOSE if verbose else _FATAL
        return _session(source, options)

    try:
        run = _runner(session(optimise=not optimised))
    except RuntimeError:  # Its optimiser fails on some models that it can run.
        run = _runner(session(optimise=False))
    if timeout:
        run = functools.partial(_until_timeout, run, timeout)
    if mapped := source.get("mapped"):
        run = _watching(run, mapped)
    return Network(run)
