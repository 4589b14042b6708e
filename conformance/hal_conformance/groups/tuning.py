"""The options that apply stored tuning. Entries are written directly, as tuning is slow."""

from pathlib import Path
from typing import Any

import hal
from hal.config import registry
from hal.model import read_model
from hal.runtime.connect import runtime_facts
from hal.storage.cache import Cache
from hal.tuning.embedding import embed
from hal.tuning.entry import Hardware, TunedEntry, serialise
from hal.tuning.tuned_file import read_entries
from hal_conformance import plain
from hal_conformance.case import expect
from hal_conformance.groups.processors import expect_threads_as_reported, require_the_cpu
from hal_conformance.network import Sample
from hal_conformance.plain import expect_right
from hal_conformance.trial import Trial, option


def _tuned_file(trial: Trial, sample: Sample, *entries: dict[str, Any]) -> Path:
    """Each entry suits this model, machine and backend, but for the fields given."""
    target = trial.target
    runtime = runtime_facts(registry.plugin(target.backend.name), hal.Context(**target.base))
    suitable: dict[str, Any] = {
        "model": read_model(sample.model, Cache(None)).identity,
        "hardware": Hardware.here(),
        "goal": "latency",
        "backend": target.backend.name,
        "runtime_version": runtime["version"],
        "context": {"threads": 1},
    }
    path = target.folder / "tuned.json"
    path.write_bytes(serialise([TunedEntry(**suitable | entry) for entry in entries]))
    return path


def _expect_threads_from(session: "hal.Session", source: str, when: str) -> None:
    found = session.report["threads"].source
    expect(found == source, f"{when}, the source of threads is {found!r}, not {source!r}")


@option("tuned_file", alone=True)
def takes_effect(trial: Trial) -> None:
    sample = plain.long_running(trial.target)
    with trial.load(sample.model, tuned_file=_tuned_file(trial, sample, {})) as session:
        expect_right(session, sample)
        _expect_threads_from(session, "tuned file", "with an entry that suits")
        if session.report["threads"].status != "unsupported":
            expect_threads_as_reported(session, 1)


@option("tuned_file", quick=True)
def gives_way(trial: Trial) -> None:
    sample = plain.mlp()
    with trial.load(sample.model, tuned_file=_tuned_file(trial, sample, {}), threads=2) as session:
        _expect_threads_from(session, "caller", "with threads set by the caller too")
    outdated = _tuned_file(trial, sample, {"runtime_version": "another"})
    with trial.target.load(sample.model, tuned_file=outdated, threads=None) as session:
        _expect_threads_from(session, "default", "with an entry for another version")
        status = session.report["tuned_file"].status
    expect(status == "unsupported", f"tuned_file is {status}, though no entry suits")


@option("tuning_goal")
def picks_the_entry(trial: Trial) -> None:
    sample, streams = plain.mlp(), {"latency": 2, "throughput": 3}
    entries = ({"goal": goal, "context": {"streams": n}} for goal, n in streams.items())
    path = _tuned_file(trial, sample, *entries)
    for goal, wanted in streams.items():
        with trial.load(sample.model, tuned_file=path, tuning_goal=goal) as session:
            require_the_cpu(session)  # The entries are for it.
            found = session.report["streams"].value
        expect(found == wanted, f"the entry for {goal} has {wanted} streams, and it got {found}")


@option("embedded_tuning")
def needs_consent_to_lose_precision(trial: Trial) -> None:
    sample, path = plain.mlp(), trial.target.folder / "model.onnx"
    for lossy, accepting in ((False, ("lossless", "all")), (True, ("all",))):
        embed(
            read_model(sample.model, Cache(None)),
            _tuned_file(trial, sample, {"lossy": lossy}),
            path,
        )
        for choice in ("off", "lossless", "all"):
            load = trial.load if choice in accepting else trial.target.load
            with load(path, embedded_tuning=choice, threads=None) as session:
                expect_right(session, sample)
                source = "model" if choice in accepting else "default"
                _expect_threads_from(session, source, f"with {choice} and lossy={lossy}")


@option("tuning_mode")
def update_adds_an_entry(trial: Trial) -> None:
    sample, path = plain.mlp(), trial.target.folder / "tuned.json"
    # What the caller sets isn't searched, and that keeps this short.
    fixed = {"threads": 1, "bind_mode": "no_bind", "cpu_fp16": False, "fast_math": False}
    tuning = {"tuned_file": path, "tuning_mode": "update", "tuning_level": "rapid"}
    with trial.load(sample.model, **fixed, **tuning) as session:
        for draw in range(2):
            expect_right(session, plain.mlp(draw=draw))
        outcome = session.report["tuned_file"]
    expect(outcome.status != "unsupported", f"the file wasn't updated: {outcome.reason}")
    found = [(entry.backend, entry.lowers_precision) for entry in read_entries(path)]
    expect(found == [(trial.target.backend.name, False)], f"the file's entries are for {found}")


@option("tuning_level")
def matters_only_when_tuning(trial: Trial) -> None:
    """How far the tuner searches is the same on every backend, so hal's own tests judge that."""
    model, path = plain.mlp().model, trial.target.folder / "tuned.json"
    trial.load(model, tuning_level="rapid", tuned_file=path, tuning_mode="update").close()
    with trial.target.load(model, tuning_level="rapid") as session:
        status = session.report["tuning_level"].status
    expect(status == "unsupported", f"tuning_level is {status}, with nothing to tune")
