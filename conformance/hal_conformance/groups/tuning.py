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
from hal_conformance.builder import Sample
from hal_conformance.case import OptionTest, expect, option
from hal_conformance.groups.processors import expect_threads_as_reported, require_the_cpu
from hal_conformance.plain import expect_right


def _tuned_file(test: OptionTest, sample: Sample, *entries: dict[str, Any]) -> Path:
    """Each entry suits this model, machine and backend, but for the fields given."""
    target = test.target
    runtime = runtime_facts(registry.plugin(target.backend.name), hal.Context(**target.base))
    suitable: dict[str, Any] = {
        "model": read_model(target.content(sample.model), Cache(None)).identity,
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
def takes_effect(test: OptionTest) -> None:
    sample = plain.long_running(test.target)
    with test.load(sample.model, tuned_file=_tuned_file(test, sample, {})) as session:
        expect_right(session, sample)
        _expect_threads_from(session, "tuned file", "with an entry that suits")
        if session.report["threads"].status != "unsupported":
            expect_threads_as_reported(session, 1)


@option("tuned_file", quick=True)
def gives_way(test: OptionTest) -> None:
    sample = plain.mlp()
    with test.load(sample.model, tuned_file=_tuned_file(test, sample, {}), threads=2) as session:
        _expect_threads_from(session, "caller", "with threads set by the caller too")
    outdated = _tuned_file(test, sample, {"runtime_version": "another"})
    with test.target.load(sample.model, tuned_file=outdated, threads=None) as session:
        _expect_threads_from(session, "default", "with an entry for another version")
        status = session.report["tuned_file"].status
    expect(status == "unsupported", f"tuned_file is {status}, though no entry suits")


@option("tuning_goal")
def picks_the_entry(test: OptionTest) -> None:
    sample, streams = plain.mlp(), {"latency": 2, "throughput": 3}
    entries = ({"goal": goal, "context": {"streams": n}} for goal, n in streams.items())
    path = _tuned_file(test, sample, *entries)
    for goal, wanted in streams.items():
        with test.load(sample.model, tuned_file=path, tuning_goal=goal) as session:
            require_the_cpu(session)  # The entries are for it.
            found = session.report["streams"].value
        expect(found == wanted, f"the entry for {goal} has {wanted} streams, and it got {found}")


@option("embedded_tuning")
def needs_consent_to_lose_precision(test: OptionTest) -> None:
    sample, path = plain.mlp(), test.target.folder / "model.onnx"
    for lossy, accepting in ((False, ("lossless", "all")), (True, ("all",))):
        embed(
            read_model(sample.model, Cache(None)),
            _tuned_file(test, sample, {"lossy": lossy}),
            path,
        )
        for choice in ("off", "lossless", "all"):
            load = test.load if choice in accepting else test.target.load
            with load(path, embedded_tuning=choice, threads=None) as session:
                expect_right(session, sample)
                source = "model" if choice in accepting else "default"
                _expect_threads_from(session, source, f"with {choice} and lossy={lossy}")


@option("tuning_mode")
def update_adds_an_entry(test: OptionTest) -> None:
    sample, path = plain.mlp(), test.target.folder / "tuned.json"
    # What the caller sets isn't searched, and that keeps this short.
    fixed = {"threads": 1, "bind_mode": "no_bind", "cpu_fp16": False, "fast_math": False}
    tuning = {"tuned_file": path, "tuning_mode": "update", "tuning_level": "rapid"}
    with test.load(sample.model, **fixed, **tuning) as session:
        for draw in range(2):
            expect_right(session, plain.mlp(draw=draw))
        outcome = session.report["tuned_file"]
    expect(outcome.status != "unsupported", f"the file wasn't updated: {outcome.reason}")
    found = [(entry.backend, entry.lowers_precision) for entry in read_entries(path)]
    expect(found == [(test.target.backend.name, False)], f"the file's entries are for {found}")


@option("tuning_level")
def matters_only_when_tuning(test: OptionTest) -> None:
    """How far the tuner searches is the same on every backend, so hal's own tests judge that."""
    model, path = plain.mlp().model, test.target.folder / "tuned.json"
    test.load(model, tuning_level="rapid", tuned_file=path, tuning_mode="update").close()
    with test.target.load(model, tuning_level="rapid") as session:
        status = session.report["tuning_level"].status
    expect(status == "unsupported", f"tuning_level is {status}, with nothing to tune")
