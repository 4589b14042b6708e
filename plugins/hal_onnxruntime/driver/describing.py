"""Describing a model in the runtime's own format, which nothing else can read."""

import re
from typing import Any

from .narrow import NARROW_TYPES

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_DTYPES |= {name: dtype for name, (_, dtype, _) in NARROW_TYPES.items()}
_PROPERTIES = "producer_name graph_name domain description graph_description version"


def _spec(value: Any) -> dict[str, Any]:
    held = re.sub(r"^optional\(", "", value.type).lower()
    element = held.rpartition("(")[2].rstrip(")")
    return {
        "name": value.name,
        "dtype": None if "map(" in held else _DTYPES.get(element, element),
        "shape": value.shape or None,  # A scalar and an unknown rank look alike.
        "kind": {"seq": "sequence", "map": "map"}.get(held[:3], "tensor"),
        "optional": value.type.startswith("optional"),
    }


def describe(session: Any) -> dict[str, Any]:
    """The fields of hal's Description."""
    sides = {
        "outputs": session.get_outputs(),
        "inputs": session.get_inputs(),
        "overridable": session.get_overridable_initializers(),
    }
    meta = session.get_modelmeta()
    return {
        **{side: list(map(_spec, values)) for side, values in sides.items()},
        "declared": {x.name: (x.type, x.shape) for values in sides.values() for x in values},
        "properties": {name: getattr(meta, name) for name in _PROPERTIES.split()},
        "metadata": dict(meta.custom_metadata_map),
    }
