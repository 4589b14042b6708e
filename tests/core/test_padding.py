import asyncio
import json
import threading
import warnings

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphs
import hal
import published
import workloads
from hal.cli import main
from hal.session.padding import grouping
from hal.session.padding.parallel import run_in_parallel
from hal.session.runner import Runner
from production.serving import BACKENDS, load, on_each

WIDTH = 32
WEIGHTS = {
    "table": graphs.random(50, WIDTH),
    "places": graphs.random(128, WIDTH, seed=1),
    "w": graphs.random(WIDTH, WIDTH, seed=2) / 8,
    "kernel": graphs.random(WIDTH, WIDTH, 3, seed=3),
    **{"one": np.float32(1), "low": np.float32(-1e9), "zero": 0, "step": 1},
    **{"a0": [0], "a1": [1], "a2": [2]},
}
HIDING = {
    "additive": "f = Cast<to=1>(u) \n i = Sub(one, f) \n b = Mul(i, low) \n s = Add(raw, b)",
    "where": "keep = Cast<to=9>(u) \n s = Where(keep, raw, low)",
    "inverted": "drop = Cast<to=9>(u) \n s = Where(drop, low, raw)",
    "ignored": "s = Identity(raw)",
}
EMBEDDING = {
    "absolute": """n = Shape<start=1>(ids) \n p = Slice(places, a0, n) \n t = Gather(table, ids)
        e = Add(t, p)""",
    "none": "e = Gather(table, ids)",
    "convolved": """t = Gather(table, ids) \n c = Transpose<perm=[0, 2, 1]>(t)
        d = Conv<pads=[1, 1]>(c, kernel) \n e = Transpose<perm=[0, 2, 1]>(d)""",
}
POOLING = {
    "first": "pooled = Gather<axis=1>(y, zero)",
    "mean": "pooled = ReduceMean<keepdims=0>(y, a1)",
    "sum": """g = Cast<to=1>(m) \n h = Unsqueeze(g, a2) \n z = Mul(y, h)
        pooled = ReduceSum<keepdims=0>(z, a1)""",
    "over the batch": "g = Gather<axis=1>(y, zero) \n pooled = Softmax<axis=0>(g)",
}


def encoder(hiding="additive", embedding="absolute", pooling="first", length="seq"):
    """One layer of attention. Its mask has a name that says nothing."""
    text = f"""(int64[batch, {length}] ids, int64[batch, {length}] m)
        => (float[batch, {length}, {WIDTH}] y, float[batch, {WIDTH}] pooled,
            float[batch, {length}, {length}] map) {{
        {EMBEDDING[embedding]}
        q = MatMul(e, w) \n k = Transpose<perm=[0, 2, 1]>(q) \n raw = MatMul(q, k)
        u = Unsqueeze(m, a1) \n {HIDING[hiding]}
        map = Softmax(s) \n y = MatMul(map, e) \n {POOLING[pooling]} }}"""
    return graphs.model(text, **{k: v for k, v in WEIGHTS.items() if k in text})


def padded(*rows, length=None):
    """Each row is a count of real positions, or a string of 0 and 1."""
    rows = ["1" * row if isinstance(row, int) else row for row in rows]
    length = length or max(map(len, rows))
    mask = np.array([list(map(int, row.ljust(length, "0"))) for row in rows])
    return {"ids": np.random.default_rng(length).integers(1, 50, mask.shape) * mask, "m": mask}


UNEVEN = padded(*[3, 5, 100, 7] * 16)
BALANCED = padded(*[50, 100, 50] * 16)


@pytest.fixture
def shapes(monkeypatch):
    """Of the runs of the session's own networks, without the reference's."""
    seen, made = [], Runner.__init__

    def recording(runner, plan, factories, engine, compute, *rest):
        def run(feeds, call=None):
            seen.append(next(iter(feeds.values())).shape)
            return compute(feeds, call)

        theirs = plan.context.allocator == "system"
        made(runner, plan, factories, engine, compute if theirs else run, *rest)

    monkeypatch.setattr(Runner, "__init__", recording)
    return seen


