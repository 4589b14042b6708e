"""A failing cut as files for a bug report."""

from pathlib import Path

from hal.config.command_line import TUNING, command_line, flags
from hal.graph import cutting
from hal.storage import npz
from hal.tools.compare.flow import Piece
from hal.tools.compare.results import Reproduction, Tolerance
from hal.tools.compare.sides import Side


def save(
    folder: Path, piece: Piece, trusted: Side, suspect: Side, tolerance: Tolerance
) -> Reproduction:
    folder.mkdir(exist_ok=True)
    model, inputs, proto = folder / "model.onnx", folder / "inputs.npz", piece.proto()
    nodes = [(node.name, node.op_type) for node in proto.graph.node]
    cutting.save(proto, model)
    npz.write_arrays(inputs, piece.feeds)
    # Whatever isn't the reference is isolated without being asked.
    first, second = (s.context_for(nodes).without(*TUNING, "isolate") for s in (trusted, suspect))
    backends = [side.plan.backend for side in (trusted, suspect)]
    arguments: list[object]
    if trusted.is_reference:
        arguments = ["-b", backends[1], *flags(second, backends[1])]
    elif first == second:
        arguments = ["-b", backends[0], "-b", backends[1], *flags(first, *backends)]
    else:
        versus = folder / "versus.json"
        versus.write_text(second.to_json(), "utf-8")
        arguments = ["-b", backends[0], "-b", backends[1], *flags(first, backends[0])]
        arguments += ["--versus", versus]
    if tolerance.stated:
        arguments += ["--tolerance", tolerance.value]
    command = command_line(model, inputs, *arguments)
    (folder / "command.txt").write_text(f"{command}\n", "utf-8")
    return Reproduction(model, inputs, len(nodes), command)
