"""Making the runtime's sessions."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

# From where they are defined, since applications rebind the package's names to force options.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

from .causes import cause_of, load_error

Source = dict[str, Any]
"""`model` is a path or bytes. `folder` has the external data. Its files are either `copied` into
memory, by location, or `mapped`. `avoided` names the optimisers to do without, and `entries` are
session entries that it needs. `libraries` have its custom operators. `format` is "ORT" for the
runtime's own."""

CPU = "CPUExecutionProvider"
OLDER = tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32)
"""It may have faults that the version which hal is developed on no longer has."""
COPIES_FILES = hasattr(ort.SessionOptions, "add_external_initializers_from_files_in_memory")
_VERBOSE, _FATAL = 1, 4
_MODEL_CONFIG = "ORT_LOAD_CONFIG_FROM_MODEL"
_AVOIDED = "optimization.disable_specified_optimizers"
_FORMAT = "session.load_model_format"
_UNPACKED = {"session.disable_prepacking": "1"}
_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"


class _Session(InferenceSession):  # type: ignore[misc]
    """It never goes on with another provider. Version 1.22 has no argument for that."""

    _enable_fallback = property(lambda self: False, lambda self, value: None)


class _RawPath:
    """A path as bytes, which is how the runtime takes one that isn't UTF-8."""

    def __init__(self, path: str) -> None:
        self._path = os.fsencode(path)

    def __fspath__(self) -> bytes:
        return self._path


_loading: list[None] = []
_environment = threading.Lock()


@contextlib.contextmanager
def _ignoring_model_config() -> Iterator[None]:
    """With the variable set, the model's settings replace all of ours, and no option stops that.

    It is hidden from native code only: `os.environ` keeps it.
    """
    with _environment:
        _loading.append(None)
        if _MODEL_CONFIG in os.environ:
            os.unsetenv(_MODEL_CONFIG)
    try:
        yield
    finally:
        with _environment:
            _loading.pop()
            if not _loading and _MODEL_CONFIG in os.environ:
                os.putenv(_MODEL_CONFIG, os.environ[_MODEL_CONFIG])


def session_options(
    entries: Mapping[str, str], level: str = "all", threads: int = 1, verbose: bool = False
) -> Any:
    options = SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _VERBOSE if verbose else _FATAL
    name = "ORT_DISABLE_ALL" if level == "disable" else f"ORT_ENABLE_{level.upper()}"
    if not hasattr(ort.GraphOptimizationLevel, name):
        raise NotImplementedError(f"version {ort.__version__} has no optimisation level {level}")
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, name)
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def new_session(source: Source, options: Any, providers: Sequence[Any] | None = (CPU,)) -> Any:
    """`providers` is None if the options have them."""
    model = source["model"]
    if folder := source.get("folder"):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, os.fsencode(folder))
    # Version 1.22 can't be given the files. It maps them, and follows any link.
    if (copied := source.get("copied")) and COPIES_FILES:
        contents = [np.memmap(path, mode="r") for path in copied.values()]
        sizes = [content.size for content in contents]
        options.add_external_initializers_from_files_in_memory(list(copied), contents, sizes)
    for library in source.get("libraries", ()):
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            raise ImportError(f"custom_op_libraries: {cause_of(error)}") from None
    for key, value in {_FORMAT: source.get("format", "ONNX"), **source.get("entries", {})}.items():
        try:
            options.get_session_config_entry(key)  # The caller's own comes first.
        except RuntimeError:
            options.add_session_config_entry(key, value)
    avoided = source.get("avoided", [])
    with contextlib.suppress(RuntimeError):  # Ours would replace those that an entry names.
        avoided = [*avoided, *options.get_session_config_entry(_AVOIDED).split(";")]
    session = _Session.__new__(_Session)
    # `hal.patch` keeps the constructor that it replaces under this name.
    construct = getattr(InferenceSession, "_unpatched_init", InferenceSession.__init__)
    try:
        with _ignoring_model_config():
            construct(
                session,
                model if isinstance(model, bytes) else _RawPath(model),
                options,
                providers,
                read_config_from_model=0,
                disabled_optimizers=avoided,
            )
    except Exception as error:
        raise load_error(error) from None
    return session


def try_loading(source: Source) -> None:
    """Raise what opening the model would, at a fraction of the cost."""
    try:
        new_session(source, session_options(_UNPACKED, "disable"))
    except RuntimeError:
        new_session(
            source, session_options({})
        )  # Optimising can remove the node that it can't run.


def optimise(source: Source, target: str) -> bool:
    """Save an optimised copy, and say if it is usable. The runtime can't load all that it saves."""
    options = session_options({_WEIGHTS_FILE: "weights.bin", **_UNPACKED})
    options.optimized_model_filepath = os.fsencode(target)
    try:
        inputs = len(new_session(source, options).get_inputs())
        copy = {"model": target, "libraries": source.get("libraries", ())}
        # In IR version 3, constants that it merges stay behind as required inputs.
        return len(new_session(copy, session_options(_UNPACKED, "disable")).get_inputs()) == inputs
    except RuntimeError:
        return False


def simplify(source: Source, target: str, weights: str) -> None:
    """Save a copy with only the optimisations that keep to standard operators."""
    options = session_options({_WEIGHTS_FILE: weights}, "basic")
    options.optimized_model_filepath = os.fsencode(target)
    new_session(source, options)
