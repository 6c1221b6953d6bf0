"""Samples the GPUs and the host on a thread and a clock of its own."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxrl.config.telemetry import MonitorConfig
from jaxrl.messages import warn
from jaxrl.telemetry.summary import DeviceSummary, Tally

if TYPE_CHECKING:
    import jax

    from jaxrl.telemetry.sampler import Sampler

Row = dict[str, Any]

_PATIENCE = 2.0  # Seconds. A call into the driver can hang for good once a GPU has failed.


class Monitor:
    """Hands `write` batches of rows: what `stamp` returns, then the readings under `prefix`.

    `devices` are this process's devices that train. Both functions are called from the monitor's
    thread. If one raises there, sampling ends and the next `check`, `flush` or `stop` raises that
    exception, once. A monitor that its config disables accepts every call and writes nothing.
    """

    def __init__(
        self,
        config: MonitorConfig,
        devices: "Sequence[jax.Device]",
        stamp: Callable[[], Row],
        write: Callable[[list[Row]], None],
        prefix: str = "",
    ) -> None:
        self._config, self._stamp, self._write, self._prefix = config, stamp, write, prefix
        # A device's id counts across processes; local_hardware_id is CUDA's number for it.
        jax_gpus = {d.local_hardware_id: d for d in devices if d.platform == "gpu"}
        names = {number: device.device_kind for number, device in jax_gpus.items()}
        self._sampler: Sampler | None = None
        if config.enabled:
            from jaxrl.telemetry import sampler

            self._sampler = sampler.Sampler(jax_gpus)
            names |= self._sampler.gpu_names
        names = dict(sorted(names.items()))
        on_cpu = bool(devices) and all(device.platform == "cpu" for device in devices)
        self._tally = Tally(names, in_use=set(jax_gpus), on_cpu=on_cpu)
        self._pending: list[Row] = []
        self._state_lock = threading.Lock()
        self._write_lock = threading.Lock()  # Keeps batches in order when two threads flush.
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self) -> None:
        """Take the first sample and go on sampling in the background."""
        if self._sampler is None:
            return
        self._sampler.explain_absence()
        self._sample(self._sampler)
        self._thread = threading.Thread(
            target=self._watch, args=(self._sampler,), name="jaxrl-monitor", daemon=True
        )
        self._thread.start()

    def check(self) -> None:
        """Raise what ended the monitor's thread, if anything has. Cheap enough for every chunk."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def flush(self) -> None:
        """Write the samples taken so far."""
        self.check()
        self._write_pending()

    def stop(self) -> None:
        """Take the last sample, end the thread and flush. A second call does nothing."""
        sampler, self._sampler = self._sampler, None
        if sampler is None:
            return
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(_PATIENCE)
        if self._thread is not None and self._thread.is_alive():
            warn("The monitor is stuck in a system call, so its last sample is missing.")
        else:
            sampler.close()
        self.flush()

    def summary(self) -> DeviceSummary:
        with self._state_lock:
            return self._tally.summary()

    def _watch(self, sampler: "Sampler") -> None:
        interval, flush_interval = self._config.interval, self._config.flush_interval
        now = time.monotonic()
        next_sample, next_flush = now + interval, now + flush_interval
        try:
            while not self._sleep_until(min(next_sample, next_flush)):
                if time.monotonic() >= next_sample:
                    self._sample(sampler)
                    next_sample = _next_tick(next_sample, interval)
                if time.monotonic() >= next_flush and not self._stopping.is_set():
                    self._write_pending()
                    next_flush = _next_tick(next_flush, flush_interval)
            self._sample(sampler)
        except BaseException as error:
            self._error = error

    def _sleep_until(self, moment: float) -> bool:
        """Return early, and True, when asked to stop."""
        return self._stopping.wait(min(moment - time.monotonic(), threading.TIMEOUT_MAX))

    def _sample(self, sampler: "Sampler") -> None:
        readings = sampler.read()
        stamp = self._stamp()
        row = stamp | {self._prefix + name: value for name, value in readings.items()}
        with self._state_lock:
            self._tally.add(stamp["time"], stamp["step"], readings)
            self._pending.append(row)

    def _write_pending(self) -> None:
        with self._write_lock:
            with self._state_lock:
                rows, self._pending = self._pending, []
            if rows:
                self._write(rows)


def _next_tick(last: float, period: float) -> float:
    """Keep the beat without drift, but after a stall skip the ticks missed."""
    now = time.monotonic()
    return last + period if last + period > now else now + period
