"""Sampling the GPUs and the host in the background, and summing up the samples at the end."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil

from jaxrl.config.schema import MonitorConfig
from jaxrl.support.messages import say, warn
from jaxrl.support.resources import host_memory

if TYPE_CHECKING:
    import jax

Row = dict[str, Any]

GIB = 2**30
_STOP_SECONDS = 2.0  # A call into the driver can hang for good once a GPU has failed.
_JAX_MEMORY = {
    "jax_live_gib": "bytes_in_use",
    "jax_peak_gib": "peak_bytes_in_use",
    "jax_pool_gib": "pool_bytes",
}
_SHORTEST_SPAN = 0.05  # Seconds. The kernel counts CPU time in hundredths.
_IDLE_PERCENT = 30
_SECONDS_TO_JUDGE = 5  # NVML averages over up to a second, so a shorter run proves nothing.


class Monitor:
    """Hands `write` batches of rows: what `stamp` returns, then the readings under `prefix`.

    `devices` are this process's devices that train. Both functions are called from the monitor's
    thread. If one raises there, sampling ends and the next `check`, `flush` or `stop` raises that
    exception, once. A monitor that its config disables accepts every call and writes nothing.
    """

    def __init__(
        self,
        config: MonitorConfig,
        devices: Sequence[jax.Device],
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
            self._sampler = Sampler(jax_gpus)
            names |= self._sampler.gpu_names
        names = dict(sorted(names.items()))
        on_cpu = bool(devices) and all(device.platform == "cpu" for device in devices)
        self._statistics = SampleStatistics(names, in_use=set(jax_gpus), on_cpu=on_cpu)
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
        self._sampler.explain_missing_gpus()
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
            self._thread.join(_STOP_SECONDS)
        if self._thread is not None and self._thread.is_alive():
            warn("The monitor is stuck in a system call, so its last sample is missing.")
        else:
            sampler.close()
        self.flush()

    def summary(self) -> DeviceSummary:
        with self._state_lock:
            return self._statistics.summary()

    def _watch(self, sampler: Sampler) -> None:
        interval, flush_interval = self._config.interval, self._config.flush_interval
        now = time.monotonic()
        next_sample, next_flush = now + interval, now + flush_interval
        try:
            while not self._sleep_until(min(next_sample, next_flush)):
                if time.monotonic() >= next_sample:
                    self._sample(sampler)
                    next_sample = _next_time(next_sample, interval)
                if time.monotonic() >= next_flush and not self._stopping.is_set():
                    self._write_pending()
                    next_flush = _next_time(next_flush, flush_interval)
            self._sample(sampler)
        except BaseException as error:
            self._error = error

    def _sleep_until(self, moment: float) -> bool:
        """Return early, and True, when asked to stop."""
        return self._stopping.wait(min(moment - time.monotonic(), threading.TIMEOUT_MAX))

    def _sample(self, sampler: Sampler) -> None:
        readings = sampler.read()
        stamp = self._stamp()
        row = stamp | {self._prefix + name: value for name, value in readings.items()}
        with self._state_lock:
            self._statistics.add(stamp["time"], stamp["step"], readings)
            self._pending.append(row)

    def _write_pending(self) -> None:
        with self._write_lock:
            with self._state_lock:
                rows, self._pending = self._pending, []
            if rows:
                self._write(rows)


def _next_time(last: float, period: float) -> float:
    """One period after `last`, so that nothing drifts. After a stall, one period from now."""
    now = time.monotonic()
    return last + period if last + period > now else now + period


class Sampler:
    """One sample of everything: the visible GPUs, JAX's memory on them, and the host."""

    def __init__(self, jax_gpus: dict[int, jax.Device]) -> None:
        from jaxrl.telemetry.nvml import Nvml

        self._jax_gpus = jax_gpus
        self._jax_failed: set[int] = set()
        self._nvml = Nvml(cuda_started=bool(jax_gpus))
        self._host = HostSampler()
        self.gpu_names = {number: gpu.name for number, gpu in self._nvml.gpus.items()}

    def explain_missing_gpus(self) -> None:
        if self._nvml.absence:
            scope = "No GPU metrics but JAX's memory" if self._jax_gpus else "No GPU metrics"
            say(f"{scope}: {self._nvml.absence}.")

    def read(self) -> dict[str, float]:
        groups = [
            *((f"gpu/{number}", self._nvml.read(number)) for number in self._nvml.gpus),
            *((f"gpu/{number}", self._jax_memory(number)) for number in self._jax_gpus),
            ("host", self._host.read()),
        ]
        return {
            f"{group}/{name}": round(float(value), 6)
            for group, values in groups
            for name, value in values.items()
        }

    def close(self) -> None:
        self._nvml.close()

    def _jax_memory(self, number: int) -> dict[str, float]:
        try:
            stats = self._jax_gpus[number].memory_stats() or {}
        except RuntimeError as error:
            if number not in self._jax_failed:
                self._jax_failed.add(number)
                warn(f"JAX does not report its memory on GPU {number} ({error}).")
            return {}
        return {name: stats[key] / GIB for name, key in _JAX_MEMORY.items() if key in stats}


