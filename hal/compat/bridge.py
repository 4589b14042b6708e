"""The hal session behind an InferenceSession, and a plain one for what hal can't do."""

import contextlib
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal.compat import errors, inputs, options
from hal.compat.metadata import node_args
from hal.compat.native import import_runtime
from hal.compat.weights import with_weights
from hal.config import registry
from hal.config.backend import REFERENCE
from hal.config.context import Context
from hal.config.report import APPLICATION, LiveReport, Outcome, Status
from hal.errors import (
    ContextError,
    Error,
    InputError,
    ModelError,
    UnsupportedError,
    printable,
)
from hal.loading import load_planned
from hal.runtime.base import Call
from hal.session.inputs import InputChecker
from hal.session.session import Session, call_for, runner_of
from hal.system import forking

ort = import_runtime()
_PLAIN = Call()
_announced: set[tuple[int, str]] = set()


@dataclass(frozen=True)
class Arguments:
    """Those of the constructor."""

    model: str | bytes
    """A path is absolute, since it may be opened later."""
    options: Any
    providers: dict[str, dict[str, str]]
    keywords: Mapping[str, Any]
    backend: str | None
    context: Context
    quiet: bool

    def open_plain(self) -> Any:
        available = ort.get_available_providers()  # It has warned of the others already.
        providers = [pair for pair in self.providers.items() if pair[0] in available]
        kind = ort.InferenceSession
        session, construct = kind.__new__(kind), getattr(kind, "_unpatched_init", kind.__init__)
        construct(session, self.model, self.options, providers or None, **self.keywords)
        return session

    def read_plain(self) -> Any:
        """The runtime's native session, with its shapes inferred, but not prepared for running."""
        settings = ort.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        loader = ort.capi.onnxruntime_pybind11_state.InferenceSession
        return loader(settings, self.model, isinstance(self.model, str), False)

    @property
    def allows_plain(self) -> bool:
        on_another = self.backend and registry.plugin(self.backend).name != REFERENCE
        return not (on_another or self.context.strict)


def _status(session: Session) -> str:
    report, context = session.report, session.context
    where = f"runs on {session.backend} ({report['devices'].value[0]})"
    if context.fallback not in (None, session.backend):
        where += f" with {context.fallback} as its fallback"
    if context.record_dir:
        where += ", recording its inputs"
    if tunings := runner_of(session).plan.tuning.values():
        applies, how = max(tunings)
        return f"{where}, {'tuned' if applies else 'not tuned'}: {how}"
    return f"{where}, not tuned"


