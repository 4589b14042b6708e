import itertools

import numpy as np
import pytest

import graphs
import hal
from hal.tuning.samples import Spool, gather

SPECS = [hal.TensorSpec("x", np.dtype("float32"), ("batch", 4))]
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


SOURCES = {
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
    samples = gather(SOURCES[source](tmp_path), SPECS, 10, tmp_path)
    assert sorted(samples.positions) == list(range(6))
    for position, feeds in zip(samples.positions, Spool(samples.paths, SPECS), strict=True):
        np.testing.assert_array_equal(feeds["x"], ROWS[position][None], strict=True)


def test_sorted_data_is_drawn_from_all_over(tmp_path):
    assert max(gather(graphs.random(1000, 4), SPECS, 10, tmp_path).positions) > 500


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "no samples"), (3, "not int"), ([ROWS[:1], ROWS[0]], "sample 1: input 'x'")],
)
def test_bad_samples(tmp_path, source, message):
    with pytest.raises(hal.InputError, match=message):
        gather(source, SPECS, 10, tmp_path)
