"""What a trial process does. A worker loads this file as it would a driver.

The session runs here just as it would in an application, so its timings have no worker's overhead
in them unless the backend needs one.
"""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hal.config import registry
from hal.config.context import Context
from hal.model import read_model
from hal.plugin.tuning import Derivation
from hal.runtime.connect import connect
from hal.session.model_config import with_model_config
from hal.session.plan import Plan, cache_for
from hal.session.session import Session, runner_of
from hal.storage import npz
from hal.storage.cache import Cache
from hal.system import cpu
from hal.tensors import Feeds, Shapes
from hal.tuning.samples import Spool
from hal.tuning.tuned_file import model_to_run

_sessions: list[Session] = []
_timed: list[Feeds] = []
_cold: set[int] = set()
_first_runs: list[float] = []
"""How many times as long as its second run the first run of a shape has taken."""
_memo: dict[Any, Any] = {}
_NOISE = 1.15


def load(
    model: str,
    derived: str | None,
    backend: str,
    context: str,
    tuned: dict[str, Any],
    timed: list[str],
    varied: bool,
) -> None:
    """Open the session. `tuned` is laid under the `context`, as an entry is.

    `varied` says that the timed samples make the network run on different shapes.
    """
    given = Context.from_json(context)
    cache, formats = cache_for(given, model), registry.plugin(backend).backend.formats
    original = read_model(model, cache, formats)
    runs = model_to_run(original, Path(derived), cache) if derived else original
    plan = with_model_config(Plan.tuned(original, runs, backend, given, source="tuner", **tuned))
    # A candidate whose own options have no effect is no candidate. The caller's may have none.
    own = {name: by if by == "tuner" else "default" for name, by in plan.sources.items()}
    strict = plan.context.replace(strict=True)
    plan = dataclasses.replace(plan, context=strict, sources=own, outcomes={})
    _sessions.append(Session(plan))
    _timed.extend(_spool(timed))
    _cold.update(range(len(timed)) if varied else ())


def _spool(paths: list[str]) -> Spool:
    return Spool(paths, runner_of(_sessions[0]).description)


def outputs(paths: list[str], together: bool) -> list[dict[str, Any]]:
    session, samples = _sessions[0], _spool(paths)
    if session.description.stateful:
        results: Iterable[Any] = map(_run_afresh, samples)
    else:
        results = session.map(samples) if together else map(session.run, samples)
    return [dict(npz.flattened(result)) for result in results]


def _run_afresh(feeds: Feeds) -> dict[str, Any]:
    """Timing leaves each contender in a state of its own."""
    with Session(runner_of(_sessions[0]).plan) as session:
        return session.run(feeds)


def seconds(first: int, count: int, warm_up: int, together: bool, new_shapes: float) -> float:
    """For `count` of the timed samples, from `first` on and round again.

    `new_shapes` is the share of an application's requests that are the first of their shape.
    """
    session = _sessions[0]
    run: Callable[[Any], Any] = session.map if together else functools.partial(map, session.run)
    timed = [number % len(_timed) for number in range(first, first + count)]
    # A shape's first run picks kernels and grows memory, which the rival may have done already.
    cold = timed if together and _cold.intersection(timed) else sorted(_cold.intersection(timed))
    _cold.difference_update(timed)

    def time_of(numbers: list[int]) -> float:
        requests = [_timed[number] for number in numbers]
        session._wait_for_checks()
        began = time.perf_counter()
        for _ in run(requests):
            pass
        return time.perf_counter() - began

    first_time, taken = time_of(cold or timed[:warm_up]), time_of(timed)
    # A quick model goes round the samples several times, so its cold ones are timed again alone.
    if cold and new_shapes and (again := taken if len(cold) == count else time_of(cold)):
        _first_runs.append(first_time / again)
    # The very first also opened the network.
    slowdown = statistics.median_low(_first_runs[1:] or [1])
    return taken * (1 + new_shapes * (slowdown - 1) * (slowdown > _NOISE))


def tuning_results() -> list[dict[str, Any]]:
    return _sessions[0].get_tuning_results()


def derive(
    hook: str,
    backend: str,
    model: str,
    context: str,
    parameters: dict[str, Any],
    samples: list[str],
    keep_float: list[str],
    target: str,
) -> Any:
    """Call `hal_derive` or `hal_rank_layers`."""
    if "model" not in _memo:
        _memo["model"] = read_model(model, Cache(None))
    source = _memo["model"]
    spool = Spool(samples, source.description)
    memo = _memo.setdefault(backend, {})
    plugin, given = registry.plugin(backend), Context.from_json(context)
    share = cpu.plan(given)

    def lowered(shapes: Shapes | None) -> Any:
        from hal.graph import lower

        return lower(source, plugin, shapes).model

    with contextlib.closing(connect(plugin, given.without("timeout"), None)[1]) as runtime:
        job = Derivation(
            source,
            parameters,
            spool,
            frozenset(keep_float),
            Path(target),
            share.threads,
            runtime.call,
            memo,
            lowered,
        )
        return getattr(plugin.hook, hook)(job=job)
