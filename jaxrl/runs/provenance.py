"""What a run records about the program that made it. A study looks each fact up only once."""

import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jaxrl import __version__
from jaxrl.telemetry.redaction import redact_command

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "gymnax", "numpy")


def provenance() -> dict[str, Any]:
    return {
        "versions": dict(_versions()),
        "command": redact_command(sys.orig_argv),
        "git_commit": _git_commit(Path.cwd()),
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


@cache
def _git_commit(folder: Path) -> str | None:
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return None
    try:
        command = ["git", "rev-parse", "--verify", "HEAD"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() if result.returncode == 0 else None
