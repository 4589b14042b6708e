"""Further networks that share a session's threads, for `streams` and `parallel_groups`."""

from hal.plugin.request import Request
from hal.session.plan import Plan


def stream_plans(plan: Plan, request: Request) -> list[Plan]:
    """Empty for just one stream."""
    if plan.context.streams == 1:
        return []
    if plan.model.description.stateful:
        request.unsupported("streams", "each would have its own state, and see only some requests")
        return []
    return _shares("streams", plan.context.streams, plan, request)


def group_plans(plan: Plan, request: Request, trims: bool) -> list[Plan]:
    """Empty if the groups run in turn."""
    context, name = plan.context, "parallel_groups"
    if context.parallel_groups == 1:
        return []
    count = min(context.parallel_groups, request.threads) if request.device == "cpu" else 0
    if "trim_padding" in plan.sources and not context.trim_padding:
        request.emulated(name, "there are no groups, as trim_padding is off", 1)
    elif not trims:
        request.unsupported(name, "it needs trim_padding, and a model that this applies to")
    elif not count:
        request.unsupported(name, f"this session runs on the {request.device}")
    elif count == 1:
        request.emulated(name, "there is only one thread to share", 1)
    else:
        return _shares(name, count, plan, request)
    return []


def _shares(option: str, count: int, plan: Plan, request: Request) -> list[Plan]:
    plans = []
    for index in range(count):
        threads = len(range(index, request.threads, count)) or 1
        cores = request.cores and request.cores[index % len(request.cores) :: count]
        plans.append(plan.for_copy(threads=threads, cores=cores))
    shares = " + ".join(str(share.context.threads) for share in plans)
    request.emulated(option, f"{count} copies of the network have {shares} threads", count)
    return plans
