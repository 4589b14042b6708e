"""`hal.load`: from a model and a Context to a Session."""

import functools
import os

from hal.config import registry
from hal.config.backend import REFERENCE
from hal.config.context import Context
from hal.errors import ContextError
from hal.model import Model, ModelSource, read_model
from hal.session.model_config import with_model_config
from hal.session.opening import cache_for, open_plan
from hal.session.plan import Plan
from hal.session.session import Session


def load(model: ModelSource, backend: str | None = None, context: Context | None = None) -> Session:
    """Open a model, given as a path, bytes or an `onnx.ModelProto`, on the backend named.

    With no backend named, it is the one that tuning chose, or else ONNX Runtime.
    """
    context = checked_context(context)
    plugin = registry.plugin(REFERENCE if backend is None else backend)
    cache = cache_for(context, in_memory=not isinstance(model, str | os.PathLike))
    return _load(read_model(model, cache, plugin.backend.formats), backend and plugin.name, context)


def reload(model: Model, backend: str | None, context: Context) -> Session:
    """Open a model that was read before, perhaps by another process on another machine."""
    model.check_unchanged()
    return _load(model, backend, context)


def checked_context(context: object) -> Context:
    if context is None:
        return Context()
    if not isinstance(context, Context):
        raise ContextError(f"context must be a hal.Context, not {type(context).__name__}")
    return context


def plan_for(model: Model, backend: str | None, context: Context) -> Plan:
    """What a session would run, once tuning and the model's own configuration have had a say."""
    if context.tuned_file is None and model.description.tuning is None:
        return with_model_config(Plan.untuned(model, backend or REFERENCE, context))
    from hal.tuning.selection import select

    return with_model_config(select(model, backend, context, cache_for(context, not model.path)))


def _load(model: Model, backend: str | None, context: Context) -> Session:
    recipe = functools.partial(reload, model, backend, context)
    if context.tuned_file is None and model.description.tuning is None:
        return Session(open_plan(plan_for(model, backend, context)), recipe)
    from hal.runtime.remote import reuse_workers

    with reuse_workers():  # The worker that is asked for its version goes on to run the model.
        plan = plan_for(model, backend, context)
        parts = open_plan(plan)
    if context.tuned_file and context.tuning_mode == "update" and not plan.tuning["tuned_file"][0]:
        from hal.tuning.updating import UpdatingSession

        return UpdatingSession(parts, recipe, model, backend, context)
    return Session(parts, recipe)
