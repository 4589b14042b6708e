"""Replacing the nodes that ONNX Runtime refuses or would miscompute."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from hal.plugin import Derivation, ModelError, Preparation, Refusal, UnsupportedError
from hal.plugin.graph import Editor, attribute, definition, dimensions, subgraphs, unsupported
from hal_onnxruntime.edits.loading import OLDEST_OPSET, RESULTS, editing, infer_types, origin_index
from hal_onnxruntime.edits.repairs import Repair, faults_of

_OLDEST_LOWERED_TO = 21
_DEEPEST = 8
DEFINED, _REPAIRED = "hal.defined", "hal.repaired"

Problems = dict[ir.Node, tuple[str, Repair | None]]
"""Why each node has to go, and its repair. Without one, its function body takes its place."""


def _without_mean(node: ir.Node) -> bool:
    return bool(attribute(node, "reduction") != "mean")


# ONNX mostly gives an operator a new version to add types, and leaves its text as it was. These
# versions changed the text. Each has the test for a node that the change doesn't touch.
_REWORDED: dict[tuple[str, int], Callable[[Any], bool]] = {
    ("AveragePool", 22): lambda node: not attribute(node, "ceil_mode"),
    ("MaxPool", 22): lambda node: not attribute(node, "ceil_mode"),
    ("DequantizeLinear", 23): lambda node: True,
    ("QuantizeLinear", 23): lambda node: True,
    ("QuantizeLinear", 25): lambda node: True,
    ("Cast", 24): lambda node: True,
    ("CastLike", 24): lambda node: True,
    ("Range", 27): lambda node: True,
    ("Mod", 28): lambda node: bool(node.inputs[0].dtype and node.inputs[0].dtype.is_integer()),
    ("SpaceToDepth", 28): lambda node: True,
    ("GatherND", 29): lambda node: True,
    # The runtime rejects any other rank when it meets it.
    ("Gemm", 29): lambda node: len(dimensions(node.inputs[0]) or (None, None)) == 2,
    ("ScatterElements", 29): _without_mean,
    ("ScatterND", 29): _without_mean,
}


def _defaults(schema: Any) -> dict[str, Any]:
    return {name: declared.default_value for name, declared in schema.attributes.items()}


def _takes_types(schema: Any, node: Any) -> bool:
    for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        for formal, value in zip(formals, values, strict=False):
            typed = value is not None and isinstance(value.type, ir.TensorType)
            if typed and f"tensor({value.dtype.name.lower()})" not in formal.types:
                return False
    return bool(len(node.inputs) <= schema.max_input and len(node.outputs) <= schema.max_output)


def _same_in(older: int, node: ir.Node, opset: int) -> bool:
    """Whether the node means the same in the older opset.

    If so, the attributes that only spell out a newer opset's defaults are removed.
    """
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return True
    if not onnx.defs.has(node.op_type, older):
        return False
    newest = schema = onnx.defs.get_schema(node.op_type, opset)
    while schema.since_version > older:
        before = onnx.defs.get_schema(node.op_type, schema.since_version - 1)
        if schema.doc != before.doc or _defaults(schema) != _defaults(before):
            untouched = _REWORDED.get((node.op_type, schema.since_version))
            if not (untouched and untouched(node)):
                return False
        schema = before
    if schema is newest:
        return True
    added = [name for name in node.attributes if name not in schema.attributes]
    defaults = _defaults(newest)
    for name in added:
        if ir.serde.serialize_attribute(node.attributes[name]) != defaults.get(name):
            return False
    if not _takes_types(schema, node):
        return False
    for name in added:
        del node.attributes[name]
    return True


class _Trials:
    """Asks the runtime about one node at a time, and about each kind of node once."""

    def __init__(self, job: Preparation | Derivation) -> None:
        self._job = job
        self._answers: dict[bytes, str] = {}

    def refusal(self, node: ir.Node, opsets: dict[str, int]) -> str:
        given = [value for value in node.inputs if value is not None]
        if (
            subgraphs(node)
            or node.op_type == "Constant"
            or any(value.type is None for value in given)
        ):
            return ""
        inputs = [v and ir.Value(name=f"x{i}", type=v.type) for i, v in enumerate(node.inputs)]
        outputs = [ir.Value(name=v.name and f"y{i}") for i, v in enumerate(node.outputs)]
        alone = ir.Node(node.domain, node.op_type, inputs, node.attributes, outputs=outputs)
        graph = ir.Graph(
            list(filter(None, inputs)),
            [value for value in outputs if value.name],
            nodes=[alone],
            opset_imports=opsets,
            name="trial",
        )
        content = ir.to_proto(ir.Model(graph, ir_version=_ir_version(opsets))).SerializeToString()
        if content not in self._answers:
            self._answers[content] = self._ask(content)
        return self._answers[content]

    def _ask(self, content: bytes) -> str:
        settings = self._job.settings if isinstance(self._job, Preparation) else {}
        source = {"model": content, "libraries": settings.get("libraries", [])}
        try:
            self._job.call("try_loading", source=source)
        except UnsupportedError as error:
            return str(error).removeprefix("onnxruntime: ").partition(" node with name")[0]
        except ModelError:
            pass  # It may need shapes or constants. Loading the whole model will tell.
        return ""

    def newest_opset(self, limit: int) -> int:
        identity = ir.node("Identity", [ir.val("x", ir.DataType.FLOAT)], outputs=[ir.val("y")])
        known = (n for n in range(limit, 0, -1) if not self.refusal(identity, {"": n}))
        return next(known, limit)


def _ir_version(opsets: dict[str, int]) -> int:
    """The oldest that has all of these opsets. Later ones only add what the opsets can't use."""
    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
    return max(int(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)), 4)


