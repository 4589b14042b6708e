"""What a plugin can contribute. Each hook may take any subset of its arguments.

Only `hal_describe` and `hal_open` are required. No hook is called during `Session.run`, except to
prepare a network for new shapes, to reopen one, or to translate run options that are new.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import onnx_ir as ir

    from hal.config.backend import Backend
    from hal.config.context import Context
    from hal.graph import Rewrite
    from hal.model import Model
    from hal.plugin.preparation import Preparation
    from hal.plugin.request import Request, RunRequest, Settings
    from hal.plugin.tuning import Derivation, ModelConfig, Recipe, ResultsFormat, Variant
    from hal.progress import Progress
    from hal.system.interpreter import Interpreter

hookimpl = pluggy.HookimplMarker("hal")
"""The decorator that marks a function as a hook."""
_hookspec = pluggy.HookspecMarker("hal")(firstresult=True)


@_hookspec
def hal_describe() -> Backend:
    """Describe the backend, without importing its runtime."""


@_hookspec
def hal_install(folder: Path, progress: Progress) -> None:
    """Put a private copy of the runtime in this empty folder, where it will stay.

    Raise BackendUnavailableError if this machine can't have one.
    """


@_hookspec
def hal_interpreter(folder: Path) -> Interpreter:
    """Say how to start the Python that `hal_install` put in this folder."""


@_hookspec
def hal_model_config(model: Model, options: Any) -> ModelConfig | None:
    """What the model's metadata asks of this backend. The caller's and tuned settings win."""


@_hookspec
def hal_tuning_results_format() -> ResultsFormat | None:
    """Where in a model, and in what form, the runtime keeps its own tuning results."""


@_hookspec
def hal_choose_device(context: Context, options: Any, runtime: Mapping[str, Any]) -> str | None:
    """The device to run on, where `vendor` or the backend's own `options` affect the choice.

    None stands for the first of the context's devices that `runtime["devices"]` has. With
    `runtime["device_names"]`, an accelerator counts only if `vendor` is in its name.
    """


@_hookspec
def hal_identify_device(
    context: Context, options: Any, runtime: Mapping[str, Any], device: str
) -> str | None:
    """Name the accelerator that `device` stands for, alike on machines that can share tuning.

    None stands for its entry in `runtime["device_names"]`.
    """


@_hookspec
def hal_configure(request: Request) -> Settings | None:
    """Translate the Context, and tell the request what became of each option.

    An option that was set and that the plugin doesn't mention is reported as unsupported.
    """


@_hookspec
def hal_configure_run(request: RunRequest) -> dict[str, Any] | None:
    """Translate one set of run options, and tell the request what became of each.

    The JSON returned, unless it is empty, is the second argument of the network's `run`.
    """


@_hookspec
def hal_check_node(node: ir.Node) -> str | None:
    """Say why the runtime can't be trusted with this node, or return None if it can.

    hal then tries to compute the node through others. Raise UnsupportedError with the reason to
    refuse it outright, so that it isn't rewritten.
    """


@_hookspec
def hal_rewrites() -> Mapping[str, Rewrite] | None:
    """The plugin's own rewrites by operator, tried on refused nodes before the shared ones."""


@_hookspec
def hal_prepare(job: Preparation) -> dict[str, Any] | None:
    """Convert the model into files in `job.folder`. They are cached, with the JSON returned."""


@_hookspec
def hal_open(
    model: Model,
    folder: Path | None,
    prepared: dict[str, Any],
    settings: dict[str, Any],
    runtime_cache: Path | None,
) -> dict[str, Any]:
    """Give the keyword arguments of the driver's `open_network`.

    `folder` and `prepared` come from `hal_prepare`, and are None and empty without it. `settings`
    is the dict `Settings.open`, not the `Settings`.

    `runtime_cache` is a folder, which may not exist yet, for what the runtime itself caches while
    it opens this network. hal keeps checksums of its files and deletes those that change. It is
    None if `folder` isn't cached.
    """


@_hookspec
def hal_opened(request: Request, prepared: dict[str, Any], info: Mapping[str, Any]) -> None:
    """Tell the request what only the open network knows, from its `info`: where nodes run, say.

    It is called for each network, of which there may be one for each shape and each piece.
    """


@_hookspec
def hal_tuning_candidates(
    model: Model,
    runtime: Mapping[str, Any],
    level: str,
    one_shape: bool,
    context: Context,
    options: Any,
    device: str,
) -> Sequence[Variant | Recipe] | None:
    """What the tuner should try on this backend, most promising first.

    It tries the defaults, threads, binding, precision, streams and batches without being told.
    `runtime` is what the driver's `probe` returned, and `one_shape` says that all the samples have
    the same shapes. Raise UnsupportedError if the backend isn't worth trying unless it is named.
    On an accelerator, only variants are tried.
    """


@_hookspec
def hal_derive(job: Derivation) -> None:
    """Carry out a recipe: write its side file, or a model with the same inputs and outputs."""


@_hookspec
def hal_rank_layers(job: Derivation) -> Sequence[tuple[str, float]] | None:
    """The layers that a recipe makes lossy, each with its sensitivity to quantisation.

    Those that are best left in float, for their sensitivity against their cost, come first.
    """
