"""A graph of any format but ONNX, with just enough in it to work out what its tensors can hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from hal.errors import InputError, UnsupportedError, printable
from hal.model.guards import Guard
from hal.tensors import Array


@dataclass
class Tensor:
    """One tensor of a `Skeleton`."""

    name: str
    shape: list[int]
    """A negative size is unknown."""
    dtype: str
    data: Array | None = None
    """The bytes of a constant."""
    scale: float = 0
    """The largest, if it is quantised."""
    zero_point: int = 0
    """For writing a new tensor. It isn't read from a file."""
    free_axes: tuple[int, ...] = ()
    """Those that may have another size than in `shape`."""

    @property
    def values(self) -> Array | None:
        """A constant's values, in its dtype and shape."""
        return None if self.data is None else self.data.view(self.dtype).reshape(self.shape)


@dataclass
class Operator:
    """One node of a `Skeleton`."""

    kind: str
    """As the format names it."""
    inputs: list[int]
    """Negative for one that is left out."""
    outputs: list[int]
    node: tuple[str, str]
    """The name and type that the session shows for it."""
    options: dict[str, Any] = field(default_factory=dict)
    """Under the format's names. The core reads `axis`, which is None if it is computed."""
    activation: str = ""
    """The kind of one that is fused with it."""

    @property
    def place(self) -> str:
        """How a message calls it."""
        return f"node {self.node[0]!r} ({self.node[1]})"


class Skeleton:
    """Tensors go by their place in `tensors`, and operators are in the order to run them."""

    tensors: list[Tensor]
    operators: list[Operator]
    inputs: list[int]
    outputs: list[int]
    onnx_names: dict[str, str]
    """For each kind of operator, the ONNX one whose results have the same range. `Embedding`,
    `Relu6`, `Rsqrt`, `Scale`, `Square` and `SquaredDifference` will do too."""

    def unfuse(self, operator: Operator) -> int | None:
        """Give its activation an operator of its own, and so a tensor between them, if possible."""
        return None

    def column(self, indices: int, column: int, user: Operator) -> int | None:
        """Add a tensor that has one column of another, if possible."""
        return None


def place_guards(skeleton: Skeleton, guards: Iterable[Guard]) -> list[Guard]:
    """Make guards that go by their tensor's number fit for `Preparation.guard`.

    Constants are checked now, and a computed tensor is added to the skeleton's outputs.
    """
    computed = {index for operator in skeleton.operators for index in operator.outputs}
    placed: dict[tuple[str | int, float, float], Guard] = {}
    for guard in guards:
        tensor = skeleton.tensors[index := int(guard.tensor)]
        if index in skeleton.inputs:
            guard = guard._replace(tensor=tensor.name)
        elif index in computed:
            if index not in skeleton.outputs:
                skeleton.outputs.append(index)
            guard = guard._replace(tensor=skeleton.outputs.index(index))
        else:
            _check_constant(guard, tensor.values)
            continue
        placed.setdefault(guard[:3], guard._replace(problem=printable(guard.problem)))
    return list(placed.values())


def _check_constant(guard: Guard, values: Any) -> None:
    try:
        if values is not None:
            guard.check(values)
    except InputError as error:
        raise UnsupportedError(printable(f"no run could be trusted: {error}")) from None
