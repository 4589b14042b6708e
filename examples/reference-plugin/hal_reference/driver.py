"""The driver half: the only code that touches the runtime. It doesn't import hal."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator


def probe() -> dict[str, Any]:
    return {"version": onnx.__version__, "devices": ["cpu"]}


def owned(result: Any) -> Any:
    """A copy, since a result may be a view of an input or a weight. Strings become objects."""
    if result is None or isinstance(result, list):
        return result and [owned(item) for item in result]
    return np.array(result, object if np.asarray(result).dtype.kind == "U" else None)


class Network:
    def __init__(self, source: str | bytes) -> None:
        model = onnx.load(source) if isinstance(source, str) else onnx.load_from_string(source)
        # It raises NotImplementedError for an unknown operator, which hal takes as a refusal.
        self._evaluator = ReferenceEvaluator(model)

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(None, feeds)
        except IndexError as error:
            raise ValueError(error) from None  # That tells hal that the input is to blame.
        return [owned(result) for result in results]


def open_network(source: str | bytes) -> Network:
    return Network(source)