def trimming(model, **fields):
    return hal.load(model, context=hal.Context(trim_padding=True, threads=1, **fields))


def whole(model, feeds):
    with hal.load(model, context=hal.Context(allocator="system", verify=False)) as session:
        return session.run(feeds)


def assert_trimmed(outputs, model, feeds, padding=0):
    expected, real = whole(model, feeds), feeds["m"] != padding
    expected["y"] *= real[:, :, None]
    expected["map"] *= real[:, :, None] & real[:, None, :]
    for name, array in outputs.items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-3, strict=True)
    assert not outputs["y"][~real].any()


@pytest.mark.parametrize(
    ("hiding", "pooling"), [("additive", "sum"), ("where", "first"), ("inverted", "first")]
)
def test_rows_run_in_groups_of_like_length(shapes, hiding, pooling):
    model, padding = encoder(hiding, pooling=pooling), int(hiding == "inverted")
    feeds = UNEVEN | {"m": UNEVEN["m"] ^ padding}
    with trimming(model) as session:
        assert_trimmed(session.run(feeds), model, feeds, padding)
        assert session.report["trim_padding"].status == "emulated"
    assert sorted(shapes) == [(16, 100), (48, 7)]


@pytest.fixture
def networks(monkeypatch):
    """The threads of the network behind each run. Those with one thread wait for each other."""
    seen, made, together = [], Runner.__init__, threading.Barrier(2, timeout=30)

    def recording(runner, plan, factories, engine, compute, *rest):
        def run(feeds, call=None):
            seen.append(plan.context.threads)
            if plan.context.threads == 1:
                together.wait()
            return compute(feeds, call)

        theirs = plan.context.allocator == "system"
        made(runner, plan, factories, engine, compute if theirs else run, *rest)

    monkeypatch.setattr(Runner, "__init__", recording)
    return seen


PARALLEL = hal.Context(trim_padding=True, parallel_groups=2, threads=2, verify=False)


@pytest.mark.parametrize(
    ("feeds", "threads"),
    [(BALANCED, [1, 1]), (UNEVEN, [2, 2]), (padded(9, 4), [2])],
    ids=["balanced", "one group dominates", "small"],
)
def test_groups_run_at_once_if_that_keeps_the_threads_busy(networks, feeds, threads):
    with hal.load(model := encoder(), context=PARALLEL) as session:
        assert_trimmed(session.run(feeds), model, feeds)
        assert_trimmed(session.submit(feeds).result(), model, feeds)
    assert networks == threads * 2


@pytest.mark.parametrize("row", [0, 1])
def test_an_error_in_either_parallel_group_reaches_the_caller(row):
    ids = BALANCED["ids"].copy()
    ids[row, 0] = 50
    with hal.load(model := encoder(), context=PARALLEL) as session:
        session.run(BALANCED)
        with pytest.raises(hal.InputError, match="50"):
            session.run(BALANCED | {"ids": ids})
        assert_trimmed(session.run(BALANCED), model, BALANCED)


