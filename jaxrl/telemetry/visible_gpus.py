"""Which GPUs this process can see, in CUDA's order. NVML sees them all, in an order of its own."""

import ctypes
import re
import sys
from collections.abc import Sequence
from uuid import UUID

_CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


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
