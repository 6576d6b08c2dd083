import os

import psutil
import pytest

from baton.common.plan import host

V1 = "36 27 0:32 {} /sys/fs/cgroup/{name} rw,relatime shared:4 - cgroup cgroup rw,{name}\n"
V2 = "42 36 0:38 / /sys/fs/cgroup rw,relatime - cgroup2 cgroup2 rw\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def make(groups, mounts, limits):
        files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return host.memory_bytes(tmp_path), host.cpu_count(tmp_path)

    return make


def test_without_limits_the_machine_and_the_affinity_count(machine):
    limits = {"a/memory.max": "max\n", "a/cpu.max": "max 100000\n", "b/memory.max": "4096\n"}
    assert machine("0::/a\n", V2, limits) == (psutil.virtual_memory().total, 16)


def test_the_tightest_enclosing_v2_limit_counts(machine):
    limits = {"a/memory.max": "5000", "a/b/memory.max": "9000", "a/cpu.max": "800 100", "a/b/c/cpu.max": "250 100"}
    assert machine("0::/a/b/c\n", V2, limits) == (5000, 3)


def test_nested_v1_limits_count(machine):
    limits = {
        "memory/memory.limit_in_bytes": "9223372036854771712",
        "memory/a/b/memory.limit_in_bytes": "7000",
        "cpu,cpuacct/x/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/x/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/x/y/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/x/y/cpu.cfs_period_us": "100000",
    }
    mounts = V1.format("/", name="memory") + V1.format("/", name="cpu,cpuacct")
    assert machine("4:memory:/a/b\n1:cpu,cpuacct:/x/y\n0::/\n", mounts, limits) == (7000, 1)


def test_a_container_sees_only_its_own_part_of_the_tree(machine):
    limits = {"memory/memory.limit_in_bytes": "8000", "memory/job/memory.limit_in_bytes": "6000"}
    assert machine("4:memory:/docker/id/job\n", V1.format("/docker/id", name="memory"), limits) == (6000, 16)
