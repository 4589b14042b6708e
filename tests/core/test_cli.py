import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphs
import hal
from hal.cli import main

X = graphs.random(3, 8)


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp(), "m.onnx")
    np.savez("named.npz", x=X)


def command(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("inputs", ["named.npz", "unnamed.npz", "plain.npy"])
def test_run_reads_and_writes_numpy_files(inputs):
    np.savez_compressed("unnamed.npz", X)
    np.save("plain.npy", np.asfortranarray(X.astype(">f8")))
    result = command(f"run m.onnx {inputs} -o out.npz")
    assert result.exit_code == 0
    assert "[3, 8]" in result.stdout
    np.testing.assert_allclose(np.load("out.npz")["y"], graphs.mlp_result(X), atol=1e-5)


def test_random_inputs_are_announced_and_seeded():
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        result = command(f"run m.onnx --seed {seed} --dim batch=4 -o {name}.npz")
        assert f"random, with seed {seed}: x [4, 8]" in result.stderr
    a, b, c = (np.load(f"{name}.npz")["y"] for name in "abc")
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)


def test_flags_win_over_the_context_file(tmp_path):
    (tmp_path / "c.toml").write_text("threads = 2\nverify = false\ndevices = ['gpu']")
    result = command(
        "run m.onnx named.npz --json --context c.toml --threads 1 --devices npu,cpu "
        "--option onnxruntime.spinning=no"
    )
    values = {name: entry["value"] for name, entry in json.loads(result.stdout)["report"].items()}
    wanted = {"threads": 1, "verify": False, "devices": ["cpu"], "onnxruntime.spinning": False}
    assert wanted.items() <= values.items()


def test_every_context_field_is_a_flag():
    text = command("run --help").stdout
    for name in hal.Context.model_fields:
        assert f"--{name.replace('_', '-').replace('options', 'option')} " in text


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run m.onnx --threads 0", 2, "bad value '0' for threads"),
        ("run m.onnx --option spinning", 2, "BACKEND.KEY=VALUE"),
        ("run m.onnx -o m.onnx", 2, "would overwrite"),
        ("run m.onnx named.npz -o named.npz", 2, "would overwrite"),
        ("run m.onnx -o absent/out.npz", 2, "no folder absent"),
        ("run m.onnx --dim bach=2", 1, "did you mean 'batch'"),
        ("run m.onnx -b armn", 1, "did you mean 'armnn'"),
        ("run m.onnx --devices gpu", 1, "no gpu here"),
        ("run absent.onnx", 1, "No such file"),
        ("run m.onnx m.onnx", 1, "isn't a NumPy file"),
        ("run m.onnx cut.npz", 1, "cut.npz is damaged"),
        ("run m.onnx pickled.npy", 1, "more than plain arrays"),
    ],
)
def test_an_expected_error_is_one_message(tmp_path, line, status, message):
    (tmp_path / "cut.npz").write_bytes((tmp_path / "named.npz").read_bytes()[:100])
    np.save("pickled.npy", np.array([{}]))
    result = command(line)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr


@pytest.mark.parametrize("name", ["file", "a/b:0", "[red]\x1b[2J"])
def test_an_outputs_name_stays_text(name):
    model = graphs.mlp()
    model.graph.node[-1].output[0] = model.graph.output[0].name = name
    onnx.save(model, "m.onnx")
    result = command("run m.onnx named.npz -o out.npz")
    assert name.replace("\x1b", "\\x1b") in result.stdout
    assert list(np.load("out.npz")) == [name.replace("\x1b", "%1B")]


def test_cache_lists_measures_and_clears():
    command("run m.onnx --cache-dir kept")
    listed = json.loads(command("cache list --cache-dir kept --json").stdout)
    assert "onnxruntime" in [entry["backend"] for entry in listed]
    assert "m.onnx" in command("cache --cache-dir kept").stdout
    size = json.loads(command("cache size --cache-dir kept --json").stdout)
    assert size["bytes"] == sum(entry["bytes"] for entry in listed) > 0
    assert command("cache clear --cache-dir kept").exit_code == 0
    assert json.loads(command("cache list --cache-dir kept --json").stdout) == []
