"""Which cores this process may use, how fast they are, and keeping threads on them."""

import contextlib
import enum
import functools
import math
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hal.errors import ContextError

CAN_BIND = sys.platform == "linux"
# Favoured cores of one design boost a few per cent higher than the rest: that is no new tier.
_SAME_TIER = 0.9


class BindMode(enum.IntEnum):
    """Which cores the compute threads are kept on."""

    NO_BIND = 0
    HIGHER_CPU = 1
    MID_CPU = 2

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return repr(str(self))


class ThreadOptions(Protocol):
    """These fields of a Context."""

    @property
    def threads(self) -> int | None: ...
    @property
    def bind_mode(self) -> BindMode: ...
    @property
    def cores(self) -> tuple[int, ...] | None: ...


@dataclass(frozen=True)
class Core:
    id: int
    speed: int
    siblings: str
    """The same for all the logical cores of one physical core."""


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]
    quota: float = math.inf
    """How many cores' worth of time the control group allows."""


@dataclass(frozen=True)
class CpuPlan:
    threads: int
    cores: tuple[int, ...] | None
    """The ids to keep the threads on, best first, or None to leave them free."""


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def allowed_cores() -> list[int]:
    """The cores that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _quota(root: Path) -> float:
    """The tightest CPU limit among this process's control groups and their parents."""
    limits = [math.inf]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_read(folder / name) for name in files).split()
            if len(numbers) == 2 and numbers[0].isdigit():
                limits.append(int(numbers[0]) / int(numbers[1]))
    return min(limits)


def read_topology(allowed: Sequence[int], root: Path = Path("/")) -> Topology:
    folders = [root / f"sys/devices/system/cpu/cpu{core}" for core in allowed]
    speeds = [0] * len(allowed)
    # Capacity reads the same on every core of some hybrid chips; frequency then tells them apart.
    for source in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        if len(set(speeds)) <= 1:
            speeds = [int(_read(folder / source) or 0) for folder in folders]
    cores = (
        Core(core, speed, _read(folder / "topology/thread_siblings_list") or str(core))
        for core, speed, folder in zip(allowed, speeds, folders, strict=True)
    )
    return Topology(tuple(cores), _quota(root))


def _topology_here() -> Topology:
    allowed = allowed_cores()
    if CAN_BIND:
        return read_topology(allowed)
    import psutil

    # Only the number of physical cores can be had, and with no binding only that matters.
    physical = psutil.cpu_count(logical=False) or len(allowed)
    return Topology(tuple(Core(core, 0, str(core % physical)) for core in allowed))


def _tiers(cores: Sequence[Core], mode: BindMode) -> list[list[Core]]:
    """Cores of about one speed, with the tier that this mode asks for first."""
    tiers: list[list[Core]] = []
    for core in sorted(cores, key=lambda core: -core.speed):
        if not tiers or core.speed < _SAME_TIER * tiers[-1][0].speed:
            tiers.append([])
        tiers[-1].append(core)
    if mode is BindMode.MID_CPU:
        tiers[:2] = reversed(tiers[:2])
    return [list(cores)] if mode is BindMode.NO_BIND else tiers


def _ranked(tiers: Sequence[Sequence[Core]]) -> list[int]:
    """SMT siblings come only after every physical core has a thread."""
    cores = [core for tier in tiers for core in tier]
    first = {core.siblings: core for core in reversed(cores)}
    return [core.id for core in sorted(cores, key=lambda core: first[core.siblings] is not core)]


def plan(context: ThreadOptions, topology: Topology | None = None) -> CpuPlan:
    """Resolve `threads`, `bind_mode` and `cores`, never leaving the inherited mask."""
    topology = topology or _topology_here()
    known = {core.id: core for core in topology.cores}
    if outside := [core for core in context.cores or () if core not in known]:
        raise ContextError(f"cores {outside} can't be used: this process may run on {list(known)}")
    tiers = _tiers([known[core] for core in context.cores or known], context.bind_mode)
    usable = len(tiers[0]) if context.cores else len({core.siblings for core in tiers[0]})
    # To the nearest whole core, and a half goes down: threads beyond the quota are throttled.
    threads = context.threads or max(1, math.ceil(min(usable, topology.quota) - 0.5))
    if context.bind_mode is BindMode.NO_BIND:
        return CpuPlan(threads, context.cores)
    return CpuPlan(threads, tuple(_ranked(tiers)[:threads]))


@contextlib.contextmanager
def confined(cores: Sequence[int] | None) -> Iterator[None]:
    """Keep this thread on `cores` for a while. Threads and processes that it starts stay there."""
    if sys.platform != "linux":
        yield
        return
    # Restored even with no cores given, because some runtimes pin the thread that calls them.
    before = os.sched_getaffinity(0)
    try:
        if cores:
            os.sched_setaffinity(0, cores)
        yield
    finally:
        os.sched_setaffinity(0, before)


@functools.cache
def features() -> frozenset[str]:
    """The architecture and its instruction-set extensions, as the kernel names them."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return frozenset([platform.machine(), *line.partition(":")[2].split()])
    return frozenset([platform.machine(), platform.processor()])


def int8_sums_saturate() -> bool:
    """Without VNNI, x86 adds each pair of uint8 x int8 products in 16 bits."""
    return features().isdisjoint({"avx512_vnni", "avx_vnni", "amx_int8", "aarch64", "arm64"})
