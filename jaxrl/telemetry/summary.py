"""What a run's samples add up to, and the closing lines that say so."""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass

_IDLE_PERCENT = 30
_SECONDS_TO_JUDGE = 5  # NVML averages over up to a second, so a shorter run proves nothing.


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


class Tally:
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
        return [
            f"Hint: this machine has a GPU ({summary.gpus[0].name}), but JAX ran on the CPU. "
            'Install its CUDA build (pip install "jax[cuda13]") and leave JAX_PLATFORMS unset.'
        ]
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
