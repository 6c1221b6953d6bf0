"""The real driver against nvidia-smi. Each case is a process, as CUDA reads its settings once."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(shutil.which("nvidia-smi") is None, reason="needs an NVIDIA GPU"),
]

SCRIPT = """
import json, subprocess, time
import jax, jax.numpy as jnp
from jaxrl.config.schema import MonitorConfig
from jaxrl.telemetry.monitor import Monitor
from jaxrl.telemetry.nvml import ask_cuda_driver

device = jax.local_devices()[-1]
if device.platform != "gpu":
    raise SystemExit(print("null"))
rows = []
stamp = lambda: {"time": time.monotonic(), "step": 0}
monitor = Monitor(MonitorConfig(interval=0.1), [device], stamp, rows.extend)
with jax.default_device(device):
    matrix = jnp.eye(4096)
    (matrix @ matrix).block_until_ready()
    monitor.start()
    gibibyte = jnp.ones(2**28, jnp.float32).block_until_ready()
    until = time.monotonic() + 3
    while time.monotonic() < until:
        (matrix @ matrix @ matrix @ matrix).block_until_ready()
uuid = "GPU-" + ask_cuda_driver()[device.local_hardware_id]
query = "--query-gpu=name,memory.used,memory.total,temperature.gpu,power.limit"
command = ["nvidia-smi", "-i", uuid, query, "--format=csv,noheader,nounits"]
smi = subprocess.run(command, capture_output=True, text=True)
monitor.stop()
prefix = f"gpu/{device.local_hardware_id}/"
rows = [{k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)} for row in rows]
name = monitor.summary().gpus[device.local_hardware_id].name
print(json.dumps({"rows": rows, "uuid": uuid, "name": name, "smi": smi.stdout.strip().split(", ")}))
"""


def load_last_gpu(**settings):
    """Put a GiB and three seconds of work on the last visible GPU, and return what was seen."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | settings
    environment.pop("JAX_PLATFORMS", None)
    seen = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment))
    if seen is None:
        pytest.skip("JAX has no GPU")
    if len(seen["smi"]) < 5:
        pytest.skip("nvidia-smi cannot query this device, as with a MIG instance")
    return seen


@pytest.fixture(scope="module")
def seen():
    return load_last_gpu()


def assert_the_loaded_card_was_read(rows):
    first, last = rows[0], rows[-1]
    assert last["jax_live_gib"] - first["jax_live_gib"] == pytest.approx(1, abs=0.3)
    assert last["memory_used_gib"] - first["memory_used_gib"] > 0.7
    assert last["jax_live_gib"] <= last["jax_peak_gib"] <= last["memory_used_gib"]
    assert max(row["utilization_percent"] for row in rows) > 50


def test_readings_agree_with_nvidia_smi(seen):
    name, used_mib, total_mib, celsius, power_limit = seen["smi"]
    last = seen["rows"][-1]
    assert seen["name"] == name
    assert last["memory_total_gib"] == pytest.approx(float(total_mib) / 1024, abs=0.01)
    assert last["memory_used_gib"] == pytest.approx(float(used_mib) / 1024, abs=0.1)
    assert last["temperature_celsius"] == pytest.approx(float(celsius), abs=10)
    if "N/A" not in power_limit:
        assert 1 < last["power_watts"] < 1.5 * float(power_limit)


def test_the_card_that_works_is_the_card_that_is_read(seen):
    assert_the_loaded_card_was_read(seen["rows"])


def test_a_card_chosen_by_uuid_becomes_gpu_0(seen):
    alone = load_last_gpu(CUDA_VISIBLE_DEVICES=seen["uuid"][:16])
    assert alone["uuid"] == seen["uuid"]
    assert_the_loaded_card_was_read(alone["rows"])
