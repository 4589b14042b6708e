"""Talks to ONNX Runtime, in whichever process and interpreter has it."""

import functools
import os
import threading
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.

import onnxruntime as ort

ort.disable_telemetry_events()  # The most that can be done if the application imported it first.

_VERBOSE, _FATAL = 1, 4


def probe() -> dict[str, Any]:
    return {"version": ort.__version__, "devices": ["cpu"]}


def _session(model: str | bytes, options: Any) -> Any:
    try:
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        if type(error).__name__ == "NotImplemented":
            raise NotImplementedError(error) from None
        raise


def optimise(model: str | bytes, target: str) -> None:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL
    options.optimized_model_filepath = target
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights.bin"
    )
    _session(model, options)


class Network:
    def __init__(self, session: Any, timeout: float | None) -> None:
        names = [output.name for output in session.get_outputs()]
        self._run = functools.partial(session.run, names)
        self._timeout = timeout
        self.run: Any = self._run_until_timeout if timeout else self._run

    def _run_until_timeout(self, feeds: dict[str, Any]) -> Any:
        options = ort.RunOptions()
        timer = threading.Timer(self._timeout or 0, setattr, (options, "terminate", True))
        timer.start()
        try:
            return self._run(feeds, options)
        except Exception:
            if options.terminate:
                raise TimeoutError(f"the run took longer than timeout={self._timeout} s") from None
            raise
        finally:
            timer.cancel()


def open_network(
    model: str | bytes,
    optimised: bool,
    threads: int,
    entries: dict[str, str],
    verbose: bool,
    timeout: float | None,
) -> Network:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _VERBOSE if verbose else _FATAL
    if optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return Network(_session(model, options), timeout)
