"""How much folding and unrolling one model gets. Past that, its nodes are left as they are."""

MAX_MADE_BYTES = 1 << 28
MAX_READ_NODES = 50_000
_PER_STORED_BYTE = 32  # Enough to widen and rearrange every weight several times.
_NEGLIGIBLE_BYTES = 4096  # Arithmetic on shapes must go on, whatever came before it.


class Allowance:
    def __init__(self, model_size: int = 0) -> None:
        self._bytes = MAX_MADE_BYTES + _PER_STORED_BYTE * model_size
        self.nodes = MAX_READ_NODES
        """How many more may be read before loops stop being unrolled."""

    def spend(self, size: int) -> bool:
        """Whether `size` more bytes may be made. If so, they are counted."""
        if size > max(self._bytes, _NEGLIGIBLE_BYTES):
            return False
        self._bytes -= size
        return True
