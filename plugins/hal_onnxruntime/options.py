"""The backend's own options, for a session and for a run."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from hal.plugin import BackendOptions, Flag, Integer, Listed, Location, Lossy, WithNativeKeys
from hal_onnxruntime.native_keys import Table

_LARGEST_INT = 2**31 - 1
_SPELLINGS = {"tensorrt": "trt", "directml": "dml"}


def short_name(provider: str) -> str:
    """`CUDAExecutionProvider` and `CUDA` are both `cuda`."""
    name = provider.strip().lower().removesuffix("executionprovider")
    if not re.fullmatch(r"[\w.-]{1,100}", name):
        raise ValueError("expected a provider's name, such as cpu, cuda, trt, webgpu or qnn")
    return _SPELLINGS.get(name, name)


def _words(numbers: Mapping[int, str]) -> BeforeValidator:
    """A word in any case, or the runtime's number for it."""
    words = {str(number): word for number, word in numbers.items()}
    return BeforeValidator(lambda value: words.get(str(value), str(value).lower()))


def _arenas(text: str) -> str:
    """Spelt as the runtime insists: in lower case, without spaces."""
    arenas = [re.fullmatch(r"\s*([cg]pu)(?::([0-9]{1,4}))?\s*", x) for x in text.lower().split(";")]
    if not all(arenas):
        raise ValueError("expected cpu:N or gpu:N, or several joined by semicolons")
    return ";".join(dict.fromkeys(f"{found[1]}:{int(found[2] or 0)}" for found in arenas if found))


def _graph_id(number: int) -> int:
    if number == 0:
        raise ValueError("0 is reserved: use -1 to skip capture, or an id from 1 up")
    return number


_Count = Annotated[Integer, Field(ge=0, le=_LARGEST_INT)]
_Search = Annotated[
    Literal["exhaustive", "heuristic", "default"],
    _words({0: "exhaustive", 1: "heuristic", 2: "default"}),
]
_Mode = Annotated[Literal["sequential", "parallel"], _words({0: "sequential", 1: "parallel"})]
_Level = Annotated[
    Literal["disable", "basic", "extended", "layout", "all"],
    _words({0: "disable", 1: "basic", 2: "extended", 3: "layout", 99: "all"}),
]
_Performance = Annotated[
    Literal[
        "burst",
        "balanced",
        "default",
        "high_performance",
        "high_power_saver",
        "low_balanced",
        "extreme_power_saver",
        "low_power_saver",
        "power_saver",
        "sustained_high_performance",
    ],
    _words({}),
]


