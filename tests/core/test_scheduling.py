import itertools
import threading

import numpy as np
import pytest

import graphs
import hal
from hal.graph.analysis.rows import why_rows_interact
from hal.model import read_model
from hal.runtime.local import LocalNetwork
from hal.storage.cache import Cache

REQUESTS = [graphs.random(1 + seed % 3, 8, seed=seed) for seed in range(50)]


@pytest.fixture
def runs(monkeypatch):
    """The thread and the batch size of each run that reaches a runtime."""
    seen, run = [], LocalNetwork.run

    def recorded(network, feeds, call):
        seen.append((threading.get_ident(), len(next(iter(feeds.values())))))
        return run(network, feeds)

    monkeypatch.setattr(LocalNetwork, "run", recorded)
    return seen


def assert_right(results, requests=REQUESTS):
    for result, x in zip(results, requests, strict=True):
        np.testing.assert_allclose(result["y"], graphs.mlp_result(x), atol=1e-5)


@pytest.mark.parametrize(("streams", "max_batch"), [(1, 1), (1, 8), (3, 1), (3, 8)])
def test_results_come_in_order(runs, streams, max_batch):
    with hal.load(
        graphs.mlp(), context=hal.Context(streams=streams, max_batch=max_batch)
    ) as session:
        assert_right(list(session.map(REQUESTS)))
        assert (max(rows for _, rows in runs) > 3) == (max_batch > 1)
        assert_right([future.result() for future in [session.submit(x) for x in REQUESTS]])
        assert max(rows for _, rows in runs) <= 3 * max_batch


def test_streams_run_at_the_same_time(monkeypatch):
    all_running, run = threading.Barrier(3), LocalNetwork.run

    def meeting(network, feeds, call):
        all_running.wait(60)
        return run(network, feeds)

    monkeypatch.setattr(LocalNetwork, "run", meeting)
    with hal.load(graphs.mlp(), context=hal.Context(streams=3, verify=False)) as session:
        assert_right(list(session.map(REQUESTS[:6])), REQUESTS[:6])


def test_a_buffer_can_be_reused_at_once():
    def refilled(buffer):
        for x in REQUESTS:
            buffer[:] = x[:1]
            yield buffer

    firsts = [x[:1] for x in REQUESTS]
    with hal.load(graphs.mlp(), context=hal.Context(max_batch=8)) as session:
        assert_right(list(session.map(refilled(np.empty((1, 8), "f")))), firsts)
        futures = [session.submit(x) for x in refilled(np.empty((1, 8), "f"))]
        assert_right([future.result() for future in futures], firsts)


@pytest.mark.parametrize("streams", [1, 2])
def test_map_reads_only_a_little_ahead(streams):
    counter = itertools.count()
    with hal.load(graphs.mlp(), context=hal.Context(streams=streams, max_batch=4)) as session:
        next(session.map(REQUESTS[0] for _ in counter))
    assert next(counter) <= 4 * (2 * streams + 1)


def test_submit_waits_when_the_queue_is_full(monkeypatch):
    release, run, futures = threading.Event(), LocalNetwork.run, []
    monkeypatch.setattr(LocalNetwork, "run", lambda *call: release.wait(60) and run(*call))
    with hal.load(graphs.mlp()) as session:
        feeder = threading.Thread(target=lambda: futures.extend(map(session.submit, REQUESTS)))
        feeder.start()
        feeder.join(0.5)
        assert len(futures) <= 5
        release.set()
        feeder.join()
        assert_right([future.result() for future in futures])
    with pytest.raises(hal.RunError, match="closed"):
        session.submit(REQUESTS[0])


