"""What the messages of failures with one cause have in common."""

import re

# What differs between cases of one error. The number of a signal or a status tells errors apart.
_PARTICULARS = {
    r"(?<!\w)'[^'\n]*'|\"[^\"\n]*\"": "'…'",
    r"(?<![\w/])/[\w./-]+": "PATH",
    r"\btest_\w+": "CASE",
    r"\b(?:b?float|u?int|complex)\d\w*": "TYPE",
    r"\[[-\d?, \[\]]*\]|\([-\d?]+,[-\d?, ]*\)": "[…]",
    r"(?<=it is )\S+, expected \S+": "N, expected N",
    r"(?<!signal )(?<!status )(?<!code )(?<![\w.])-?(?:0x[\da-f]+|\d[\d.]*(?:e[-+]?\d+)?)": "N",
}


def signature(reason: str) -> str:
    """The error itself, without a stack, advice, names, shapes or numbers."""
    lines = reason.strip().splitlines() or [""]
    if lines[0].startswith("Traceback"):
        lines = [line for line in lines[1:] if not line.startswith(" ")] or lines
    # The first line may only introduce the error, or say that the runtime printed it.
    count = 2 if lines[0].endswith(":") else 3 if lines[1:2] == ["Its last words:"] else 1
    text = " ".join(line.strip() for line in lines[:count])
    text = re.sub(r"^for inputs of the shapes \[.*?\]\], ", "", text)
    for pattern, stand_in in _PARTICULARS.items():
        text = re.sub(pattern, stand_in, text)
    return text
