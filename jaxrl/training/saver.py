"""Writing checkpoints off the training thread."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor


class Saver:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="jaxrl-saver")
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()
        self._writes: deque[Future[None]] = deque()

    def submit(self, queue: Hashable, depth: int, write: Callable[[], None]) -> None:
        """Never waits. A slow disk skips all but the latest `depth` writes of each queue."""
        with self._lock:
            waiting = self._queues.setdefault(queue, deque(maxlen=depth))
            was_full = len(waiting) == depth
            waiting.append(write)
        if not was_full:
            self._writes.append(self._pool.submit(self._write_next, waiting))

    def check(self) -> None:
        """Raise the error of any write that has failed."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def close(self) -> None:
        self._pool.shutdown()
        self.check()

    def _write_next(self, waiting: deque[Callable[[], None]]) -> None:
        with self._lock:
            write = waiting.popleft()
        write()
