"""Values under the runtime's own keys, as the text that it takes."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

LONGEST_KEY, LONGEST_VALUE = 1024, 8192
"""The runtime's own limits, in bytes."""


def as_text(key: str, value: object) -> str:
    """TensorRT alone takes a switch as a word."""
    return str(int(value) if isinstance(value, bool) and not key.startswith("trt_") else value)


def _checked(table: dict[str, Any]) -> dict[str, str]:
    texts = {key: as_text(key, value) for key, value in table.items()}
    for key, text in texts.items():
        if not 0 < len(key.encode()) <= LONGEST_KEY:
            raise ValueError(f"a key has 1 to {LONGEST_KEY} bytes")
        if len(text.encode()) > LONGEST_VALUE:
            raise ValueError(f"the value of {key!r:.80} is over {LONGEST_VALUE} bytes")
    return texts


Table = Annotated[dict[str, Any], AfterValidator(_checked), Field(default_factory=dict)]
