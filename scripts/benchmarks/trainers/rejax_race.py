"""rejax's own `train` until a score, in the release of gymnax that jaxrl plays."""

import json
import os
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import optax
import rejax

from benchmarks.workloads import Job


class _State(NamedTuple):
    game: Any
    running_return: Any
    last_return: Any


class _Scored:
    """Gives the one `done` that rejax expects, and keeps returns, as rejax logs no episodes."""

    def __init__(self, name: str) -> None:
        self._env, self.default_params = gymnax.make(name)
        self.action_space = self._env.action_space
        self.observation_space = self._env.observation_space

    def reset(self, key: Any, params: Any) -> tuple[Any, _State]:
        observation, game = self._env.reset(key, params)
        return observation, _State(game, jnp.float32(0), jnp.float32(0))

    def step(self, key: Any, state: _State, action: Any, params: Any) -> tuple[Any, ...]:
        observation, game, reward, *ends, _ = self._env.step(key, state.game, action, params)
        done, total = jnp.logical_or(*ends), state.running_return + reward
        state = _State(game, jnp.where(done, 0, total), jnp.where(done, total, state.last_return))
        return observation, state, reward, done, {}


def race(job: Job) -> dict[str, Any]:
    """Until the mean of each observer's last return reaches the target."""

    def judge(steps: Any, score: Any) -> None:
        if score >= job["target"]:
            print(json.dumps({"reached": True, "steps": int(steps)}), flush=True)
            os._exit(0)  # Nothing else can end its compiled loop.

    def score(_agent: Any, state: Any, _key: Any) -> tuple[()]:
        mean = state.env_state.last_return.mean()
        jax.debug.callback(judge, state.global_step, mean, ordered=True)
        return ()

    ppo = job["ppo"]
    batch = ppo["num_envs"] * ppo["num_steps"]
    gradient_steps = ppo["total_timesteps"] // batch * ppo["num_epochs"] * ppo["num_minibatches"]
    ppo |= {"learning_rate": optax.linear_schedule(ppo["learning_rate"], 0, gradient_steps)}
    ppo |= {"env": _Scored(ppo["env"]), "eval_freq": batch, "skip_initial_evaluation": True}
    agent = rejax.PPO.create(**ppo).replace(eval_callback=score)
    state, _ = jax.jit(agent.train)(jax.random.PRNGKey(job["seed"]))
    return {"reached": False, "steps": int(state.global_step)}
