import errno
import functools
import itertools
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphs
import hal
from hal.tools.folders import run_folder
from hal.tools.folders.tally import PATIENCE

OTHER = functools.partial(graphs.mlp_result, seed=5)


def counts(done):
    return done.written, done.kept, done.failed


def messages(done):
    return {failure.input: failure.message for failure in done.failures}


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def fake_context(fault, **fields):
    return hal.Context(options={"fake": {"fault": fault}}, **fields)


def save_numbers(numbers):
    os.makedirs("in", exist_ok=True)
    for name, number in enumerate(numbers):
        np.save(f"in/{name:04}.npy", np.float32([number]))


@pytest.mark.parametrize("fields", [{}, {"streams": 2}, {"max_batch": 8}, {"max_batch": 64}])
def test_bad_files_are_reported_and_each_good_one_gets_its_own_output(fill, check, fields):
    inputs = fill([f"{n % 3}/deep/{n}.npz" for n in range(60)])
    Path("in/cut.npz").write_bytes(Path("in/0/deep/0.npz").read_bytes()[:150])
    Path("in/empty.npy").touch()
    np.savez("in/0/shape.npz", x=graphs.random(1, 7))
    np.savez("in/1/name.npz", z=graphs.random(1, 8), w=graphs.random(1, 8))
    os.mkfifo("in/pipe.npz")
    os.symlink("nowhere", "in/broken.npz")
    os.symlink("self.npz", "in/self.npz")
    told, steps = [], []
    done = run_folder(
        *("m.onnx", "in", "out", None, hal.Context(**fields)),
        on_failure=told.append,
        progress=lambda *step: steps.append(step),
    )
    check(inputs)
    assert counts(done) == (60, 0, 7)
    assert told == done.failures
    assert steps[-1] == ("Running", 67, 67)
    wanted = {
        "cut.npz": "damaged",
        "empty.npy": "empty",
        "0/shape.npz": "axis 1 must be 8",
        "1/name.npz": "unknown input 'z'",
        "pipe.npz": "ordinary file",
        "broken.npz": "No such file",
        "self.npz": "symbolic links",
    }
    assert [name for name, words in wanted.items() if words not in messages(done)[name]] == []


def test_requests_are_joined_up_to_max_batch(fill, monkeypatch):
    import onnxruntime

    rows, run = [], onnxruntime.capi._pybind_state.InferenceSession.run

    def counted(session, names, feeds, *rest):
        rows.append(len(feeds["x"]))
        return run(session, names, feeds, *rest)

    monkeypatch.setattr(onnxruntime.capi._pybind_state.InferenceSession, "run", counted)
    fill(40)
    run_folder("m.onnx", "in", "out", context=hal.Context(max_batch=8, verify=False))
    assert rows.count(8) == 5


def test_hidden_and_stray_files_are_left_out_and_odd_names_kept(fill, check):
    odd = ["a b.npz", "名前.npz", "-x.npz", "line\nbreak.npz", "\udcff.npz", "d.npz/e.npz"]
    inputs = fill([*odd, "n" * 251 + ".npz", "UP.NPZ", "Mixed.Npy"])
    fill([".hidden.npz", ".git/x.npz"])
    for name in (".DS_Store", "._a b.npz", "Thumbs.db", "notes.txt"):
        Path("in", name).write_bytes(b"\0\5\26\7")
    done = run_folder("m.onnx", "in", "out")
    assert (*counts(done), done.ignored) == (9, 0, 0, 2)
    check({name[:-4] + ".npz": x for name, x in inputs.items()})


def test_inputs_that_differ_only_in_extension_get_outputs_of_their_own(fill, check):
    names = {
        "a.npz": "a.npz",
        "a.NPZ": "a.NPZ.npz",
        "a.npy": "a.npy.npz.npz",
        "a.npy.npz": "a.npy.npz",
        "b.npy": "b.npy.npz",
        "b.NPY": "b.NPY.npz",
        "c.npy": "c.npz",
        "d.inputs.npz": "d.outputs.npz",
        "d.outputs.npy": "d.outputs.npy.npz",
    }
    inputs = fill(names)
    run_folder("m.onnx", "in", "out")
    check({names[name]: x for name, x in inputs.items()})
    assert counts(run_folder("m.onnx", "in", "out")) == (0, 9, 0)


