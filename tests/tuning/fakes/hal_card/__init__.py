"""A backend with a pretended GPU, for testing the tuner. Its output is its input doubled."""

import os
from pathlib import Path

from hal.plugin import Backend, BackendOptions, Recipe, ResultsFormat, Settings, Variant, hookimpl

SWITCHES = ("graph", "layout", "kernels", "search_kernels")


class CardOptions(BackendOptions):
    graph: bool = False
    layout: bool = False
    kernels: bool = False
    search_kernels: bool = False
    rough: bool = False
    write_engines: bool = False


@hookimpl
def hal_describe():
    driver = Path(__file__).with_name("driver.py")
    return Backend(name="card", api_version=1, driver=driver, module="numpy", options=CardOptions)


@hookimpl
def hal_identify_device(device):
    return {"gpu:0": os.environ.get("CARD_NAME", "Model A"), "gpu:1": "Model B"}.get(device)


@hookimpl
def hal_configure(request):
    on = [name for name in SWITCHES if getattr(request.options, name)]
    for name in ("threads", *on):
        request.applied(name)
    if request.context.gpu_fp16 and request.device != "cpu":
        request.applied("gpu_fp16")
        on.append("fp16")
    if request.tuning_results:
        request.applied("tuning_results", value=len(request.tuning_results))
    return Settings(open={"on": on, "results": list(request.tuning_results)})


@hookimpl
def hal_open(settings):
    return settings


@hookimpl
def hal_tuning_candidates(level):
    return [
        Variant("graph", {"graph": True}, combines=True),
        Variant("layout", {"layout": True}, combines=True),
        Variant("kernels", {"kernels": True}, while_tuning={"search_kernels": True}),
        Recipe("int8", {}),
        *([Variant("rough", {"rough": True}, lossy=True)] if level == "exhaustive" else []),
    ]


def _check(results):
    if not (isinstance(results, list) and all("kernel" in result for result in results)):
        raise ValueError("expected a list of kernels")
    return results


@hookimpl
def hal_tuning_results_format():
    return ResultsFormat("card_kernels", _check)
