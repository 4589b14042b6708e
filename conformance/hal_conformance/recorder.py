"""Saving a case's last model and request while it runs, so that a crash or a hang loses nothing."""

import contextlib
import functools
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx

import hal
from hal.config.command_line import TUNING, flags
from hal.plugin.preparation import Preparation
from hal.session.inputs import InputChecker
from hal.storage import npz
from hal_conformance.comparison import Tolerance, outputs_difference

Answer = Literal["none", "right", "wrong", "unchecked"]
STATE = "state.json"
INPUTS, EXPECTED, ACTUAL, REWRITTEN = "inputs.npz", "expected.npz", "actual.npz", "rewritten.onnx"
FILES = ("model.onnx", "model.tflite", REWRITTEN, INPUTS, EXPECTED, ACTUAL, STATE)


@dataclass(frozen=True)
class _Expectation:
    model: Any
    feeds: Mapping[str, Any]
    outputs: Mapping[str, Any]
    tolerance: Tolerance


@dataclass(frozen=True)
class _Load:
    content: bytes
    flags: Sequence[str]
    source: bytes


def _content(model: Any) -> bytes:
    if isinstance(model, str | Path):
        with contextlib.suppress(Exception):  # With its external data, if it is ONNX.
            return bytes(onnx.load(model).SerializeToString())
        return Path(model).read_bytes() if Path(model).is_file() else b""
    return bytes(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    a, b = ({name: x.tobytes() for name, x in npz.flattened(each)} for each in (first, second))
    return a == b


class _Recorder:
    def __init__(self, folder: Path, backend: str) -> None:
        self._folder, self.backend = folder, backend
        self._lock = threading.Lock()
        self._rewritten: dict[bytes, bytes] = {}
        self._saved = b""
        self.expectation: _Expectation | None = None

    def _save(self, load: _Load, answer: Answer, arrays: Mapping[str, Mapping[str, Any]]) -> None:
        model = "model.tflite" if load.content[4:8] == b"TFL3" else "model.onnx"
        with self._lock:
            self._saved = load.content
            for name in FILES:
                (self._folder / name).unlink(missing_ok=True)
            (self._folder / model).write_bytes(load.content)
            if rewritten := self._rewritten.get(load.content):
                (self._folder / REWRITTEN).write_bytes(rewritten)
            for name, values in arrays.items():
                npz.write_arrays(self._folder / name, values)
            state = {"model": model, "flags": load.flags, "answer": answer}
            (self._folder / STATE).write_text(json.dumps(state))

    def load(self, model: Any, context: hal.Context, source: Any) -> "hal.Session":
        arguments = list(flags(context.without(*TUNING), self.backend))
        load, arrays = _Load(_content(model), arguments, _content(source)), {}
        if (wanted := self.expectation) and _content(wanted.model) == load.source:
            arrays = {INPUTS: wanted.feeds, EXPECTED: wanted.outputs}
        self._save(load, "none", arrays)
        session = hal.load(model, self.backend, context)
        session.run = functools.partial(self._run, session, load)  # type: ignore[method-assign]
        return session

    def graph(self, model: Any) -> Any:
        """As the plugin first gets it, before its own changes."""
        import onnx_ir as ir

        if not model.meta.get("recorded"):
            model.meta["recorded"] = True
            content = self._rewritten[self._saved] = ir.to_proto(model).SerializeToString()
            (self._folder / REWRITTEN).write_bytes(content)
        return model

    def _run(self, session: "hal.Session", load: _Load, inputs: Any, **keywords: Any) -> Any:
        run = functools.partial(hal.Session.run, session, inputs, **keywords)
        arrays: dict[str, Mapping[str, Any]] = {}
        with contextlib.suppress(hal.InputError):  # Some cases give bad inputs on purpose.
            arrays[INPUTS] = InputChecker.for_model(session.description).check(inputs)
        if not arrays:
            return run()
        wanted = self.expectation
        if wanted and _content(wanted.model) == load.source and _same(wanted.feeds, arrays[INPUTS]):
            arrays |= {INPUTS: wanted.feeds, EXPECTED: wanted.outputs}
        self._save(load, "none", arrays)
        outputs = run()
        answer: Answer = "unchecked"
        if wanted and EXPECTED in arrays:
            differs = outputs_difference(outputs, [*wanted.outputs.values()], wanted.tolerance)
            answer = "wrong" if differs else "right"
        self._save(load, answer, arrays | {ACTUAL: outputs})
        return outputs


_active: list[_Recorder] = []


def load(model: Any, backend: str, context: hal.Context, source: Any) -> "hal.Session":
    """As `hal.load`. `source` is the case's own model, which may be in another format."""
    if _active and _active[0].backend == backend:
        return _active[0].load(model, context, source)
    return hal.load(model, backend, context)


def expect(
    model: Any, feeds: Mapping[str, Any], outputs: Mapping[str, Any], tolerance: Tolerance
) -> None:
    """Name the right outputs of the next run: before the load, if that may be what fails."""
    for recorder in _active:
        recorder.expectation = _Expectation(model, feeds, outputs, tolerance)


@contextlib.contextmanager
def recording(folder: Path, backend: str) -> Iterator[None]:
    """Only a failed case's second run is recorded, so that no verdict depends on this."""
    from unittest import mock

    recorder, graph = _Recorder(folder, backend), Preparation.graph
    _active.append(recorder)
    try:
        # Lowering the model again would have to guess the shapes and the piece that the plugin got.
        with mock.patch.object(Preparation, "graph", lambda job: recorder.graph(graph(job))):
            yield
    finally:
        _active.clear()