def test_no_mix_of_names_shares_an_output(place):
    from hal.tools.folders.listing import InputFolder

    endings = [".npz", ".npy", ".NPZ", ".inputs.npz", ".outputs.npz", ".outputs.npy"]
    names = ["a" + "".join(p) for n in (1, 2, 3) for p in itertools.product(endings, repeat=n)]
    for seed in range(10):
        (folder := place / str(seed)).mkdir()
        for name in np.random.default_rng(seed).choice(names, 20 * (seed + 1), replace=False):
            (folder / name).touch()
        listing = InputFolder(folder, place / "out", 1)
        assert len(set(map(listing.output_name, listing))) == listing.count


def test_links_are_followed_but_loops_are_not(fill, check, place):
    inputs = fill(["a.npz", "sub/b.npz", "../elsewhere/c.npz"])
    for link, target in {
        "in/sub/back": "..",
        "in/sub/self": ".",
        "in/up": "..",
        "in/far": "../elsewhere",
        "elsewhere/home": "../in",
        "in/alias.npz": "a.npz",
        "in/results": "../out",
    }.items():
        os.symlink(target, link)
    inputs |= {"far/c.npz": inputs.pop("../elsewhere/c.npz"), "alias.npz": inputs["a.npz"]}
    assert counts(run_folder("m.onnx", "in", "out")) == (4, 0, 0)
    assert counts(run_folder("m.onnx", "in", "out")) == (0, 4, 0)
    check(inputs)


def test_a_folder_that_is_too_deep_is_reported(fill):
    fill(["a.npz", "d/" * 101 + "b.npz"])
    done = run_folder("m.onnx", "in", "out")
    assert counts(done) == (1, 0, 1)
    assert "100 levels" in done.failures[0].message


def test_the_output_folder_may_be_inside_the_input_folder(fill, check):
    inputs = fill(50)
    assert counts(run_folder("m.onnx", "in", "in/sub/out")) == (50, 0, 0)
    assert counts(run_folder("m.onnx", "in", "in/sub/out")) == (0, 50, 0)
    check(inputs, "in/sub/out")


def test_no_output_lands_among_the_inputs(fill):
    fill(["a.npz", "in/b.npz", "sub/c.npy"])
    before = snapshot("in")
    assert list(messages(run_folder("m.onnx", "in", "."))) == ["in/b.npz"]
    os.mkdir("out")
    os.symlink("../in/sub", "out/sub")
    assert list(messages(run_folder("m.onnx", "in", "out"))) == ["sub/c.npy"]
    os.symlink("in", "alias")
    with pytest.raises(hal.ContextError, match="would overwrite the inputs"):
        run_folder("m.onnx", "in", "alias")
    with pytest.raises(hal.ContextError, match="its own dumps"):
        run_folder("m.onnx", "in", "out", context=hal.Context(dump_dir="in/dumps"))
    assert snapshot("in") == before
    os.symlink("../out/a.npz", "in/fed_back.npz")
    with pytest.raises(hal.ContextError, match="link into the output folder"):
        run_folder("other.onnx", "in", "out")


def test_a_file_that_the_job_did_not_write_is_never_replaced(fill):
    fill(["a.npz"])
    run_folder("m.onnx", "in", "out")
    fill(["mine.npz", "copy.npz", "link.npz", "folder.npz", "file/x.npz"])
    np.savez("out/mine.npz", y=1)
    shutil.copy("out/a.npz", "out/copy.npz")
    os.symlink("../in/link.npz", "out/link.npz")
    os.mkdir("out/folder.npz")
    Path("out/file").write_text("mine")
    before = snapshot(".")
    assert counts(run_folder("other.onnx", "in", "out")) == (1, 0, 5)
    assert [path for path, was in before.items() if path.read_bytes() != was] == [Path("out/a.npz")]


