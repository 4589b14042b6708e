import os

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

import graphs
import hal
from hal.model import read_model
from hal.storage.cache import Cache

MODEL = graphs.mlp().SerializeToString()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 46\n"


def assert_runs(path):
    x = graphs.random(2, 8)
    with hal.load(path) as session:
        np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)


def save_external(path, location="weights.bin"):
    onnx.save(graphs.mlp(), path, save_as_external_data=True, location=location, size_threshold=0)
    return path.parent / location


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (MODEL[: len(MODEL) // 2], "truncated"),
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04archive", "zip archive"),
        (b"\0\0\0\0TFL3\xff", "truncated or damaged"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_model_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(hal.ModelError, match=rf"m\.onnx .*{message}"):
        hal.load(tmp_path / "m.onnx")
    with pytest.raises(hal.ModelError, match=message):
        hal.load(content)


def test_a_model_cut_anywhere_is_refused():
    for length in range(len(MODEL)):
        with pytest.raises(hal.ModelError):
            read_model(MODEL[:length], Cache(None))


def test_a_cut_tflite_model_is_refused(data):
    content = (data / "mlperf-tiny" / "kws_ref_model.tflite").read_bytes()
    for length in range(0, len(content), 997):
        with pytest.raises(hal.ModelError):
            read_model(content[:length], Cache(None))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(0, len(MODEL) - 1), st.integers(1, 255))
def test_a_model_with_a_changed_byte_runs_or_gives_a_hal_error(position, change):
    damaged = bytearray(MODEL)
    damaged[position] ^= change
    try:
        with hal.load(damaged, context=hal.Context(threads=1)) as session:
            result = session.run(graphs.random(1, 8))
    except hal.Error:
        return
    assert list(result) == [output.name for output in session.outputs]


def test_what_is_not_a_model_file_at_all(tmp_path):
    with pytest.raises(hal.ModelError, match="No such file"):
        hal.load(tmp_path / "absent.onnx")
    with pytest.raises(hal.ModelError, match="is not a file"):
        hal.load(tmp_path)
    with pytest.raises(hal.ModelError, match="not int"):
        hal.load(3)
    (tmp_path / "m.mindir").write_bytes(b"anything")
    with pytest.raises(hal.UnsupportedError, match=r"a \.mindir model: it takes \.onnx"):
        hal.load(tmp_path / "m.mindir")


@pytest.mark.parametrize(
    "name", ["a b 模型.ONNX", "no extension", os.fsdecode(b"caf\xe9.onnx")], ids=ascii
)
def test_awkward_file_names(tmp_path, name):
    (tmp_path / name).write_bytes(MODEL)
    assert_runs(tmp_path / name)


def test_external_data_that_is_missing_or_cut(tmp_path):
    weights = save_external(tmp_path / "m.onnx")
    assert_runs(tmp_path / "m.onnx")
    with pytest.raises(hal.ModelError, match="load the model by its path"):
        hal.load((tmp_path / "m.onnx").read_bytes())
    for content, message in ((b"\0" * 100, "has 100 bytes of 288"), (LFS_POINTER, "git lfs pull")):
        weights.write_bytes(content)
        with pytest.raises(hal.ModelError, match=message):
            hal.load(tmp_path / "m.onnx")
    weights.unlink()
    with pytest.raises(hal.ModelError, match=r"'weights\.bin' .* is missing: put that file in"):
        hal.load(tmp_path / "m.onnx")


def test_external_data_linked_as_in_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    save_external(snapshot / "m.onnx")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert_runs(snapshot / "m.onnx")


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}", "link"])
def test_external_data_cannot_reach_outside_the_models_folder(tmp_path, location):
    outside = save_external(tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(outside=outside)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "link").symlink_to(outside)
    (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(hal.ModelError, match=r"relative path without|leads out"):
        hal.load(tmp_path / "inner" / "m.onnx")


def test_a_tflite_models_text_metadata_is_described():
    builder = flatbuffers.Builder()
    model = schema.ModelT(version=3)
    contents = [b"", b"2.1.0\0\0\0", b"\x0c\0\0\0M001"]
    model.buffers = [schema.BufferT(data=list(content) or None) for content in contents]
    model.metadata = [schema.MetadataT("min_runtime_version", 1), schema.MetadataT("binary", 2)]
    tensor = schema.TensorT(shape=[1], name="x")
    model.subgraphs = [schema.SubGraphT(tensors=[tensor], inputs=[0], outputs=[0])]
    builder.Finish(model.Pack(builder), b"TFL3")
    described = read_model(bytes(builder.Output()), Cache(None)).description
    assert described.metadata == {"min_runtime_version": "2.1.0"}
