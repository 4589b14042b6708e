"""Changing a model that ONNX Runtime refuses or would miscompute, as little as possible.

Other backends are verified against this one, so it shares none of their rewrites.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from hal.plugin import Derivation, Error, ModelError, Preparation, Refusal, UnsupportedError
from hal.plugin.graph import subgraphs
from hal_onnxruntime.declarations import without_shapes
from hal_onnxruntime.opsets import same_in
from hal_onnxruntime.repairs import Repair, definition, repair_for

_OLDEST_OPSET = 7  # The runtime has few kernels for earlier ones.
_OLDEST_LOWERED_TO = 21
_DEEPEST = 8
ORIGIN, DEFINED, _REPAIRED = "hal.origin", "hal.defined", "hal.repaired"
_RESULTS = "tuning_results"
"""hal loads these itself. The runtime would fail on malformed ones, and switch operators on."""

Problems = dict[ir.Node, tuple[str, Repair]]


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
        try:
            self._job.call("try_loading", source={"model": content})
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


def _unsupported(refusals: list[Refusal]) -> UnsupportedError:
    first = {(item.op_type, item.reason): item.node for item in reversed(refusals)}
    lines = [
        f"  {repr(op_type)[1:-1]} ({node!r}): {reason}" for (op_type, reason), node in first.items()
    ]
    heading = f"onnxruntime can't run {len(refusals)} of the model's nodes, of these kinds:"
    return UnsupportedError("\n".join([heading, *reversed(lines)]), refusals)


def _read(proto: onnx.ModelProto, nodes: list[tuple[str, str]], refused: bool) -> ir.Model:
    """Each node is marked with its index, which passes on to whatever is made from it."""
    for item in proto.opset_import:
        item.domain = "" if item.domain == "ai.onnx" else item.domain
    opset = max((item.version for item in proto.opset_import if not item.domain), default=0)
    if refused and (opset > onnx.defs.onnx_opset_version() or proto.ir_version > onnx.IR_VERSION):
        reason = (
            f"opset {opset} with IR version {proto.ir_version} is newer than the installed "
            "onnxruntime and onnx know: upgrade both, or export the model for an older opset"
        )
        raise _unsupported([Refusal(*node, reason) for node in nodes])
    makers = {name: index for index, node in enumerate(proto.graph.node) for name in node.output}
    if refused and 0 < opset < _OLDEST_OPSET:
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    model = ir.from_proto(proto)
    index = 0
    for node in reversed(model.graph):  # A node that the converter added serves the next one.
        index = next((makers[v.name] for v in node.outputs if v.name and v.name in makers), index)
        graphs = subgraphs(node)
        for inner in (node, *(inner for graph in graphs for inner in graph.all_nodes())):
            inner.metadata_props[ORIGIN] = str(index)
    model.graph.sort()
    return InlinePass()(model).model if model.functions else model


def make_call(model: ir.Model, node: ir.Node, body: onnx.FunctionProto) -> None:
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


def infer_types(model: ir.Model) -> None:
    """The nodes that make maps go unrecognised meanwhile, as onnx_ir can't read their types."""
    zips = [node for node in model.graph if node.op_type == "ZipMap"]
    for node in zips:
        node.op_type = "Unknown"
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in zips:
        node.op_type = "ZipMap"


def _rewrite(model: ir.Model, target: int, trials: _Trials) -> Problems:
    """Replace the refused nodes until no more can be, and give those that are left."""
    for _ in range(_DEEPEST):
        infer_types(model)
        problems = _refused(model, target, trials)
        for node, (_, repair) in problems.items():
            if body := repair(node, model.opset_imports.get(node.domain, 0)):
                # A repair may use the very operator that it repairs.
                node.metadata_props[DEFINED if repair is definition else _REPAIRED] = "1"
                make_call(model, node, body)
        if not model.functions:
            return problems
        InlinePass()(model)
    return _refused(model, target, trials)


def _miscomputed(model: ir.Model) -> Problems:
    opset, reason = model.opset_imports.get("", 0), "it miscomputes it with these attributes"
    nodes = (node for node in model.graph.all_nodes() if _REPAIRED not in node.metadata_props)
    return {node: (reason, repair) for node in nodes if (repair := repair_for(node, opset))}


def _refused(model: ir.Model, target: int, trials: _Trials) -> Problems:
    problems = _miscomputed(model)
    for node in model.graph.all_nodes():
        if not same_in(target, node, model.opset_imports.get("", target)):
            reason = f"it knows opsets up to {target}, which lack this form of {node.op_type}"
        else:
            opsets = {node.domain: model.opset_imports.get(node.domain, 1), "": target}
            reason = trials.refusal(node, opsets)
        if reason:
            problems.setdefault(node, (reason, definition))
    return problems


def _settle(model: ir.Model, trials: _Trials, nodes: list[tuple[str, str]]) -> int:
    """Rewrite the model, and give the newest opset in which the runtime takes all of it."""
    newest = trials.newest_opset(model.opset_imports.get("", _OLDEST_OPSET))
    problems = _rewrite(model, newest, trials)
    if not problems:
        return newest
    # The runtime has no kernel yet for the newest versions of some operators.
    for older in range(newest - 1, _OLDEST_LOWERED_TO - 1, -1):
        if not _refused(model, older, trials):
            return older
    reasons = {int(node.metadata_props[ORIGIN]): why for node, (why, _) in problems.items()}
    raise _unsupported([Refusal(*nodes[index], reason) for index, reason in reasons.items()])


@contextlib.contextmanager
def editing(
    job: Preparation | Derivation, adapted: bytes | None = None, refused: bool = False
) -> Iterator[tuple[ir.Model, Callable[[], bytes]]]:
    """The model, or what `adapt` made of it, and a function that gives its bytes as it then is."""
    proto = onnx.ModelProto.FromString(adapted) if adapted else without_shapes(job.model)
    sparse = onnx.GraphProto(sparse_initializer=proto.graph.sparse_initializer)
    proto.graph.ClearField("sparse_initializer")  # onnx_ir would drop them.
    maps = {}  # And it can't read these.
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField(
            "map_type"
        ):
            maps[value.name] = copy.deepcopy(value.type)
            value.ClearField("type")

    def serialise() -> bytes:
        edited = ir.to_proto(model)
        edited.graph.MergeFrom(sparse)
        for value in (*edited.graph.input, *edited.graph.output):
            if value.name in maps:
                value.type.CopyFrom(maps[value.name])
        return bytes(edited.SerializeToString())

    try:
        nodes = job.model.description.nodes
        model = ir.from_proto(proto) if adapted else _read(proto, nodes, refused)
        model.metadata_props.pop(_RESULTS, None)
        yield model, serialise
    except (Error, OSError):
        raise
    except Exception as error:  # onnx and onnx_ir have no one type of error for a bad graph.
        raise ModelError(f"{job.model.name} isn't a valid model: {str(error)!r}") from error


def adapt(job: Preparation | Derivation, refused: bool) -> bytes | None:
    """The changed model, or None if it needs no change. `refused`: the runtime won't load it."""
    with editing(job, refused=refused) as (model, serialise):
        if not refused and not _miscomputed(model):
            description = job.model.description
            changed = description.declares_shapes or _RESULTS in description.metadata
            return serialise() if changed else None
        model.opset_imports[""] = _settle(model, _Trials(job), job.model.description.nodes)
        used = {"", *(node.domain for node in model.graph.all_nodes())}
        for domain in model.opset_imports.keys() - used:
            del model.opset_imports[domain]
        model.ir_version = _ir_version(model.opset_imports)
        return serialise()
