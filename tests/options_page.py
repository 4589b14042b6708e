"""Writes docs/options.md, by setting each option on each backend and reading the report."""

import collections
import contextlib
import io
import re
import tempfile
import typing
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import hal
import provider_lanes
from arm64_lane import arm64_python
from custom_operators import LIBRARY_PATH
from hal.config import registry
from hal.runtime.remote import reuse_workers
from hal_conformance.groups.scheduling import attention

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "options.md"
BACKENDS = ("onnxruntime", "openvino", "armnn", "mindspore-lite", "litert")
INTRODUCTION = """# Options by backend

`make lanes` writes this page. It sets each option to something other than its default, loads a
small CNN, and copies the status from the [report](context.md#the-report). *Applied* means that the
runtime does it, *emulated* that hal does, and *error* that loading raises on that machine, an
x86-64 one with no GPU. On your own machine, `session.report` has the answer.

WebGPU ran on a software GPU, QNN on its emulator and CpuAcc under qemu. No GPU, NPU or Arm CPU has
run any of it. An option for a provider or a device that no column has, such as CUDA, shows as
unsupported, as it does in any session that doesn't use that one."""

# Where an option needs company, or its type doesn't suggest a value.
CONTEXT_SAMPLES = {
    "threads": {"threads": 2},
    "bind_mode": {"bind_mode": "higher_cpu"},
    "cores": {"cores": [0]},
    "devices": {},
    "vendor": {"vendor": "qualcomm"},
    "tuned_file": {"tuned_file": "tuned.json", "tuning_mode": "update"},
    "tuning_mode": {"tuned_file": "tuned.json", "tuning_mode": "update"},
    "tuning_level": {"tuned_file": "tuned.json", "tuning_mode": "update", "tuning_level": "rapid"},
    "tuning_goal": {"tuned_file": "t.json", "tuning_mode": "update", "tuning_goal": "throughput"},
    "cache": {"cache": True},
    "verify": {"verify": True},
    "fallback": {"fallback": "mindspore-lite"},
    "force_unsupported": {"fallback": "mindspore-lite", "force_unsupported": ["MaxPool"]},
    "parallel_groups": {"trim_padding": True, "parallel_groups": 2},
    "timeout": {"timeout": 600},
    "load_timeout": {"load_timeout": 601, "isolate": True},
    "name": {"name": "kiosk"},
}
OWN_COMPANY = {
    "inter_op_threads": {"execution_mode": "parallel"},
    "gpu_graph_id": {"graph_capture": True},
}
OWN_SAMPLES = {
    "custom_op_libraries": [LIBRARY_PATH],
    "properties": {"LOG_LEVEL": "LOG_ERROR"},
    "shrink_arenas": "cpu:0",
    "gpu_graph_id": -1,
    "compute": "CpuAcc,CpuRef",
}


@dataclass
class Column:
    title: str
    backend: str
    fields: dict = field(default_factory=dict)
    own: dict = field(default_factory=dict)

    def outcome(self, key, fields=(), own=(), run=()):
        """The status and the reason of one entry of the report."""
        settings = {"verify": False, "devices": "cpu"} | self.fields | dict(fields)
        if self.backend == "mindspore-lite" and "fallback" in settings:
            settings["fallback"] = "onnxruntime"
        if self.backend == "litert" and "fallback" in settings:
            settings["fallback"] = "armnn"
            if "force_unsupported" in settings:
                settings["force_unsupported"] = ["MAX_POOL_2D"]
        try:
            context = hal.Context(
                **settings,
                options={self.backend: self.own | dict(own)},
                run_options={self.backend: dict(run)},
            )
            masked = settings.get("trim_padding")
            model = attention([1]).model if masked else ROOT / "examples" / "digits.onnx"
            if self.backend == "litert":
                model, masked = ROOT / "examples" / "digits.tflite", False
            with hal.load(model, self.backend, context) as session:
                if not (masked or "tuning_mode" in settings):
                    session.run(np.ones((1, 1, 8, 8), np.float32))
                outcome = session.report.get(key)
        except hal.Error as error:
            return "error", str(error).splitlines()[0]
        return (str(outcome.status), outcome.reason) if outcome else ("", "")


def columns(scratch):
    lanes = ROOT / "build" / "lanes"
    lanes.mkdir(parents=True, exist_ok=True)
    yield Column("ONNX Runtime", "onnxruntime")
    for title, make in (("WebGPU", provider_lanes.webgpu), ("QNN", provider_lanes.qnn)):
        lane = make(lanes, scratch)
        own = {"provider": lane.provider, "python": str(lane.python)}
        yield Column(f"ONNX Runtime on {title}", "onnxruntime", {"devices": lane.device}, own)
    yield Column("OpenVINO", "openvino")
    yield Column("Arm NN on CpuRef", "armnn")
    yield Column("Arm NN on CpuAcc", "armnn", own={"python": arm64_python(lanes)})
    yield Column("MindSpore Lite", "mindspore-lite")
    yield Column("LiteRT", "litert")


