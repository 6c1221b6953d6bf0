"""Rows of metrics on their way to a logbook, whose values a device may still be computing."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.errors import InputError

Row = dict[str, Any]

_WAKE_SECONDS = 0.2
_MOST_ROWS = 10_000


def make_row(metrics: Mapping[str, Any], step: Any) -> Row:
    """Flatten and check metrics from their shapes alone, so that nothing waits for a device."""
    if not isinstance(metrics, Mapping):
        raise InputError(f"metrics must be a mapping of names to numbers, not {type(metrics)}.")
    row = _flatten(metrics)
    if reserved := row.keys() & {"step", "time"}:
        raise InputError(f"The name {min(reserved)!r} is taken by an axis. Rename that metric.")
    row = {key: _scalar(key, value) for key, value in {"step": step, **row}.items()}
    step = row["step"]
    is_whole = isinstance(step, int) or step.dtype.kind in "iu"
    if not is_whole and (isinstance(step, jax.Array) or not float(step).is_integer()):
        raise InputError("step must be an integer.")
    return row


def _flatten(metrics: Mapping[str, Any], prefix: str = "") -> Row:
    row: Row = {}
    for key, value in metrics.items():
        name = f"{prefix}{key}"
        row |= _flatten(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
    return row


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, int):
        return value
    array = value if isinstance(value, jax.Array) else np.array(value)
    if not any(jax.dtypes.issubdtype(array.dtype, k) for k in (np.floating, np.integer, np.bool_)):
        raise InputError(f"{name!r} must be a real number, not {value!r}.")
    if array.size != 1:
        raise InputError(
            f"{name!r} has shape {list(array.shape)}, but must be one number. Take its mean, or"
            " use log_histogram."
        )
    return array


class PendingRows:
    """A thread writes the rows once their values are ready. Its failure reaches the caller."""

    def __init__(self, write: Callable[[list[Row]], None]) -> None:
        self._write = write
        # Apart, because a row that awaits a running program must not hold up that program's own.
        self._on_device: deque[Row] = deque()
        self._on_host: deque[Row] = deque()
        self._writing = threading.Lock()
        self._stopping = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="jaxrl-logger", daemon=True)
        self._thread.start()

    def add(self, row: Row) -> None:
        if self._error is not None:
            raise self._error
        # A copy is asynchronous too, and outlives an original that is donated to the next call.
        row = {key: v.copy() if isinstance(v, jax.Array) else v for key, v in row.items()}
        if any(isinstance(value, jax.core.Tracer) for value in row.values()):
            raise InputError("log cannot take traced values. Inside jit or scan, use log_in_jit.")
        self._on_device.append(row)
        if len(self._on_device) > _MOST_ROWS:
            jax.block_until_ready(row)
            self._write_ready()

    def add_from_callback(self, row: Row) -> None:
        if self._error is None:
            self._on_host.append({key: np.array(value) for key, value in row.items()})

    def close(self, wait: bool) -> None:
        """Write what is ready, and with `wait` everything."""
        self._stopping.set()
        self._thread.join()
        try:
            if wait:
                jax.effects_barrier()
                jax.block_until_ready(list(self._on_device))
        finally:
            self._write_ready()
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        try:
            while not self._stopping.wait(_WAKE_SECONDS):
                self._write_ready()
        except Exception as error:
            self._error = error

    def _write_ready(self) -> None:
        with self._writing:
            rows = []
            try:
                for queue in (self._on_device, self._on_host):
                    for _ in range(len(queue)):
                        if not _is_ready(queue[0]):
                            break
                        rows.append({key: _number(v) for key, v in queue.popleft().items()})
            finally:  # A computation that failed does not take the rows before it along.
                if rows:
                    self._write(sorted(rows, key=lambda row: row["time"]))


def _is_ready(row: Row) -> bool:
    return all(value.is_ready() for value in row.values() if hasattr(value, "is_ready"))


def _number(value: Any) -> float:
    number = np.asarray(value).item()
    return int(number) if isinstance(number, bool) else number
