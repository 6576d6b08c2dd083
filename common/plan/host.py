"""What this process may use of its machine: the tightest limit among its cgroup and all that enclose it."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil


def memory_bytes(root: Path = Path("/")) -> int:
    """A limit, not what is free at the moment. `root` is where /proc and the cgroup mounts are found."""
    limits: list[int] = [psutil.virtual_memory().total]
    for folder in _cgroups(root, "memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def cpu_count(root: Path = Path("/")) -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups(root, "cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for numbers in (version_1, _numbers(folder / "cpu.max")):
            if len(numbers) == 2:
                limits.append(math.ceil(numbers[0] / numbers[1]))
    return min(limits)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which mean no limit."""
    return [int(word) for line in _lines(path) for word in line.split() if word.isdigit()]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its visible ancestors, in both versions."""
    paths = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, settings = filesystem.split()
        if kind not in paths or (kind == "cgroup" and controller not in settings.split(",")):
            continue
        # A container usually has only its own part of the tree mounted.
        subtree, mount_point = mount.split()[3:5]
        inside = paths[kind].relative_to(subtree) if paths[kind].is_relative_to(subtree) else PurePosixPath()
        for folder in (inside, *inside.parents):
            yield root / mount_point.lstrip("/") / folder
