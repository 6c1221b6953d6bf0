"""The memory and the cores that this process may use.

psutil reports the whole machine's, but Docker, Kubernetes and SLURM set limits through cgroups.
Cgroups nest, and each level's limit holds for everything beneath it.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROC = Path("/proc/self")


class Memory(NamedTuple):
    """In bytes. Page cache counts as free, as the kernel gives it up before it kills anything."""

    free: int
    total: int


def host_memory() -> Memory:
    """Of the machine, or of the cgroup with a lower limit that has the least free."""
    machine = psutil.virtual_memory()
    limited = [each for each in _cgroup_memories() if each.total < machine.total]
    free, total = min(limited, default=(machine.available, machine.total))
    return Memory(min(free, machine.available), total)


def free_host_bytes() -> int:
    """What this process can still allocate, under `ulimit -v` too."""
    free = host_memory().free
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            return min(free, max(limit - process.memory_info().vms, 0))
    return free


def free_file_descriptors() -> float:
    """How many more files this process may open."""
    with suppress(ImportError):  # Windows has no such limit.
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
            return limit - psutil.Process().num_fds()
    return math.inf


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a quota rations their time."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    cores = len(allowed) or os.cpu_count() or 1
    for folder in _cgroups(_PROC, "cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # No quota is "max" in version 2, and -1 in 1.
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def _cgroup_memories() -> Iterator[Memory]:
    for folder in _cgroups(_PROC, "memory"):
        words = _words(folder, "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        limits = _words(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        limits.append(stat.get("hierarchical_memory_limit", ""))  # Of levels that are hidden, too.
        limit = min((int(word) for word in limits if word.isdigit()), default=None)
        if limit is not None:
            used = sum(map(int, _words(folder, "memory.current", "memory.usage_in_bytes")))
            for name in ("active_file", "inactive_file", "slab_reclaimable"):
                # In version 1, only the totals include the levels beneath.
                used -= int(stat.get(f"total_{name}", stat.get(name, 0)))
            yield Memory(min(max(limit - used, 0), limit), limit)


@cache
def _cgroups(proc: Path, controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it, in either version."""
    own = {}
    for line in _text(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    folders = []
    mounts = r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, mount, kind, options in re.findall(mounts, _text(proc / "mountinfo")):
        # A container's mount may show only its own part of the tree.
        root = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), root)
        controls = kind == "cgroup2" or controller in options.split(",")
        if controls and kind in own and own[kind].is_relative_to(root):
            inner = own[kind].relative_to(root)
            folders += [Path(mount, level) for level in (inner, *inner.parents)]
    return folders


def _words(folder: Path, *names: str) -> list[str]:
    """The words of whichever of these files exist."""
    return [word for name in names for word in _text(folder / name).split()]


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
