"""Invalid attributes on which a runtime, or ONNX's own shape inference, crashes or hangs."""

import itertools
import re
from collections.abc import Iterable, Iterator

from hal.errors import ModelError
from hal.model.protos import pb

_LARGEST = 2**31 - 1
_BOUNDS = dict.fromkeys(
    ("blocksize", "dilation", "dilations", "group", "kernel_shape", "strides"), (1, _LARGEST)
)
_BOUNDS |= {"batch_dims": (0, _LARGEST), "sampling_ratio": (-_LARGEST, 2**15)}
_TERM = rb"[A-Za-z]*(\.\.\.[A-Za-z]*)?"
_EQUATION = re.compile(rb"%b(,%b)*(->%b)?" % (_TERM, _TERM, _TERM))


def _lacks_indexes(node: pb.NodeProto) -> bool:
    """A TfIdfVectorizer's pool has its 1-grams, then its 2-grams and so on. Each needs an index."""
    given = {a.name: a.ints or a.strings for a in node.attribute}
    pool = given.get("pool_int64s") or given.get("pool_strings", ())
    spans = itertools.pairwise([*given.get("ngram_counts", ()), len(pool)])
    count = sum((end - start) // length for length, (start, end) in enumerate(spans, 1))
    return bool(count > len(given.get("ngram_indexes", ())))


def _faults(node: pb.NodeProto) -> Iterator[str]:
    for attribute in (a for a in node.attribute if not a.ref_attr_name):
        if attribute.name in _BOUNDS:
            low, high = _BOUNDS[attribute.name]
            numbers = [attribute.i] if attribute.type == attribute.INT else attribute.ints
            if not all(low <= number <= high for number in numbers):
                yield f"{attribute.name} must be from {low} to {high}"
        elif attribute.name == "equation" and not _EQUATION.fullmatch(
            attribute.s.replace(b" ", b"")
        ):
            yield "equation is malformed"
    if node.op_type == "TfIdfVectorizer" and _lacks_indexes(node):
        yield "ngram_indexes are too few for its pool"


def check_attributes(nodes: Iterable[pb.NodeProto], name: str) -> None:
    for node in nodes:
        for fault in _faults(node) if node.domain in ("", "ai.onnx") else ():
            raise ModelError(
                f"{name} has an invalid {node.op_type!r} node, {node.name!r}: its {fault}"
            )
