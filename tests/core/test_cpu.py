import pytest

import hal
from hal.system import cpu


def machine(root, capacity=(), frequency=(), siblings=(), files=None):
    """A kernel's view of a machine, written under `root`."""
    columns = {
        "cpu_capacity": capacity,
        "cpufreq/cpuinfo_max_freq": frequency,
        "topology/thread_siblings_list": siblings,
    }
    written = dict(files or {})
    for name, values in columns.items():
        written |= {f"sys/devices/system/cpu/cpu{i}/{name}": v for i, v in enumerate(values)}
    for name, value in written.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    return root


ARM = {"capacity": [325] * 4 + [820] * 3 + [1024]}
BIG_LITTLE = {"capacity": [446] * 4 + [1024] * 4}
HYBRID = {
    "capacity": [1024] * 8,
    "frequency": [4900000] * 2 + [5000000] * 2 + [3800000] * 4,
    "siblings": ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"],
}
SMT = {"siblings": ["0,4", "1,5", "2,6", "3,7"] * 2}
QUOTA_V2 = {
    "files": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    }
}
NEARLY_TWO = {"files": {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "190000 100000"}}
QUOTA_V1 = {
    "files": {
        "proc/self/cgroup": "5:memory:/docker/x\n4:cpu,cpuacct:/docker/x",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
}


@pytest.mark.parametrize(
    ("layout", "fields", "threads", "cores"),
    [
        (ARM, {}, 8, None),
        (ARM, {"bind_mode": "higher_cpu", "threads": 2}, 2, (7, 4)),
        (ARM, {"bind_mode": "mid_cpu", "threads": 2}, 2, (4, 5)),
        (ARM, {"bind_mode": "mid_cpu", "threads": 5}, 5, (4, 5, 6, 7, 0)),
        (ARM, {"bind_mode": "higher_cpu", "threads": 1, "cores": [0, 5]}, 1, (5,)),
        (ARM, {"bind_mode": "mid_cpu"}, 3, (4, 5, 6)),
        (BIG_LITTLE, {"bind_mode": "higher_cpu"}, 4, (4, 5, 6, 7)),
        (BIG_LITTLE, {"bind_mode": "mid_cpu"}, 4, (0, 1, 2, 3)),
        (BIG_LITTLE, {"bind_mode": "higher_cpu", "cores": [2, 3, 4, 5]}, 2, (4, 5)),
        (BIG_LITTLE | NEARLY_TWO, {"bind_mode": "higher_cpu"}, 2, (4, 5)),
        (NEARLY_TWO, {}, 2, None),
        (HYBRID, {}, 6, None),
        (HYBRID, {"bind_mode": "higher_cpu"}, 2, (2, 0)),
        (HYBRID, {"bind_mode": "higher_cpu", "threads": 3}, 3, (2, 0, 4)),
        (HYBRID, {"bind_mode": "mid_cpu", "threads": 2}, 2, (4, 5)),
        (SMT, {"bind_mode": "higher_cpu"}, 4, (0, 1, 2, 3)),
        (SMT, {"bind_mode": "higher_cpu", "threads": 5}, 5, (0, 1, 2, 3, 4)),
        (SMT, {"cores": [1, 5]}, 2, (1, 5)),
        ({}, {"bind_mode": "mid_cpu", "threads": 2}, 2, (0, 1)),
        (QUOTA_V2, {}, 2, None),
        (QUOTA_V1, {}, 1, None),
        (QUOTA_V1, {"threads": 4}, 4, None),
    ],
)
def test_threads_and_cores_follow_the_topology(tmp_path, layout, fields, threads, cores):
    topology = cpu.read_topology(range(8), machine(tmp_path, **layout))
    assert cpu.plan(hal.Context(**fields), topology) == cpu.CpuPlan(threads, cores)


def test_binding_stays_inside_the_inherited_mask(tmp_path):
    topology = cpu.read_topology([1, 5], machine(tmp_path, **ARM))
    assert cpu.plan(hal.Context(bind_mode="higher_cpu", threads=4), topology).cores == (5, 1)
    with pytest.raises(hal.ContextError, match=r"cores \[7\] .* may run on \[1, 5\]"):
        cpu.plan(hal.Context(cores=[5, 7]), topology)
