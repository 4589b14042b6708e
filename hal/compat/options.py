"""From an application's SessionOptions, providers and RunOptions to hal's, with an account."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hal.compat.native import MethodCall, calls_to, import_runtime
from hal.config import registry
from hal.config.backend import REFERENCE
from hal.config.context import Context
from hal.config.options import overlaid
from hal.config.report import APPLICATION, Outcome, Status
from hal.config.run_options import RunOptions
from hal.errors import ContextError
from hal.loading import plan_for
from hal.model import Model
from hal.session.plan import Plan

ort = import_runtime()

CPU = "CPUExecutionProvider"
HOST_PROVIDERS = (CPU, "AzureExecutionProvider")
"""Azure's runs no nodes itself, and is in the lists of applications that take all providers."""

_SPINNING = "session.intra_op.allow_spinning"
_DISABLED = "optimization.disable_specified_optimizers"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_FOR_SAVING = ("session.save_", "session.optimized_model_", "ep.context_")
# What to ask options for, if they have no log.
_DOCUMENTED_KEYS = {
    "ep": "context_embed_mode context_enable context_file_path share_ep_contexts",
    "mlas": "disable_kleidiai enable_gemm_fastmath_arm64_bfloat16 use_lut_gemm",
    "optimization": """constant_folding_max_output_size_in_bytes disable_specified_optimizers
    enable_cast_chain_elimination enable_gelu_approximation minimal_build_optimizations""",
    "session": """allow_released_opsets_only disable_aot_function_inlining disable_cpu_ep_fallback
    disable_double_qdq_remover disable_model_compile disable_prepacking disable_qdq_constant_folding
    disable_quant_qdq dynamic_block_base enable_dq_matmulnbits_fusion enable_quant_qdq_cleanup
    force_spinning_stop graph_optimizations_loop_level inter_op.allow_spinning
    inter_op.spin_backoff_max inter_op.spin_duration_us intra_op.allow_spinning
    intra_op.spin_backoff_max intra_op.spin_duration_us intra_op_thread_affinities load_model_format
    model_external_initializers_file_folder_path optimized_model_external_initializers_file_name
    optimized_model_external_initializers_min_size_in_bytes qdq_matmulnbits_accuracy_level
    qdq_matmulnbits_block_size qdqisint8allowed record_ep_graph_assignment_info
    save_external_prepacked_constant_initializers save_model_format set_denormal_as_zero
    strict_shape_type_inference use_device_allocator_for_initializers use_env_allocators
    use_ort_model_bytes_directly use_ort_model_bytes_for_initializers x64quantprecision""",
}
_RUN_ATTRIBUTES = {
    name: getattr(ort.RunOptions(), name)
    for name, attribute in vars(ort.RunOptions).items()
    if isinstance(attribute, property) and name not in ("logid", "terminate")
}


@dataclass
class Translation:
    context: Context
    """The user's, which wins over all that follows."""
    fields: dict[str, Any] = field(default_factory=dict)
    """For the Context."""
    options: dict[str, Any] = field(default_factory=dict)
    """For the ONNX Runtime backend."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """For what is neither."""
    initializers: dict[str, Any] = field(default_factory=dict)
    """OrtValues that take the place of the model's own weights."""
    weights_folder: str | None = None
    writes_files: bool = False
    """A load by the runtime itself has to write them."""
    overrides: bool = False
    """Free dimensions may have been given sizes."""
    obstacle: str = ""
    """Why hal can't run this session at all."""

    def note(self, name: str, value: Any, status: Status, reason: str) -> None:
        self.outcomes[name] = Outcome(value, status, reason, APPLICATION)

    def set(self, origin: str, name: str, value: Any) -> None:
        """A field of the Context or an option of the backend, unless hal refuses the value."""
        try:
            if name in Context.model_fields:
                Context(**{name: value})
                self.fields[name] = value
            else:
                checked = Context(options={REFERENCE: {name: value}}).options[REFERENCE]
                self.options = overlaid(self.options, checked)
        except ContextError as error:
            self.note(origin, value, Status.UNSUPPORTED, str(error))

    def merged(self) -> Context:
        options = overlaid(self.options, self.context.options.get(REFERENCE, {}))
        fields = self.fields | self.context.given()
        if options:
            fields["options"] = {**self.context.options, REFERENCE: options}
        return Context(**fields)

    def plan(self, model: Model, backend: str | None, merged: Context) -> Plan:
        """One whose report tells the application's choices from the user's."""
        plan = plan_for(model, backend, merged)
        own = self.options.keys() - self.context.options.get(REFERENCE, {})
        kept = [*self.fields.keys() - self.context.given(), *(f"{REFERENCE}.{x}" for x in own)]
        sources = {**plan.sources, **dict.fromkeys(kept, APPLICATION)}
        return plan.replace(sources=sources, outcomes={**plan.outcomes, **self.outcomes})