def _make_call(model: ir.Model, node: ir.Node, body: onnx.FunctionProto) -> None:
    """Make the node a call of this function, for the next inlining to replace."""
    made = {name for inner in body.node for name in inner.output}
    del body.output[len(node.outputs) :]
    for name, value in zip(body.output, node.outputs, strict=True):
        if not value.name:  # A function can't leave an output out.
            value.name = f"{node.outputs[0].name}/unused/{name}"
        if name not in made:
            body.node.append(onnx.helper.make_node("Identity", body.input[:1], [name]))
    function = ir.serde.deserialize_function(body)
    function.domain, function.name = "hal", f"function_{len(model.functions)}"
    function.opset_imports.clear()
    node.domain, node.op_type = function.domain, function.name
    model.functions[function.identifier()] = function


def _rewrite(model: ir.Model, target: int, trials: _Trials) -> Problems:
    """Replace the refused nodes until no more can be, and give those that are left."""
    for _ in range(_DEEPEST):
        infer_types(model)
        problems = _refused(model, target, trials)
        editor = Editor(model.graph)
        for node, (_, repair) in problems.items():
            if repair is None:
                if body := definition(node, model.opset_imports.get(node.domain, 0)):
                    node.metadata_props[DEFINED] = "1"
                    _make_call(model, node, body)
            elif result := repair(b := editor.before(node), node):
                b.replace(result)
                for made in b.nodes:  # A repair may use the very operator that it repairs.
                    made.metadata_props[_REPAIRED] = "1"
        if not (model.functions or editor.changed):
            return problems
        InlinePass()(model)
    return _refused(model, target, trials)


def _miscomputed(model: ir.Model) -> Problems:
    opset, reason = model.opset_imports.get("", 0), "it miscomputes it with these attributes"
    nodes = (node for node in model.graph.all_nodes() if _REPAIRED not in node.metadata_props)
    return {node: (reason, repair) for node in nodes for repair in faults_of(node, opset)[:1]}


def _refused(model: ir.Model, target: int, trials: _Trials) -> Problems:
    problems = _miscomputed(model)
    for node in model.graph.all_nodes():
        if not _same_in(target, node, model.opset_imports.get("", target)):
            reason = f"it knows opsets up to {target}, which lack this form of {node.op_type}"
        else:
            opsets = {node.domain: model.opset_imports.get(node.domain, 1), "": target}
            reason = trials.refusal(node, opsets)
        if reason:
            problems.setdefault(node, (reason, None))
    return problems


def _fit_to_runtime(model: ir.Model, trials: _Trials, nodes: list[tuple[str, str]]) -> int:
    """Rewrite the model, and give the newest opset in which the runtime takes all of it."""
    newest = trials.newest_opset(model.opset_imports.get("", OLDEST_OPSET))
    problems = _rewrite(model, newest, trials)
    if not problems:
        return newest
    # The runtime has no kernel yet for the newest versions of some operators.
    for older in range(newest - 1, _OLDEST_LOWERED_TO - 1, -1):
        if not _refused(model, older, trials):
            return older
    reasons = {origin_index(node): why for node, (why, _) in problems.items()}
    raise unsupported("onnxruntime", [Refusal(*nodes[at], why) for at, why in reasons.items()])


def adapt_model(model: ir.Model, job: Preparation | Derivation, refused: bool) -> bool:
    """Whether the result differs from the model's file. `refused`: the runtime won't load that."""
    description = job.model.description
    if not refused and not _miscomputed(model):
        return description.declares_shapes or RESULTS in description.metadata
    model.opset_imports[""] = _fit_to_runtime(model, _Trials(job), description.nodes)
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in model.opset_imports.keys() - used:
        del model.opset_imports[domain]
    model.ir_version = _ir_version(model.opset_imports)
    return True


def adapt(job: Preparation | Derivation, refused: bool) -> bytes | None:
    """The model with no other edit, or None if it needs no change."""
    with editing(job.model, refused=refused) as (model, serialise):
        return serialise() if adapt_model(model, job, refused) else None