@pytest.mark.parametrize("parallel", ["1", "2"])
def test_the_profile_command_adds_up_a_requests_groups(tmp_path, parallel):
    onnx.save(encoder(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **BALANCED)
    flags = ["--trim-padding", "--threads=2", f"--parallel-groups={parallel}", "--runs=3", "--json"]
    files = [str(tmp_path / name) for name in ("m.onnx", "x.npz")]
    found = json.loads(CliRunner().invoke(main, ["profile", *files, *flags]).stdout)
    assert (found["runs"], [piece["calls"] for piece in found["pieces"]]) == (3, [2])


def test_parallel_groups_are_withdrawn_with_trimming():
    with hal.load(encoder(pooling="mean"), context=PARALLEL) as session:
        with pytest.warns(hal.OptionWarning, match="trim_padding"):
            session.run(BALANCED)
        assert session.report["parallel_groups"].status == "unsupported"


def test_ctrl_c_does_not_wait_for_the_other_groups():
    started, release = threading.Event(), threading.Event()

    def interrupted(feeds):
        started.wait(30)
        raise KeyboardInterrupt

    def stuck(feeds):
        started.set()
        release.wait(30)
        started.clear()

    with pytest.raises(KeyboardInterrupt):
        run_in_parallel([interrupted, stuck], True, [{}, {}])
    assert started.is_set()
    release.set()


def test_parallel_groups_never_exceed_the_threads(shapes):
    with trimming(encoder(), parallel_groups=4, strict=True) as session:
        session.run(BALANCED)
        assert session.report["parallel_groups"].value == 1
    assert sorted(shapes) == [(16, 100), (32, 50)]
    with pytest.warns(hal.OptionWarning, match="needs trim_padding"):
        hal.load(encoder(), context=hal.Context(parallel_groups=2)).close()


def test_small_and_unpadded_batches_run_once(shapes):
    model = encoder()
    with trimming(model) as session:
        for feeds in (padded(9, 9), padded(9, 4, length=12), padded(1, length=5), padded(2, 1)):
            assert_trimmed(session.run(feeds), model, feeds)
    assert shapes == [(2, 9), (2, 9), (1, 2), (2, 2)]


@pytest.mark.parametrize(("embedding", "length"), [("absolute", 12), ("none", 5)])
def test_left_padding_is_cut_only_where_positions_dont_count(shapes, embedding, length):
    model, feeds = (
        encoder(embedding=embedding, pooling="sum"),
        padded("0" * 7 + "1" * 5, "0" * 9 + "111"),
    )
    with trimming(model) as session:
        assert_trimmed(session.run(feeds), model, feeds)
        declined = "on the left affects" in session.report["trim_padding"].reason
    assert (shapes, declined) == ([(2, length)], length == 12)


def test_holes_and_rows_of_nothing_but_padding():
    model = encoder()
    with trimming(model) as session:
        for rows in (["1011", "0110", 6], [0, 4] * 40, [0, 0]):
            feeds = padded(*rows, length=40)
            assert_trimmed(session.run(feeds), model, feeds)


def test_rows_that_mix_stay_together(shapes):
    model, feeds = encoder(pooling="over the batch"), padded(*[3, 90] * 32, length=100)
    with trimming(model) as session:
        assert_trimmed(session.run(feeds), model, feeds)
    assert shapes == [(64, 90)]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (encoder(pooling="mean"), "affects the results: without it, output 'pooled'"),
        (encoder(embedding="convolved"), "affects the results"),
        (encoder("ignored", pooling="sum"), "affects the results"),
        (encoder("ignored"), "no input"),
        (encoder(length=100), "fixed length"),
    ],
    ids=range(5),
)
def test_padding_that_has_an_effect_is_left_alone(model, reason):
    def run():
        with trimming(model) as session:
            return [session.run(feeds) for feeds in requests], session.report["trim_padding"]

    requests = [padded(100, 100), padded(100, 99), UNEVEN]
    with pytest.warns(hal.OptionWarning, match=reason) as caught:
        results, outcome = run()
    np.testing.assert_equal(results, [whole(model, feeds) for feeds in requests])
    assert (outcome.status, outcome.value, len(caught)) == ("unsupported", False, 1)


def test_a_mask_of_weights_is_left_alone():
    model, feeds = encoder(pooling="sum"), padded(3, 1, length=4)
    feeds["m"][0, 1] = 2
    with trimming(model) as session:
        np.testing.assert_equal(session.run(feeds), whole(model, feeds))
        assert "more than zeros and ones" in session.report["trim_padding"].reason


def test_a_bad_first_request_decides_nothing(shapes):
    model, feeds = encoder(), padded(4, 6, length=20)
    with trimming(model) as session:
        with pytest.raises(hal.InputError):
            session.run(feeds | {"ids": feeds["ids"] + 99})
        assert_trimmed(session.run(feeds), model, feeds)
    assert shapes[-1] == (2, 6)