_ATTRIBUTES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "intra_op_num_threads": ("threads", int),
    "inter_op_num_threads": ("inter_op_threads", int),
    "execution_mode": ("execution_mode", int),
    "graph_optimization_level": ("graph_optimization_level", int),
    "enable_cpu_mem_arena": ("allocator", lambda _: "system"),
    "enable_profiling": ("profiling", bool),
    "logid": ("name", str),
}
_EMULATED = {
    "optimized_model_filepath": "plain ONNX Runtime writes it",
    "profile_file_prefix": "end_profiling() writes hal's trace under it",
    "log_severity_level": "the runtime's log is off, and errors are raised",
}


def _changed(options: Any) -> Iterator[tuple[str, Any]]:
    usual = ort.SessionOptions()
    for name, attribute in vars(ort.SessionOptions).items():
        if isinstance(attribute, property) and getattr(options, name) != getattr(usual, name):
            yield name, getattr(options, name)


def _attributes(result: Translation, options: Any) -> None:
    for name, value in _changed(options):
        origin = f"SessionOptions.{name}"
        if name == "inter_op_num_threads" and not int(options.execution_mode):
            result.note(origin, value, Status.APPLIED, "it counts only in parallel execution")
        elif name == "log_severity_level" and value in (0, 1):
            result.set(origin, "verbose", True)
        elif name in _ATTRIBUTES:
            target, convert = _ATTRIBUTES[name]
            result.set(origin, target, convert(value))
        elif name in _EMULATED:
            result.note(origin, value, Status.EMULATED, _EMULATED[name])
        else:
            result.note(origin, value, Status.UNSUPPORTED, "hal keeps the runtime's default")
    result.writes_files |= bool(options.optimized_model_filepath)


def _entry(result: Translation, key: str, value: str) -> None:
    origin = f"SessionOptions.{key}"
    if key == _SPINNING:
        result.set(origin, "spinning", value != "0")
    elif key == _WEIGHTS_FOLDER:
        result.weights_folder = value
        result.note(origin, value, Status.EMULATED, "the weights are read from there")
    elif key == "session.load_model_format":
        result.note(origin, value, Status.EMULATED, "the format is told from the model itself")
    elif key.startswith(_FOR_SAVING):
        result.writes_files = True
        result.note(origin, value, Status.EMULATED, "it applies to what plain ONNX Runtime writes")
    else:
        result.set(origin, "raw", {key: value})


def _call(result: Translation, method: str, arguments: tuple[Any, ...]) -> None:
    origin = f"SessionOptions.{method}"
    if method == "add_session_config_entry":
        _entry(result, *arguments)
    elif method == "register_custom_ops_library":
        libraries = [*result.options.get("custom_op_libraries", ()), *arguments]
        result.set(origin, "custom_op_libraries", libraries)
    elif method in ("add_initializer", "add_external_initializers"):
        one = method == "add_initializer"
        result.initializers.update([arguments] if one else zip(*arguments, strict=True))
        result.note(origin, list(result.initializers), Status.EMULATED, "they go into the model")
    elif method.startswith("add_free_dimension_override"):
        result.overrides = True
        reason = "get_inputs() shows it, and other sizes run too"
        result.note(f"{origin}.{arguments[0]}", arguments[1], Status.EMULATED, reason)
    else:
        result.obstacle = f"hal has nothing like {origin}"