class Bridge:
    def __init__(self, arguments: Arguments) -> None:
        self.arguments = given = arguments
        self.name = given.model if isinstance(given.model, str) else "a model in memory"
        self.session: Session | None = None
        self.opened_ns = time.time_ns()
        self._pid = os.getpid()
        self._plain: Any = None
        self._latest_call: tuple[object, Call | None] = None, None
        self._lock = forking.Lock()
        wishes = options.translate(given.options, given.providers, given.keywords, given.context)
        try:
            if wishes.obstacle:
                raise UnsupportedError(wishes.obstacle)
            model = with_weights(given.model, wishes)
            session = load_planned(model, given.backend, wishes.merged(), wishes.plan)
        except Error as error:
            # The runtime may go on with provider options that hal refuses, if only on the CPU.
            native = isinstance(error, ContextError) and "provider_options" in str(error)
            if not (native or isinstance(error, ModelError | UnsupportedError)):
                raise errors.also_native(error) from None
            plain = self._instead_of_hal(error)
            sides = plain.get_inputs(), plain.get_outputs(), plain.get_overridable_initializers()
            self.inputs, self.outputs, self.overridable = sides
            self._announce("runs on plain ONNX Runtime, not tuned")  # Programs filter warnings.
            return
        if wishes.writes_files:
            given.open_plain()
        load = (lambda: given.open_plain()._sess) if wishes.overrides else given.read_plain
        self.inputs, self.outputs, self.overridable = node_args(session, load, wishes.overrides)
        self.session = session
        self._output_names = {spec.name for spec in session.outputs}
        self._check = InputChecker.for_model(session.description).check
        self._announce(_status(session))

    def __reduce__(self) -> tuple[Any, ...]:
        """It loads the model again. SessionOptions don't pickle, so then neither does this."""
        return Bridge, (self.arguments,)

    def _announce(self, status: str) -> None:
        line = printable(f"hal: {self.name} {status}").replace("\n", " ")
        key = hash(self.arguments.model), line
        if not self.arguments.quiet and key not in _announced and sys.stderr:
            _announced.add(key)
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write(f"{line}\n")

    def _instead_of_hal(self, error: Error) -> Any:
        """If the runtime refuses the model too, the error is also of the class that it raises."""
        named = not isinstance(self.arguments.model, str) or self.name in str(error)
        if not (named or self.arguments.allows_plain):  # An application may load many models.
            error.args = (f"{printable(self.name)}: {error}",)
        try:
            if self.arguments.allows_plain:
                self.plain()
            elif isinstance(error, ModelError):
                self.arguments.read_plain()
        except Exception as native:
            error.args = (f"{error}\nONNX Runtime says: {native}",)
            raise errors.also_native(error, *errors.class_to_keep(native)) from None
        return self._resort_to_plain(error)

    def plain(self) -> Any:
        """The runtime's own session, opened on first use."""
        with self._lock:
            if self._plain is None:
                self._plain = self.arguments.open_plain()
            return self._plain

    def plain_for(self, what: str) -> Any:
        """The plain session, for a run with something that hal doesn't take."""
        if self.session is None:
            return self._plain
        return self._resort_to_plain(UnsupportedError(f"hal doesn't take {what}"))

    def _resort_to_plain(self, cause: Error) -> Any:
        if not self.arguments.allows_plain:
            raise errors.also_native(cause) from None
        if self._note("plain_onnxruntime", True, str(cause)):
            lack = "without hal's options and checks"
            LiveReport().warn(f"{self.name} runs on plain ONNX Runtime, {lack}: {cause}")
        return self.plain()

    def _note(self, name: str, value: Any, reason: str) -> bool:
        """Put something unsupported in the report, and say whether it is news."""
        outcomes = runner_of(self.session).request.outcomes if self.session else {}
        before = outcomes.get(name)
        outcomes[name] = Outcome(value, Status.UNSUPPORTED, reason, APPLICATION)
        return before != outcomes[name]

    def run(self, names: Sequence[str] | None, feeds: Any, run_options: Any) -> Any:
        if (session := self.session) is None:
            return self._plain.run(names, feeds, run_options)
        wanted = names if names and {*names} != self._output_names else None
        try:
            if run_options is None:
                results = session.run(feeds, outputs=wanted)
            elif (entries := options.run_entries(run_options)) is None:
                return self.plain_for("LoRA adapters").run(names, feeds, run_options)
            else:
                # Other backends can't be stopped, so `terminate` is checked around the run.
                call: Any = self._call(session, run_options, entries)
                if run_options.terminate:
                    raise errors.terminated()
                results = session.run(feeds, outputs=wanted, options=call)
                if run_options.terminate:
                    raise errors.terminated()
        except Error as error:
            if run_options is not None and run_options.terminate:
                raise errors.terminated() from None
            if isinstance(error, InputError):
                return self._run_converted(session, names, feeds, run_options, error)
            raise errors.also_native(error) from None
        return [results[name] for name in names] if names else [*results.values()]

    def _call(self, session: Session, run_options: Any, entries: Any) -> Call | None:
        runner = runner_of(session)
        key = run_options, run_options.logid, entries, id(runner), os.getpid()
        if (latest := self._latest_call)[0] == key:  # Making one takes longer than a small run.
            return latest[1]
        try:
            call = call_for(session, options.run_options(run_options.logid, entries))
        except ContextError as error:
            if session.context.strict:
                raise
            self._note("RunOptions", dict(entries), str(error))
            call = None
        here = not (runner.request.isolated or session.context.fallback)
        if session.backend != REFERENCE or not here or entries or os.getpid() != self._pid:
            for name, value in options.run_attributes(run_options):
                reason = "it holds only on ONNX Runtime in this process, without entries"
                if session.context.strict:
                    raise UnsupportedError(f"RunOptions.{name} is unsupported: {reason}")
                self._note(f"RunOptions.{name}", value, reason)
            return call
        call = call or _PLAIN
        settings = {**call.settings.get(REFERENCE, {}), "callers_options": run_options}
        call = Call(call.timeout, call.tag, {REFERENCE: settings})
        self._latest_call = key, call
        return call

    def _run_converted(
        self, session: Session, names: Any, feeds: Any, run_options: Any, error: InputError
    ) -> Any:
        if not self._refusal(feeds):  # The values or the outputs' names were at fault.
            raise errors.also_native(error) from None
        required = [x.name for x in self.inputs if not x.type.startswith("optional")]
        if missing := [name for name in required if name not in feeds]:
            text = f"Required inputs ({missing}) are missing from input feed ({list(feeds)})."
            raise errors.also_native(InputError(text), ValueError) from None
        if not all(map(inputs.on_host, feeds.values())):
            plain = self.plain_for("inputs that are sparse or on a device")
            return plain.run(names, feeds, run_options)
        feeds = inputs.converted(feeds, session.inputs, session.overridable_inputs)
        if refusal := self._refusal(feeds):
            raise errors.also_native(refusal) from None
        return self.run(names, feeds, run_options)

    def _refusal(self, feeds: Any) -> InputError | None:
        try:
            self._check(feeds)
        except InputError as error:
            return error
        return None
