"""The names of a run folder's logs, and bounded reads of their lines."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

EPISODES = "episodes.csv"
METRICS = "metrics.jsonl"
SYSTEM = "system.jsonl"
MEDIA = "media/index.jsonl"
# Metrics come before episodes, so that measuring a live folder in this order never finds a
# window without its episodes.
LOGS = (METRICS, EPISODES, SYSTEM, MEDIA)

EPISODE_COLUMNS: dict[str, type] = {
    "step": np.int64,
    "update": np.int64,
    "observer": np.int64,
    "episode": np.int64,
    "return": np.float32,
    "length": np.int64,
    "terminated": np.bool_,
    "truncated": np.bool_,
}

BLOCK_BYTES = 1 << 18


class Log:
    """Reads an append-only file of lines by byte offset, and keeps it open only while reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._block = b""
        self._block_start = 0

    def whole_length(self) -> int:
        """The length without a last line that was cut short."""
        end = self.path.stat().st_size if self.path.exists() else 0
        while end > 0:
            start = max(0, end - BLOCK_BYTES)
            if whole := self._read(start, end).rfind(b"\n") + 1:
                return start + whole
            end = start
        return 0

    def block(self, start: int, end: int) -> bytes:
        """The first whole lines of `start:end`: about a block of them, and at least one."""
        size = BLOCK_BYTES
        while True:
            data = self._read(start, min(end, start + size))
            if whole := data.rfind(b"\n") + 1:
                return data[:whole]
            if start + size >= end:
                raise self._changed()
            size *= 2

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            block = self.block(start, end)
            start += len(block)
            yield block

    def line_after(self, offset: int, end: int) -> tuple[int, bytes]:
        """The first line that starts past `offset`, and where; `(end, b"")` if there is none."""
        size = BLOCK_BYTES // 4
        while True:
            if offset >= self._block_start:
                start = self._block.find(b"\n", offset - self._block_start) + 1
                if start and self._block_start + start >= end:
                    return end, b""
                if start and (stop := self._block.find(b"\n", start) + 1):
                    return self._block_start + start, self._block[start:stop]
            if size > 64 * BLOCK_BYTES:
                raise self._changed()
            self._block, self._block_start = self._read(offset, min(end, offset + size)), offset
            size *= 2

    def _read(self, start: int, end: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(end - start)

    def _changed(self) -> OSError:
        return OSError(f"{self.path} was changed by another program")


def measure_logs(path: Path) -> dict[str, int]:
    """What `Logbook.lengths` would say of a run folder that no logbook has open."""
    return {log: Log(path / log).whole_length() for log in LOGS}
