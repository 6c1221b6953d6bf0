"""The monitor and the real nvidia-ml-py binding, over a stand-in for the driver's library."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import jax
import pynvml
import pytest

import jaxrl
from jaxrl.config.schema import MonitorConfig
from jaxrl.telemetry import nvml
from jaxrl.telemetry.monitor import Monitor, describe_devices
from jaxrl.telemetry.nvml import unused_gpu_warning
from tests.small_runs import REINFORCE
from tests.telemetry.stand_in import build_stand_in

GIB = 2**30
CARD_B = "GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb"
CPU = SimpleNamespace(platform="cpu", local_hardware_id=0)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_stand_in(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    """Load a fresh copy of the stand-in; `driver(name)` is one of its variables."""
    copy = str(shutil.copy(library, tmp_path))
    loaded = ctypes.CDLL(copy)
    monkeypatch.setattr(pynvml, "nvmlLib", loaded)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(nvml, "_CUDA_DRIVER", copy)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return lambda name: ctypes.c_int.in_dll(loaded, name)


def jax_gpu(number, memory_stats=lambda: None):
    return SimpleNamespace(
        platform="gpu",
        id=2048 + number,
        local_hardware_id=number,
        device_kind="Named by JAX",
        memory_stats=memory_stats,
    )


def watch(devices=(CPU,), meanwhile=lambda: None):
    rows = []
    monitor = Monitor(
        MonitorConfig(interval=60),
        devices,
        lambda: {"time": time.perf_counter(), "step": 0},
        rows.extend,
    )
    monitor.start()
    meanwhile()
    monitor.stop()
    return monitor, rows


def gpu_names(monitor):
    return [each.name for each in monitor.summary().gpus]


def gpu(row, number):
    prefix = f"gpu/{number}/"
    return {key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)}


def utilizations(row):
    return {int(key.split("/")[1]): row[key] for key in row if key.endswith("/utilization_percent")}


def test_every_reading_of_every_card(driver, capsys):
    monitor, (first, last) = watch()
    assert gpu_names(monitor) == ["Stand-in A", "Stand-in B"]
    assert gpu(first, 0) == {
        "utilization_percent": 10,
        "memory_bus_percent": 5,
        "memory_used_gib": 2,
        "memory_total_gib": 16,
        "power_watts": 70.5,
        "temperature_celsius": 40,
    }
    assert gpu(last, 1)["utilization_percent"] == 90
    assert driver("open_count").value == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("1", {0: 90}),
        ("1,0", {0: 90, 1: 10}),
        (" 1 , 0 ", {0: 90, 1: 10}),
        ("1,", {0: 90}),
        ("1,-1,0", {0: 90}),
        ("0,2,1", {0: 10}),
        (CARD_B, {0: 90}),
        ("GPU-b,GPU-aaaa", {0: 90, 1: 10}),
        ("GPU-BB", {0: 90}),
        ("GPU-b,GPU-e,GPU-a", {0: 90}),
    ],
)
def test_gpus_are_numbered_as_cuda_numbers_them(driver, monkeypatch, setting, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert utilizations(watch()[1][0]) == expected


@pytest.mark.parametrize("setting", ["", "-1", "2", "NoDevFiles", "GPU-", "0,0", "MIG-"])
def test_hidden_gpus_are_not_read(driver, monkeypatch, capsys, setting):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    monitor, rows = watch()
    assert not [key for key in rows[0] if key.startswith("gpu/")]
    assert capsys.readouterr().err.splitlines() == [
        f"No GPU metrics: CUDA_VISIBLE_DEVICES={setting!r} hides every GPU."
    ]
    assert "Hint" not in " ".join(describe_devices(monitor.summary(), {}))


@pytest.mark.parametrize(
    "setting", ["MIG-dddddddd-dddd-dddd-dddd-dddddddddddd", "MIG-dd", f"MIG-{CARD_B}/2/0"]
)
def test_mig_has_its_own_memory_and_its_cards_power(driver, monkeypatch, capsys, setting):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    monitor, rows = watch()
    assert gpu_names(monitor) == ["Stand-in B MIG 2g"]
    assert gpu(rows[0], 0) == {
        "memory_used_gib": 7,
        "memory_total_gib": 20,
        "power_watts": 300,
        "temperature_celsius": 75,
    }
    assert capsys.readouterr().err.count("\n") == 1


def test_the_cuda_driver_settles_the_order_of_unlike_cards(driver, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # Fastest first: that is NVML's card 1.
    driver("cuda_count").value, driver("cuda_first").value = 1, 1
    assert utilizations(watch([jax_gpu(0)])[1][0]) == {0: 90}
    driver("cuda_first").value = 2
    assert gpu_names(watch([jax_gpu(0)])[0]) == ["Stand-in B MIG 1g"]
    assert "PCI_BUS_ID" not in capsys.readouterr().err


def test_a_guessed_order_is_admitted(driver, monkeypatch, capsys):
    watch([jax_gpu(0)])
    assert "Set CUDA_DEVICE_ORDER=PCI_BUS_ID" in capsys.readouterr().err
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    watch([jax_gpu(0)])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("status", "expected"),
    [(pynvml.NVML_ERROR_NO_PERMISSION, {0: 90}), (pynvml.NVML_ERROR_UNKNOWN, {1: 90})],
)
def test_a_forbidden_or_broken_card_does_not_hide_the_other(driver, status, expected):
    driver("first_card_status").value = status
    assert utilizations(watch()[1][0]) == expected


@pytest.mark.parametrize(
    ("failing", "absent"),
    [
        ("utilization_status", {"utilization_percent", "memory_bus_percent"}),  # WSL
        ("memory_status", {"memory_used_gib", "memory_total_gib"}),  # Unified memory
        ("power_status", {"power_watts"}),
    ],
)
def test_an_unsupported_reading_is_absent_with_one_warning(
    driver, monkeypatch, capsys, failing, absent
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    complete = gpu(watch()[1][0], 0)
    driver(failing).value = pynvml.NVML_ERROR_NOT_SUPPORTED
    for row in watch()[1]:
        assert gpu(row, 0) == {key: complete[key] for key in complete.keys() - absent}
    (warning,) = capsys.readouterr().err.splitlines()
    assert "Not Supported" in warning


def test_a_gpu_lost_mid_run(driver, capsys):
    _, (first, last) = watch(meanwhile=lambda: setattr(driver("second_card_lost"), "value", 1))
    assert (utilizations(first), utilizations(last)) == ({0: 10, 1: 90}, {0: 10})
    (warning,) = capsys.readouterr().err.splitlines()
    assert "GPU 1" in warning and "lost" in warning


def test_a_reading_that_recovers_is_logged_again(driver):
    driver("power_status").value = pynvml.NVML_ERROR_TIMEOUT
    _, (first, last) = watch(meanwhile=lambda: setattr(driver("power_status"), "value", 0))
    assert "gpu/0/power_watts" not in first and last["gpu/0/power_watts"] == 70.5


def test_an_old_driver_is_read_through_the_old_calls(driver, capsys):
    driver("old_driver").value = 1
    readings = gpu(watch()[1][0], 0)
    assert (readings["memory_used_gib"], readings["temperature_celsius"]) == (2.5, 40)
    assert capsys.readouterr().err == ""


def test_the_pool_does_not_pass_for_use(driver):
    stats = {"pool_bytes": 60 * GIB, "bytes_in_use": GIB, "peak_bytes_in_use": 3 * GIB}
    monitor, rows = watch([jax_gpu(1, lambda: stats)])
    names = ["memory_used_gib", "jax_pool_gib", "jax_live_gib", "jax_peak_gib"]
    assert [gpu(rows[0], 1)[name] for name in names] == [61, 60, 1, 3]
    assert "gpu/0/jax_live_gib" not in rows[0]
    line = describe_devices(monitor.summary(), {})[1]
    assert "3.00 GiB in JAX arrays, 61.00 GiB allocated" in line


def test_failing_jax_memory_warns_once(driver, monkeypatch, capsys):
    def broken():
        raise RuntimeError("UNIMPLEMENTED")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", CARD_B)
    assert utilizations(watch([jax_gpu(0, broken)])[1][-1]) == {0: 90}
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "no NVIDIA driver was found"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "NVML failed (Driver Not Loaded)"),
    ],
)
def test_without_a_driver_one_line_says_why(driver, capsys, status, cause):
    driver("init_status").value = status
    _, rows = watch()
    assert rows[-1]["host/memory_used_gib"] > 0
    assert capsys.readouterr().err == f"No GPU metrics: {cause}.\n"
    assert driver("open_count").value == 0
    monitor, rows = watch([jax_gpu(0, lambda: {"bytes_in_use": GIB})])
    assert (gpu_names(monitor), gpu(rows[0], 0)) == (["Named by JAX"], {"jax_live_gib": 1})


def test_a_gpu_that_jax_does_not_use_gets_a_hint(driver):
    assert "JAX ran on the CPU" in describe_devices(watch()[0].summary(), {})[-1]


@pytest.fixture
def cpu_only(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        monkeypatch.delenv(name, raising=False)


CUDA_12, CUDA_13 = 'pip install "jax[cuda12]"', 'pip install "jax[cuda13]"'
REMOVE_13 = "pip uninstall -y jax-cuda13-plugin jax-cuda13-pjrt"


@pytest.mark.parametrize(
    ("capability", "version", "installed", "advice"),
    [
        (75, 580, None, f"run: {CUDA_13}"),
        (100, 590, None, f"run: {CUDA_13}"),
        (0, 0, None, f"run: {CUDA_13}"),
        (70, 580, None, f"run: {CUDA_12}"),
        (52, 525, None, f"run: {CUDA_12}"),
        (70, 580, 13, f"run: {REMOVE_13} && {CUDA_12}"),
        (90, 575, 13, f"run: {REMOVE_13} && {CUDA_12}"),
        (90, 470, 13, "from 470 to 580 or later."),
        (70, 470, 13, f"from 470 to 525 or later. Then run: {REMOVE_13} && {CUDA_12}"),
        (50, 580, None, "No build of JAX supports its compute capability, 5.0."),
        (90, 580, 12, 'JAX_PLATFORMS=cuda python -c "import jax; jax.devices()"'),
    ],
)
def test_the_build_that_suits_the_oldest_card_and_the_driver_is_advised(
    driver, cpu_only, monkeypatch, tmp_path, capability, version, installed, advice
):
    driver("second_capability").value, driver("driver_version").value = capability, version
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    if installed:
        (tmp_path / f"jax_cuda{installed}_plugin-0.11.2.dist-info").mkdir()
    assert unused_gpu_warning([CPU]).endswith(advice)
    assert driver("open_count").value == 0


def test_no_build_is_advised_where_the_cpu_was_chosen(driver, cpu_only, monkeypatch):
    assert unused_gpu_warning([jax_gpu(0)]) is None
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert unused_gpu_warning([CPU]).endswith("unset JAX_PLATFORMS.")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert unused_gpu_warning([CPU]) is None
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert unused_gpu_warning([CPU]) is None


def test_the_advice_comes_before_training_even_without_the_monitor(
    driver, cpu_only, tmp_path, capsys
):
    said = []
    with jax.default_device("cpu"):
        jaxrl.fit(
            REINFORCE, run_dir=tmp_path / "a", on_episode=lambda _: said.append(capsys.readouterr())
        )
    assert "but JAX is using the CPU" in said[0].err


@pytest.mark.skipif(sys.platform != "linux", reason="uses LD_LIBRARY_PATH")
def test_the_binding_finds_the_library_by_itself_and_jax_stays_unloaded(library):
    script = (
        "import json, sys\n"
        "from jaxrl.config.schema import MonitorConfig\n"
        "from jaxrl.telemetry.monitor import Monitor\n"
        "rows = []\n"
        "monitor = Monitor(MonitorConfig(), [], lambda: {'time': 0, 'step': 0}, rows.extend)\n"
        "monitor.start(); monitor.stop()\n"
        "print(json.dumps([rows[-1], 'jax' in sys.modules]))"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(library.parent), "CUDA_VISIBLE_DEVICES": "1"}
    row, loaded = json.loads(
        subprocess.check_output([sys.executable, "-c", script], env=environment)
    )
    assert (utilizations(row), loaded) == ({0: 90}, False)