def attending(queries, keys, declared):
    text = f"""(int64[batch, seq] ids, int64[batch, total] m, {declared})
        => (float[batch, ?, {WIDTH}] y, float[batch, total, {WIDTH}] present) {{
        e = Gather(table, ids) \n present = {keys} \n k = Transpose<perm=[0, 2, 1]>(present)
        raw = MatMul({queries}, k) \n u = Unsqueeze(m, a1) \n {HIDING["where"]}
        map = Softmax(s) \n y = MatMul(map, present) }}"""
    return graphs.model(text, table=WEIGHTS["table"] / 4, a1=[1], low=WEIGHTS["low"])


def test_steps_with_a_kv_cache_run_whole(shapes):
    model = attending("e", "Concat<axis=1>(past, e)", f"float[batch, before, {WIDTH}] past")
    prompt = padded(3, 5, length=8) | {"past": graphs.random(2, 0, WIDTH)}
    step = {"ids": np.array([[4], [5]]), "m": np.c_[prompt["m"], [1, 1]]}
    expected = whole(model, step | {"past": (past := whole(model, prompt)["present"])})
    with trimming(model) as session:
        np.testing.assert_equal(session.run(step | {"past": past}), expected)
        assert "KV cache" in session.report["trim_padding"].reason
        outputs = session.run(step | {"past": session.run(prompt)["present"]})
    np.testing.assert_allclose(outputs["y"], expected["y"], atol=1e-5)
    assert shapes == [(2, 1), (2, 5), (2, 1)]


def test_a_decoders_positions_are_not_the_encoders():
    model = attending("x", "Identity(e)", f"float[batch, seq, {WIDTH}] x")
    feeds = padded(3, 5, length=8) | {"x": graphs.random(2, 8, WIDTH)}
    with trimming(model) as session:
        outputs = session.run(feeds)
    np.testing.assert_allclose(outputs["y"], whole(model, feeds)["y"], atol=1e-5)
    assert not outputs["present"][:, 5:].any()


@pytest.mark.parametrize("streams", [1, 2])
def test_requests_of_unequal_length_are_joined(shapes, streams):
    model = encoder()
    requests = [padded(3), padded(9, 4), padded(0, length=4), padded("011"), padded(7), padded(5)]

    async def gathered():
        return await asyncio.gather(*map(session.run_async, requests))

    with trimming(model, max_batch=8, streams=streams) as session:
        results = list(session.map(requests))
        assert (5, 9) in shapes
        results += [future.result() for future in list(map(session.submit, requests))]
        results += asyncio.run(gathered())
    for outputs, feeds in zip(results, requests * 3, strict=True):
        assert_trimmed(outputs, model, feeds)


def test_requests_are_not_padded_where_that_has_an_effect():
    model, requests = encoder(pooling="mean"), [padded(30), padded(31)]
    with trimming(model, max_batch=8) as session, pytest.warns(hal.OptionWarning, match="affects"):
        results = list(session.map(requests))
    np.testing.assert_equal(results, [whole(model, feeds) for feeds in requests])


@on_each("backend", BACKENDS[1:], always=["openvino", "armnn"])
def test_other_backends(shapes, backend):
    model = encoder()
    with load(model, backend, trim_padding=True, threads=1) as session:
        for longest in (20, 23):
            feeds = padded(*[3, longest] * 8, length=40)
            assert_trimmed(session.run(feeds), model, feeds)
    assert max(length for _, length in shapes) <= 32
    assert backend != "armnn" or len(set(shapes)) <= 2


def test_joined_requests_reuse_a_compiled_shape(shapes):
    model, requests = encoder(), [padded(length) for length in (9, 11, 13, 10, 14, 12)]
    with load(model, "armnn", trim_padding=True, max_batch=2) as session:
        for outputs, feeds in zip(session.map(requests), requests, strict=True):
            assert_trimmed(outputs, model, feeds)
    assert [shape for shape in shapes if shape[0] > 1] == [(2, 16)] * 3


