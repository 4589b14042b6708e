"""The float model that every recipe starts from, and running variations of it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from hal.plugin import Derivation, UnsupportedError
from hal.plugin.optimizations import optimise
from hal_onnxruntime import driver
from hal_onnxruntime.edits.adapt import adapt
from hal_onnxruntime.source import source_of

_OPSET = 20
"""From this one on, the runtime fuses LayerNormalization and Gelu into standard operators."""


def _simplified(job: Derivation) -> ir.Model:
    """With constants folded and normalisations fused, in standard operators only."""
    path = job.target.with_name("float.onnx")
    try:
        driver.simplify(source_of(job.model, adapt(job, refused=False)), str(path), "float.bin")
    except (NotImplementedError, UnsupportedError):
        driver.simplify(source_of(job.model, adapt(job, refused=True)), str(path), "float.bin")
    model = ir.load(path)
    if model.opset_imports.get("", _OPSET) < _OPSET:
        # The converter and the runtime each lack some operators. The older opset serves then.
        with contextlib.suppress(Exception):
            newer = onnx.version_converter.convert_version(onnx.load(path), _OPSET)
            path = path.with_name("upgraded.onnx")
            driver.simplify({"model": newer.SerializeToString()}, str(path), "upgraded.bin")
            model = ir.load(path)
    for domain in model.opset_imports.keys() - {"", *(n.domain for n in model.graph.all_nodes())}:
        del model.opset_imports[domain]
    model.ir_version = max(model.ir_version, 9)
    # In IR version 3, constants are inputs too, and stay so when the runtime has merged them away.
    names = {spec.name for spec in job.model.description.inputs}
    model.graph.inputs[:] = [value for value in model.graph.inputs if value.name in names]
    return passes.RemoveInitializersFromInputsPass()(model).model


def float_model(job: Derivation) -> ir.Model:
    """A copy to change. Its nodes and values have the same names on every call."""
    if "float" not in job.memo:
        model = _simplified(job)
        count = optimise(model, lambda model, values: map(runner(job, model, values), job.samples))
        job.memo.update(float=model, rewrites=count)
    copy: ir.Model = job.memo["float"].clone()
    return copy


def save_rewritten(job: Derivation) -> None:
    model = float_model(job)
    if not job.memo["rewrites"]:
        raise UnsupportedError("no rewrite applies")
    save(job, model)


def save(job: Derivation, model: ir.Model) -> None:
    """With nothing unused in it, and its weights inside it."""
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    onnx.save(ir.to_proto(ir.external_data.load_to_model(model)), job.target)


def runner(
    job: Derivation, model: ir.Model, outputs: Sequence[ir.Value]
) -> Callable[[dict[str, Any]], list[Any]]:
    """Runs the model for these values of it, in place of its own outputs."""
    passes.NameFixPass()(model)
    own = list(model.graph.outputs)
    model.graph.outputs[:] = outputs
    source = {"model": ir.to_proto(model).SerializeToString(), "folder": str(job.target.parent)}
    model.graph.outputs[:] = own
    # Not spinning, as NumPy needs the cores between runs.
    return driver.open_network(source, job.threads, {"session.intra_op.allow_spinning": "0"}).run
