"""The one way in which jaxrl writes a file. It follows no link, and leaves no half of a file."""

import hashlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_DRAFTS = ".jaxrl-*.partial"


def write_file(path: Path, content: bytes, durable: bool = True) -> None:
    """A reader finds the old content or the new, after a kill and, if `durable`, a power cut."""
    publish(write_draft(path.parent, lambda file: file.write(content)), path, durable)


def write_draft(folder: Path, write: Callable[[BinaryIO], object]) -> Path:
    """Make a file under a new name that no reader looks for. `publish` finishes the job."""
    draft = folder / _DRAFTS.replace("*", os.urandom(8).hex())
    try:
        with draft.open("xb") as file:
            write(file)
    except BaseException:
        _discard(draft)
        raise
    return draft


def publish(draft: Path, path: Path, durable: bool = True) -> None:
    try:
        if durable:  # Or the new name could reach the disk before the content.
            sync_file(draft)
        draft.replace(path)
    except BaseException:
        _discard(draft)
        raise


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_ours(path: Path, digests: Collection[str]) -> bool:
    """Whether it is a plain file that is still as we wrote it."""
    return not path.is_symlink() and path.is_file() and digest(path.read_bytes()) in digests


def discard_drafts(folder: Path) -> None:
    """Remove what a killed process left. Only the holder of the folder's lock may call this."""
    for draft in folder.glob(_DRAFTS):
        _discard(draft)


def open_to_append(path: Path, buffering: int = -1) -> BinaryIO:
    def without_following(name: str, flags: int) -> int:
        return os.open(name, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)

    return open(path, "ab", buffering, opener=without_following)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _discard(draft: Path) -> None:
    with suppress(OSError):
        draft.unlink()


class Location(os.PathLike[str]):
    """A folder's path, kept right until `close` if it is moved or the working folder changes."""

    def __init__(self, path: Path) -> None:
        self._descriptor: int | None = None
        self.move_to(path)

    def move_to(self, path: Path) -> None:
        """Stand for another folder from now on."""
        self.close()
        self._path, self.origin, self._identity = path, path.absolute(), path.stat()
        with suppress(OSError):  # Windows can neither open a folder nor move one that is in use.
            self._descriptor = os.open(path, os.O_RDONLY)

    @property
    def path(self) -> Path:
        """Once the folder is lost, a path that leads nowhere, and so to no other run."""
        if (descriptor := self._descriptor) is not None and not self._is_at(self._path):
            try:
                self._path = Path(f"/proc/self/fd/{descriptor}").readlink()
            except OSError:  # Only Linux says where it has gone.
                is_there = self._is_at(self.origin)
                self._path = self.origin if is_there else Path(f"{self.origin} (deleted)")
        return self._path

    @property
    def is_lost(self) -> bool:
        return not self._is_at(self.path)

    def close(self) -> None:
        if (descriptor := self._descriptor) is not None:
            self._path, self._descriptor = self.path, None
            os.close(descriptor)

    def __fspath__(self) -> str:
        return str(self.path)

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self._identity)
        except OSError:
            return False
