"""The contract on awkward but ordinary models: where their files lie, and how old they are."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from hal_conformance import layers, plain
from hal_conformance.builder import NumpyNet, Sample
from hal_conformance.case import Target, contract, contract_for_each, expect
from hal_conformance.plain import expect_model_right, expect_right

# Only Linux lets a name be other than text.
_AWKWARD = "a b 模型" + (os.fsdecode(b" caf\xe9") if sys.platform == "linux" else "")


def _save(model: onnx.ModelProto, location: str, path: Path, weights_path: Path) -> None:
    """With external data, which the model calls `location` wherever it is written."""
    model, weights = onnx.ModelProto.FromString(model.SerializeToString()), b""
    for tensor in model.graph.initializer:
        content = tensor.raw_data
        onnx.external_data_helper.set_external_data(tensor, location, len(weights), len(content))
        tensor.ClearField("raw_data")
        weights += content
    path.write_bytes(model.SerializeToString())
    weights_path.write_bytes(weights)


@contract()
def external_weights(target: Target) -> None:
    for seed in range(2):  # The same files, with other weights in them.
        sample, path = plain.mlp(seed), target.folder / "model.onnx"
        _save(sample.model, "weights", path, target.folder / "weights")
        with target.load(path) as session:
            expect_right(session, sample, "with weights in another file")


@contract()
def awkward_paths(target: Target) -> None:
    sample, folder = plain.mlp(), target.folder / _AWKWARD
    (folder / "权重").mkdir(parents=True)
    path, location = folder / f"{_AWKWARD}.ONNX", "权重/a b.DATA"
    _save(sample.model, location, path, folder / location)
    with target.load(path, cache_dir=folder / "cache") as session:
        expect_right(session, sample)


@contract()
def files_linked_as_in_a_hub_cache(target: Target) -> None:
    sample, blobs, snapshot = plain.mlp(), target.folder / "blobs", target.folder / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    names = ("model.onnx", "model.onnx_data")
    _save(sample.model, names[1], blobs / "0", blobs / "1")
    for number, name in enumerate(names):
        (snapshot / name).symlink_to(os.path.join("..", "blobs", str(number)))
    with target.load(snapshot / names[0]) as session:
        expect_right(session, sample)


@contract()
def newest_versions(target: Target) -> None:
    """What `onnx.helper.make_model` writes unless it is told otherwise."""
    sample = plain.mlp()
    with target.load(helper.make_model(sample.model.graph)) as session:
        expect_right(session, sample)


def _list_weights_as_inputs(model: onnx.ModelProto) -> None:
    for weight in model.graph.initializer:
        declared = helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        model.graph.input.append(declared)


@contract()
def weights_listed_as_inputs(target: Target) -> None:
    sample = plain.mlp()
    _list_weights_as_inputs(sample.model)
    expect_model_right(target, sample)


def _old(opset: int) -> Sample:
    """Before opset 7 Add broadcasts only when told to, and before 13 Softmax flattens its input."""
    net = NumpyNet()
    x, bias = net.input(3, 4), net.weight(3)
    total = net.node("Add", [x, bias], x.value + bias.value[:, None], broadcast=1, axis=1)
    clipped = net.node("Clip", [total], total.value.clip(-1, 0.5), min=-1.0, max=0.5)
    powers = np.exp(clipped.value)
    sample = net.sample(net.node("Softmax", [clipped], powers / powers.sum((1, 2), keepdims=True)))
    model = sample.model
    model.ir_version, model.opset_import[0].version = 3, opset
    _list_weights_as_inputs(model)  # As IR version 3 demands.
    return sample


@contract_for_each("opset_{}", (1, 6))
def old_opset(opset: int, target: Target) -> None:
    expect_model_right(target, _old(opset))


@contract(refusable=True)
def sequence_output(target: Target) -> None:
    net = NumpyNet()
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