class OnnxRuntimeOptions(WithNativeKeys, BackendOptions):
    tables: ClassVar[tuple[str, ...]] = ("raw", "provider_options")
    set_by_hal: ClassVar[Mapping[str, str]] = {
        "session.intra_op_num_threads": "threads",
        "session.intra_op_thread_affinities": "cores",
        "session.intra_op.allow_spinning": "spinning",
        "session.inter_op_num_threads": "inter_op_threads",
        "session.enable_cpu_mem_arena": "allocator",
        "session.enable_profiling": "profiling",
        "session.log_id": "name",
        "session.execution_mode": "execution_mode",
        "session.graph_optimization_level": "graph_optimization_level",
        "adapterIndex": "device_id",
        "use_tf32": "fast_math",
        "enable_htp_fp16_precision": "fast_math",
        "enable_cuda_graph": "graph_capture",
        "enableGraphCapture": "graph_capture",
        "trt_cuda_graph_enable": "graph_capture, with the provider cuda",
    }

    provider: Annotated[str, AfterValidator(short_name)] | None = None
    """cpu, cuda, trt, webgpu, qnn or any other that is installed. By default, `devices` choose."""

    device_id: Annotated[Integer, Field(ge=0, le=9999)] | None = None
    """Which GPU or NPU to use, where `devices` don't give its number."""

    spinning: bool = True
    """Let idle threads spin for more work. Quicker, unless others need the cores."""

    fuse_norms: bool = True
    """Fuse a residual sum into the layer normalisation after it. Slower on some CPUs."""

    graph_optimization_level: _Level = "all"
    """How far the runtime optimises the graph: disable, basic, extended, layout or all."""

    execution_mode: _Mode = "sequential"
    """With parallel, branches of the graph run at once on the CPU."""

    inter_op_threads: Annotated[Integer, Field(ge=1, le=1024)] | None = None
    """Threads for branches that run at once. By default, as many as `threads`."""

    custom_op_libraries: Annotated[tuple[Location, ...], Listed] = ()
    """Shared libraries of custom operators to load. They run as native code in the process."""

    read_model_config: bool | None = None
    """Apply the model's `ort_config`. By default, only if ORT_LOAD_CONFIG_FROM_MODEL is 1."""

    graph_capture: bool = False
    """On CUDA and WebGPU, record the GPU's work once for each set of shapes, and replay it."""

    prefer_nhwc: bool | None = None
    """Keep images channels-last on the GPU. By default WebGPU does, and CUDA doesn't."""

    cudnn_conv_algo_search: _Search = "heuristic"
    """How cuDNN picks a convolution: exhaustive (0), heuristic (1) or default (2)."""

    tunable_ops: bool = False
    """Use CUDA's tunable operators. Tuning results switch them on."""

    tune_ops: bool = False
    """Tune CUDA's tunable operators as they first run, for `session.get_tuning_results()`."""

    trt_max_workspace_size: Annotated[Integer, Field(ge=0, lt=2**63)] = _LARGEST_INT
    """The bytes of GPU memory that TensorRT may use as workspace."""

    trt_max_partition_iterations: _Count = 10
    """How many rounds TensorRT may take to split the model."""

    trt_min_subgraph_size: _Count = 5
    """The fewest nodes that are worth an engine. Smaller groups go to CUDA."""

    trt_fp16_enable: Annotated[bool | None, Lossy(0.02)] = None
    """Let TensorRT compute in fp16. By default it follows `gpu_fp16`."""

    trt_detailed_build_log: bool = False
    """Log each step of building an engine."""

    trt_engine_cache_enable: bool = True
    """Keep TensorRT's engines for the next load."""

    trt_timing_cache_enable: bool = True
    """Keep TensorRT's timings of kernels for the next build."""

    trt_engine_cache_path: Location | None = None
    """Where engines go, in a folder for each model. By default, into hal's cache."""

    trt_timing_cache_path: Location | None = None
    """Where timings go, which all models share. By default, into hal's cache."""

    trt_dump_subgraphs: bool = False
    """Save the parts that TensorRT takes, as ONNX files in the working folder."""

    provider_options: Table
    """Further options of the provider, passed on unchecked."""

    raw: Table
    """Further session entries by native key, passed on unchecked."""


class OnnxRuntimeRunOptions(WithNativeKeys):
    shrink_arenas: Annotated[str, AfterValidator(_arenas)] | None = Field(
        None, alias="memory.enable_memory_arena_shrinkage"
    )
    """The arenas that give back their spare memory after the run, such as cpu:0;gpu:0."""

    skip_synchronize: bool = Field(False, alias="disable_synchronize_execution_providers")
    """Don't have the runtime wait for the GPU. The arrays returned are complete even so."""

    htp_perf_mode: _Performance | None = Field(None, alias="qnn.htp_perf_mode")
    """QNN's performance mode during the run."""

    htp_perf_mode_post_run: _Performance | None = Field(None, alias="qnn.htp_perf_mode_post_run")
    """QNN's performance mode after the run."""

    rpc_control_latency: _Count | None = Field(None, alias="qnn.rpc_control_latency")
    """QNN's RPC control latency, in microseconds."""

    gpu_graph_id: (
        Annotated[Integer, Field(ge=-1, le=_LARGEST_INT), AfterValidator(_graph_id)] | None
    ) = None
    """With `graph_capture`, -1 skips capture for the run, and each other id has its own graphs."""

    raw: Table
    """Further run entries by native key, passed on unchecked."""


TENSORRT_OPTIONS = tuple(name for name in OnnxRuntimeOptions.model_fields if "trt_" in name)


def _tensorrt_flag(name: str) -> Flag:
    is_switch = OnnxRuntimeOptions.model_fields[name].annotation in (bool, bool | None)
    return Flag(f"--{name.replace('_', '-')}", name, bare="true" if is_switch else None)


FLAGS = (
    Flag("--provider", "provider"),
    Flag("--device", "device_id"),
    Flag("--cuda-cudnn-conv-algo-search", "cudnn_conv_algo_search"),
    *map(_tensorrt_flag, TENSORRT_OPTIONS),
)
"""As sherpa-onnx spells them."""
