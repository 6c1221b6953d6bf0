import jax
import pytest

import jaxrl

pytestmark = pytest.mark.gpu

QUIET = {"logging.sinks": [], "evaluation.episodes": 20}
MINIBATCHES = {"num_observers": 16, "algorithm.rollout_steps": 32, "algorithm.learning_rate": 2e-3}


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU that JAX can use")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reinforce_solves_cartpole(dtype, tmp_path):
    run = jaxrl.fit("cartpole", QUIET | {"network.dtype": dtype}, run_dir=tmp_path / "run")
    assert run.episodes["return"].tail(100).mean() >= 450
    assert run.evaluate(episodes=20).mean >= 400


@pytest.mark.parametrize("name", ["ppo", "pqn"])
def test_minibatch_algorithms_learn_to_catch(name, tmp_path):
    config = {"total_steps": 200_000, "env": {"id": "Catch-bsuite"}, "algorithm": {"name": name}}
    run = jaxrl.fit(config, QUIET | MINIBATCHES, run_dir=tmp_path / "run")
    assert run.evaluate(episodes=100).mean >= 0.8  # A random policy scores -0.6.


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def train(folder, updates, resume=False):
        config = {"total_steps": 512 * updates, "deterministic": True, "algorithm": {"name": "ppo"}}
        run = jaxrl.fit(config, QUIET | MINIBATCHES, run_dir=tmp_path / folder, resume=resume)
        return (run.path / "episodes.csv").read_bytes()

    unbroken, half = train("unbroken", 20), train("resumed", 10)
    assert len(half) < len(unbroken)
    assert train("resumed", 20, resume=True) == unbroken