def test_a_resume_runs_only_what_is_missing_changed_or_damaged(fill, check):
    inputs = fill(10)
    run_folder("m.onnx", "in", "out")
    os.remove("out/0000.npz")
    os.truncate("out/0001.npz", 200)
    os.truncate("out/0002.npz", 0)
    content = bytearray(Path("out/0003.npz").read_bytes())
    content[content.index(b"\x93NUMPY") + 130] ^= 1
    Path("out/0003.npz").write_bytes(content)
    before = os.stat("in/0004.npz")
    inputs |= fill(["0004.npz"])
    os.utime("in/0004.npz", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime("in/0005.npz")
    untouched = os.stat("out/0005.npz").st_ino
    context = hal.Context(threads=1, streams=2, max_batch=4, cpu_fp16=False)
    done = run_folder("m.onnx", "in", "out", None, context, options=hal.RunOptions(tag="again"))
    assert counts(done) == (5, 5, 0)
    assert os.stat("out/0005.npz").st_ino == untouched
    check(inputs)


@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
@pytest.mark.parametrize(
    ("backend", "fields"),
    [("openvino", {}), (None, {"cpu_fp16": True}), (None, {"fast_math": True})],
)
def test_another_backend_or_precision_keeps_nothing(fill, backend, fields):
    fill(3)
    run_folder("m.onnx", "in", "out")
    for expected in ((3, 0, 0), (0, 3, 0)):
        assert counts(run_folder("m.onnx", "in", "out", backend, hal.Context(**fields))) == expected


def test_other_weights_keep_nothing_even_in_external_data(fill, check):
    inputs = fill(3)
    for seed, expected in ((0, graphs.mlp_result), (5, OTHER)):
        Path("weights").unlink(missing_ok=True)
        external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(graphs.mlp(seed=seed), "m.onnx", **external)
        assert counts(run_folder("m.onnx", "in", "out")) == (3, 0, 0)
        check(inputs, expected=expected)


def test_an_input_that_has_gone_bad_loses_its_old_output(fill, check):
    inputs = fill(4)
    run_folder("m.onnx", "in", "out")
    Path("in/0000.npz").write_text("bad")
    os.remove("in/0003.npz")
    done = run_folder("other.onnx", "in", "out")
    assert (*counts(done), done.leftovers) == (2, 0, 1, 1)
    os.remove("out/0003.npz")
    check({name: inputs[name] for name in ("0001.npz", "0002.npz")}, expected=OTHER)


def test_the_wrong_model_stops_the_job_early_and_removes_nothing(fill, check):
    inputs = fill(200)
    run_folder("m.onnx", "in", "out")
    told = []
    with pytest.raises(hal.InputError, match=rf"{PATIENCE} files in a row .* axis 1 must be 4"):
        run_folder(graphs.mlp(width=4), "in", "out", on_failure=told.append)
    assert told == []
    done = run_folder(graphs.mlp(width=4), "in", "out", keep_going=True, on_failure=told.append)
    assert len(told) == done.failed == done.leftovers == 200
    check(inputs)


@pytest.mark.parametrize("max_batch", [1, 64])
def test_a_long_stretch_of_bad_files_does_not_stop_it(fill, check, max_batch):
    inputs = fill([f"z/{n}.npz" for n in range(30)])
    for folder, number in itertools.product("abc", range(50)):
        os.makedirs(f"in/{folder}", exist_ok=True)
        Path(f"in/{folder}/{number}.npy").write_text("labels")
    context = hal.Context(max_batch=max_batch)
    assert counts(run_folder("m.onnx", "in", "out", None, context)) == (30, 0, 150)
    assert counts(run_folder("m.onnx", "in", "out", None, context)) == (0, 30, 150)
    check(inputs)


def test_a_runtime_that_breaks_midway_stops_it(fill, monkeypatch):
    import onnxruntime

    calls, run = itertools.count(), onnxruntime.capi._pybind_state.InferenceSession.run

    def breaking(*arguments):
        if next(calls) >= 50:
            raise RuntimeError("the device was lost")
        return run(*arguments)

    monkeypatch.setattr(onnxruntime.capi._pybind_state.InferenceSession, "run", breaking)
    fill(300)
    with pytest.raises(hal.RunError, match=r"in a row .* the device was lost"):
        run_folder("m.onnx", "in", "out")
    assert len(snapshot("out")) == 50
    assert next(calls) < 100


def test_a_crash_fails_only_its_own_file(place, fake, doubler):
    save_numbers([1, 2, 13, 4])
    done = run_folder(doubler, "in", "out", "fake", fake_context("crash", isolate=True))
    assert [(failure.input, failure.error) for failure in done.failures] == [
        ("0002.npy", "WorkerError")
    ]
    assert np.load("out/0003.npz")["y"] == 8


def test_a_backend_that_miscomputes_stops_it_at_once(place, fake, doubler):
    os.mkdir("in")
    np.save("in/a.npy", np.float32([13, 1]))
    np.save("in/b.npy", np.float32([2, 1]))
    with pytest.raises(hal.MismatchError, match=r"stopped at a\.npy"):
        run_folder(doubler, "in", "out", "fake", fake_context("miscompute"))
    assert snapshot("out") == {}


def test_a_full_disk_stops_it_and_leaves_only_whole_files(fill, check, monkeypatch):
    inputs, calls, replace = fill(20), itertools.count(), os.replace

    def filling(source, target):
        if str(target).endswith(".npz") and next(calls) >= 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", filling)
        with pytest.raises(hal.RunError, match="No space left"):
            run_folder("m.onnx", "in", "out")
    assert not list(Path("out").glob(".*.partial"))
    assert counts(run_folder("m.onnx", "in", "out")) == (15, 5, 0)
    check(inputs)


def test_a_second_job_on_the_same_folder_is_refused(fill, check):
    inputs, refused = fill(3), []

    def start_another(step, *_):
        if step == "Running":
            with pytest.raises(hal.RunError, match="another job is writing") as error:
                run_folder("other.onnx", "in", "out")
            refused.append(error)

    run_folder("m.onnx", "in", "out", progress=start_another)
    assert refused
    check(inputs)


def test_memory_does_not_grow_with_the_number_of_files(fill, sized):
    def peak(folder):
        tracemalloc.start()
        try:
            run_folder("m.onnx", "in", folder)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    fill(50)
    few = min(peak("warm"), peak("few"))
    for number in range(sized(1000, 50_000)):
        os.link(f"in/{number % 50:04}.npz", f"in/{number:0200}.npz")
    assert peak("many") < few + 100_000


def test_a_dump_folder_replays_exactly(place):
    helper, types = onnx.helper, onnx.TensorProto
    text = helper.make_tensor_type_proto(types.STRING, ["n"])
    numbers = helper.make_tensor_type_proto(types.FLOAT, None)
    sides = {
        ("../text", "/text"): text,
        ("items", "same items"): helper.make_sequence_type_proto(numbers),
        ("名前:0", "y"): helper.make_tensor_type_proto(types.INT64, []),
    }
    graph = helper.make_graph(
        [helper.make_node("Identity", [taken], [given]) for taken, given in sides]
        + [helper.make_node("OptionalHasElement", ["maybe"], ["has"])],
        "echo",
        [helper.make_value_info(taken, kind) for (taken, _), kind in sides.items()]
        + [helper.make_value_info("maybe", helper.make_optional_type_proto(numbers))],
        [helper.make_value_info(given, kind) for (_, given), kind in sides.items()]
        + [helper.make_tensor_value_info("has", types.BOOL, [])],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    x = graphs.random(2)
    with hal.load(model, context=hal.Context(dump_dir="dumps")) as session:
        session.run({"../text": ["a", "汉"], "items": [x, x[:1]], "名前:0": 3})
        session.run({"../text": [""], "items": [x], "名前:0": -1, "maybe": x})
    assert counts(run_folder(model, "dumps", "out")) == (2, 0, 0)
    for dumped in Path("dumps").glob("*.outputs.npz"):
        replayed = hal.storage.npz.read_arrays(Path("out", dumped.name))
        np.testing.assert_equal(replayed, hal.storage.npz.read_arrays(dumped))
        assert list(replayed) == ["/text", "same items", "y", "has"]
