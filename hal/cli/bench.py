"""`hal bench`."""

import contextlib
import itertools
import statistics
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

import hal
import hal.tools.bench
from hal.cli.command import ContextCommand
from hal.cli.flags import FILE, json_flag, random_input_flags
from hal.cli.run import inputs_for
from hal.cli.terminal import megabytes, progress_bar, say, show_json, show_table
from hal.session.inputs import InputChecker
from hal.tuning.trial import Trial

_ROUNDS = 5


@dataclass
class _Entrant:
    backend: str | None
    label: str
    trial: Trial
    first_result: float = 0
    latencies: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)

    def figures(self) -> dict[str, Any]:
        percentiles = np.percentile(self.latencies, [50, 90, 99]) * 1000
        return {
            "backend": self.backend,
            "context": self.label,
            "runs": len(self.latencies),
            **dict(zip(("p50_ms", "p90_ms", "p99_ms"), percentiles.tolist(), strict=True)),
            "requests_per_second": statistics.median(self.rates),
            "first_result_ms": self.first_result * 1000,
            "peak_bytes": self.trial.call("peak_bytes"),
        }


def _show(rows: list[dict[str, Any]]) -> None:
    show_table(
        ("Backend", "Context", "p50 ms", "p90 ms", "p99 ms", "Requests/s", "First result", "Peak"),
        (
            (
                row["backend"],
                row["context"],
                *(f"{row[name]:.4g}" for name in ("p50_ms", "p90_ms", "p99_ms")),
                f"{row['requests_per_second']:,.1f}",
                f"{row['first_result_ms']:,.0f} ms",
                megabytes(row["peak_bytes"]),
            )
            for row in rows
        ),
    )


@click.command(cls=ContextCommand)
@click.argument("model", type=FILE)
@click.argument("inputs", type=FILE, required=False)
@click.option("-b", "--backend", "backends", multiple=True, metavar="NAME", help="Can be repeated.")
@click.option(
    "--versus",
    multiple=True,
    type=FILE,
    help="A context file to time beside the other options. Can be repeated.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    default=3.0,
    show_default=True,
    help="How long to time each one for.",
)
@random_input_flags
@json_flag
def bench(
    model: Path,
    inputs: Path | None,
    backends: tuple[str, ...],
    versus: tuple[Path, ...],
    seconds: float,
    seed: int,
    dimensions: dict[str, int],
    as_json: bool,
    context: hal.Context,
) -> None:
    """Time MODEL on backends and contexts side by side, each in a fresh process, taking turns."""
    contexts = {"(given)" if context.given() else "(defaults)": context}
    contexts |= {str(path): hal.Context.from_file(path) for path in versus}
    pairs = list(itertools.product(backends or [None], contexts))
    with progress_bar() as progress, contextlib.ExitStack() as trials:
        entrants, feeds = [], None
        for backend, label in pairs:
            progress(f"Loading {backend or 'the default backend'} {label}")
            # Loaded here first, so that all are timed from a warm cache.
            with (
                warnings.catch_warnings(action="ignore"),
                hal.load(model, backend, contexts[label]) as warm,
            ):
                if feeds is None:
                    given = inputs_for(warm.description, inputs, seed, dimensions)
                    feeds = dict(InputChecker.for_model(warm.description).check(given))
                warm.run(feeds)
            trial = Trial(backend or "bench", Path(hal.tools.bench.__file__), context.verbose)
            trials.callback(trial.close)
            settings = contexts[label].to_json()
            first = trial.call(
                "first_result", model=str(model), backend=backend, context=settings, inputs=feeds
            )
            for name, reason in first["unsupported"].items():
                say(f"Warning: unsupported on {first['backend']} {label}: {name} ({reason})")
            entrants.append(_Entrant(first["backend"], label, trial, first["seconds"]))
        for number in range(_ROUNDS):
            progress("Timing", number, _ROUNDS)
            turn = seconds / _ROUNDS / 2
            for entrant in entrants:
                entrant.latencies += entrant.trial.call("latencies", seconds=turn)
                entrant.rates.append(entrant.trial.call("requests_per_second", seconds=turn))
        rows = [entrant.figures() for entrant in entrants]
    (show_json if as_json else _show)(rows)
