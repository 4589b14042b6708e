"""A backend for testing the core. Whatever the model, its one output is its first input doubled."""

import os
import sys
import time
from pathlib import Path

from hal.plugin import Backend, BackendOptions, Interpreter, Settings, Variant, hookimpl

preparations = []


class FakeOptions(BackendOptions):
    fault: str = ""
    """What the driver does wrong when the first value of its input is 13."""
    hurry: bool = False
    crash: bool = False
    nan: bool = False
    error: float = 0


@hookimpl
def hal_describe():
    return Backend(
        name="fake",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module=os.environ.get("FAKE_RUNTIME", "numpy"),
        options=FakeOptions,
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
    return Settings(open=options)


@hookimpl
def hal_prepare(job):
    preparations.append(job.folder)
    (job.folder / "factor").write_text("2")


@hookimpl
def hal_open(folder, settings):
    return {"factor_file": str(folder / "factor"), **settings}


@hookimpl
def hal_tuning_candidates():
    """A backend that is slow unless it is told to hurry, with some ways of going wrong."""
    return [
        Variant("reckless", {"hurry": True, "crash": True}),
        Variant("sloppy", {"hurry": True, "error": 0.01}, lossy=True),
        Variant("broken", {"hurry": True, "nan": True}, lossy=True),
        Variant("hurried", {"hurry": True}),
    ]
