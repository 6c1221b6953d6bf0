"""JAX's own switches, which users set for their other work."""

import jax
import pytest

import jaxrl
from tests.small_runs import SMALL

PENDULUM = {"env.id": "Pendulum-v1", "algorithm": {"name": "sac", "learning_starts": 400}}
PPO = {"algorithm": {"name": "ppo", "target_kl": 0.1}, "network.kind": "gru"}


@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param(PPO, marks=pytest.mark.slow), pytest.param(PENDULUM, marks=pytest.mark.slow)],
)
def test_training_works_in_64_bits_and_while_looking_for_nans(tmp_path, changes):
    changes = changes | {"evaluation.episodes": 2, "normalize": {"rewards": True}}
    with jax.enable_x64(True), jax.debug_nans(True):
        run = jaxrl.fit(SMALL, changes, run_dir=tmp_path)
        assert run.evaluate(2).lengths.min() > 1
    assert run.summary["status"] == "finished"


def test_training_without_jit_is_refused(tmp_path):
    with jax.disable_jit(), pytest.raises(jaxrl.InputError, match="JAX_DISABLE_JIT"):
        jaxrl.fit(SMALL, {"num_observers": 3}, run_dir=tmp_path)
