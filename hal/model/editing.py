"""Changed copies of an ONNX model."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence

from hal.model.protos import pb, remove_where
from hal.model.source import Model, read_model
from hal.storage import locking
from hal.storage.cache import Cache
from hal.storage.snapshot import MAX_COPIED
from hal.tensors import TensorSpec


@contextlib.contextmanager
def as_model(proto: pb.ModelProto, original: Model, cache: Cache | None = None) -> Iterator[Model]:
    """It stays in memory, where it may be a secret, unless it has external data to lie beside."""
    content, cache = proto.SerializeToString(), cache or Cache(None)
    if not original.external_files:
        yield read_model(content, cache)
        return
    with locking.temporary_folder() as folder:
        for location, file in original.external_files.items():
            (folder / location).parent.mkdir(parents=True, exist_ok=True)
            # A link shares later writes, and while it lasts `onnx.load` refuses the caller's file.
            if original.size > MAX_COPIED:
                with contextlib.suppress(OSError):
                    os.link(file, folder / location)
            if not (folder / location).exists():
                shutil.copyfile(file, folder / location)
        (folder / "hal-copy.onnx").write_bytes(content)
        yield read_model(folder / "hal-copy.onnx", cache)


def with_inputs(model: Model, specs: Sequence[TensorSpec]) -> pb.ModelProto:
    """The model with these shapes for its inputs, and with no default for any of them."""
    proto = model.proto()
    graph, wanted = proto.graph, {spec.name: spec for spec in specs}
    remove_where(graph.initializer, lambda tensor: tensor.name in wanted)
    remove_where(graph.sparse_initializer, lambda tensor: tensor.values.name in wanted)
    own = {*model.description.inputs, *model.description.overridable}
    changed = {spec.name: spec.shape or () for spec in specs if spec not in own}
    for value in (value for value in graph.input if value.name in changed):
        tensor = (
            value.type.optional_type.elem_type if wanted[value.name].optional else value.type
        ).tensor_type
        del tensor.shape.dim[:]
        for size in changed[value.name]:
            tensor.shape.dim.add(**{"dim_param" if isinstance(size, str) else "dim_value": size})
    # The other declared shapes follow from the old inputs, and may follow from a default's values.
    for value in (*graph.value_info, *graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return proto
