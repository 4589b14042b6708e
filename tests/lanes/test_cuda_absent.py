"""The real onnxruntime-gpu on a machine that has no NVIDIA GPU."""

from pathlib import Path

import onnxruntime
import pytest

import graphs
import hal
import provider_lanes

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has an NVIDIA GPU"),
]

# As if the driver listed a GPU, so that the runtime is left to find that CUDA is missing.
WITH_A_LISTED_GPU = """
    import pytest
    from hal.runtime import local
    from hal.config import registry
    backend = registry.plugin("onnxruntime").backend
    local._load_driver(backend.driver, backend.name).hardware._nvidia_names = lambda: ["a GPU"]
"""


@pytest.fixture(scope="module")
def site(lanes_folder):
    return provider_lanes.wheel(lanes_folder, f"onnxruntime-gpu=={onnxruntime.__version__}")


@pytest.fixture
def lane(site, tmp_path):
    return provider_lanes.Lane("cuda", "gpu", provider_lanes.interpreter(tmp_path / "python", site))


def test_no_gpu_is_an_error_unless_the_cpu_is_listed(lane):
    with pytest.raises(hal.BackendUnavailableError, match="CUDA sees no NVIDIA GPU"):
        lane.load(graphs.mlp())
    with lane.load(graphs.mlp(), {"provider": None}, devices=["gpu", "cpu"]) as session:
        assert session.report["devices"].value == ["cpu"]


@pytest.mark.parametrize("provider", ["cuda", "trt"])
def test_missing_libraries_are_named_and_nothing_stands_in_unasked(lane, provider):
    done = lane.script(f"""{WITH_A_LISTED_GPU}
    with pytest.raises(hal.BackendUnavailableError, match="cannot open shared object"):
        load(graphs.mlp(), {{"provider": {provider!r}}})
    session = load(graphs.mlp(), {{"provider": None}}, devices=["gpu", "cpu"])
    assert "cannot open shared object" in session.report["devices"].reason
    """)
    assert (done.stdout, done.stderr) == ("", "")


def test_the_runtime_knows_each_option_that_it_is_given(lane, site):
    """It parses TensorRT's before it looks for the library. CUDA's are only looked up."""
    lane.script(f"""{WITH_A_LISTED_GPU}
    import onnxruntime as ort
    from pathlib import Path

    def stop(self, arguments):
        raise KeyboardInterrupt(dict(arguments()["device"]["chain"]))

    local.LocalRuntime.open = stop
    with pytest.raises(KeyboardInterrupt) as asked:
        load(graphs.mlp(), {{"provider": "trt"}})
    (trt, options), (_, cuda) = asked.value.args[0].items()

    def initialise(options):
        model = graphs.mlp().SerializeToString()
        session = ort.capi._pybind_state.InferenceSession(ort.SessionOptions(), model, False, False)
        session.initialize_session([trt], [options], set())

    initialise(options)
    for wrong in ({{"trt_unknown": "1"}}, {{"trt_fp16_enable": "1"}}):
        with pytest.raises(RuntimeError, match="TensorRT"):
            initialise(options | wrong)
    library = Path({str(site)!r}, "onnxruntime/capi/libonnxruntime_providers_cuda.so").read_bytes()
    for key in (*cuda, "enable_cuda_graph", cuda["cudnn_conv_algo_search"]):
        assert key.encode() + bytes(1) in library, key
    """)