@pytest.mark.parametrize("streams", [1, 2])
def test_one_bad_request_fails_alone(streams):
    lookup = graphs.model(
        "(int64[n] i) => (float[n] y) { y = Gather(table, i) }", table=np.float32([5, 6])
    )
    requests = [[0], [99], [1], [0.5], [1, 0]]
    with hal.load(lookup, context=hal.Context(streams=streams, max_batch=8)) as session:
        results, futures = session.map(requests), [session.submit(x) for x in requests]
        for future, expected in zip(futures, [[5], None, [6], None, [6, 5]], strict=True):
            if expected:
                assert next(results)["y"].tolist() == future.result()["y"].tolist() == expected
                continue
            assert isinstance(future.exception(), hal.InputError)
            with pytest.raises(hal.InputError):
                next(results)


def body(nodes, **weights):
    return graphs.model(f"(float[n, 4] x) => (float[n, k] y) {{ {nodes} }}", **weights)


W, ZERO, ONE = graphs.random(4, 4), np.array([0]), np.array([1])
INDEPENDENT = {
    "softmax": body("y = Softmax(x)"),
    "centred": body("m = ReduceMean(x, a) \n y = Sub(x, m)", a=ONE),
    "transposed twice": body("t = Transpose(x) \n p = MatMul(w, t) \n y = Transpose(p)", w=W),
    "rows merged and parted": body(
        "f = Reshape(x, s) \n p = Softmax(f) \n y = Reshape(p, t)", s=[-1, 2], t=[-1, 4]
    ),
    "picked within rows": body("i = ArgMax<axis=1>(x) \n y = GatherElements<axis=1>(x, i)"),
    "sliced and joined": body("s = Slice(x, z, o, o) \n y = Concat<axis=1>(x, s)", z=ZERO, o=ONE),
}
COUPLED = {
    "softmax over the batch": body("y = Softmax<axis=0>(x)"),
    "attention over the batch": body("t = Transpose(x) \n g = MatMul(x, t) \n y = MatMul(g, x)"),
    "picked across rows": body("i = Cast<to=7>(x) \n y = GatherElements<axis=0>(x, i)"),
    "running sum": body("y = CumSum(x, a)", a=0),
    "scrambled": body("t = Transpose(x) \n y = Reshape(t, s)", s=[-1, 4]),
    "first row for all": body("f = Slice(x, z, o, z) \n y = Add(x, f)", z=ZERO, o=ONE),
    # No ordinary input would show this one.
    "only when a value is huge": body(
        "m = ReduceMax(x) \n d = Sub(m, big) \n r = Relu(d) \n y = Add(x, r)", big=np.float32(1e6)
    ),
    "one row in all": body("y = ReduceSum(x, a)", a=ZERO),
}


@pytest.mark.parametrize("name", [*INDEPENDENT, *COUPLED])
def test_which_models_have_independent_rows(name):
    model = read_model((INDEPENDENT | COUPLED)[name], Cache(None))
    assert bool(why_rows_interact(model, {"x": (4,)})) == (name in COUPLED)


BY_BATCH_SIZE = body("s = Shape<end=1>(x) \n c = Cast<to=1>(s) \n y = Div(x, c)")
SHARED_SCALES = body("q, s, z = DynamicQuantizeLinear(x) \n y = DequantizeLinear(q, s, z)")
FIXED_BATCH = graphs.model("(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (COUPLED["softmax over the batch"], "'Softmax_0' .* may mix the rows"),
        (BY_BATCH_SIZE, "another result in a batch"),
        (SHARED_SCALES, "shares its scales"),
        (FIXED_BATCH, "no free batch axis"),
    ],
    ids=range(4),
)
def test_requests_that_would_affect_each_other_run_alone(model, reason):
    requests = [graphs.random(1, 4, seed=seed) for seed in range(6)]

    def mapped():
        with hal.load(model, context=hal.Context(max_batch=4)) as session:
            return list(session.map(requests)), [session.run(x) for x in requests], session.report

    with pytest.warns(hal.OptionWarning, match=reason):
        together, alone, report = mapped()
    np.testing.assert_equal(together, alone)
    assert (report["max_batch"].status, report["max_batch"].value) == ("unsupported", 1)


