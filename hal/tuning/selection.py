"""Picking, at load, the stored entry that suits this model, machine and caller."""

import contextlib
from collections.abc import Callable, Sequence

from hal.config.backend import DEFAULT_BACKEND, default_backend
from hal.config.context import Context
from hal.config.report import Outcome, Status
from hal.errors import ContextError, Error, ModelError, UnsupportedError
from hal.model import Model
from hal.plugin.tuning import Recipe, Variant
from hal.session.input_ranges import InputRange, is_calibrated, representable_ranges
from hal.session.plan import Plan
from hal.storage.cache import Cache
from hal.tuning.embedding import checked_results, embedded_entries
from hal.tuning.entry import PRECISION, Hardware, Split, TunedEntry
from hal.tuning.target import Target, rank
from hal.tuning.tuned_file import read_derived, read_entries

NO_ENTRY = "no entry is for this model"


def _other_cpu(entry: TunedEntry) -> str:
    here, there = Hardware.here(entry.hardware.device), entry.hardware
    different = sorted(set(here.instructions) ^ set(there.instructions))
    return f"it was tuned on a CPU that differs in {', '.join(different)}" if different else ""


def _other_goal(entry: TunedEntry, context: Context) -> str:
    reason = f"it was tuned for {entry.goal}: set tuning_goal={entry.goal!r} to use it"
    return "" if entry.goal == context.tuning_goal else reason


def _other_precision(entry: TunedEntry, context: Context) -> str:
    for name, value in context.given().items():
        if name not in PRECISION[entry.hardware.device]:
            continue
        wants_fp32 = name == "fast_math" and not value
        if value != entry.context.get(name, False) or (wants_fp32 and entry.lowers_precision):
            return f"its precision conflicts with {name}={value}"
    return ""


def _other_lossy_option(entry: TunedEntry, context: Context) -> str:
    """A caller who switches one off gets verified results, and not the rest of a lossy entry."""
    given, target = context.options.get(entry.backend, {}), Target.of(entry.backend, context)
    for name in target.lossy_among({x: entry.options[x] for x in given if x in entry.options}):
        if given[name] != entry.options[name]:
            return f"its precision conflicts with {entry.backend}.{name}={given[name]}"
    return ""


def _other_split(entry: TunedEntry, context: Context) -> str:
    here, there = Split.of(context), entry.split
    if there.fallback not in (None, here.fallback):
        return f"it was tuned with fallback={there.fallback!r}"
    if there.forced != here.forced:
        return f"it was tuned with force_unsupported={there.forced or None}"
    return ""


def _other_device(entry: TunedEntry, context: Context) -> str:
    try:
        here, there = Target.of(entry.backend, context).kind, entry.hardware.device
    except Error as error:
        return f"it needs {entry.backend}: {error}"
    hint = f": set devices=[{there!r}] to use it" if "devices" not in context.given() else ""
    return "" if here == there else f"it was tuned for the {there}, not the {here}{hint}"


def _better_device(entry: TunedEntry, model: Model, context: Context) -> str:
    """An entry's backend may lack the device that the default backend would have run on."""
    has_choice = context.devices[1:] or DEFAULT_BACKEND in context.options
    if entry.backend == DEFAULT_BACKEND or model.format != "onnx" or not has_choice:
        return ""
    with contextlib.suppress(Error):
        default, there = Target.of(DEFAULT_BACKEND, context).kind, entry.hardware.device
        if rank(default, context) < rank(there, context):
            return f"it was tuned for the {there}, not the {default}"
    return ""


def _other_runtime(entry: TunedEntry, target: Target) -> str:
    if (here := target.hardware).identity != entry.hardware.identity:
        return f"it was tuned on another device ({entry.hardware}) than this one ({here})"
    if (version := target.runtime["version"]) != entry.runtime_version:
        return f"it is for {entry.backend} {entry.runtime_version}, and this is {version}"
    return ""


def _pick(
    entries: Sequence[TunedEntry],
    model: Model,
    backend: str | None,
    context: Context,
    lossy_ok: bool,
) -> TunedEntry | str:
    """The first that suits, by device and then by its number of cores, or why none does."""
    objections: list[Callable[[TunedEntry], str]] = [
        lambda e: "" if e.model == model.identity else NO_ENTRY,
        _other_cpu,
        lambda e: _other_goal(e, context),
        lambda e: "" if backend in (None, e.backend) else f"it chose {e.backend}, not {backend}",
        lambda e: _other_split(e, context),
        lambda e: _other_device(e, context),
        lambda e: "" if backend else _better_device(e, model, context),
        lambda e: _other_precision(e, context) or _other_lossy_option(e, context),
        lambda e: (
            "it lowers precision: set embedded_tuning='all' to accept that"
            if e.lowers_precision and not lossy_ok
            else ""
        ),
        lambda e: _other_runtime(e, Target.of(e.backend, context)),
    ]
    nearest = (-1, "it has no entries")
    cores = Hardware.here().cores
    for entry in sorted(
        entries, key=lambda e: (rank(e.hardware.device, context), abs(e.hardware.cores - cores))
    ):
        for passed, objection in enumerate(objections):
            if reason := objection(entry):
                nearest = max(nearest, (passed, reason))
                break
        else:
            return entry.on_cores(cores)
    return nearest[1]