class HostSampler:
    """Readings of the machine's CPU and memory, and of this process's share."""

    def __init__(self) -> None:
        self._counters: tuple[float, float, float, float] | None = None
        self._readings: dict[str, Callable[[], dict[str, float]]] = {
            "CPU use": self._cpu,
            "memory": _machine_memory,
            "process memory": _process_memory,
        }

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, reading in list(self._readings.items()):
            try:
                values |= reading()
            except (psutil.Error, OSError) as error:  # Some sandboxes hide /proc.
                del self._readings[name]
                warn(f"The host does not report {name} ({error}).")
        return values

    def _cpu(self) -> dict[str, float]:
        """CPU use since the last reading. psutil.cpu_percent shares its baseline among callers."""
        times = psutil.cpu_times()._asdict()
        # Linux counts guests' time a second time, under user and nice.
        total = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))
        busy = total - times["idle"] - times.get("iowait", 0)
        counters = (time.monotonic(), time.process_time(), total, busy)
        if self._counters is None:
            self._counters = counters
        span, own, total, busy = (a - b for a, b in zip(counters, self._counters, strict=True))
        if span < _SHORTEST_SPAN:
            return {}
        self._counters = counters
        values = {"process_cpu_percent": 100 * own / span}
        if total > 0:
            values["cpu_percent"] = min(max(100 * busy / total, 0), 100)
        return values


def _machine_memory() -> dict[str, float]:
    free, total = host_memory()
    return {"memory_used_gib": (total - free) / GIB, "memory_total_gib": total / GIB}


def _process_memory() -> dict[str, float]:
    return {"process_memory_gib": psutil.Process().memory_info().rss / GIB}


@dataclass(frozen=True)
class GpuSummary:
    """One GPU over a run. None stands for a reading that it never gave."""

    number: int
    name: str
    in_use: bool
    mean_utilization_percent: float | None = None
    training_utilization_percent: float | None = None
    peak_memory_gib: float | None = None
    jax_peak_gib: float | None = None
    energy_joules: float | None = None


@dataclass(frozen=True)
class DeviceSummary:
    gpus: tuple[GpuSummary, ...] = ()
    on_cpu: bool = False
    peak_process_memory_gib: float | None = None


class _Integral:
    def __init__(self) -> None:
        self.area = self.seconds = 0.0

    def add(self, before: float, after: float, seconds: float) -> None:
        self.area += (before + after) / 2 * seconds
        self.seconds += seconds

    def mean(self, shortest: float = 0) -> float | None:
        return self.area / self.seconds if self.seconds > shortest else None


