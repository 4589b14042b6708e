"""`hal.load`: read the model, let tuning amend the Context into a plan, and open a session."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

from hal.config import registry
from hal.config.backend import default_backend
from hal.config.context import Context, checked_context
from hal.model import Model, ModelSource
from hal.session.model_config import with_model_config
from hal.session.plan import Plan, cache_for, read_for
from hal.session.session import Session
from hal.storage import files
from hal.system import forking

Planner = Callable[[Model, str | None, Context], Plan]


def load(model: ModelSource, backend: str | None = None, context: Context | None = None) -> Session:
    """Open a model, given as a path, bytes or an `onnx.ModelProto`, on the backend named.

    With no backend named, it is the one that tuning chose, or else ONNX Runtime, and LiteRT
    for a .tflite model.
    """
    return load_planned(model, backend, checked_context(context), plan_for)


def load_planned(
    model: ModelSource, backend: str | None, context: Context, planner: Planner
) -> Session:
    """Like `load`, with another function in the place of `plan_for`."""
    with _loading():
        backend = None if backend is None else registry.plugin(backend).name
        return _load(read_for(model, context, backend), backend, context, planner)


def reload(model: Model, backend: str | None, context: Context) -> Session:
    """Open a model that was read before, perhaps by another process on another machine."""
    with _loading():
        model.check_unchanged()
        return _load(model, backend, context, plan_for)


def _loading() -> AbstractContextManager[None]:
    files.reserve_standard_descriptors()
    forking.register_hooks()
    return forking.postponed()


def plan_for(model: Model, backend: str | None, context: Context) -> Plan:
    """What a session would run, with tuning and the model's own configuration applied."""
    if not _may_be_tuned(model, context):
        plan = Plan.untuned(model, backend or default_backend(model.format), context)
    else:
        from hal.tuning.selection import select

        plan = select(model, backend, context, cache_for(context, model))
    return with_model_config(plan).replace(asked_backend=backend, asked_context=context)


def _may_be_tuned(model: Model, context: Context) -> bool:
    return context.tuned_file is not None or model.description.tuning is not None


def _load(model: Model, backend: str | None, context: Context, planner: Planner) -> Session:
    again = functools.partial(reload, model, backend, context)
    if not _may_be_tuned(model, context):
        return Session(planner(model, backend, context), again)
    from hal.runtime.remote import reuse_workers

    with reuse_workers():  # The worker that is asked for its version goes on to run the model.
        plan = planner(model, backend, context)
        missing = context.tuned_file and not plan.tuning["tuned_file"][0]
        if missing and context.tuning_mode == "update":
            from hal.tuning.updating import UpdatingSession

            return UpdatingSession(plan, again, planner)
        return Session(plan, again)
