"""`force_unsupported`: from indices, names and operator types to nodes."""

import collections

from hal.errors import ContextError, Refusal, UnsupportedError, printable, suggest
from hal.plugin.request import Request

FORCED = "force_unsupported lists it"


def _is_an_operator(name: str) -> bool:
    import onnx

    return bool(onnx.defs.has(name) or onnx.defs.has(name, "ai.onnx.ml"))


def forced_nodes(request: Request) -> dict[int, str]:
    """The indices of the listed nodes, each with the reason. The option is reported as well."""
    wanted, model = request.context.force_unsupported, request.model
    if wanted is None:
        return {}
    nodes = model.description.nodes
    called: dict[str, list[int]] = collections.defaultdict(list)
    for index, (name, op_type) in enumerate(nodes):
        called[name].append(index)
        called[op_type].append(index)
    forced, absent = set(), []
    for item in wanted:
        if item in called:  # A name first, since some exporters number their nodes.
            forced.update(called[str(item)])
        elif str(item).removeprefix("-").isdecimal():
            if len(str(item)) > len(str(len(nodes))) or not 0 <= int(item) < len(nodes):
                raise ContextError(
                    f"force_unsupported lists node {item}, and {model.name} has only "
                    f"{len(nodes)} nodes, counted from 0"
                )
            forced.add(int(item))
        elif _is_an_operator(str(item)):
            absent.append(str(item))  # One Context may serve several models.
        else:
            raise ContextError(
                printable(
                    f"force_unsupported lists {item!r}, which is no node or operator of "
                    f"{model.name}: {suggest(str(item), called):.500}"
                )
            )
    lacks = f"; it has no top-level {' or '.join(absent)}" if absent else ""
    request.emulated("force_unsupported", f"it matches {len(forced)} of the model's nodes{lacks}")
    return dict.fromkeys(sorted(forced), FORCED)


def refuse_forced(request: Request, forced: dict[int, str]) -> UnsupportedError:
    """For a session that has no fallback to send them to."""
    from hal.graph.lowering import unsupported

    nodes = request.model.description.nodes
    return unsupported(request.backend, [Refusal(*nodes[i], why) for i, why in forced.items()])
