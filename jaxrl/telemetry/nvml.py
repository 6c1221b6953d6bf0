"""Readings of this process's GPUs, from NVIDIA's management library (NVML).

NVML lists all of a machine's GPUs in an order of its own, so they are matched to CUDA's by UUID.
"""

import ctypes
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

import pynvml

from jaxrl.support.messages import warn

GIB = 2**30
_CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@dataclass(eq=False)
class Gpu:
    name: str
    handle: Any
    card: Any
    """The whole card's handle, which differs from `handle` for a MIG instance."""
    failed: set[str] = field(default_factory=set)


def _utilization(gpu: Gpu) -> dict[str, float]:
    rates = pynvml.nvmlDeviceGetUtilizationRates(gpu.handle)
    return {"utilization_percent": rates.gpu, "memory_bus_percent": rates.memory}


def _memory(gpu: Gpu) -> dict[str, float]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:  # Older drivers have only the form that counts their own reserve.
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle)
    return {"memory_used_gib": memory.used / GIB, "memory_total_gib": memory.total / GIB}


def _power(gpu: Gpu) -> dict[str, float]:
    return {"power_watts": pynvml.nvmlDeviceGetPowerUsage(gpu.card) / 1000}


def _temperature(gpu: Gpu) -> dict[str, float]:
    try:
        celsius = pynvml.nvmlDeviceGetTemperatureV(gpu.card, pynvml.NVML_TEMPERATURE_GPU)
    except (pynvml.NVMLError, AttributeError):  # An older driver, or an older binding.
        celsius = pynvml.nvmlDeviceGetTemperature(gpu.card, pynvml.NVML_TEMPERATURE_GPU)
    return {"temperature_celsius": celsius}


_READINGS: dict[str, Callable[[Gpu], dict[str, float]]] = {
    "utilisation": _utilization,
    "memory": _memory,
    "power": _power,
    "temperature": _temperature,
}


class Nvml:
    """The GPUs that this process can see, by CUDA's number. With none, `absence` says why."""

    def __init__(self, cuda_started: bool) -> None:
        self.gpus: dict[int, Gpu] = {}
        self.absence: str | None = None
        self._open = False
        try:
            pynvml.nvmlInit()
            self._open = True
            self._find_gpus(cuda_started)
        except pynvml.NVMLError as error:
            missing = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
            self.absence = "no NVIDIA driver was found" if missing else f"NVML failed ({error})"

    def read(self, number: int) -> dict[str, float]:
        """Take every reading that works. One that fails is left out, with a warning at first."""
        gpu = self.gpus[number]
        values: dict[str, float] = {}
        newly_failed = defaultdict(list)
        for name, reading in _READINGS.items():
            try:
                values |= reading(gpu)
            except pynvml.NVMLError as error:
                if name not in gpu.failed:
                    gpu.failed.add(name)
                    newly_failed[str(error)].append(name)
        for cause, names in newly_failed.items():
            warn(f"GPU {number} does not report {', '.join(names)} ({cause}).")
        return values

    def compute_capability(self) -> tuple[int, int] | None:
        """The lowest among the GPUs, or None if the driver does not say."""
        with suppress(pynvml.NVMLError):
            cards = [gpu.card for gpu in self.gpus.values()]
            return min(map(pynvml.nvmlDeviceGetCudaComputeCapability, cards))
        return None

    def driver_version(self) -> int | None:
        """The first number of such as 580.65.06, or None if the driver does not say."""
        with suppress(pynvml.NVMLError, ValueError):
            return int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0])
        return None

    def close(self) -> None:
        if self._open:
            self._open = False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _find_gpus(self, cuda_started: bool) -> None:
        cards, by_id = _inventory()
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        by_uuid = {id_[len("GPU-") :]: id_ for id_ in by_id}
        uuids = ask_cuda_driver() if cuda_started else None
        if uuids and any(uuid in by_uuid for uuid in uuids):
            visible = [by_uuid.get(uuid, uuid) for uuid in uuids]
        else:
            instances = [id_ for id_ in by_id if id_ not in cards]
            visible = parse_visible_devices(setting, cards, instances)
            models = {by_id[id_].name for id_ in cards if id_ in by_id}
            if cuda_started and len(models) > 1 and _order_is_a_guess(setting):
                warn(
                    "The GPUs are of several models, so their metrics may be numbered wrongly. "
                    "Set CUDA_DEVICE_ORDER=PCI_BUS_ID."
                )
        self.gpus = {number: by_id[id_] for number, id_ in enumerate(visible) if id_ in by_id}
        if not self.gpus:
            hidden = cards and not visible
            self.absence = (
                f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU"
                if hidden
                else "the NVIDIA driver has no GPU that this process may read"
            )
        elif unreadable := [str(n) for n in range(len(visible)) if n not in self.gpus]:
            warn(f"The NVIDIA driver gives no metrics for GPU {', '.join(unreadable)}.")


def _order_is_a_guess(setting: str | None) -> bool:
    by_id = setting is not None and setting.startswith(("GPU-", "MIG-"))
    return not by_id and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"


