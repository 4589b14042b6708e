"""Requests that override an input's default, or that contradict the model's declared shapes.

Optimisers, batching and shape analysis all believe what a model declares. So each kind of such
request runs on a copy of the model whose declarations are true of it, which is opened, cached and
verified like any other model. Ordinary requests keep a network with the defaults folded in.
"""

import contextlib
from collections.abc import Callable

from hal.errors import BackendUnavailableError, RunError
from hal.session.copies import Copies, Copy
from hal.session.plan import Plan
from hal.tensors import TensorSpec


def relaxed_copy(
    copies: Copies[Copy], specs: tuple[TensorSpec, ...], warn: Callable[[str], None]
) -> Copy:
    def make_plan(plan: Plan, resources: contextlib.ExitStack) -> Plan:
        from hal.model.editing import as_model, with_inputs

        if plan.runs is not plan.model and not copies.recent:
            warn(
                "requests that override a default or contradict a declared shape run on "
                f"{plan.model.name} as it is written, and not on its tuned copy"
            )
        # Not the model that tuning derived, which may rest on the old declarations.
        proto, cache = with_inputs(plan.model, specs), plan.cache()
        model = resources.enter_context(as_model(proto, plan.model, cache))
        copy = plan.for_copy(cache_dir=cache.folder)
        return copy.replace(model=model, runs=model, lossy=False, tuning={}, quiet=False)

    try:
        return copies.get_recent(specs, make_plan)
    except BackendUnavailableError as error:  # In a run, the machine's fault has another class.
        raise RunError(str(error)) from error
