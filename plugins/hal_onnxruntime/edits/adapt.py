"""Replacing the nodes that ONNX Runtime refuses or would miscompute."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from hal.plugin import Derivation, ModelError, Preparation, Refusal, UnsupportedError
from hal.plugin.graph import Editor, definition, subgraphs, unsupported
from hal_onnxruntime.edits.loading import OLDEST_OPSET, RESULTS, editing, infer_types, origin_index
from hal_onnxruntime.edits.opsets import same_in
from hal_onnxruntime.edits.repairs import Repair, faults_of

_OLDEST_LOWERED_TO = 21
_DEEPEST = 8
DEFINED, _REPAIRED = "hal.defined", "hal.repaired"

Problems = dict[ir.Node, tuple[str, Repair | None]]
"""Why each node has to go, and its repair. Without one, its function body takes its place."""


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
        if not same_in(target, node, model.opset_imports.get("", target)):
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
