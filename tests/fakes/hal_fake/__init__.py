"""A backend for testing the core. Whatever the model, its one output is its first input doubled."""

import json
import os
import sys
import time
from pathlib import Path

from pydantic import Field

from hal.plugin import (
    Backend,
    BackendOptions,
    Flag,
    Interpreter,
    Options,
    Recipe,
    Settings,
    Variant,
    hookimpl,
)

preparations = []
HARM = {"a": 0.6, "b": 0.2, "c": 0.1, "d": 0.05, "e": 0.03, "f": 0.02}


class FakeOptions(BackendOptions):
    fault: str = ""
    """What the driver does wrong when the first value of its input is 13."""
    hurry: bool = False
    crash: bool = False
    nan: bool = False
    error: float = 0


class FakeRunOptions(Options):
    offset: float = Field(0, alias="output.offset")
    scale: float = 1
    colour: str = ""
    """It has no effect, and the plugin forgets to say so."""


@hookimpl
def hal_describe():
    return Backend(
        name="fake",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module=os.environ.get("FAKE_RUNTIME", "numpy"),
        options=FakeOptions,
        run_options=FakeRunOptions,
        flags=(
            Flag("--fakeThreads", "threads"),
            Flag("--fake-many", "threads", bare="2"),
            Flag("--fake-error", "error", bare="1", convert=float),
        ),
    )


@hookimpl
def hal_install(folder, progress):
    progress("Downloading", 1, 2)
    (folder / "python").write_text(os.environ.get("FAKE_PYTHON", sys.executable))
    time.sleep(float(os.environ.get("FAKE_INSTALL_SECONDS", 0)))


@hookimpl
def hal_interpreter(folder):
    return Interpreter(((folder / "python").read_text(),))


@hookimpl
def hal_configure(request):
    options = request.options.model_dump(exclude={"python"})
    for name in options:
        request.applied(name)
    return Settings(open=options | {"device": request.device})


@hookimpl
def hal_configure_run(request):
    given = {name: value for name, value in request.options.given().items() if name != "colour"}
    for name in given:
        request.applied(name)
    return given


@hookimpl
def hal_prepare(job):
    preparations.append(job.folder)
    (job.folder / "factor").write_text("2")
    if job.model.path and (recipe := job.model.proto().doc_string):
        return json.loads(recipe)
    return None


@hookimpl
def hal_open(folder, prepared, settings):
    return {"factor_file": str(folder / "factor"), **settings, **prepared}


@hookimpl
def hal_tuning_candidates():
    """A backend that is slow unless it is told to hurry, with some ways of going wrong."""
    if "FAKE_RECIPE" in os.environ:
        fine = [Recipe("fine", {"harmless": True}, "rough")] * ("FAKE_RELATIVE" in os.environ)
        return [Recipe("rough", {}), *fine]
    return [
        Variant("reckless", {"hurry": True, "crash": True}),
        Variant("sloppy", {"hurry": True, "error": 0.01}, lossy=True),
        Variant("broken", {"hurry": True, "nan": True}, lossy=True),
        Variant("hurried", {"hurry": True}),
    ]


@hookimpl
def hal_derive(job):
    """A quick model, whose error is the harm of the layers that it doesn't keep in float."""
    model = job.model.proto()
    error = sum(harm for layer, harm in HARM.items() if layer not in job.keep_float)
    error *= "harmless" not in job.parameters
    model.doc_string = json.dumps({"hurry": True, "error": error})
    job.target.write_bytes(model.SerializeToString())


@hookimpl
def hal_rank_layers():
    return list(HARM.items())
