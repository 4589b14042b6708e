"""Writing a model's pieces. Importing this imports onnx, which a warm load does without."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from hal.config.registry import Plugin
from hal.errors import ModelError
from hal.graph.cutting import Cutter, save
from hal.graph.lowering import refused_in, trial_shapes
from hal.graph.nodes import origin
from hal.graph.saving import save_model
from hal.model import Model
from hal.session.fallback.partition import partition
from hal.session.fallback.split import Part, Split
from hal.tensors import Shapes


def _survey(cutter: Cutter, plugin: Plugin, known: Mapping[int, str]) -> dict[int, str]:
    """The reason for each step that has to fall back, by its index, including those `known`."""
    reasons: dict[int, str] = {}
    if plugin.implements("hal_check_node"):
        for node, reason in refused_in(cutter.draft, plugin, cutter.model.name)[1].items():
            reasons.setdefault(origin(node).index, reason)
    reasons |= known
    return {step.index: reasons[step.index] for step in cutter.steps if step.index in reasons}


class _Pieces:
    def __init__(
        self, model: Model, plugin: Plugin, shapes: Shapes | None, known: Mapping[int, str]
    ) -> None:
        self._cutter = cutter = Cutter(model, shapes)
        refused = _survey(cutter, plugin, known)
        inputs = {spec.name for spec in model.description.inputs}
        outputs = [spec.name for spec in model.description.outputs if spec.name not in inputs]
        free = shapes is None and model.description.has_free_shapes
        self._pieces, self.reasons = partition(
            cutter.steps, outputs, refused, cutter.can_cross, free
        )

    def split(self, folder: Path | None, share_weights: bool = False) -> Split:
        """With a folder, the pieces are written to it."""
        if len(self._pieces) <= 1:
            return Split.whole(
                self._cutter.model, all(p.native for p in self._pieces), self.reasons
            )
        parts = []
        for number, piece in enumerate(self._pieces):
            file = f"{number}.onnx"
            if folder:
                proto = self._cutter.cut(piece.steps, piece.outputs)
                # onnx_ir has no maps, which only ML has.
                if share_weights and all(node.domain != "ai.onnx.ml" for node in proto.graph.node):
                    save_model(ir.from_proto(proto), folder / file)
                else:
                    save(proto, folder / file)
            parts.append(Part(piece.native, [step.index for step in piece.steps], file))
        return Split(parts, self.reasons)


def _for_any_shapes(model: Model, plugin: Plugin, known: Mapping[int, str], folder: Path) -> Split:
    """One split serves all shapes, unless the backend can run nothing until they are fixed."""
    free = None if plugin.backend.static_shapes else _Pieces(model, plugin, None, known)
    if free and (free.reasons.keys() <= known.keys() or free.split(None).has_native):
        return free.split(folder)
    for shapes in trial_shapes(model):
        with contextlib.suppress(ModelError):  # It doesn't take these shapes.
            fixed = _Pieces(model, plugin, shapes, known)
            break
    else:
        return free.split(folder) if free else Split.whole(model, True, {}).for_each_shape()
    expected = fixed.split(None)
    return expected.for_each_shape() if expected.has_native else expected


def write_split(
    model: Model,
    plugin: Plugin,
    shapes: Shapes | None,
    known: Mapping[int, str],
    folder: Path,
    share_weights: bool = False,
) -> Split:
    """`known` has the nodes that fall back whatever the plugin says, with the reasons.

    With `share_weights`, the pieces for one set of shapes share their weights with other sets'.
    """
    if shapes is not None:
        return _Pieces(model, plugin, shapes, known).split(folder, share_weights)
    try:
        if model.description.has_free_shapes and plugin.implements("hal_check_node"):
            return _for_any_shapes(model, plugin, known, folder)
        return _Pieces(model, plugin, None, known).split(folder)
    except ModelError as error:
        # If the model really is invalid, the fallback will say so.
        everything = range(len(model.description.nodes))
        return Split.whole(model, False, dict.fromkeys(everything, f"it can't be split: {error}"))
