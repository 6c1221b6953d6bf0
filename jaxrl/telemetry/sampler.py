"""One sample of everything: the visible GPUs, JAX's memory on them, and the host."""

from typing import TYPE_CHECKING

from jaxrl.messages import say, warn
from jaxrl.telemetry.host import GIB, Host
from jaxrl.telemetry.nvml import Nvml

if TYPE_CHECKING:
    import jax

_JAX_MEMORY = {
    "jax_live_gib": "bytes_in_use",
    "jax_peak_gib": "peak_bytes_in_use",
    "jax_pool_gib": "pool_bytes",
}


class Sampler:
    def __init__(self, jax_gpus: "dict[int, jax.Device]") -> None:
        self._jax_gpus = jax_gpus
        self._jax_failed: set[int] = set()
        self._nvml = Nvml(cuda_started=bool(jax_gpus))
        self._host = Host()
        self.gpu_names = {number: gpu.name for number, gpu in self._nvml.gpus.items()}

    def explain_absence(self) -> None:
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
