"""Brax's own PPO on a Playground task, with Playground's wrapper and one evaluation at the end."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.training import acting
from brax.training.agents.ppo import networks
from brax.training.agents.ppo.train import train as train_ppo
from mujoco_playground import registry, wrapper

from benchmarks import workloads
from benchmarks.workloads import Job

_EPOCHS = 4
"""Compiled calls. The first is not timed."""


def _replicated(tree: Any, devices: list[Any]) -> Any:
    """Brax 0.14 calls `jax.device_put_replicated`, which jax 0.10 no longer has."""
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    sharding = jax.NamedSharding(mesh, jax.P("i"))
    return jax.tree.map(lambda x: jax.device_put(jnp.stack([x] * len(devices)), sharding), tree)


def train(job: Job) -> dict[str, float]:
    jax.device_put_replicated = _replicated
    env = registry.load(job["env"].removeprefix("playground:"), config_overrides={"impl": "jax"})
    length, marks = env._config.episode_length, []
    make_policy, params, _ = train_ppo(
        env,
        num_timesteps=job["steps"],
        wrap_env_fn=wrapper.wrap_for_brax_training,
        episode_length=length,
        num_envs=job["observers"],
        unroll_length=job["ticks"],
        batch_size=job["observers"] // job["minibatches"],
        num_minibatches=job["minibatches"],
        num_updates_per_batch=job["epochs"],
        learning_rate=job["learning_rate"],
        discounting=job["gamma"],
        gae_lambda=workloads.GAE_LAMBDA,
        clipping_epsilon=job["clip"],
        entropy_cost=workloads.ENTROPY_WEIGHT,
        reward_scaling=10,
        normalize_observations=True,
        network_factory=partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=job["hidden"],
            value_hidden_layer_sizes=job["critic_hidden"],
        ),
        seed=job["seed"],
        num_evals=_EPOCHS + 1,
        run_evals=False,
        progress_fn=lambda steps, metrics: marks.append((steps, metrics["training/walltime"])),
    )
    scoring = wrapper.wrap_for_brax_training(env, length)
    key = jax.random.PRNGKey(1000 + job["seed"])
    evaluator = acting.Evaluator(scoring, make_policy, workloads.SCORE_EPISODES, length, 1, key)
    steps, seconds = np.subtract(marks[-1], marks[0])
    return {
        "speed": steps / seconds,
        "compile_seconds": marks[0][1] - seconds / (_EPOCHS - 1),
        "score": float(evaluator.run_evaluation(params, {})["eval/episode_reward"]),
    }