def _check_offered(entry: TunedEntry, model: Model, target: Target) -> None:
    """An entry may hold only what its plugin offers: other options write files or lose accuracy."""
    side_format = entry.derived and entry.derived.side_format
    if not (entry.options or side_format):
        return
    try:
        offers = target.offers(model, "exhaustive", one_shape=True)
    except UnsupportedError:
        offers = ()
    offers = [offer for offer in offers if entry.lossy or not offer.lossy]
    if side_format and side_format not in (x.side_file for x in offers if isinstance(x, Recipe)):
        raise ContextError(f"{entry.backend} doesn't take {entry.derived} in such an entry")
    allowed = [item for x in offers if isinstance(x, Variant) for item in x.options.items()]
    if form := target.plugin.hook.hal_tuning_results_format():
        allowed += form.options.items()
    for name, value in entry.options.items():
        if (name, value) not in allowed or (not entry.lossy and target.lossy_among({name: value})):
            raise ContextError(f"tuning can't set {name!r:.80} to {value} in such an entry")


def _plan(entry: TunedEntry, model: Model, runs: Model, context: Context, source: str) -> Plan:
    _check_offered(entry, model, Target.of(entry.backend, context))
    ranges = {name: InputRange(*each) for name, each in entry.input_ranges.items()}
    has_floats = any(spec.dtype and spec.dtype.kind == "f" for spec in model.description.inputs)
    if (
        entry.derived
        and not runs.side_file
        and has_floats
        and not ranges
        and is_calibrated(runs.description)
    ):
        ranges = representable_ranges(runs)  # Format 1 stored none.
    plan = Plan.tuned(
        model,
        runs,
        entry.backend,
        context,
        fields=entry.context,
        options=entry.options,
        lossy=entry.lowers_precision,
        source=source,
    ).replace(input_ranges=ranges if entry.derived else {})
    return plan.with_tuning_results(checked_results(entry), source)


def _applied(entry: TunedEntry) -> tuple[bool, str]:
    there, here = entry.hardware.cores, Hardware.here().cores
    cores = f" on {there} cores ({here} usable here)" if there not in (0, here) else ""
    search = "" if entry.complete else " by an incomplete search"
    return (
        True,
        f"{entry.candidate}, {entry.speedup:.2f}x when tuned{cores}{search}; {entry.accuracy}",
    )


def _is_for_other_models(entries: Sequence[TunedEntry], model: Model) -> bool:
    """An application's file needn't cover each model, but one that changed is worth a warning."""
    names = {entry.model_name for entry in entries}
    return len({entry.model for entry in entries}) > 1 and stored_name(model) not in names - {""}


def stored_name(model: Model) -> str:
    return ascii(model.origin.name)[1:-1] if model.origin else ""


def existing_entry(
    model: Model, backend: str | None, context: Context
) -> tuple[TunedEntry, Model] | None:
    """What a load with the context's tuned file would apply, and the model that it runs."""
    assert context.tuned_file
    path = context.tuned_file
    found = _pick(read_entries(path, missing_ok=True), model, backend, context, lossy_ok=True)
    if isinstance(found, TunedEntry):
        with contextlib.suppress(ContextError):  # Tuning again is the cure for a damaged entry.
            runs = read_derived(path, found.derived, model, Cache(None)) if found.derived else model
            return found, _plan(found, model, runs, context, "tuned file").runs
    return None


def select(model: Model, backend: str | None, context: Context, cache: Cache) -> Plan:
    plan, said, outcomes = None, {}, {}
    if path := context.tuned_file:
        entries = read_entries(path, missing_ok=context.tuning_mode == "update")
        found = _pick(entries, model, backend, context, lossy_ok=True)
        said["tuned_file"] = (False, found) if isinstance(found, str) else _applied(found)
        updating = context.tuning_mode == "update"
        if found == NO_ENTRY and not updating and _is_for_other_models(entries, model):
            # What nobody chose gives no warning.
            outcomes["tuned_file"] = Outcome(None, Status.UNSUPPORTED, NO_ENTRY, "default")
        if isinstance(found, TunedEntry):
            runs = read_derived(path, found.derived, model, cache) if found.derived else model
            try:
                plan = _plan(found, model, runs, context, "tuned file")
            except ContextError as error:
                raise ContextError(f"{path} is damaged: {error}") from None
    if model.description.tuning is not None and context.embedded_tuning != "off":
        found = "the tuned file comes first"
        if plan is None:
            lossy_ok = context.embedded_tuning == "all"
            found = _pick(embedded_entries(model), model, backend, context, lossy_ok)
        said["embedded_tuning"] = (False, found) if isinstance(found, str) else _applied(found)
        if isinstance(found, TunedEntry):
            try:
                plan = _plan(found, model, model, context, "model")
            except ContextError as error:
                raise ModelError(f"the tuning in {model.name} is damaged: {error}") from None
    plan = plan or Plan.untuned(model, backend or default_backend(model.format), context)
    return plan.replace(tuning=said, outcomes=outcomes)
