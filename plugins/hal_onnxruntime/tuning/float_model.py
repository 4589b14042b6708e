"""The float model that every recipe starts from, and running variations of it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from hal.plugin import Derivation, UnsupportedError
from hal_onnxruntime import driver
from hal_onnxruntime.edits.adapt import adapt
from hal_onnxruntime.source import source_of
from hal_onnxruntime.tuning.fusions import fuse

_WEIGHTS = "float-weights.bin"


def _simplified(job: Derivation) -> Path:
    """With constants folded and batch normalisation merged, in standard operators only."""
    path = job.target.with_name("float.onnx")
    if not path.exists():
        try:
            source = source_of(job.model, adapt(job, refused=False))
            driver.simplify(source, str(path), _WEIGHTS)
        except (NotImplementedError, UnsupportedError):
            source = source_of(job.model, adapt(job, refused=True))
            driver.simplify(source, str(path), _WEIGHTS)
    return path


def float_model(job: Derivation, least_opset: int) -> ir.Model:
    """A copy to change. Its nodes and values have the same names on every call."""
    path = _simplified(job)
    model = ir.load(path)
    if model.opset_imports.get("", 0) < least_opset:
        model = ir.from_proto(onnx.version_converter.convert_version(onnx.load(path), least_opset))
    for domain in model.opset_imports.keys() - {"", *(n.domain for n in model.graph.all_nodes())}:
        del model.opset_imports[domain]
    model.ir_version = max(model.ir_version, 7)
    passes.RemoveInitializersFromInputsPass()(model)
    passes.NameFixPass()(model)
    model.meta["fusions"] = fuse(model.graph)
    passes.RemoveUnusedNodesPass()(model)
    return model


def save_fused(job: Derivation) -> None:
    model = float_model(job, least_opset=0)
    if not model.meta["fusions"]:
        raise UnsupportedError("there is nothing to fuse")
    onnx.save(finished(model), job.target)


def finished(model: ir.Model) -> onnx.ModelProto:
    """With nothing unused in it, and its weights inside it."""
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    return ir.to_proto(ir.external_data.load_to_model(model))


def runner(
    job: Derivation, model: ir.Model, outputs: Sequence[ir.Value]
) -> Callable[[dict[str, Any]], list[Any]]:
    """Runs the model for these values of it, in place of its own outputs."""
    own = list(model.graph.outputs)
    model.graph.outputs[:] = outputs
    source = {"model": ir.to_proto(model).SerializeToString(), "folder": str(job.target.parent)}
    model.graph.outputs[:] = own
    # Not spinning, as NumPy needs the cores between runs.
    return driver.open_network(source, job.threads, {"session.intra_op.allow_spinning": "0"}).run