def _inventory() -> tuple[list[str], dict[str, Gpu]]:
    """Return the cards' ids in NVML's order, and every readable card and MIG instance by id."""
    cards, by_id = [], {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(card)
        except pynvml.NVMLError as error:
            # CUDA does not count a card that a scheduler keeps from this job. A broken one it may.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                cards.append(f"unreadable-{index}")
            continue
        cards.append(uuid)
        by_id[uuid] = Gpu(_name(card), card, card)
        by_id |= _mig_instances(card, uuid)
    return cards, by_id


def _mig_instances(card: Any, card_uuid: str) -> dict[str, Gpu]:
    try:
        slots = pynvml.nvmlDeviceGetMaxMigDeviceCount(card)
    except pynvml.NVMLError:
        return {}
    instances = {}
    for slot in range(slots):
        with suppress(pynvml.NVMLError):  # An empty slot.
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
            gpu = instances[pynvml.nvmlDeviceGetUUID(handle)] = Gpu(_name(handle), handle, card)
            outer = pynvml.nvmlDeviceGetGpuInstanceId(handle)
            inner = pynvml.nvmlDeviceGetComputeInstanceId(handle)
            instances[f"MIG-{card_uuid}/{outer}/{inner}"] = gpu
    return instances


def _name(handle: Any) -> str:
    try:
        return str(pynvml.nvmlDeviceGetName(handle))
    except (pynvml.NVMLError, UnicodeDecodeError):  # Some WSL drivers return stray bytes.
        return "NVIDIA GPU"


def ask_cuda_driver() -> list[str] | None:
    """Return the bare UUID of each CUDA device, or None unless this process has started CUDA.

    This is the only exact answer, as by default CUDA ranks unlike cards by a guess at their speed.
    It never calls cuInit, so it cannot start a driver that JAX has left alone.
    """
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER)
        get_uuid = driver.cuDeviceGetUuid_v2  # The first version names a MIG instance's card.
    except (OSError, AttributeError):
        return None
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return None
    uuids = []
    for number in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), number) or get_uuid(uuid, device):
            return None
        uuids.append(str(UUID(bytes=uuid.raw)))
    return uuids


def parse_visible_devices(
    setting: str | None, cards: Sequence[str], instances: Sequence[str] = ()
) -> list[str]:
    """Apply `CUDA_VISIBLE_DEVICES` to the ids of the cards, in bus order, and of MIG instances.

    As in CUDA, an entry that names no GPU, or several, cuts off the rest, and naming one GPU twice
    hides them all.
    """
    if setting is None:
        return list(cards)
    visible: list[str] = []
    for entry in setting.split(","):
        matches = _matches(entry.strip(), cards, instances)
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible += matches
    return visible


def _matches(entry: str, cards: Sequence[str], instances: Sequence[str]) -> Sequence[str]:
    if index := re.match(r"\+?[0-9]+", entry):  # CUDA ignores what follows the digits.
        return cards[int(index[0]) :][:1]
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    ids = [*cards, *instances]
    if entry in ids:
        return [entry]
    # The older MIG-GPU-<uuid>/<instance>/<instance> form cannot be shortened.
    return [id_ for id_ in ids if "/" not in id_ and id_.lower().startswith(entry.lower())]


# The least compute capability and driver of each CUDA version that JAX is built for, newest first.
_BUILDS = {13: ((7, 5), 580), 12: ((5, 2), 525)}


def unused_gpu_warning(devices: Sequence[Any]) -> str | None:
    """Why JAX runs on the CPU of a machine with an NVIDIA GPU, and which of its builds would not.

    None if `devices` are not CPUs, if there is no GPU, or if the user passed one over.
    """
    if devices[0].platform != "cpu":
        return None
    with closing(Nvml(cuda_started=False)) as nvml:
        if not nvml.gpus:
            return None
        import jax

        if jax.default_backend() != "cpu":
            return None
        name = next(iter(nvml.gpus.values())).name
        remedy = _remedy(nvml.compute_capability(), nvml.driver_version())
    return f"This machine has a GPU ({name}), but JAX is using the CPU. {remedy}"


def _remedy(capability: tuple[int, int] | None, driver: int | None) -> str:
    """What NVML does not report is taken to be no obstacle."""
    for variable in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        if os.environ.get(variable, "").partition(",")[0] == "cpu":
            return f"To use the GPU, unset {variable}."
    if sys.platform == "win32":
        return "JAX has no CUDA build for Windows itself. Run it in WSL 2."
    for_card = [cuda for cuda, (least, _) in _BUILDS.items() if (capability or least) >= least]
    if capability and not for_card:
        return "No build of JAX supports its compute capability, {}.{}.".format(*capability)
    suitable = [cuda for cuda in for_card if driver is None or driver >= _BUILDS[cuda][1]]
    installed = [cuda for cuda in _BUILDS if _is_installed(cuda)]
    if not suitable:
        cuda = next((cuda for cuda in for_card if cuda in installed), for_card[-1])
        update = f"Update its driver from {driver} to {_BUILDS[cuda][1]} or later."
        return update if installed == [cuda] else f"{update} Then run: {_switch(installed, cuda)}"
    if len(installed) == 1 and installed[0] in suitable:
        return (
            f"JAX's CUDA {installed[0]} build is installed and suits it, but did not start. To see "
            'why, run: JAX_PLATFORMS=cuda python -c "import jax; jax.devices()"'
        )
    reason = ""
    if suitable[0] != 13:
        (major, minor), least_driver = _BUILDS[13]
        reason = f"CUDA 13 needs compute capability {major}.{minor} and driver {least_driver}. "
    return f"{reason}To use the GPU, run: {_switch(installed, suitable[0])}"


def _switch(installed: list[int], wanted: int) -> str:
    """Both builds register as `cuda`, so the other one has to go."""
    others = [f"jax-cuda{cuda}-plugin jax-cuda{cuda}-pjrt" for cuda in installed if cuda != wanted]
    removals = "".join(f"pip uninstall -y {packages} && " for packages in others)
    return f'{removals}pip install "jax[cuda{wanted}]"'


def _is_installed(cuda: int) -> bool:
    from importlib.metadata import distributions

    return any(distributions(name=f"jax-cuda{cuda}-plugin"))
