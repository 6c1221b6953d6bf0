"""Why JAX runs on the CPU of a machine with an NVIDIA GPU, and which of its builds would not."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Any

# The least compute capability and driver of each CUDA version that JAX is built for, newest first.
_BUILDS = {13: ((7, 5), 580), 12: ((5, 2), 525)}


def unused_gpu_warning(devices: Sequence[Any]) -> str | None:
    """None if `devices` are not CPUs, if there is no GPU, or if the user passed one over."""
    if devices[0].platform != "cpu":
        return None
    from jaxrl.telemetry.nvml import Nvml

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
