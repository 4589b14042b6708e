import io
import pickle
import tracemalloc
import zipfile
from pathlib import PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphs
import hal
from hal.storage import npz

X = graphs.random(2, 3)
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn", "int4"]
ODD_NAMES = [
    *("", ".", "..", "../../up", "a/../../up", "/etc/x", "//host/x", "a//b", "a/", ".. /x"),
    *("C:/x", "C:x", "..\\up", "a\0b", "a\0c", "a%00b", "\x1b[2J", "名前", "\udcff", "file"),
    *("a", "a.npy", "arr_0", "n" * 300, "n" * 301),
]


def encoded(values):
    npz.write_to(file := io.BytesIO(), values)
    return file.getvalue()


def round_trip(values):
    return npz.read_inputs(encoded(values), [hal.TensorSpec(name, None, None) for name in values])


def exactly(value):
    """In a form that is equal only for the same types, order and bits."""
    if isinstance(value, dict):
        return [(exactly(key), exactly(item)) for key, item in value.items()], dict
    if isinstance(value, list):
        return list(map(exactly, value)), list
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            value.tolist() if value.dtype == object else value.tobytes(),
        )
    return value, type(value)


def assert_stays_inside(content):
    names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    assert len(set(names)) == len(names)
    for name in names:
        assert not PurePosixPath(name).anchor
        assert not PureWindowsPath(name).anchor
        assert ".." not in [part.strip() for part in PureWindowsPath(name).parts]


@pytest.mark.parametrize(
    "value",
    [
        X,
        np.asfortranarray(X),
        X[:, ::2],
        X.astype(">f8"),
        X.astype(np.complex64),
        X > 0,
        np.array(7, np.uint64),
        np.zeros((0, 3), np.float16),
        graphs.random(300, 301),
        np.asfortranarray(graphs.random(300, 301)),
        np.array([["a", ""], ["汉字", "x\0y"]], object),
        np.array(["ends in\0", "", "\0"], object),
        np.array("", object),
        np.empty((0, 2), object),
        *(np.array([1, 2, 4]).astype(getattr(ml_dtypes, name)) for name in NARROW),
        np.array([0, 15], ml_dtypes.uint4),
        [],
        [X, X[:1], *[np.array(n) for n in range(11)]],
        {},
        {1: 0.1, -2: 3.0},
        {"1": 5, "../a": 6, "": 7},
        {3: "three", 4: "four\0"},
        [{"a": 0.5}, {}, {"a": 0.25, "b": 1.0}],
    ],
)
def test_every_kind_of_value_comes_back_exactly(value):
    values = {"x": value, "x/0": X}
    assert exactly(round_trip(values)) == exactly(values)


def test_an_absent_value_differs_from_an_empty_one():
    assert round_trip({"absent": None, "empty": []}) == {"empty": []}
    assert round_trip({"absent": None}) == {"absent": None}


def test_odd_names_come_back_and_unzip_inside_their_folder(tmp_path):
    values = {name: np.array(number) for number, name in enumerate(ODD_NAMES)}
    npz.write_arrays(tmp_path / "odd.npz", values)
    assert exactly(npz.read_arrays(tmp_path / "odd.npz")) == exactly(values)
    assert_stays_inside((tmp_path / "odd.npz").read_bytes())


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.text("a./\\:%~\0 é", max_size=6), min_size=1, max_size=5, unique=True))
def test_any_names_do(names):
    values = {name: dict.fromkeys(names, number) for number, name in enumerate(names)}
    assert round_trip(values) == values
    assert_stays_inside(encoded(values))


def test_numpy_reads_ordinary_names_as_they_are():
    names = ["logits", "y:0", "a/b:0", "onnx::Add_1", "input.1", "50%", "名前"]
    values = dict.fromkeys(names, X) | {"list": [X], "half": X.astype(ml_dtypes.bfloat16)}
    with np.load(io.BytesIO(encoded(values))) as loaded:
        assert list(loaded) == [*names, "list/0", "half"]
        assert exactly(dict(loaded)) == exactly(dict(npz.flattened(values)))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_sequence_can_be_written_with_numpy(save):
    save(file := io.BytesIO(), **{"s/1": X + 1, "s/0": X, "t": X})
    specs = [hal.TensorSpec("s", None, None, "sequence"), hal.TensorSpec("t", None, None)]
    assert exactly(npz.read_inputs(file.getvalue(), specs)) == exactly({"t": X, "s": [X, X + 1]})


def npy_header(shape, descr="<f4"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def archive_of(content, claimed=None, copies=1, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for number in range(copies):
            archive.writestr(f"x{number}.npy", content)
            archive.filelist[-1].file_size = claimed or len(content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (archive_of(npy_header((2**31,)), claimed=2**33 + 128), "over the limit of 4 GiB"),
        (archive_of(npy_header((2**28,)), 2**30 + 128, copies=5), "over the limit of 4 GiB"),
        (archive_of(npy_header((2**40,))), "and 0 are there"),
        (npy_header((2**40,)), "and 0 are there"),
        (npy_header((2**40,), "<U0"), "damaged"),
        (archive_of(npy_header((0,)), compression=zipfile.ZIP_BZIP2), "compression"),
        (npy_header((1,), "|O") + pickle.dumps([1]), "never unpickled"),
        (archive_of(b"text"), "isn't an array"),
        (b"", "is empty"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_before_memory_is_taken(content, message):
    tracemalloc.start()
    try:
        with pytest.raises(hal.InputError, match=message):
            npz.read_inputs(content, [])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_text_that_padding_would_blow_up_is_refused():
    with pytest.raises(hal.InputError, match="pads each text"):
        encoded({"text": np.array(["a" * 200_000, *[""] * 10_000], object)})


def test_a_changed_byte_never_changes_the_numbers_or_escapes_as_another_error():
    content = encoded({"x": X, "s": [X.astype(ml_dtypes.bfloat16)]})
    for position in range(len(content)):
        for change in (1, 0xFF):
            mutant = bytearray(content)
            mutant[position] ^= change
            try:
                values = npz.read_inputs(bytes(mutant), [])
            except hal.InputError:
                continue
            assert np.array_equal(values["x"], X)
