"""The contract on awkward but ordinary models: where their files lie, and how old they are."""

import dataclasses
import functools
import os
import sys
from typing import Any

import numpy as np
import onnx
from onnx import helper

from hal_conformance import layers, plain
from hal_conformance.case import Cases, Target, expect
from hal_conformance.network import Network, Sample
from hal_conformance.plain import expect_right

CASES = Cases("contract")

# Only Linux lets a name be other than text.
_AWKWARD = "a b 模型" + (os.fsdecode(b" caf\xe9") if sys.platform == "linux" else "")


def _split(model: onnx.ModelProto, location: str) -> tuple[bytes, bytes]:
    """The model's own file, and the file of its weights."""
    model, weights = onnx.ModelProto.FromString(model.SerializeToString()), b""
    for tensor in model.graph.initializer:
        content = tensor.raw_data
        onnx.external_data_helper.set_external_data(tensor, location, len(weights), len(content))
        tensor.ClearField("raw_data")
        weights += content
    return model.SerializeToString(), weights


@CASES.case()
def awkward_paths(target: Target) -> None:
    sample, folder = plain.mlp(), target.folder / _AWKWARD
    (folder / "权重").mkdir(parents=True)
    path, location = folder / f"{_AWKWARD}.ONNX", "权重/a b.DATA"
    for file, content in zip(
        (path, folder / location), _split(sample.model, location), strict=True
    ):
        file.write_bytes(content)
    with target.load(path, cache_dir=folder / "cache") as session:
        expect_right(session, sample)


@CASES.case()
def files_linked_as_in_a_hub_cache(target: Target) -> None:
    sample, blobs, snapshot = plain.mlp(), target.folder / "blobs", target.folder / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    names = ("model.onnx", "model.onnx_data")
    for number, content in enumerate(_split(sample.model, names[1])):
        (blobs / str(number)).write_bytes(content)
        (snapshot / names[number]).symlink_to(os.path.join("..", "blobs", str(number)))
    with target.load(snapshot / names[0]) as session:
        expect_right(session, sample)


@CASES.case()
def newest_versions(target: Target) -> None:
    """What `onnx.helper.make_model` writes unless it is told otherwise."""
    sample = plain.mlp()
    with target.load(helper.make_model(sample.model.graph)) as session:
        expect_right(session, sample)


def _old(opset: int) -> Sample:
    """Before opset 7 Add broadcasts only when told to, and before 13 Softmax flattens its input."""
    net = Network()
    x, bias = net.input(3, 4), net.weight(3)
    total = net.node("Add", [x, bias], x.value + bias.value[:, None], broadcast=1, axis=1)
    clipped = net.node("Clip", [total], total.value.clip(-1, 0.5), min=-1.0, max=0.5)
    powers = np.exp(clipped.value)
    sample = net.sample(net.node("Softmax", [clipped], powers / powers.sum((1, 2), keepdims=True)))
    model = sample.model
    model.ir_version, model.opset_import[0].version = 3, opset
    for weight in model.graph.initializer:  # IR version 3 wants each among the inputs.
        model.graph.input.append(
            helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )
    return sample


def _old_opset(opset: int, target: Target) -> None:
    sample = _old(opset)
    with target.load(sample.model) as session:
        expect_right(session, sample)


for _opset in (1, 6):
    CASES.case(f"opset_{_opset}", refusable=True)(functools.partial(_old_opset, _opset))


@CASES.case(refusable=True)
def sequence_output(target: Target) -> None:
    net = Network()
    x = net.input(3)
    y = layers.unary(net, "Relu", x)
    sample = net.sample(net.node("SequenceConstruct", [x, y], np.stack([x.value, y.value])))
    ((name, items),) = sample.expected.items()
    declared = helper.make_tensor_sequence_value_info(name, onnx.TensorProto.FLOAT, x.shape)
    sample.model.graph.output[0].CopyFrom(declared)
    with target.load(sample.model) as session:
        expect(session.outputs[0].kind == "sequence", f"it describes {session.outputs[0]}")
        expected: dict[str, Any] = {name: list(items)}
        expect_right(session, dataclasses.replace(sample, expected=expected))