def kinds_in(annotation):
    yield annotation
    for inner in typing.get_args(annotation):
        yield from kinds_in(inner)


def sample(name, declared):
    """A value that isn't the default, or None for an option that has no telling one."""
    kinds = list(kinds_in(declared.annotation))
    choices = [kind for kind in kinds if isinstance(kind, str) and kind != declared.default]
    if name in OWN_SAMPLES or choices:
        return OWN_SAMPLES.get(name) or choices[0]
    if bool in kinds:
        return not declared.default
    if int in kinds:
        return 0 if name == "device_id" else (declared.default or 0) + 1
    return name if Path in kinds else None


def table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def reasons(found):
    """From (option, column, status, reason), a line for each option and distinct reason."""
    grouped = collections.defaultdict(list)
    for name, title, status, reason in found:
        if status in ("unsupported", "error"):
            grouped[name, re.sub(r"(?<!\w)/\S+", "PATH", reason)].append(title)
    rows = [[f"`{name}`", ", ".join(titles), why] for (name, why), titles in grouped.items()]
    return table(["Option", "Where", "Why not"], rows)


def context_section(everywhere):
    rows, found = [], []
    for name, declared in hal.Context.model_fields.items():
        if name in ("options", "run_options"):
            continue
        fields = CONTEXT_SAMPLES.get(name, {name: sample(name, declared)})
        outcomes = [(name, column.title, *column.outcome(name, fields)) for column in everywhere]
        rows.append([f"`{name}`", *(outcome[2] for outcome in outcomes)])
        found += outcomes
    yield "## Context"
    yield table(["Field", *(column.title for column in everywhere)], rows)
    yield reasons(found)


def own_table(backend, kind, its_columns):
    options, rows = getattr(backend, kind), []
    for name, declared in options.model_fields.items():
        native, value = options.native_name(name), sample(name, declared)
        key = f"run.{backend.name}.{native}" if kind == "run_options" else f"{backend.name}.{name}"
        given = {"own": dict(OWN_COMPANY.get(name, {})), "run": {}}
        given["run" if kind == "run_options" else "own"][name] = value
        statuses = ["" if value is None else c.outcome(key, **given)[0] for c in its_columns]
        names = " or ".join(f"`{spelling}`" for spelling in dict.fromkeys([name, native]))
        default = declared.get_default(call_default_factory=True)
        rows.append([names, f"`{default!r}`", options.help_for(name), *statuses])
    heading = "Run option" if kind == "run_options" else "Option"
    titles = [column.title.rpartition(" on ")[2] for column in its_columns]
    titles[0] = titles[0] if " on " in its_columns[0].title else "CPU"
    return table([heading, "Default", "Meaning", *titles], rows) if rows else ""


def sections(everywhere):
    backends = [registry.plugin(name).backend for name in BACKENDS]
    yield INTRODUCTION
    yield "## Never run on real hardware"
    never = collections.defaultdict(list)
    for backend in backends:
        for what, sentence in backend.never_run.items():
            never[backend.name, sentence].append(what)
    rows = [[f"`{name}`", ", ".join(what), sentence] for (name, sentence), what in never.items()]
    yield table(["Backend", "What", "How far it has been tried"], rows)
    yield from context_section(everywhere)
    for backend in backends:
        its_columns = [column for column in everywhere if column.backend == backend.name]
        yield f"## `{backend.name}`"
        yield own_table(backend, "options", its_columns)
        yield own_table(backend, "run_options", its_columns)
    yield "## Flags"
    yield (
        "Any option above is `--option BACKEND.KEY=VALUE` or `--run-option BACKEND.KEY=VALUE`. "
        "These are\nother spellings, from sherpa-onnx and from Arm NN's Android driver."
    )
    flags = [
        [
            f"`{flag.spelling}{' VALUE' if flag.bare is None else '[=VALUE]'}`",
            f"`{'' if flag.target in hal.Context.model_fields else f'{b.name}.'}{flag.target}`",
        ]
        for b in backends
        for flag in b.flags
    ]
    yield table(["Flag", "Sets"], flags)


def main():
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stderr(io.StringIO()),  # What `verbose` passes on.
        warnings.catch_warnings(action="ignore"),
        reuse_workers(),
    ):
        text = "\n\n".join(filter(None, sections(list(columns(Path(scratch))))))
    PAGE.write_text(f"{text}\n")


if __name__ == "__main__":
    main()