def with_contrib_operators(nodes, **weights):
    model = body(nodes, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def int8_product(scale):
    return with_contrib_operators(
        f"""{scale} \n d = Div(x, s) \n q = QuantizeLinear(d, one, middle)
        p = com.microsoft.MatMulIntegerToFloat(q, w, s, one, middle)
        y = com.microsoft.Gelu(p)""",
        **{"one": np.float32(1), "middle": np.uint8(128), "w": np.int8(W * 20), "a": ONE},
    )


PER_ROW = "m = Abs(x) \n k = Constant<value_float=0.01>() \n t = Mul(m, k) \n s = ReduceMax(t, a)"
BLOCKS = graphs.model(
    """(float[n, 32] x) => (float[n, 4] y) {
    y = com.microsoft.MatMulNBits<K=32, N=4, bits=8, block_size=32, accuracy_level=4>(x, w, s)
    }""",
    w=np.arange(128, dtype=np.uint8).reshape(4, 1, 32),
    s=np.full(4, 0.01, "f"),
)
BLOCKS.opset_import.add(domain="com.microsoft", version=1)
ATTENTION = graphs.model(
    "(float[n, 1, 2, 4] x) => (float[n, 1, 2, 4] y) { y = Attention(x, x, x) }", opset=23
)


@pytest.mark.parametrize(("order", "mixes"), [("0, 1, 2", False), ("1, 0, 2", True)])
def test_rows_are_traced_through_a_fused_encoder(order, mixes):
    model = graphs.model(
        f"""(int32[n, 5] ids, int32[n, 5] mask) => (float[n, 5, 4] y) {{
        e, lengths = com.microsoft.EmbedLayerNormalization(ids, , w, w, , b, b, mask)
        t = Transpose<perm=[{order}]>(e)
        a = com.microsoft.Attention<num_heads=1>(t, qkv, bias{"" if mixes else ", lengths"})
        u = Transpose<perm=[{order}]>(a) \n y = com.microsoft.SkipLayerNormalization(u, e, b) }}""",
        **{"w": W, "b": W[0], "qkv": np.tile(W, 3), "bias": np.tile(W[0], 3)},
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    reason = why_rows_interact(read_model(model, Cache(None)), {"ids": (5,), "mask": (5,)})
    assert "may mix" in reason if mixes else reason == ""


@pytest.mark.filterwarnings("ignore:.*max_batch:hal.OptionWarning")
@pytest.mark.parametrize(
    ("model", "joined"),
    [
        (int8_product("s = Constant<value_float=0.03>()"), True),
        (int8_product(PER_ROW), True),
        (int8_product(PER_ROW.replace("(t, a)", "(t)")), False),
        (BLOCKS, True),
        (ATTENTION, True),
        (SHARED_SCALES, False),
    ],
    ids=["static", "per row", "per batch", "blocks", "attention", "dynamic"],
)
def test_a_request_of_another_scale_spoils_no_other(runs, model, joined):
    with hal.load(model, context=hal.Context(max_batch=8, verify=False)) as session:
        requests = [graphs.random(1, *session.inputs[0].shape[1:], seed=seed) for seed in range(8)]
        requests[3] *= 255
        for together, x in zip(list(session.map(requests)), requests, strict=True):
            np.testing.assert_allclose(together["y"], session.run(x)["y"], rtol=1e-5, atol=1e-6)
    assert (max(rows for _, rows in runs) == 8) == joined


def test_any_error_in_a_batch_reaches_only_its_own_request(monkeypatch):
    run = LocalNetwork.run

    def exhausted(network, feeds, call):
        if (feeds["x"] > 1e6).any():
            raise MemoryError
        return run(network, feeds, call)

    monkeypatch.setattr(LocalNetwork, "run", exhausted)
    with hal.load(graphs.mlp(), context=hal.Context(max_batch=8)) as session:
        results = session.map([REQUESTS[0] * 1e9, *REQUESTS[:7]])
        with pytest.raises(MemoryError):
            next(results)
        assert_right(list(results), REQUESTS[:7])
