"""Traced programs on disk. JAX's cache saves compiling, but only after it has traced them again.

An entry lists the file of every module that was loaded when it was traced, and is used only while
none of them has changed.
"""

import gzip
import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jaxrl.support.files import write_file

folder: Path | None = None
"""Only the commands set this, before JAX is imported."""

Stamps = dict[str, tuple[str, int, int]]
"""By module: its file, the file's size, and when it last changed, in nanoseconds."""


class TraceCache:
    def __init__(self, folder: Path, work: str, noted: set[Any]) -> None:
        """`work` must tell apart all the settings that are compiled. Tracing adds to `noted`."""
        self._noted = noted
        key = repr((work, sys.executable, sys.path[1:]))
        self._stem = folder / hashlib.sha256(key.encode()).hexdigest()[:32]

    def recall(self, name: str, function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
        """What `function` does to `arguments` of these shapes, traced only if it must be."""
        import jax

        file = self._stem.with_suffix(f".{name}")
        takes: Any = jax.tree.structure(arguments)
        try:
            program, (gives, noted) = _read(file)
            exported = jax.export.deserialize(program)
            self._noted |= noted
        except Exception:  # It is absent, stale or damaged.
            found = []

            def flat(*leaves: Any) -> list[Any]:
                results, structure = jax.tree.flatten(function(*takes.unflatten(leaves)))
                found.append(structure)
                return results

            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(arguments)]
            exported, gives = jax.export.export(jax.jit(flat), platforms=["cpu"])(*shapes), found[0]
            with suppress(OSError):
                _write(file, exported.serialize(), (gives, self._noted))

        def recalled(*values: Any) -> Any:
            return gives.unflatten(exported.call(*jax.tree.leaves(values)))

        recalled.__name__ = name
        return recalled


def _read(file: Path) -> tuple[Any, Any]:
    stamps, program, gives = pickle.loads(gzip.decompress(file.read_bytes()))
    loaded = _loaded()
    if any(_stamp(loaded.get(name, stamp[0])) != stamp for name, stamp in stamps.items()):
        raise LookupError("The code has changed.")
    return program, pickle.loads(gives)


def _write(file: Path, program: bytearray, gives: Any) -> None:
    import psutil

    _stamp.cache_clear()
    stamps: Stamps = {name: _stamp(path) for name, path in _loaded().items()}
    # A file that changed after this process began may not be the one that it imported. The
    # system knows when that was only to a second.
    if max(stamp[2] for stamp in stamps.values()) / 1e9 > psutil.Process().create_time() - 1:
        return
    entry = pickle.dumps((stamps, program, pickle.dumps(gives)))
    file.parent.mkdir(exist_ok=True)
    write_file(file, gzip.compress(entry, 1), durable=False)  # Compressed for its checksum.


def _loaded() -> dict[str, str]:
    files = {
        name: getattr(each, "__dict__", {}).get("__file__") for name, each in [*sys.modules.items()]
    }
    return {name: path for name, path in files.items() if path and name != "__main__"}


@cache
def _stamp(path: str) -> tuple[str, int, int]:
    try:
        status = Path(path).stat()
    except OSError:
        return path, 0, 0
    return path, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
