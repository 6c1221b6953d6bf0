"""What a run records about the program that made it. A study looks each fact up only once."""

import platform
import re
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from jaxrl import __version__
from jaxrl.telemetry.redaction import redact_command

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "gymnax", "numpy")


def provenance() -> dict[str, Any]:
    return {
        "versions": dict(_versions()),
        "command": redact_command(sys.orig_argv),
        # Asked again every few seconds, since a notebook's files change between its runs.
        **_git_state(Path.cwd(), time.monotonic() // 5),
    }


@cache
def _versions() -> dict[str, str]:
    from importlib.metadata import PackageNotFoundError, version

    versions = {"jaxrl": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            loaded = getattr(sys.modules.get(package), "__version__", None)
            versions[package] = loaded or version(package)
    return versions


@lru_cache(maxsize=1)
def _git_state(folder: Path, _moment: float) -> dict[str, Any]:
    """The commit, and whether any tracked file differs from it."""
    found = {"git_commit": None, "git_dirty": None}
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return found
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(command, cwd=folder, capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return found
    if not (commit := re.match(rb"# branch.oid ([0-9a-f]+)", status)):
        return found
    return {"git_commit": commit[1].decode(), "git_dirty": bool(re.search(rb"(?m)^[^#]", status))}