def test_the_grouping_is_the_cheapest():
    lengths, rows = np.array([9, 2, 30, 10, 2, 28]), np.array([1, 3, 1, 1, 1, 1])
    found = {cost: grouping.partition(lengths, rows, cost) for cost in (0.5, 5, 50, 500)}
    assert {cost: sorted(map(list, parts)) for cost, parts in found.items()} == {
        0.5: [[0], [1, 4], [2], [3], [5]],
        5: [[0, 3], [1, 4], [2, 5]],
        50: [[0, 1, 3, 4], [2, 5]],
        500: [[0, 1, 2, 3, 4, 5]],
    }


def test_minilm_is_exact_at_real_positions(shapes):
    texts = [*published.SENTENCES * 3, " ".join(published.SENTENCES * 2)]
    feeds = workloads.encode(workloads.tokenizer(workloads.MINILM, 128), texts)
    (expected,) = whole(published.path("minilm"), feeds).values()
    with trimming(published.path("minilm")) as session:
        (states,) = session.run(feeds).values()
    np.testing.assert_allclose(states, expected * feeds["attention_mask"][..., None], atol=1e-5)
    assert sum(rows * length for rows, length in shapes) < feeds["input_ids"].size / 2
    with pytest.warns(hal.OptionWarning, match="dynamic quantisation"):
        trimming(published.path("minilm-quantised")).close()


def test_the_checks_are_cached(tmp_path, monkeypatch):
    onnx.save(encoder(), path := tmp_path / "model.onnx")
    for _ in range(2):
        with trimming(path) as session:
            assert_trimmed(session.run(UNEVEN), path, UNEVEN)
        monkeypatch.setattr("hal.session.padding.trimmer.open_runner", None)


@pytest.mark.parametrize(
    ("output", "head"),
    [("int64[batch, 1]", "ArgMax<axis=1>(logits)"), ("float[batch, 2]", "Softmax(logits)")],
    ids=["label", "probabilities"],
)
@pytest.mark.parametrize("pooling", ["ReduceMean", "ReduceSum"])
def test_a_confident_answer_hides_no_effect_of_padding(shapes, output, head, pooling):
    """Token 1 is far from the boundary, and token 2 is on the other side once padding counts."""
    model = graphs.model(
        f"""(int64[batch, seq] ids, int64[batch, seq] m) => ({output} out) {{
            e = Gather(table, ids) \n f = Cast<to=1>(m) \n u = Unsqueeze(f, a2) \n z = Mul(e, u)
            s = ReduceSum<keepdims=0>(z, a1) \n all = {pooling}<keepdims=0>(z, a1)
            logits = Add(all, bias) \n out = {head} }}""",
        table=np.float32([[0, 0], [0, 1000], [0, 2]]),
        bias=np.float32([1, 0]),
        a1=[1],
        a2=[2],
    )
    mask = padded(2, length=8)["m"]
    requests = [{"ids": token * mask, "m": mask} for token in (1, 2)]
    with warnings.catch_warnings(action="ignore"), trimming(model) as session:
        results = [session.run(feeds) for feeds in requests]
    assert shapes == [(1, 8 if pooling == "ReduceMean" else 2)] * 2
    np.testing.assert_equal(results, [whole(model, feeds) for feeds in requests])


@pytest.mark.filterwarnings("ignore::hal.OptionWarning")
@pytest.mark.parametrize(("pooling", "lengths"), [("first", {16, 32}), ("mean", {9, 11, 17, 21})])
def test_many_lengths_share_a_few_compiled_shapes(shapes, pooling, lengths):
    model = encoder(pooling=pooling)
    context = hal.Context(trim_padding=True, options={"openvino": {"static_shapes": True}})
    requests = [padded(length, 4) for length in (5, 7, 9, 17)] + [padded(11), padded(21)]
    with hal.load(model, "openvino", context) as session:
        for feeds in requests:
            actual, real = session.run(feeds), feeds["m"] == 1
            expected = whole(model, feeds)
            assert actual["map"].shape == expected["map"].shape
            np.testing.assert_allclose(actual["y"][real], expected["y"][real], atol=1e-3)
            np.testing.assert_allclose(actual["pooled"], expected["pooled"], atol=1e-3)
    assert {length for _, length in shapes} == {5, 7} | lengths
