"""A plugin that uses what the first release's docs showed, and nothing newer. Don't update it."""

from pathlib import Path

from pydantic import Field

from hal.plugin import (
    Backend,
    BackendOptions,
    Flag,
    Options,
    Request,
    RunRequest,
    Settings,
    hookimpl,
)


class MyOptions(BackendOptions):
    fuse: bool = True
    """Fuse activations into convolutions."""


class MyRunOptions(Options):
    offset: int = Field(0, alias="output.offset")


@hookimpl
def hal_describe():
    return Backend(
        name="released",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module="onnx",
        options=MyOptions,
        run_options=MyRunOptions,
        flags=(Flag("--no-fusion", "fuse", bare="false"),),
    )


@hookimpl
def hal_configure(request: Request) -> Settings:
    request.applied("threads")
    request.applied("fuse")
    return Settings(prepare={"fuse": request.options.fuse}, open={"threads": request.threads})


@hookimpl
def hal_configure_run(request: RunRequest) -> dict:
    request.applied("offset")
    return {"offset": request.options.offset}


@hookimpl
def hal_check_node(node):
    known = node.op_type in ("Add", "Gather", "Log", "MatMul", "Max", "Min", "Mul", "Relu")
    return None if known else "the runtime has no such layer"


def leaky_relu(b, node):
    from hal.plugin.graph import attribute

    x, alpha = node.inputs[0], attribute(node, "alpha", 0.01)
    return b.op("Max", x, b.op("Mul", x, alpha)) if alpha <= 1 else None


@hookimpl
def hal_rewrites():
    return {"LeakyRelu": leaky_relu}


@hookimpl
def hal_prepare(job):
    import onnx_ir as ir

    from hal.plugin.graph import Hazards, narrow

    model = job.graph()
    narrow(model)
    hazards = Hazards(model.graph, False)
    for node in model.graph:
        if node.op_type == "Relu":
            hazards.require(node.inputs[0], node)
        hazards.note(node)
    ir.save(model, job.folder / "model.onnx")
    return {"watches": [(x.value.name, x.limit, x.problem) for x in hazards.watches]}


@hookimpl
def hal_open(folder, prepared, settings):
    return {"path": str(folder / "model.onnx"), "watches": prepared["watches"], **settings}
