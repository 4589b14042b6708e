import numpy as np
import pytest
from click.testing import CliRunner

import graphs
import hal
from hal.cli import main


def test_each_request_is_dumped_even_when_joined_into_a_batch(tmp_path):
    requests = [graphs.random(1, 8, seed=seed) for seed in range(6)]
    context = hal.Context(dump_dir=tmp_path / "dumps", max_batch=4, streams=2)
    with hal.load(graphs.mlp(), context=context) as session:
        session.run(requests[0])
        list(session.map(requests[1:]))
    dumped = []
    for path in (tmp_path / "dumps").glob("*.inputs.npz"):
        x, y = np.load(path)["x"], np.load(str(path).replace(".inputs.", ".outputs."))["y"]
        np.testing.assert_allclose(y, graphs.mlp_result(x), rtol=1e-5, atol=1e-6)
        dumped.append(x.tobytes())
    assert sorted(dumped) == sorted(x.tobytes() for x in requests)
    assert (tmp_path / "dumps").stat().st_mode & 0o077 == 0


def test_the_inputs_of_a_crash_are_kept_and_replay(load_fake, doubler, tmp_path):
    with pytest.raises(hal.WorkerError):
        load_fake("crash", isolate=True, dump_dir=tmp_path / "dumps").run(np.float32([13]))
    (inputs,) = (tmp_path / "dumps").iterdir()
    result = CliRunner().invoke(main, ["run", f"{doubler}", f"{inputs}", "-o", f"{tmp_path}/y.npz"])
    assert result.exit_code == 0, result.output
    assert np.load(tmp_path / "y.npz")["y"] == [26]


def test_names_and_tags_stay_inside_the_folder(tmp_path):
    folder = tmp_path / "a" / "dumps"
    with hal.load(graphs.mlp(), context=hal.Context(dump_dir=folder, name="../up")) as session:
        session.run(graphs.random(1, 8), options=hal.RunOptions(tag="/../../order 7" + "长" * 150))
    found = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [(path.parent, "order_7" in path.name) for path in found] == [(folder, True)] * 2


def test_a_folder_that_cannot_be_used_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hal.ContextError, match="dump_dir"):
        hal.load(graphs.mlp(), context=hal.Context(dump_dir=tmp_path / "file"))
    with hal.load(graphs.mlp(), context=hal.Context(dump_dir=tmp_path / "gone")) as session:
        (tmp_path / "gone").rmdir()
        with pytest.raises(hal.RunError, match="dump_dir"):
            session.run(graphs.random(1, 8))
        with pytest.raises(hal.RunError, match="dump_dir"):
            next(session.map([graphs.random(1, 8)]))