def _probed(get: Callable[[str], str], keys: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The entries of options that have no log, as far as their keys can be guessed."""
    for key in keys:
        with contextlib.suppress(RuntimeError):
            yield key, get(key)


def _unlogged(result: Translation, options: Any) -> list[MethodCall]:
    result.overrides = True
    # An added initializer would go unnoticed, but its OrtValue has to be kept alive.
    has_providers = getattr(options, "has_providers", bool)  # Version 1.22 can add none.
    if has_providers() or any(type(x) is ort.OrtValue for x in gc.get_objects()):
        result.obstacle = (
            "its SessionOptions may hold initializers or providers that hal can't see: "
            "import hal.InferenceSession or call hal.patch before you make them"
        )
    reason = "they were made before hal could watch them, so only documented entries are found"
    result.note("SessionOptions", True, Status.EMULATED, reason)
    keys = (f"{head}.{key}" for head, keys in _DOCUMENTED_KEYS.items() for key in keys.split())
    entries = _probed(options.get_session_config_entry, keys)
    return [MethodCall("add_session_config_entry", entry) for entry in entries]


def _providers(result: Translation, providers: Mapping[str, Any]) -> None:
    context = result.context
    own = registry.plugin(REFERENCE).backend.options.model_fields
    overruled = "devices" in context.given() or "provider" in context.options.get(REFERENCE, {})
    for name, options in providers.items():
        origin = f"providers.{name}"
        if name not in ort.get_available_providers():
            result.note(origin, options, Status.UNSUPPORTED, "this ONNX Runtime lacks it")
        elif name == CPU:
            overruled = True  # It takes every node, so later ones get none.
        elif name in HOST_PROVIDERS:
            continue
        elif overruled:
            result.note(origin, options, Status.UNSUPPORTED, "another choice comes first")
        else:
            overruled = True
            result.set(origin, "provider", name)
            result.set(origin, "devices", ["gpu", "npu", "cpu"])
            for key, value in options.items():
                target = key if key in own else f"provider_options.{key}"
                result.set(f"{origin}.{key}", target, value)


def translate(
    options: Any, providers: Mapping[str, Any], keywords: Mapping[str, Any], context: Context
) -> Translation:
    """`keywords` are the further ones of the runtime's constructor."""
    result = Translation(context)
    if options is not None:
        _attributes(result, options)
        calls = calls_to(options)
        for call in _unlogged(result, options) if calls is None else calls:
            _call(result, *call)
    _providers(result, providers)
    if disabled := keywords.get("disabled_optimizers"):
        by_entry = result.options.get("raw", {}).get(_DISABLED)
        _entry(result, _DISABLED, ";".join(filter(None, [by_entry, *sorted(disabled)])))
    if (read := keywords.get("read_config_from_model")) is not None:
        result.set("read_config_from_model", "read_model_config", int(read) == 1)
    return result


def run_attributes(options: Any) -> list[tuple[str, Any]]:
    """Those that are changed, and that hal has no run option for."""
    values = ((name, getattr(options, name)) for name in _RUN_ATTRIBUTES)
    return [(name, value) for name, value in values if value != _RUN_ATTRIBUTES[name]]


def run_entries(options: Any) -> tuple[tuple[str, str], ...] | None:
    """None if it has LoRA adapters."""
    if (calls := calls_to(options)) is not None:
        if calls and any(call.method != "add_run_config_entry" for call in calls):
            return None
        return tuple(call.arguments for call in calls) if calls else ()
    kind = registry.plugin(REFERENCE).backend.run_options
    return tuple(_probed(options.get_run_config_entry, map(kind.native_name, kind.model_fields)))


@functools.lru_cache(256)
def run_options(tag: str, entries: tuple[tuple[str, str], ...]) -> RunOptions | None:
    own = {REFERENCE: {"raw": dict(entries)}} if entries else {}
    return RunOptions(tag=tag or None, options=own) if tag or entries else None
