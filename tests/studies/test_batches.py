import resource

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.config.loading import load_config
from jaxrl.studies import batches
from jaxrl.studies.batches import Batcher, batch_size
from jaxrl.support.components import UserObjects


def divide(changes, sinks=0, base="cartpole"):
    configs = [load_config(base, change) for change in changes]
    return [indices for _, indices in Batcher(UserObjects()).divide(configs, sinks)]


def test_only_settings_that_change_shapes_need_another_program():
    numeric = [{}, {"seed": 1}, {"algorithm.gamma": 0.5}, {"total_steps": 9, "stop_at_return": 1}]
    assert divide([*numeric, {"num_observers": 3}, {}]) == [[0, 1, 2, 3, 5], [4]]


def test_environment_parameters_share_a_program_unless_they_bound_the_actions():
    changes = [{"env.params": {"g": g, "max_torque": t}} for g, t in [(9, 2), (5, 2), (9, 1)]]
    assert divide(changes, base={"env.id": "Pendulum-v1"}) == [[0, 1], [2]]


def test_batches_fit_in_the_memory(monkeypatch):
    # Each run holds at least its observations: 500 steps of 1,000 observers, of 16 bytes each.
    monkeypatch.setattr(batches, "free_bytes", lambda layout: 100 * 8_000_000)
    parts = divide([{"num_observers": 1000}] * 120)
    assert 1 < len(parts[0]) < 100
    assert [index for part in parts for index in part] == list(range(120))


@pytest.mark.parametrize(("sinks", "files_each"), [(0, 1), (2, 3)])
def test_batches_fit_in_the_limit_on_open_files(sinks, files_each):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        parts = divide([{}] * 120, sinks)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert 1 < len(parts[0]) < 100 / files_each


@given(st.integers(1, 1000), st.integers(1, 256), st.integers(1, 8))
def test_a_batch_fits_and_keeps_every_device_busy(runs, room, devices):
    size = batch_size(runs, room, devices)
    assert 1 <= size <= min(runs, room)
    assert size == runs or size % devices == 0 or room < devices


def test_equal_batches_are_preferred():
    assert batch_size(300, 128, 1) == 100
