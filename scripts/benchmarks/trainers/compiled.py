"""Timing a trainer that compiles its training, with no logging and no evaluation in the loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.workloads import SCORE_EPISODES, Job


@dataclass
class Trainer:
    start: Callable[[Any], Any]
    advance: Callable[[Any], Any]
    """Train for the job's `block` of steps."""
    steps: Callable[[Any], Any]
    """The trainer's own count of its steps."""
    policy: Callable[[Any], Any]
    """The part of the state that `act` needs."""
    act: Callable[[Any, Any, Any], Any]
    """Sample one action from a policy, an observation and a key."""
    env: Any
    env_params: Any


def time_training(make: Callable[[Job], Trainer], job: Job) -> dict[str, float]:
    began = time.perf_counter()
    trainer = make(job)
    state, advance = _compile(trainer, job)
    figures, marks = {"compile_seconds": time.perf_counter() - began}, []
    while len(marks) < 2 or marks[-1][0] < job["steps"]:
        state = jax.block_until_ready(advance(state))
        marks.append((int(trainer.steps(state)), time.perf_counter()))  # The first only warms up.
    figures["speed"] = (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])
    key = jax.random.PRNGKey(job["seed"])
    return figures | {"score": float(_scorer(trainer)(trainer.policy(state), key))}


def _compile(trainer: Trainer, job: Job) -> tuple[Any, Any]:
    def start(key: Any) -> Any:
        # Weak types would change after one block, and the compiled block would refuse them.
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), trainer.start(key))

    state = jax.block_until_ready(jax.jit(start)(jax.random.PRNGKey(job["seed"])))
    return state, jax.jit(trainer.advance).lower(state).compile()


def _scorer(trainer: Trainer) -> Callable[[Any, Any], Any]:
    env, params = trainer.env, trainer.env_params

    def play(policy: Any, key: Any) -> Any:
        def step(carry: Any) -> Any:
            key, observation, state, total, _ = carry
            key, acting, stepping = jax.random.split(key, 3)
            action = trainer.act(policy, observation, acting)
            # gymnax gives one flag for an episode's end or two, by version.
            observation, state, reward, *flags, _ = env.step(stepping, state, action, params)
            return key, observation, state, total + jnp.mean(reward), jnp.any(jnp.array(flags))

        key, resetting = jax.random.split(key)
        carry = key, *env.reset(resetting, params), jnp.float32(0), jnp.bool(False)
        return jax.lax.while_loop(lambda carry: ~carry[-1], step, carry)[3]

    @jax.jit
    def score(policy: Any, key: Any) -> Any:
        return jax.vmap(play, (None, 0))(policy, jax.random.split(key, SCORE_EPISODES)).mean()

    return score
