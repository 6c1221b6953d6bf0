"""Where compiled programs are kept between processes, and keeping that folder small."""

import os
import sys
from contextlib import suppress
from pathlib import Path

PROGRAMS, OF_JAX = "programs", "xla"
"""Our own cache, and the folder that the commands give to JAX's, for all else that compiles."""
_MOST_BYTES = 2**30


def cache_folder(name: str) -> Path | None:
    """None if it cannot be written to, as with no home or a read-only one."""
    try:
        folder = _user_cache() / "jaxrl" / name
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def is_our_choice(jaxs_folder: str | None) -> bool:
    """A user who gives JAX a folder wants programs kept there, and nowhere else."""
    return not jaxs_folder or Path(jaxs_folder) == cache_folder(OF_JAX)


def trim(*names: str) -> None:
    """Remove the entries that were used longest ago, until the rest are within the limit.

    JAX's own limit takes a lock for every read, and fails on entries that were made without it.
    """
    entries = []
    for folder in filter(None, map(cache_folder, names)):
        with suppress(OSError):  # Another process may be trimming it.
            for entry in os.scandir(folder):
                status = entry.stat(follow_symlinks=False)
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        if (kept := kept + size) > _MOST_BYTES:
            with suppress(OSError):
                Path(path).unlink()


def _user_cache() -> Path:
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen)
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return Path(os.environ.get("LOCALAPPDATA") or Path.home() / ".cache")
