"""Opening a model on two backends."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hal.config.backend import DEFAULT_BACKEND
from hal.config.report import Placement
from hal.errors import ContextError, ModelError, Refusal, UnsupportedError, printable, suggest
from hal.model import Model, read_model
from hal.plugin.request import Request
from hal.session.engine import Engine, EngineFactory, PerShape
from hal.session.fallback.chain import Chain, Link
from hal.session.fallback.deferring import Deferred, RecurringOnly
from hal.session.fallback.split import Part, Split
from hal.storage.cache import CacheEntry
from hal.tensors import Shapes

FORCED = "force_unsupported lists it"
_NOTE = "refused"
# After this many, a piece that is refused falls back whole, rather than node by node.
_PATIENT_ATTEMPTS = 3
# With fewer nodes, a backend compiles its kernels for a new shape in a few milliseconds.
_SLOW_TO_COMPILE = 100
_FOLDED = "it is folded away when the model loads"
_NEEDS_FIXED_SHAPES = "its piece would have to be prepared again for each new shape"
_ALONGSIDE = "it only serves nodes that fall back"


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


class _Refused(Exception):
    """The backend accepted these nodes one by one, and then refused their pieces."""

    def __init__(self, reasons: dict[int, str], for_good: bool) -> None:
        self.reasons = reasons
        self.for_good = for_good


class Splitter:
    def __init__(
        self, native: EngineFactory, fallback: EngineFactory, forced: Mapping[int, str]
    ) -> None:
        self._native = native
        self._fallback = fallback
        self._forced = forced
        self._model = native.model
        self._warned = False
        self._can_wait = native.settings.reference_kernels

    def engine(self, shapes: Shapes | None = None) -> Engine:
        with contextlib.ExitStack() as held:
            first = entry = self._split(shapes, {})
            held.callback(first.release)
            learnt, for_good = dict[int, str](first.read_note(_NOTE) or ()), True
            for attempt in itertools.count(1):
                if learnt:
                    entry = self._split(shapes, learnt)
                    held.callback(entry.release)
                try:
                    engine = self._open(entry, shapes, patient=attempt <= _PATIENT_ATTEMPTS)
                    break
                except _Refused as refused:
                    learnt |= refused.reasons
                    if for_good := for_good and refused.for_good:
                        first.write_note(_NOTE, list(learnt.items()))
            held.pop_all()
        return engine

    def _split(self, shapes: Shapes | None, learnt: Mapping[int, str]) -> CacheEntry:
        known, other = {**learnt, **self._forced}, self._fallback.plugin
        # Shared weights are hard links, which `onnx.load` refuses in a plugin that reads the file.
        share = other.name == DEFAULT_BACKEND or other.implements("hal_check_node")

        def build(folder: Path) -> dict[str, Any]:
            if self._model.format != "onnx":
                return Split.whole(self._model, not known, known).to_json()
            from hal.session.fallback.splitting import write_split

            made = write_split(self._model, self._native.plugin, shapes, known, folder, share)
            return made.to_json()

        key = ["split", shapes, sorted(known.items()), self._can_wait, share]
        return self._native.fetch(key, build)

    def _open(self, entry: CacheEntry, shapes: Shapes | None, patient: bool) -> Engine:
        split = Split.from_json(entry.record)
        if split.per_shape:
            return self._per_shape(entry, split)
        links, reasons, for_good = [], dict[int, str](), True
        rigid: list[Part] = []
        with contextlib.ExitStack() as opened:
            for number, part in enumerate(split.parts, 1):
                label = f"piece {number}" if part.file else self._native.label
                model = self._model
                if part.file:
                    model = read_model(entry.folder / part.file, self._native.cache)
                try:
                    links.append(link := self._link(part, model, label, shapes))
                    opened.callback(link.close)
                    if part.native and isinstance(link.engine, PerShape) and not self._can_wait:
                        self._refuse_nodes_that_need_fixed_shapes(part, model)
                        rigid.append(part)
                except (ModelError, UnsupportedError) as error:
                    blamed = self._blamed(part, error, patient)
                    if not part.native or blamed.keys() <= split.reasons.keys():
                        raise
                    reasons |= blamed
                    for_good = for_good and isinstance(error, UnsupportedError)
            if rigid and not reasons and shapes is None and self._all_need_fixing(split, links):
                opened.close()
                return self._per_shape(entry, split)
            needed = {i for part in rigid for i in part.nodes} - split.reasons.keys()
            if reasons := dict.fromkeys(sorted(needed), _NEEDS_FIXED_SHAPES) | reasons:
                raise _Refused(reasons, for_good)
            self._report(split)
            if self._model.side_file and any(x.file or not x.native for x in split.parts):
                self._report_unused_side_file(in_a_run=shapes is not None)
            whole = None if shapes else self._for_new_shapes(split)
            opened.pop_all()
        place = functools.partial(self._placement, split)
        timeout = self._native.request.context.timeout
        chain = Chain(self._model.description, links, entry, timeout, place)
        return RecurringOnly(self._model, chain, whole) if whole else chain

    def _for_new_shapes(self, split: Split) -> Engine | None:
        """The whole model on the fallback, if the backend's pieces would be slow on a new shape."""
        nodes = sum(len(part.nodes) for part in split.parts if part.native)
        slow = self._native.settings.compiles_at_run and nodes > _SLOW_TO_COMPILE
        if slow and len(split.parts) > 1 and self._model.description.has_free_shapes:
            return self._whole_on_the_fallback()
        return None

    def _whole_on_the_fallback(self) -> Engine | None:
        try:
            return self._fallback.engine()
        except UnsupportedError:  # It may lack some nodes too.
            return None

    def _refuse_nodes_that_need_fixed_shapes(self, part: Part, piece: Model) -> None:
        """A size that was plain in the whole model can be data to a piece."""
        if part.file and not self._native.plugin.backend.static_shapes:
            from hal.graph import lower

            lower(piece, self._native.plugin, None)

    def _all_need_fixing(self, split: Split, links: Sequence[Link]) -> bool:
        """Whether the model has free shapes, and the backend takes no piece that has them."""
        return self._model.description.has_free_shapes and all(
            isinstance(link.engine, PerShape)
            for part, link in zip(split.parts, links, strict=True)
            if part.native and link.description.has_free_shapes
        )

    def _per_shape(self, entry: CacheEntry, split: Split) -> Engine:
        self._report(split)
        expected = functools.partial(self._placement, split, ())
        if not self._can_wait and (whole := self._whole_on_the_fallback()):
            return Deferred(self._model, entry, self.engine, expected, whole)
        return PerShape(self._model, entry, self.engine, expected)

    def _link(self, part: Part, model: Model, label: str, shapes: Shapes | None) -> Link:
        native = dataclasses.replace(self._native, model=model, label=label)
        # The fallback's whole model has no side file, and perhaps only a .tflite's stored shapes.
        its_own = model if part.file else self._fallback.model
        fallback = dataclasses.replace(self._fallback, model=its_own, label=label)
        if not part.native:
            return Link(model.description, fallback.engine(), None)
        engine = native.single(shapes) if shapes and not part.file else native.engine()
        rigid = model.description.has_free_shapes and not its_own.description.has_free_shapes
        can_stand_in = model.format in fallback.plugin.backend.formats and not rigid
        return Link(model.description, engine, fallback.engine if can_stand_in else None)

    def _blamed(self, part: Part, error: Exception, patient: bool) -> dict[int, str]:
        nodes = self._model.description.nodes
        named = {refusal.node: refusal.reason for refusal in getattr(error, "refusals", ())}
        blamed = {i: named[nodes[i][0]] for i in part.nodes if patient and nodes[i][0] in named}
        return blamed or dict.fromkeys(part.nodes, f"its piece is refused: {error}")

    def _report(self, split: Split) -> None:
        request, other = self._native.request, self._fallback.plugin.name
        fallen = len({i for part in split.parts if not part.native for i in part.nodes})
        how = f"{fallen} of {len(self._model.description.nodes)} nodes run on it"
        if len(split.parts) > 1:
            how += f", and the model is in {len(split.parts)} pieces"
        request.emulated("fallback", how)
        if not (split.has_native or self._warned):
            self._warned = True
            why = next(iter(split.reasons.values()), "")
            request.warn(
                f"nothing of {self._model.name} runs on {request.backend}, so all of it runs on "
                f"{other}. The first reason: {why}"
            )

    def _report_unused_side_file(self, in_a_run: bool) -> None:
        request = self._native.request
        reason = "its side file is for the whole model, and isn't used when nodes fall back"
        request.unsupported("tuned_file", reason, source=request.sources.get("tuned_file", "tuner"))
        if in_a_run:  # At load, the session does this for all the options.
            request.report.warn_or_raise_unsupported("tuned_file")

    def _placement(self, split: Split, found: Sequence[Sequence[Placement]]) -> list[Placement]:
        """`found` is what each open piece says of its own nodes."""
        nodes, request = self._model.description.nodes, self._native.request
        placed = [Placement(*node, request.backend, request.device, _FOLDED) for node in nodes]
        numbered = sorted(enumerate(split.parts), key=lambda item: item[1].native)
        for number, part in numbered:  # Native last, as it wins a node that several have.
            side = (self._native if part.native else self._fallback).request
            expected = [Placement(*nodes[i], side.backend, side.device) for i in part.nodes]
            for index, at in zip(part.nodes, found[number] if found else expected, strict=True):
                if part.native and index in split.reasons:
                    continue
                why = "" if part.native else split.reasons.get(index, _ALONGSIDE)
                placed[index] = dataclasses.replace(at, reason=why or at.reason)
        return placed
