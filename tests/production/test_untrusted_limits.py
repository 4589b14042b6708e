"""What is past a stated limit is refused before it takes memory or time."""

import io
import json
import os
import subprocess
import sys
import textwrap
import zipfile

import numpy as np
import onnx
import pytest

import graphs
import hal
from production import oversized

BACKENDS = ["onnxruntime", "openvino", "armnn", "mindspore-lite"]
pytestmark = pytest.mark.filterwarnings("ignore::hal.errors.BackendWarning")

CAPPED = """
    import json, resource, sys
    from click.testing import CliRunner
    from hal.cli import main

    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    results = [CliRunner().invoke(main, line, catch_exceptions=False) for line in sys.argv[1:]]
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10
    print(json.dumps([[[result.exit_code, result.output] for result in results], peak]))
"""


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp(), "m.onnx")


def assert_refused(causes, megabytes=300):
    """Each command line fails with its cause, in one process whose memory is capped."""
    # Each thread reserves address space, and there would be one for each core.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "ORT_LOAD_CONFIG_FROM_MODEL": "1"}
    command = [sys.executable, "-c", textwrap.dedent(CAPPED), *causes]
    results, peak = json.loads(subprocess.check_output(command, env=environment))
    for (line, cause), (status, said) in zip(causes.items(), results, strict=True):
        assert status, line
        assert cause in said, line
        assert len(said) < 2000, line
    assert peak < megabytes


def write(name, content):
    with open(name, "wb") as file:
        file.write(content.SerializeToString() if isinstance(content, onnx.ModelProto) else content)
    return name


def endless(name):
    """A file of 64 GB that takes no room on the disk."""
    with open(name, "wb") as file:
        file.write(b"{")
        file.truncate(1 << 36)
    return name


GROWS, DEEP, INLINES = "constants would grow past", "more than 30 deep", "more than 200,000 nodes"
MODELS = {
    oversized.constant_of_shape: GROWS,
    oversized.expand: GROWS,
    oversized.sparse_tensor: GROWS,
    oversized.doubling: GROWS,
    oversized.many_constants: GROWS,
    oversized.weights_in_a_function: GROWS,
    oversized.weights_that_are_not_there: GROWS,
    oversized.nested_branches: DEEP,
    oversized.call_chain: DEEP,
    oversized.called_twice: INLINES,
    oversized.graph_arguments: INLINES,
    oversized.recursion: "calls itself",
}


def test_a_small_model_that_would_grow_without_bound():
    causes = {write(f"{build.__name__}.onnx", build()): cause for build, cause in MODELS.items()}
    causes[endless("large.onnx")] = "2 GiB limit"
    assert_refused(
        {f"run {name} -b {b}": cause for name, cause in causes.items() for b in BACKENDS}
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_is_just_within_those_limits_runs(backend):
    x = np.float32([3])
    models = [(oversized.call_chain(29), -x), (oversized.called_twice(4), x * 2**16)]
    if backend == "onnxruntime":
        models.append((oversized.nested_branches(30), -x))
    for model, expected in models:
        with hal.load(model, backend) as session:
            np.testing.assert_array_equal(session.run(x)["y"], expected)


def test_growth_that_shows_only_while_folding_stops_there():
    """Arm NN stands for every backend that converts: they share the code, and it has no loops."""
    hidden = oversized.many_constants(source="hidden")
    hidden.graph.node[-1].op_type = "BitShift"  # Ends the load once all the rest has been read.
    causes = {
        f"run {write('hidden.onnx', hidden)} -b armnn": "BitShift",
        f"run {write('loops.onnx', oversized.nested_loops())} -b armnn": "Loop",
        f"run {write('sequence.onnx', oversized.long_sequence())} -b armnn": "SplitToSequence",
    }
    assert_refused(causes, megabytes=700)


def test_a_wide_window_is_left_to_the_runtime():
    from hal.graph import simplify
    from hal.model import read_model
    from hal.storage.cache import Cache

    draft = simplify(read_model(oversized.wide_window(), Cache(None)))
    assert "MaxPool" in [node.op_type for node in draft.nodes]


def with_metadata(name, key, text):
    model = graphs.mlp()
    model.metadata_props.add(key=key, value=text)
    return write(name, model)


NESTED = "[" * 500_000


def test_metadata_that_is_too_long_too_deep_or_asks_for_too_much():
    causes = {}
    for key, limit in {
        "ort_config": "64 KiB",
        "tuning_results": "4 MiB",
        "hal.tuning": "4 MiB",
    }.items():
        causes[with_metadata(f"long-{key}.onnx", key, " " * (4 << 20) + "{}")] = limit
        causes[with_metadata(f"deep-{key}.onnx", key, NESTED[:60_000])] = key
    for key in ("intra_op_num_threads", "inter_op_num_threads"):
        text = json.dumps({"session_options": {key: 100_000, "execution_mode": 1}})
        causes[with_metadata(f"{key}.onnx", "ort_config", text)] = "1024"
    assert_refused({f"run {name}": cause for name, cause in causes.items()})


def test_long_metadata_that_hal_has_no_use_for_does_no_harm():
    with hal.load(with_metadata("m.onnx", "vocabulary", "word " * (2 << 20))) as session:
        x = graphs.random(1, 8)
        np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)


def test_tuned_files_context_files_and_threads():
    hardware = {"instructions": [], "cores": 1}
    entry = {"model": "", "hardware": hardware, "goal": "latency", "backend": "onnxruntime"}
    entry |= {"runtime_version": "1", "context": {"threads": 100_000}}
    write("threads.json", json.dumps({"format": 1, "entries": [entry]}).encode())
    write("deep.json", NESTED.encode())
    write("deep.toml", f"a = {NESTED}".encode())
    write("key.toml", b"a." * 500_000 + b"a = 1")
    endless("large.json")
    flags = {
        "--tuned-file large.json": "4 MiB",
        "--tuned-file deep.json": "nests too deeply",
        "--tuned-file threads.json": "1024",
        "--context large.json": "1 MiB",
        "--context deep.json": "nests too deeply",
        "--context deep.toml": "nests too deeply",
        "--context key.toml": "32 parts",
        "--threads 100000": "1024",
        "--streams 100000": "256",
        "--max-batch 100000": "4096",
    }
    assert_refused({f"run m.onnx {flag}": cause for flag, cause in flags.items()})


def npy_header(*shape):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def test_inputs_that_claim_more_than_they_hold():
    header = npy_header(1 << 28, 8)
    write("claims.npy", header)
    with zipfile.ZipFile("claims.npz", "w") as archive:
        archive.writestr("x.npy", header)
    with zipfile.ZipFile("packed.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header + bytes(1 << 20))
        archive.getinfo("x.npy").file_size = len(header) + (8 << 30)
    causes = {"claims.npy": "damaged", "claims.npz": "damaged", "packed.npz": "4 GiB"}
    commands = ("run m.onnx {}", "tune m.onnx --samples {} -o t.json")
    assert_refused({c.format(name): cause for name, cause in causes.items() for c in commands})
