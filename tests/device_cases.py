"""Tests that hold on every device. CUDA's are the very ones that run on WebGPU's software adapter.

A subclass gives the fixture `lane`. Verification is off wherever it could be what raises.
"""

import types

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import graphs
import hal

WIDTH = 128


def run_options(**entries):
    return hal.RunOptions(options={"onnxruntime": entries})


def error_of(session, rows=32, seed=0, options=None):
    """On `graphs.mlp(WIDTH)`, as a share of the output's scale."""
    x = graphs.random(rows, WIDTH, seed=100 + seed)
    expected = graphs.mlp_result(x.astype(np.float64))
    y = session.run(x, options=options)["y"]
    assert (y.dtype, y.shape) == (np.float32, expected.shape), (y.dtype, y.shape)
    return abs(y - expected).max() / abs(expected).max()


def fixed_mlp(rows=32):
    model = graphs.mlp(WIDTH)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = rows
    return model


def partly_for_the_cpu():
    """No device has Det."""
    return graphs.model(
        "(float[2, 3, 3] x) => (float[2] y) { [first] r = Relu(x) \n [second] y = Det(r) }"
    )


def devices_of(session):
    return {node.name: node.device for node in session.placement}


class OnAnyDevice:
    for_gathering = types.MappingProxyType({})

    def test_nodes_left_to_the_cpu_show_in_the_placement(self, lane):
        x = graphs.random(2, 3, 3) + 1
        with lane.load(partly_for_the_cpu()) as session:
            assert devices_of(session) == {"first": lane.device, "second": "cpu"}
            assert "left it to the CPU" in session.placement[1].reason
            assert_allclose(session.run(x)["y"], np.linalg.det(np.maximum(x, 0)), atol=1e-4)

    def test_it_is_true_fp32_and_the_cpus_cached_graph_stays_away(self, lane, tmp_path):
        path = tmp_path / "model.onnx"
        onnx.save(fixed_mlp(), path)
        hal.load(path).close()
        for _ in ("cold", "warm"):
            with lane.load(path) as session:
                assert set(devices_of(session).values()) == {lane.device}
                assert error_of(session) < 5e-6

    def test_a_second_device_is_not_invented(self, lane):
        with pytest.raises(hal.BackendUnavailableError, match="let the CPU stand in"):
            lane.load(fixed_mlp(), devices=f"{lane.device}:99")
        with pytest.warns(hal.OptionWarning, match="CPU stands in"):
            session = lane.load(fixed_mlp(), devices=[f"{lane.device}:99", "cpu"])
        with session:
            assert set(devices_of(session).values()) == {"cpu"}

    @pytest.mark.parametrize("computed", [False, True])
    def test_an_index_out_of_range_is_an_error(self, lane, computed):
        first = "j = Add(i, i)" if computed else "j = Identity(i)"
        table = graphs.random(6, 4)
        text = f"(int64[1, 2] i) => (float[1, 2, 4] y) {{ {first} \n [look] y = Gather(t, j) }}"
        with lane.load(graphs.model(text, t=table), verify=False, **self.for_gathering) as session:
            step = 1 + computed
            good = np.int64([[-6, 5 - computed]])
            assert_allclose(session.run(good // step)["y"], table[good], atol=1e-2)
            for bad in (6, -8):
                with pytest.raises(hal.InputError, match=r"(?i)index.* (out of range|larger)"):
                    session.run(np.int64([[0, bad]]) // step)

    def test_an_integer_division_runs_there_and_zero_is_an_error(self, lane):
        text = "(int32[2] a, int32[2] b) => (int32[2] y) { [divide] y = Div(a, b) }"
        with lane.load(graphs.model(text), verify=False) as session:
            assert devices_of(session) == {"divide": lane.device}
            assert session.run({"a": [7, 9], "b": [2, -3]})["y"].tolist() == [3, -3]
            with pytest.raises(hal.InputError, match="by zero"):
                session.run({"a": [7, 9], "b": [2, 0]})

    @pytest.mark.parametrize("first", ["Identity", "Sqrt"])
    def test_nan_never_becomes_a_number(self, lane, first):
        text = f"(float[2] x) => (float[2] y) {{ h = {first}(x) \n y = Relu(h) }}"
        with lane.load(graphs.model(text), verify=False) as session:
            assert_allclose(session.run(np.float32([0, 1]))["y"], [0, 1], atol=1e-5)
            with pytest.raises(hal.InputError, match=r"NaN|negative"):
                session.run(np.float32([np.nan if first == "Identity" else -1, 1]))

    def test_external_weights_and_an_old_opset(self, lane, tmp_path):
        model = fixed_mlp()
        model.opset_import[0].version, model.ir_version = 9, 3
        for weight in model.graph.initializer:
            spec = onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
            model.graph.input.append(spec)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
        with lane.load(tmp_path / "m.onnx", gpu_fp16=lane.device == "gpu") as session:
            assert error_of(session) < 1e-2

    def test_threads_get_their_own_answers(self, lane):
        lane.script("""
            import concurrent.futures, device_cases as cases
            sessions = [load(cases.fixed_mlp()) for _ in range(2)]
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                errors = pool.map(lambda n: cases.error_of(sessions[n % 2], seed=n), range(200))
                assert max(errors) < 5e-6
        """)

    def test_a_forked_child_is_served_and_the_parent_unharmed(self, lane):
        lane.script("""
            import os, device_cases as cases
            session = load(cases.fixed_mlp())
            if not (child := os.fork()):
                sys.exit(int(cases.error_of(session) > 5e-6))
            assert os.waitpid(child, 0)[1] == 0
            assert cases.error_of(session) < 5e-6
        """)

    def test_it_prints_nothing_and_leaves_no_file(self, lane, tmp_path):
        done = lane.script(f"""
            import os, device_cases as cases
            os.chdir({str(tmp_path)!r})
            with load(cases.fixed_mlp()) as session:
                cases.error_of(session)
        """)
        assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("", "", [])


def _product(tail, **weights):
    """Inputs of 300 make each sum 5,760,000."""
    text = f"(float[2, 64] x) => (float[2, 64] y) {{ p = MatMul(x, w) \n {tail} }}"
    return graphs.model(text, w=np.full((64, 64), 300, np.float32), **weights)


class OnAGpu(OnAnyDevice):
    def test_fp16_changes_the_numbers_a_little(self, lane):
        with lane.load(graphs.mlp(WIDTH), gpu_fp16=True) as session:
            assert session.report["gpu_fp16"].status == "applied"
            assert set(devices_of(session).values()) == {"gpu"}
            assert 5e-5 < error_of(session) < 1e-2

    @pytest.mark.parametrize(
        "tail",
        [
            "y = Identity(p)",
            "s = Mul(p, small) \n y = Tanh(s)",
            "y = Reciprocal(p)",
            "y = Softmax(p)",
            "q = MatMul(p, mixed) \n y = Relu(q)",
        ],
    )
    def test_an_overflow_is_an_error_even_if_it_would_be_hidden(self, lane, tail):
        model = _product(tail, small=np.float32(1e-4), mixed=graphs.random(64, 64) / 8)
        mild = np.full((2, 64), 0.01, np.float32)
        with lane.load(model, gpu_fp16=True, verify=False) as session, hal.load(model) as exact:
            with pytest.raises(hal.InputError, match="overflowed fp16"):
                session.run(np.full((2, 64), 300, np.float32))
            expected = exact.run(mild)["y"]
            assert_allclose(session.run(mild)["y"], expected, atol=abs(expected).max() / 100)

    def test_an_infinity_that_fp32_has_too_is_no_error(self, lane):
        model = _product("y = Add(p, mask)", mask=np.float32([0, -np.inf] * 32))
        with lane.load(model, gpu_fp16=True, verify=False) as session:
            y = session.run(np.full((2, 64), 0.5, np.float32))["y"]
        assert_allclose(y, np.tile([9600, -np.inf], (2, 32)), rtol=1e-2)

    def test_weights_beyond_fp16_stay_whole(self, lane):
        model = _product("y = MatMul(p, large)", large=np.eye(64, dtype=np.float32) * 1e6)
        with lane.load(model, gpu_fp16=True, verify=False) as session:
            assert_allclose(session.run(np.full((2, 64), 0.5, np.float32))["y"], 9600e6, rtol=1e-2)

    @pytest.mark.parametrize("fp16", [False, True])
    def test_replays_follow_changing_inputs_and_shapes(self, lane, fp16):
        with lane.load(graphs.mlp(WIDTH), {"graph_capture": True}, gpu_fp16=fp16) as session:
            assert session.report["onnxruntime.graph_capture"].status == "applied"
            first = session.run(x := graphs.random(3, WIDTH))["y"]
            replayed = [session.run(x)["y"] for _ in range(4)]
            # More shapes than there may be graphs.
            for seed, rows in enumerate([1, 3, 7, 3] * 5 + [*range(1, 25)] * 4):
                assert error_of(session, rows, seed) < (1e-2 if fp16 else 5e-6), (seed, rows)
            assert session.run(x[:0])["y"].shape == (0, WIDTH)
        for kept in replayed:
            assert_allclose(kept, first, atol=1e-5)

    def test_the_runtime_replays_unless_the_graph_id_says_not_to(self, lane):
        done = lane.script("""
            import device_cases as cases
            session = load(graphs.mlp(cases.WIDTH), {"graph_capture": True}, verbose=True)
            for step, number in enumerate([None, -1, 5]):
                options = number and cases.run_options(gpu_graph_id=number)
                for seed in range(5):
                    assert cases.error_of(session, seed=seed, options=options) < 5e-6
                print("STEP", file=sys.stderr, flush=True)
            assert session.report["run.onnxruntime.gpu_graph_id"].status == "applied"
        """)
        replays = [part.count("Replaying the captured") for part in done.stderr.split("STEP")]
        assert [count > 0 for count in replays[:3]] == [True, False, True], replays

    def test_replays_from_many_threads(self, lane):
        lane.script("""
            import concurrent.futures, device_cases as cases
            with load(graphs.mlp(cases.WIDTH), {"graph_capture": True}) as session:
                with concurrent.futures.ThreadPoolExecutor(4) as pool:
                    errors = pool.map(lambda n: cases.error_of(session, 1 + n % 3, n), range(200))
                    assert max(errors) < 5e-6
        """)

    @pytest.mark.filterwarnings("ignore:.*took none of the nodes")
    @pytest.mark.parametrize(
        ("text", "inputs"),
        [
            (
                "(float[2, 2] x) => (float y) { r = Relu(x) \n y = Det(r) }",
                [np.eye(2) * 2, np.eye(2)],
            ),
            ("(float[3] x) => (int64[1, n] y) { y = NonZero(x) }", [[1, 0, 0], [1, 1, 1]]),
            (
                "(int64[2] x) => (float[a, b] y) { e = Expand(one, x) \n y = Neg(e) }",
                [[1, 2], [2, 3]],
            ),
        ],
    )
    def test_what_a_replay_would_get_wrong_is_not_captured(self, lane, text, inputs):
        model = graphs.model(text, one=np.ones((1, 1), np.float32))
        with pytest.warns(hal.OptionWarning, match="graph_capture"):
            session = lane.load(model, {"graph_capture": True}, verify=False)
        with session, hal.load(model) as exact:
            for x in inputs * 4:
                x = np.array(x, session.inputs[0].dtype)
                assert_allclose(session.run(x)["y"], exact.run(x)["y"], strict=True)

    @pytest.mark.parametrize("capture", [False, True])
    def test_arrays_are_complete_without_synchronising(self, lane, capture):
        options = run_options(disable_synchronize_execution_providers="1")
        with lane.load(graphs.mlp(WIDTH), {"graph_capture": capture}) as session:
            assert max(error_of(session, 2048, seed, options) for seed in range(6)) < 5e-6
            outcome = session.report["run.onnxruntime.disable_synchronize_execution_providers"]
            assert outcome.status == "applied"

    @pytest.mark.parametrize("nhwc", [False, True])
    def test_either_layout_convolves_alike(self, lane, nhwc):
        text = "(float[1, 8, 9, 9] x) => (float[1, 8, 7, 7] y) { c = Conv(x, w) \n y = Relu(c) }"
        model, x = graphs.model(text, w=graphs.random(8, 8, 3, 3)), graphs.random(1, 8, 9, 9)
        with lane.load(model, {"prefer_nhwc": nhwc}) as session, hal.load(model) as exact:
            assert set(devices_of(session).values()) == {"gpu"}
            assert_allclose(session.run(x)["y"], exact.run(x)["y"], atol=2e-4)
