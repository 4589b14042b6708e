"""ONNX Runtime's QNN provider on its emulator of Qualcomm's NPU."""

import types

import numpy as np
import pytest

import device_cases as cases
import graphs
import hal
import provider_lanes
from production.test_network import connections, strace  # noqa: F401

CHIP = {"provider_options": {"soc_model": 60}}
RUN_ENTRIES = {
    "qnn.htp_perf_mode": "burst",
    "qnn.htp_perf_mode_post_run": "low_power_saver",
    "qnn.rpc_control_latency": 123,
}


@pytest.fixture(scope="module")
def lane(lanes_folder, tmp_path_factory):
    return provider_lanes.qnn(lanes_folder, tmp_path_factory.mktemp("qnn"))


def test_smoke(lane):
    with lane.load(cases.fixed_mlp(), npu_frequency=3, vendor="Qualcomm", strict=True) as session:
        assert set(cases.devices_of(session).values()) == {"npu"}
        assert cases.error_of(session, options=cases.run_options(**RUN_ENTRIES)) < 5e-6
        assert session.report["devices"].status == "emulated"
        for name in ("npu_frequency", *(f"run.onnxruntime.{key}" for key in RUN_ENTRIES)):
            assert session.report[name].status == "applied"
    with pytest.raises(hal.BackendUnavailableError, match="emulator, only by name"):
        lane.load(cases.fixed_mlp(), {"provider": None}, vendor="qualcomm")


@pytest.mark.full
class TestOnQnn(cases.OnAnyDevice):
    # In fp32 the emulator has no Gather.
    for_gathering = types.MappingProxyType({"own": CHIP, "fast_math": True})

    def test_frequencies_and_run_options_reach_the_power_settings(self, lane):
        """The emulator logs each change of them, and asking for the mode in force is none."""
        modes = dict(enumerate(["power_saver", "balanced", "high_performance", "burst"], 1))
        steps = [
            (None, {}, 0),
            *((level, {"qnn.htp_perf_mode": mode}, 1) for level, mode in modes.items()),
            *((level, {"qnn.htp_perf_mode": "low_balanced"}, 2) for level in modes),
            *((None, {key: value}, 1) for key, value in RUN_ENTRIES.items()),
        ]
        done = lane.script(f"""
            import onnxruntime, device_cases as cases
            onnxruntime.set_default_logger_severity(0)
            for level, entries, _ in {steps}:
                print("STEP", file=sys.stderr, flush=True)
                with load(cases.fixed_mlp(), npu_frequency=level, verbose=True) as session:
                    cases.error_of(session, options=cases.run_options(**entries))
        """)
        changes = [part.count("SetPowerConfig started") for part in done.stderr.split("STEP")[1:]]
        assert changes == [count for *_, count in steps]

    def test_it_is_never_picked_unasked(self, lane):
        with lane.load(cases.fixed_mlp(), {"provider": None}, devices=["npu", "cpu"]) as session:
            assert set(cases.devices_of(session).values()) == {"cpu"}

    def test_free_shapes_run_on_the_cpu_with_a_warning(self, lane):
        with pytest.warns(hal.BackendWarning, match="needs fixed shapes"):
            session = lane.load(graphs.mlp(cases.WIDTH))
        with session:
            assert set(cases.devices_of(session).values()) == {"cpu"}
            assert cases.error_of(session) < 5e-6

    def test_a_chips_fp16_is_warned_of_and_its_overflow_is_an_error(self, lane):
        with pytest.warns(hal.BackendWarning, match="in fp16"):
            lane.load(cases.fixed_mlp(), CHIP).close()
        with lane.load(cases.fixed_mlp(), CHIP, fast_math=True, verify=False) as session:
            assert 5e-5 < cases.error_of(session) < 1e-2
            with pytest.raises(hal.InputError, match="overflowed fp16"):
                session.run(graphs.random(32, cases.WIDTH) * 1e4)

    def test_a_backend_library_that_fails_is_no_reason_to_use_the_cpu(self, lane, tmp_path):
        own = {"provider_options": {"backend_path": str(tmp_path / "libQnnHtp.so")}}
        with pytest.raises(hal.ContextError, match=r"backend_path.*Unable to load backend"):
            lane.load(cases.fixed_mlp(), own)

    def test_it_opens_no_network_connection(self, lane, connections):  # noqa: F811
        assert lane.traced(connections) == []

    @pytest.mark.timeout(3600)
    @pytest.mark.parametrize("group", ["contract", "options"])
    def test_conformance(self, lane, group, tmp_path):
        due = {"contract": "contract.true_fp32", "options": "options.npu_frequency.each_level"}
        assert due[group] in lane.conform(tmp_path, group)


def test_any_installed_plugin_can_be_named(lanes_folder, tmp_path):
    """QNN's library, which is called what it is registered as, in another package."""
    site = provider_lanes.wheel(lanes_folder, "onnxruntime-qnn==2.9.0") / "onnxruntime_qnn"
    (package := tmp_path / "onnxruntime_ep_sample").mkdir()
    (package / "__init__.py").write_text(
        f"def get_library_path(): return {str(site / 'libonnxruntime_providers_qnn.so')!r}\n"
        "def get_ep_name(): return 'SampleExecutionProvider'\n"
    )
    lane = provider_lanes.Lane(
        "sample", "cpu", provider_lanes.interpreter(tmp_path / "py", tmp_path)
    )
    own = {"provider_options": {"backend_path": str(site / "libQnnHtp.so")}}
    with lane.load(graphs.model("(float[4] x) => (float[4] y) { y = Tanh(x) }"), own) as session:
        x = graphs.random(4)
        np.testing.assert_allclose(session.run(x)["y"], np.tanh(x), atol=1e-2)
        assert session.report["onnxruntime.provider"].value == "sample"
        assert [node.reason for node in session.placement] == [""]
