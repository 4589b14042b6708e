"""The oldest ONNX Runtime that hal supports, and a vendor's build, each installed apart."""

from pathlib import Path

import pytest

import provider_lanes

OLDEST, INTELS = "onnxruntime==1.22.0", "onnxruntime-openvino==1.24.1"
TESTS = Path(__file__).parent.parent


@pytest.fixture
def lane(lanes_folder, tmp_path):
    def make(requirement, provider="cpu"):
        site = provider_lanes.wheel(lanes_folder, requirement)
        python = provider_lanes.interpreter(tmp_path / "python", site)
        return provider_lanes.Lane(provider, "cpu", python)

    return make


@pytest.mark.parametrize("requirement", [OLDEST, pytest.param(INTELS, marks=pytest.mark.full)])
def test_models_load_and_run(lane, requirement, tmp_path):
    lane(requirement).script(f"""
        import onnx
        path, x = {str(tmp_path / "m.onnx")!r}, graphs.random(2, 64)
        onnx.save(graphs.mlp(64), path, save_as_external_data=True, size_threshold=0)
        for fields in ({{}}, {{}}, {{"profiling": True, "allocator": "system"}}):
            with load(path, strict=True, **fields) as session:
                assert np.allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-3)
        with hal.patch():
            import onnxruntime
            assert onnxruntime.__version__ == {requirement.partition("==")[2]!r}
            session = onnxruntime.InferenceSession({str(TESTS.parent / "examples/digits.onnx")!r})
            session.run(None, {{session.get_inputs()[0].name: np.ones((1, 1, 8, 8), "f")}})
            assert session.session.report["verify"].status != "unsupported"
    """)


def test_the_oldests_own_faults_are_avoided(lane):
    lane(OLDEST).script("""
        import pytest
        for operator in ("Div", "Mod"):
            for name, dtype in (("int32", np.int32), ("uint8", np.uint8)):
                text = f"({name}[1] a, {name}[1] b) => ({name}[1] y) {{ y = {operator}(a, b) }}"
                session = load(graphs.model(text), verify=False)
                assert session.run({"a": [7], "b": [2]})["y"] == (3 if operator == "Div" else 1)
                with pytest.raises(hal.InputError, match="by zero"):
                    session.run({"a": [7], "b": [0]})
        text = "(float[2, n] x) => (float[2, 1] y, float[2, n] x) { y = ReduceSum(x, last) }"
        session, x = load(graphs.model(text, last=[-1]), verify=False), graphs.random(2, 3)
        assert session.run(x[:, :0])["y"].tolist() == [[0], [0]]
        assert not np.shares_memory(session.run(x)["x"], x)
    """)


@pytest.mark.full
def test_a_provider_on_the_oldest_says_that_placement_is_unknown(lane):
    lane(OLDEST, "azure").script("""
        with load(graphs.mlp()) as session:
            session.run(graphs.random(2, 8))
            assert "doesn't say which nodes" in session.report["onnxruntime.provider"].reason
    """)


@pytest.mark.full
def test_intels_provider_computes_in_fp32_and_a_missing_gpu_is_an_error(lane):
    lane(INTELS, "openvino").script("""
        import pytest
        x = graphs.random(8, 256)
        with load(graphs.mlp(256), verify=False, strict=True) as session:
            assert np.abs(session.run(x)["y"] - graphs.mlp_result(x)).max() < 1e-3
            assert not any(node.reason for node in session.placement)
        with pytest.raises(hal.BackendUnavailableError, match="has no gpu:7"):
            load(graphs.mlp(), devices="gpu:7")
        with load(graphs.mlp(), devices=["gpu:7", "cpu"]) as session:
            assert session.report["onnxruntime.provider"].value == "openvino"
    """)


@pytest.mark.full
def test_intels_provider_runs_guarded_subgraphs(lane):
    lane(INTELS, "openvino").script(f"""
        sys.path.append({str(TESTS.parent / "benchmarks")!r})
        import published, pytest
        with load(published.path("silero"), verify=False) as session:
            for feeds in published.inputs("silero"):
                results = session.run(feeds)
                for name, expected in published.reference("silero", feeds).items():
                    np.testing.assert_allclose(results[name], expected, atol=1e-3)
            with pytest.raises(hal.InputError, match="NaN"):
                session.run(feeds | {{"input": feeds["input"] * np.nan}})
    """)


@pytest.mark.full
def test_bad_provider_options_are_named_and_nothing_stands_in(lane):
    lane(INTELS, "openvino").script("""
        import pytest
        unknown = '{"CPU": {"UNKNOWN": "1"}}'
        for bad in ({"bogus": 1}, {"num_streams": "x"}, {"load_config": unknown}):
            for fields in ({}, {"devices": "gpu,cpu", "fallback": "openvino"}):
                with pytest.raises(hal.ContextError, match=f"provider_options .*{[*bad][0]}"):
                    load(graphs.mlp(), {"provider_options": bad}, **fields)
        providers = [("OpenVINOExecutionProvider", {"num_streams": "x"})]
        with pytest.warns(hal.BackendWarning, match="num_streams"):
            session = hal.InferenceSession(graphs.mlp().SerializeToString(), providers=providers)
        assert session.get_providers() == ["CPUExecutionProvider"]  # As on the raw runtime.
        model = graphs.model("(float[n] samples) => (float[n] y) { y = Abs(samples) }")
        with load(model, {"provider_options": {"reshape_input": "samples[2]"}}) as session:
            assert session.run(np.float32([-1, 2]))["y"].tolist() == [1, 2]
    """)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("requirement", [OLDEST, INTELS])
@pytest.mark.parametrize("group", ["contract", "options", "graphs"])
def test_conformance(lane, requirement, group, tmp_path):
    assert len(lane(requirement).conform(tmp_path, group)) > 20
