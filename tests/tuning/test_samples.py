import itertools

import numpy as np
import pytest

import graphs
import hal
from hal.model import Description
from hal.tuning.samples import Spool, gather

MODEL = Description(
    (hal.TensorSpec("x", np.dtype("float32"), ("batch", 4)),),
    (hal.TensorSpec("y", np.dtype("float32"), ("batch", 2)),),
)
ROWS = graphs.random(6, 4)


def as_npz(folder, array):
    np.savez(folder / "all.npz", x=array)
    return folder / "all.npz"


def as_folder(folder):
    (folder / "each").mkdir()
    (folder / "each" / "._0.npz").write_text("what macOS leaves beside a file")
    for index, row in enumerate(ROWS):
        np.savez(folder / "each" / f"{index}.npz", x=row[None])
    return folder / "each"


def as_dump(folder):
    """Named as every release names them, with a request that failed and one of another model."""
    (folder / "dump").mkdir()
    for index, row in enumerate([*ROWS, ROWS[0] + 1, ROWS[0] + 2]):
        prefix = folder / "dump" / f"hal-20270104T120000-{index:06}-a1b2c3"
        np.savez(f"{prefix}.inputs.npz", x=row[None])
        if index < 7:
            np.savez(f"{prefix}.outputs.npz", y=np.ones((1, 2) if index < 6 else (1, 2, 2)))
    return folder / "dump"


def with_labels(folder):
    np.savez(folder / "all.npz", x=ROWS, labels=np.arange(6))
    return folder / "all.npz"


SOURCES = {
    "dump_dir": as_dump,
    "npz with labels": with_labels,
    "npz": lambda folder: as_npz(folder, ROWS),
    "npz of batches": lambda folder: as_npz(folder, ROWS[:, None]),
    "folder": as_folder,
    "mapping": lambda _: {"x": ROWS},
    "array": lambda _: ROWS,
    "list": lambda _: [{"x": row[None]} for row in ROWS],
    "endless repeats": lambda _: itertools.cycle(row[None] for row in ROWS),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_samples(tmp_path, source):
    samples = gather(SOURCES[source](tmp_path), MODEL, 10, tmp_path)
    assert sorted(sample.position for sample in samples) == list(range(6))
    for sample, feeds in zip(samples, Spool([x.path for x in samples], MODEL), strict=True):
        np.testing.assert_array_equal(feeds["x"], ROWS[sample.position][None], strict=True)


def test_sorted_data_is_drawn_from_all_over(tmp_path):
    assert max(x.position for x in gather(graphs.random(1000, 4), MODEL, 10, tmp_path)) > 500


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "no samples"), (3, "not int"), ([ROWS[:1], ROWS[0]], "sample 1: input 'x'")],
)
def test_bad_samples(tmp_path, source, message):
    with pytest.raises(hal.InputError, match=message):
        gather(source, MODEL, 10, tmp_path)
