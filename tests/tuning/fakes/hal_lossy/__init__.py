"""The fake runtime, which doubles its input, with lossy options and a format of its own."""

import json
import os
from pathlib import Path
from typing import Annotated

from hal.plugin import (
    Backend,
    BackendOptions,
    Lossy,
    ModelConfig,
    Recipe,
    Settings,
    Variant,
    hookimpl,
)


class LossyOptions(BackendOptions):
    error: Annotated[float, Lossy(tolerance=0.05)] = 0
    undeclared: float = 0
    absent: Annotated[bool, Lossy()] = False


@hookimpl
def hal_describe():
    return Backend(
        name="lossy",
        api_version=1,
        driver=Path(__file__).resolve().parents[3] / "fakes" / "hal_fake" / "driver.py",
        module="numpy",
        options=LossyOptions,
    )


@hookimpl
def hal_model_config(model):
    text = model.description.metadata.get("lossy")
    return text and ModelConfig("lossy", options=json.loads(text))


@hookimpl
def hal_configure(request):
    for name in ("threads", "error", "undeclared"):
        request.applied(name)
    return Settings(open={"error": request.options.error + request.options.undeclared})


@hookimpl
def hal_prepare(job):
    side_file = job.model.side_file
    (job.folder / "factor").write_bytes(side_file.content if side_file else b"2")


@hookimpl
def hal_open(model, folder, settings):
    plain = {"fault": "", "device": "cpu", "crash": False, "nan": False}
    hurry = bool(model.side_file or settings["error"])
    return {"factor_file": str(folder / "factor"), "hurry": hurry, **plain, **settings}


@hookimpl
def hal_tuning_candidates():
    if "LOSSY_VARIANT" in os.environ:
        return [Variant("rough", {"error": 0.01})]  # It forgets to say that it is lossy.
    return [Recipe("own format", {}, side_file="factor", lossy="LOSSLESS" not in os.environ)]


@hookimpl
def hal_derive(job):
    assert [node.op_type for node in job.graph().graph] in (["Add"], ["Mul"])
    job.target.write_text("2" + " " * len(job.samples))
