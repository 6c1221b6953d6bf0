"""Looking after the commands' caches: JAX never replaces a damaged entry, and keeps every one."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.cli.process import use_compilation_cache
from jaxrl.drivers import trace_cache
from jaxrl.support.messages import warn

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")
_MOST_BYTES = 2**30


def use_self_mending_cache() -> None:
    """Call before importing JAX. Nothing is removed from a folder that the user chose."""
    if folder := use_compilation_cache():
        _mend_when_warned(folder)
        trace_cache.folder = folder.with_name("traces")


def trim() -> None:
    """Remove the entries that were used longest ago, until the rest are within the limit.

    JAX's own limit takes a lock for every read, and fails on entries that were made without it.
    """
    if trace_cache.folder is None:  # The user chose the folder.
        return
    entries = []
    for folder in (trace_cache.folder, trace_cache.folder.with_name("xla")):
        with suppress(OSError):  # It may not exist yet, or another command may be trimming it.
            for entry in os.scandir(folder):
                status = entry.stat(follow_symlinks=False)
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        if (kept := kept + size) > _MOST_BYTES:
            with suppress(OSError):
                Path(path).unlink()


def _mend_when_warned(folder: Path) -> None:
    """JAX warns before it compiles afresh, so the same command writes a sound entry."""
    show = warnings.showwarning
    mended: dict[str, object] = {}

    def hear(message: Warning | str, *where: Any, **more: Any) -> None:
        if not (match := _UNREADABLE.match(str(message))):
            show(message, *where, **more)
        elif mended.setdefault(match[1], match) is match:  # Once, though several threads compile.
            warn(f"The compilation cache in {folder} has a damaged entry. Compiling afresh.")
            # The warning names only the function, so all of its entries go.
            for entry in folder.glob(f"{match[1]}-*"):
                with suppress(OSError):
                    entry.unlink()

    warnings.showwarning = hear
