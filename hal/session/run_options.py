"""From `RunOptions` to what a network needs for one run, with an outcome for each entry."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hal.config import registry
from hal.config.options import overlaid
from hal.config.report import Outcome, Status
from hal.errors import ContextError
from hal.plugin.request import RunRequest
from hal.runtime.base import Call

if TYPE_CHECKING:
    from hal.config.run_options import RunOptions
    from hal.session.engine import EngineFactory

_REMEMBERED = 256
Entries = Mapping[str, Mapping[str, Any]]


@functools.cache
def _public_class() -> type[RunOptions]:
    """Most programs never import it, and an import statement costs as much as a small run."""
    from hal.config.run_options import RunOptions

    return RunOptions


class RunOptionsTranslator:
    """Asks the plugins once for each distinct set of options."""

    def __init__(self, factories: Sequence[EngineFactory]) -> None:
        """The first factory is the session's own backend's, and the other its fallback's."""
        self._factories = factories
        self._request = request = factories[0].request
        in_process = not all(each.request.isolated for each in factories)
        may_copy = request.context.isolate is None and not request.model.description.stateful
        self.can_isolate = in_process and may_copy and os.name == "posix"
        """A run with a timeout goes to a second copy of the network, in a worker."""
        self._known: dict[RunOptions, tuple[Call, Mapping[str, Outcome]]] = {}
        self._warned: set[tuple[str, str]] = set()
        self.default = self._translate(None, None, {})[0] if request.context.run_options else None

    def of(self, options: RunOptions | Call | None) -> Call | None:
        if options is None or isinstance(options, Call):
            return options or self.default
        if not isinstance(options, _public_class()):
            raise ContextError(f"options must be a hal.RunOptions, not {type(options).__name__}")
        if (known := self._known.get(options)) is None:
            known = self._translate(options.timeout, options.tag, options.options)
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[options] = known
        call, outcomes = known
        self._request.outcomes.update(outcomes)
        return call

    def _ask(
        self, factory: EngineFactory, timeout: float | None, tag: str | None, entries: Entries
    ) -> tuple[RunRequest, dict[str, Any] | None]:
        session, name = factory.request, factory.plugin.name
        defaults, own = session.context.run_options.get(name, {}), entries.get(name, {})
        sources = {key: session.sources.get(f"run.{name}.{key}", "caller") for key in defaults}
        request = RunRequest(
            session=session,
            settings=factory.settings,
            options=factory.plugin.backend.run_options(**overlaid(defaults, own)),
            timeout=None if session.isolated or self.can_isolate else timeout,
            tag=tag,
            sources=sources | dict.fromkeys(own, "caller"),
        )
        if request.timeout:
            hint = ": load it with isolate=True" if os.name == "posix" else ""
            request.unsupported("timeout", f"it needs a worker, and this session has none{hint}")
        settings = factory.plugin.hook.hal_configure_run(request=request)
        request.report_unmentioned()
        return request, settings

    def _translate(
        self, timeout: float | None, tag: str | None, entries: Entries
    ) -> tuple[Call, Mapping[str, Outcome]]:
        outcomes: dict[str, Outcome] = {}
        if timeout:
            where = "a second copy of the network runs in a worker, which"
            how = f"{where if self.can_isolate else 'the worker'} is stopped when the time is up"
            outcomes["run.timeout"] = Outcome(timeout, Status.EMULATED, how, "caller")
        if tag:
            outcomes["run.tag"] = Outcome(
                tag, Status.EMULATED, "dumps and traces show it", "caller"
            )
        settings = {}
        for factory in reversed(self._factories):
            request, its_settings = self._ask(factory, timeout, tag, entries)
            outcomes |= request.outcomes
            if its_settings:
                settings[factory.plugin.name] = its_settings
        self._report(outcomes)
        self._report_other_backends(entries)
        return Call(timeout, tag, settings), outcomes

    def _report(self, outcomes: Mapping[str, Outcome]) -> None:
        self._request.outcomes.update(outcomes)
        problems = {(name, outcome.reason) for name, outcome in outcomes.items()}
        if news := problems - self._warned:
            self._request.report.warn_or_raise_unsupported(*(name for name, _ in news))
            self._warned |= news

    def _report_other_backends(self, entries: Entries) -> None:
        """The same options may serve several backends, so these are no cause for a warning."""
        reason = f"this session runs on {self._request.backend}"
        ours = {factory.plugin.name for factory in self._factories}
        for backend, names in (*self._request.context.run_options.items(), *entries.items()):
            for name in names if backend not in ours else ():
                native = registry.plugin(backend).backend.run_options.native_name(name)
                outcome = Outcome(None, Status.UNSUPPORTED, reason, "caller")
                self._request.outcomes[f"run.{backend}.{native}"] = outcome
