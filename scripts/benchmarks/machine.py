"""The hardware and the versions behind a set of figures."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

_PACKAGES = ("jaxrl", "jax", "flax", "optax", "gymnax", "gymnasium")


def facts() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "processor": _processor(),
        "cores": cores,
        "memory_gib": psutil.virtual_memory().total / 2**30,
        "system": f"{platform.system()} {platform.machine()}",
        "load": psutil.getloadavg()[0],
        "commit": _commit(),
        "versions": {"Python": platform.python_version()}
        | {name: metadata.version(name) for name in _PACKAGES},
    }


def describe(facts: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return (
        f"{facts['processor']}, {facts['cores']} cores, {facts['memory_gib']:.0f} GiB, "
        f"{facts['system']}; load {facts['load']:.1f} at the start. {versions}; commit "
        f"{facts['commit']}. A cell is the median, with the lowest and the highest in brackets "
        "where there were several measurements. A ratio is taken within each repeat."
    )


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "Unknown processor"


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return "unknown"
