"""A plugin for a runtime whose maxima hide NaN. Its driver checks nothing."""

from pathlib import Path

from hal.plugin import Backend, BackendOptions, ErrorPatterns, Settings, UnsupportedError, hookimpl

guards = []
"""Tests put their own here."""


class DeclaringOptions(BackendOptions):
    lowers: bool = True
    fault: str = ""


@hookimpl
def hal_describe():
    driver = Path(__file__).with_name("driver.py")
    return Backend(
        name="declaring",
        formats=("onnx", "net"),
        api_version=1,
        error_patterns=ErrorPatterns(bad_input=""),
        driver=driver,
        module="onnx",
        options=DeclaringOptions,
    )


@hookimpl
def hal_configure(request):
    request.applied("lowers")
    request.applied("fault")
    return Settings({"lowers": request.options.lowers}, {"fault": request.options.fault})


@hookimpl
def hal_check_node(node):
    if node.op_type == "Softplus":
        raise UnsupportedError("it has no Softplus, and its Exp is too rough for one")


@hookimpl
def hal_prepare(job):
    import onnx_ir as ir

    from hal.plugin.graph import add_guards

    job.guard(*guards)
    if job.model.format == "net":  # Its own format is ONNX after a header.
        (job.folder / "model.onnx").write_bytes(job.model.read().removeprefix(b"NET!"))
        return
    model = job.graph() if job.settings["lowers"] else ir.from_proto(job.model.proto())
    if job.settings["lowers"]:
        job.guard(*add_guards(model.graph, {"ReduceMax"}, int32=True))
    ir.save(model, job.folder / "model.onnx")


@hookimpl
def hal_open(folder, settings):
    return {"path": str(folder / "model.onnx"), **settings}
