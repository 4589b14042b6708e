"""Configuration that a model carries in its runtime's own format."""

import dataclasses
import json
from typing import Any

from hal.config import registry
from hal.config.context import Context
from hal.config.options import BackendOptions
from hal.config.report import Outcome, Status
from hal.errors import ContextError, ModelError
from hal.model import Model
from hal.plugin.tuning import ModelConfig, ResultsFormat
from hal.session.plan import Plan


def _malformed(model: Model, key: str, cause: object) -> ModelError:
    return ModelError(f"the metadata key {key!r} of {model.name} is malformed: {cause}")


def embedded_results(model: Model, form: ResultsFormat) -> list[dict[str, Any]]:
    text = model.description.metadata.get(form.key, "[]")
    try:
        if text is None:
            raise ValueError("its value is over 4 MiB")
        return form.check(json.loads(text))
    except (ValueError, RecursionError) as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise _malformed(model, form.key, f"{cause}; `hal embed --remove` takes it out") from None


def _outcomes(config: ModelConfig, backend: str) -> dict[str, Outcome]:
    name = f"{backend}.{config.key}"
    if config.unread:  # Nobody asked for it, so it is no cause for a warning.
        return {name: Outcome(False, Status.UNSUPPORTED, config.unread, "default")}
    how = "its settings apply where neither the caller nor tuning chose"
    return {name: Outcome(True, Status.EMULATED, how, "model")} | {
        f"{name}.{key}": Outcome(None, Status.UNSUPPORTED, reason, "model")
        for key, reason in config.ignored.items()
    }


def _lossless(config: ModelConfig, kind: type[BackendOptions]) -> ModelConfig:
    lossy = kind.lossy_among(config.options)
    reason = "it lowers precision: set embedded_tuning='all' to accept that"
    return dataclasses.replace(
        config,
        options={name: value for name, value in config.options.items() if name not in lossy},
        ignored={**config.ignored, **dict.fromkeys(lossy, reason)},
    )


def _over(plan: Plan, config: ModelConfig) -> Plan:
    try:
        if plan.context.embedded_tuning != "all":
            config = _lossless(config, registry.plugin(plan.backend).backend.options)
        tables = {"options": config.options, "run_options": config.run_options}
        own: dict[str, Any] = {name: {plan.backend: x} for name, x in tables.items() if x}
        below = Context(**config.fields, **own)
    except ContextError as error:
        raise _malformed(plan.model, config.key, error) from None
    outcomes = {**plan.outcomes, **_outcomes(config, plan.backend)}
    return plan.over(below, "model").replace(outcomes=outcomes)


def with_model_config(plan: Plan) -> Plan:
    """With the model's settings under all others, and the runtime's tuning results."""
    if not plan.model.description.metadata:
        return plan
    plugin = registry.plugin(plan.backend)
    options = plugin.backend.options_in(plan.context)
    if config := plugin.hook.hal_model_config(model=plan.model, options=options):
        plan = _over(plan, config)
    form = plugin.hook.hal_tuning_results_format()
    # An entry's own are for this very device, while the model's may be for a whole fleet.
    if form and plan.context.embedded_tuning != "off" and not plan.tuning_results:
        plan = plan.with_tuning_results(embedded_results(plan.model, form))
    return plan