class SampleStatistics:
    """Peaks and time integrals of the readings, in constant memory."""

    def __init__(self, gpu_names: Mapping[int, str], in_use: Set[int], on_cpu: bool) -> None:
        self._gpu_names, self._in_use, self._on_cpu = gpu_names, in_use, on_cpu
        self._peaks: dict[str, float] = {}
        self._whole_run: dict[str, _Integral] = defaultdict(_Integral)
        self._training: dict[str, _Integral] = defaultdict(_Integral)
        self._first_step: int | None = None
        self._last: tuple[float, int, Mapping[str, float]] = (0.0, 0, {})

    def add(self, time: float, step: int, readings: Mapping[str, float]) -> None:
        last_time, last_step, last_readings = self._last
        self._last = time, step, readings
        if self._first_step is None:
            self._first_step = step
        for key, value in readings.items():
            self._peaks[key] = max(value, self._peaks.get(key, value))
            if key in last_readings:  # A gap in a reading is not filled in.
                self._whole_run[key].add(last_readings[key], value, time - last_time)
                if last_step > self._first_step:  # Until then the GPU waits for the compiler.
                    self._training[key].add(last_readings[key], value, time - last_time)

    def summary(self) -> DeviceSummary:
        gpus = tuple(self._gpu(number, name) for number, name in self._gpu_names.items())
        return DeviceSummary(gpus, self._on_cpu, self._peaks.get("host/process_memory_gib"))

    def _gpu(self, number: int, name: str) -> GpuSummary:
        utilization = f"gpu/{number}/utilization_percent"
        power = self._whole_run[f"gpu/{number}/power_watts"]
        return GpuSummary(
            number,
            name,
            in_use=number in self._in_use,
            mean_utilization_percent=self._whole_run[utilization].mean(),
            training_utilization_percent=self._training[utilization].mean(_SECONDS_TO_JUDGE),
            peak_memory_gib=self._peaks.get(f"gpu/{number}/memory_used_gib"),
            jax_peak_gib=self._peaks.get(f"gpu/{number}/jax_peak_gib"),
            energy_joules=power.area if power.seconds else None,
        )


def describe_devices(summary: DeviceSummary, seconds: Mapping[str, float]) -> list[str]:
    """Return lines on where the time went, on each GPU and the host, and then any hints."""
    lines = []
    if seconds:
        spent = ", ".join(f"{name} {_duration(value)}" for name, value in seconds.items())
        lines.append(f"Time: {spent}.")
    for gpu in summary.gpus:
        if figures := _figures(gpu):
            lines.append(f"GPU {gpu.number} ({gpu.name}): {', '.join(figures)}.")
    if summary.peak_process_memory_gib is not None:
        lines.append(f"Host: this process peaked at {summary.peak_process_memory_gib:.2f} GiB.")
    return lines + _hints(summary)


def _figures(gpu: GpuSummary) -> list[str]:
    figures = []
    if gpu.mean_utilization_percent is not None:
        figures.append(f"mean utilisation {gpu.mean_utilization_percent:.0f}%")
    if gpu.jax_peak_gib is not None:
        figures.append(f"peak memory {gpu.jax_peak_gib:.2f} GiB in JAX arrays")
    if gpu.peak_memory_gib is not None:
        lead = "peak memory " if gpu.jax_peak_gib is None else ""
        figures.append(f"{lead}{gpu.peak_memory_gib:.2f} GiB allocated on the card")
    if gpu.energy_joules is not None:
        figures.append(f"energy {_energy(gpu.energy_joules)}")
    return figures


def _hints(summary: DeviceSummary) -> list[str]:
    if summary.on_cpu and summary.gpus:
        return [f"Hint: this machine has a GPU ({summary.gpus[0].name}), but JAX ran on the CPU."]
    return [
        f"Hint: GPU {gpu.number} was mostly idle ({busy:.0f}% busy while training). Raise "
        "num_observers, train several seeds at once, or look for a slow callback."
        for gpu in summary.gpus
        if gpu.in_use
        and (busy := gpu.training_utilization_percent) is not None
        and busy < _IDLE_PERCENT
    ]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _energy(joules: float) -> str:
    watt_hours = joules / 3600
    return f"{watt_hours:.3g} Wh" if watt_hours < 999 else f"{watt_hours / 1000:.2f} kWh"
