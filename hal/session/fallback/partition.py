"""Grouping steps into as few pieces as there can be, each for one of two backends."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hal.graph.cutting import Step

MAX_PIECES = 200
"""Each costs a conversion, open files and a crossing on every run."""
CROWDED = 16
"""With free shapes each also costs a resize, so past this many a piece must be worth its place."""
_LAYERS = re.compile("Attention|Conv|GRU|If|Loop|LSTM|RNN|Scan")
_PRODUCTS = re.compile("Einsum|Gemm|MatMul")


@dataclass(frozen=True)
class Piece:
    native: bool
    steps: list[Step]
    outputs: list[str]


class _Graph:
    def __init__(self, steps: Sequence[Step], refused: Mapping[int, str]) -> None:
        self.steps = steps
        self.refused = refused
        self.makers = {name: step for step in steps for name in step.writes}
        # These cost nothing, or dequantise weights, so each piece that needs one has its own.
        self.portable: set[int] = set()
        self.of_weights: set[str] = set()
        for step in steps:
            if step.index in refused:
                continue
            if not step.random and self.of_weights.issuperset(step.reads):
                self.of_weights.update(step.writes)
                self.portable.add(step.index)
            elif step.idle:
                self.portable.add(step.index)

    def applies_weights(self, step: Step) -> bool:
        if _PRODUCTS.search(step.op_type):
            return len(set(step.reads) - self.of_weights) < 2
        return bool(_LAYERS.search(step.op_type))

    def turns(self, native_first: bool) -> dict[int, int]:
        """Each step's earliest turn, as the backends alternate. No step can come sooner."""
        turns: dict[int, int] = {}
        for step in self.steps:
            before = [turns[self.makers[n].index] for n in step.reads if n in self.makers]
            turn = max(before, default=0)
            if step.index not in self.portable:
                turn += _is_native(turn, native_first) == (step.index in self.refused)
            turns[step.index] = turn
        return turns

    def pieces(
        self, outputs: Sequence[str], can_cross: Callable[[str], bool], native_first: bool
    ) -> list[Piece]:
        turns = self.turns(native_first)
        first = min((t for i, t in turns.items() if i not in self.portable), default=0)
        wanted: dict[int, dict[str, None]] = collections.defaultdict(dict)
        for name in outputs:
            maker = self.makers.get(name)
            wanted[max(first, turns[maker.index] if maker else first)][name] = None
        position = {step.index: number for number, step in enumerate(self.steps)}
        pieces = []
        for turn in range(max(wanted, default=-1), -1, -1):
            members: dict[int, Step] = {}
            pending = list(wanted[turn])
            while pending:
                name = pending.pop()
                if (step := self.makers.get(name)) is None or step.index in members:
                    continue
                # What can't cross, such as a sequence, is made again where it is needed.
                if turns[step.index] < turn and step.index not in self.portable and can_cross(name):
                    wanted[turns[step.index]][name] = None
                else:
                    members[step.index] = step
                    pending += step.reads
            if wanted[turn]:
                steps = sorted(members.values(), key=lambda step: position[step.index])
                pieces.append(Piece(_is_native(turn, native_first), steps, list(wanted[turn])))
        return pieces[::-1]


def _is_native(turn: int, native_first: bool) -> bool:
    return (turn % 2 == 0) == native_first


def partition(
    steps: Sequence[Step],
    outputs: Sequence[str],
    refused: Mapping[int, str],
    can_cross: Callable[[str], bool],
    free_shapes: bool = False,
) -> tuple[list[Piece], dict[int, str]]:
    """The pieces in running order, and the reason for each step that was sent to the fallback."""
    reasons, crowded = dict(refused), False
    while True:
        graph = _Graph(steps, reasons)
        pieces = min((graph.pieces(outputs, can_cross, first) for first in (True, False)), key=len)
        crowded = crowded or (free_shapes and len(pieces) > CROWDED)
        given_up, why = _light(pieces, graph) if crowded else ([], "")
        if all(step.index in reasons for step in given_up):
            given_up, why = _untenable(pieces)
        if not (news := [step for step in given_up if step.index not in reasons]):
            return pieces, reasons
        reasons |= {step.index: why for step in news}


def _light(pieces: Sequence[Piece], graph: _Graph) -> tuple[list[Step], str]:
    """The steps of the backend's pieces that have no layer with weights, but for the largest."""
    light = [
        step
        for steps in sorted((piece.steps for piece in pieces if piece.native), key=len)[:-1]
        if not any(map(graph.applies_weights, steps))
        for step in steps
        if step.index not in graph.portable
    ]
    return light, "it would be in one of many pieces, with too little work to be worth a crossing"


def _untenable(pieces: Sequence[Piece]) -> tuple[list[Step], str]:
    """The steps that have to join the fallback for the rest to work, and why."""
    native = sorted((piece.steps for piece in pieces if piece.native), key=len)
    draws = [step.index for piece in pieces for step in piece.steps if step.random]
    if len(set(draws)) < len(draws):
        why = "a random value that can't be handed on is needed both before and after it"
        return [step for steps in native for step in steps], why
    surplus = max(0, len(pieces) - MAX_PIECES + 1) // 2
    why = f"it would be among the smallest of over {MAX_PIECES} pieces"
    return [step for steps in native[:surplus] for step in steps], why
