"""Limits read from cgroup trees that are laid out as the kernel lays them out."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.support import resources
from jaxrl.telemetry.monitor import HostSampler
from tests.cgroups import GIB, confine

UNLIMITED = 2**63 - 4096  # How version 1 spells it.


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    memory = SimpleNamespace(total=512 * GIB, available=100 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)


@pytest.mark.parametrize(
    ("files", "free", "total"),
    [
        ({"job/step/memory.max": "max", "job/step/memory.current": GIB}, 100, 512),
        ({"memory.max": 8 * GIB, "memory.current": 3 * GIB}, 5, 8),
        (
            {"job/memory.max": "max", "job/memory.high": 4 * GIB, "job/memory.current": 5 * GIB},
            0,
            4,
        ),
        ({"job/memory.max": 400 * GIB, "job/memory.current": GIB}, 100, 400),  # Others hold it.
        (  # The job's other steps leave less than this step's own limit would.
            {"job/memory.max": 16 * GIB, "job/memory.current": 14 * GIB}
            | {"job/step/memory.max": 8 * GIB, "job/step/memory.current": GIB},
            2,
            16,
        ),
        (  # Of 7 GiB of files, one is shared memory, which cannot be dropped.
            {"job/memory.max": 8 * GIB, "job/memory.current": 8 * GIB}
            | {"job/memory.stat": f"file {7 * GIB}\nactive_file {GIB}\ninactive_file {5 * GIB}"},
            6,
            8,
        ),
        ({"other/memory.max": GIB, "other/memory.current": 0}, 100, 512),
    ],
)
def test_memory_under_version_2(tmp_path, monkeypatch, files, free, total):
    confine(tmp_path, monkeypatch, files)
    assert resources.host_memory() == (free * GIB, total * GIB)


@pytest.mark.parametrize(
    ("root", "files", "free", "total"),
    [
        ("/", {"memory.limit_in_bytes": UNLIMITED, "memory.usage_in_bytes": GIB}, 100, 512),
        (
            "/",
            {"job/memory.limit_in_bytes": 8 * GIB, "job/memory.usage_in_bytes": 7 * GIB}
            | {"job/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}"},
            3,
            8,
        ),
        # Docker mounts only the container's own level.
        ("/job/step", {"memory.limit_in_bytes": 4 * GIB, "memory.usage_in_bytes": GIB}, 3, 4),
        (
            "/job/step",
            {"memory.limit_in_bytes": UNLIMITED, "memory.usage_in_bytes": GIB}
            | {"memory.stat": f"hierarchical_memory_limit {2 * GIB}"},
            1,
            2,
        ),
    ],
)
def test_memory_under_version_1(tmp_path, monkeypatch, root, files, free, total):
    confine(tmp_path, monkeypatch, files, "memory", root)
    assert resources.host_memory() == (free * GIB, total * GIB)


@pytest.mark.parametrize(
    ("controllers", "files", "cores"),
    [
        ("", {"job/step/cpu.max": "max 100000"}, 48),
        ("", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "800000 100000"}, 3),
        ("", {"cpu.max": "10000 100000"}, 1),
        ("", {"cpu.max": "9600000 100000"}, 48),
        ("cpu,cpuacct", {"job/cpu.cfs_quota_us": -1, "job/cpu.cfs_period_us": 100_000}, 48),
        ("cpu,cpuacct", {"job/cpu.cfs_quota_us": 200_000, "job/cpu.cfs_period_us": 50_000}, 4),
    ],
)
def test_cores_follow_affinity_and_quotas(tmp_path, monkeypatch, controllers, files, cores):
    confine(tmp_path, monkeypatch, files, controllers)
    assert resources.usable_cores() == cores


def test_a_system_without_cgroups_has_the_whole_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    assert (resources.host_memory(), resources.usable_cores()) == ((100 * GIB, 512 * GIB), 48)


def test_the_monitor_and_the_workers_keep_to_the_limits(tmp_path, monkeypatch):
    files = {"memory.max": 8 * GIB, "memory.current": 3 * GIB, "cpu.max": "300000 100000"}
    confine(tmp_path, monkeypatch, files)
    readings = HostSampler().read()
    assert (readings["memory_used_gib"], readings["memory_total_gib"]) == (3, 8)
    env = make_env(EnvConfig(id="gymnasium:CartPole-v1"))
    env._step_seconds = 1.0
    assert env._best_workers(observers=64, ticks_at_once=1) == 3
    assert env._best_workers(observers=64, ticks_at_once=1, lanes=2) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_free_memory_is_what_ulimit_lets_a_process_allocate():
    script = """
import mmap, resource
from jaxrl.support.resources import free_host_bytes
resource.setrlimit(resource.RLIMIT_AS, (2**28, 2**28))
free = free_host_bytes()
mmap.mmap(-1, free - 2**22).close()
print("fits", flush=True)
mmap.mmap(-1, free + 2**22)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "fits\n" and "Cannot allocate memory" in done.stderr
