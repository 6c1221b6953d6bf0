"""Training on two simulated devices, against the same training on one."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.drivers.layout import Layout, choose_devices, study_layout
from jaxrl.numerics.compiling import _compile
from tests.sharding import PPO, REINFORCE, assert_same_training


@pytest.mark.parametrize("config", [REINFORCE, PPO], ids=["reinforce", "ppo"])
@pytest.mark.slow
def test_sharding_the_observers_changes_only_rounding(tmp_path, config):
    one = jaxrl.fit(config, run_dir=tmp_path / "one")
    two = jaxrl.fit(config, {"devices": "all"}, run_dir=tmp_path / "two")
    assert len(two.summary["devices"]) == 2
    assert one.summary["updates"] >= 3
    assert_same_training(one.path, two.path)
    learning = [key for key in one.metrics if key.startswith("train/")]
    np.testing.assert_allclose(two.metrics[learning], one.metrics[learning], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_number_of_devices(tmp_path, first, second):
    whole = jaxrl.fit(PPO, run_dir=tmp_path / "whole")
    jaxrl.fit(PPO, {"devices": first, "total_steps": 256}, run_dir=tmp_path / "cut")
    resumed = jaxrl.fit(PPO, {"devices": second}, run_dir=tmp_path / "cut", resume=True)
    assert len(resumed.summary["devices"]) == second
    assert_same_training(whole.path, resumed.path)


@pytest.mark.slow
def test_sharded_seeds_train_as_they_do_alone(tmp_path):
    grid = {"total_steps": [200, 600]}  # So that one device finishes before the other.
    runs = jaxrl.sweep(REINFORCE, {"devices": 2}, seeds=[4, 5], grid=grid, run_dir=tmp_path / "s")
    for index, run in enumerate(runs):
        changes = {"seed": run.config.seed, "total_steps": run.config.total_steps}
        alone = jaxrl.fit(REINFORCE, changes, run_dir=tmp_path / str(index))
        assert len(run.summary["devices"]) == 2
        assert_same_training(alone.path, run.path)


def test_observers_that_cannot_be_shared_are_refused_but_leave_a_study_on_fewer_devices():
    with pytest.raises(jaxrl.InputError, match="num_observers: 3 cannot be shared"):
        Layout(jax.devices(), 1, 3)
    assert len(study_layout(jax.devices(), 5, 3).devices) == 1
    assert len(study_layout(jax.devices(), 4, 3).devices) == 2


def test_only_a_cpu_option_that_xla_has_dropped_is_left_out():
    lowered = jax.jit(lambda value: value + 1).lower(1.0)
    assert _compile(lowered, {"xla_cpu_gone": True, "xla_cpu_scheduler_type": "GONE"})(1.0) == 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_gpu_gone"):
        _compile(lowered, {"xla_gpu_gone": True})


def test_the_default_device_may_be_a_platforms_name(monkeypatch):
    cpus, gpus = jax.devices(), [SimpleNamespace(platform="gpu")] * 3
    for name in ("devices", "local_devices"):  # As on a machine with GPUs.
        monkeypatch.setattr(jax, name, lambda backend=None: cpus if backend == "cpu" else gpus)
    assert choose_devices("all") == gpus
    with jax.default_device("cpu"):
        assert (choose_devices(1), choose_devices("all")) == (cpus[:1], cpus)
    with jax.default_device(cpus[1]):
        assert (choose_devices(1), choose_devices(2)) == (cpus[1:], cpus)
