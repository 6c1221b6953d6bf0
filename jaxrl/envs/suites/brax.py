"""Brax's environments, without its wrappers, whose auto-reset replays one cached start."""

import contextlib
import sys
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Key

from jaxrl.envs.actions import Box
from jaxrl.envs.suites.gymnax.params import Found, Limit, checked_count, refusing_params
from jaxrl.errors import InputError, did_you_mean
from jaxrl.imports import missing_extra

_EPISODE_LENGTH = 1000  # As in `brax.envs.create`.


class Physics:
    """An environment of Brax or MuJoCo Playground, with gymnax's interface."""

    def __init__(self, env: Any, repeats: int = 1) -> None:
        self._physics, self._repeats = env, repeats

    def reset_env(self, key: Key[Array, ""], params: Limit) -> tuple[Any, Any]:
        state = self._physics.reset(key)
        return state.obs, state

    def step_env(
        self, key: Key[Array, ""], state: Any, action: Array, params: Limit
    ) -> tuple[Any, ...]:
        def advance(state: Any, _: None) -> tuple[Any, Array]:
            state = self._physics.step(state, action)
            return state, state.reward

        state, reward = advance(state, None)
        if self._repeats > 1:
            state, rewards = jax.lax.scan(advance, state, length=self._repeats - 1)
            reward += rewards.sum()
        # `info["time_out"]` is no guide: the inverted pendulum sets it when the pole falls.
        return state.obs, state, reward, state.done, False, dict(state.metrics)

    def action_space(self, params: Limit) -> Any:
        bound = np.ones(self._physics.action_size, np.float32)
        return Box(-bound, bound)


def find(name: str, params: dict[str, Any]) -> Found:
    with contextlib.redirect_stdout(sys.stderr):  # MuJoCo prints which of its extras it lacks.
        try:
            from brax import envs
        except ImportError as error:
            # Brax 0.14 reads fields that MuJoCo 4 has dropped.
            raise missing_extra("brax", "brax", '"mujoco<4"', '"mujoco-mjx<4"') from error
    if name not in envs._envs:
        hint = did_you_mean(name, envs._envs)
        raise InputError(f"env.id: Brax has no environment {name!r}. {hint}")
    limit = checked_count(params.pop("episode_length", _EPISODE_LENGTH), "episode_length")
    with refusing_params(f"Brax's {name}", params):
        return Found(Physics(envs.get_environment(name, **params)), Limit(limit))


def adapt(env: Any) -> Found:
    refuse_training_wrappers(env, "brax.envs.get_environment")
    return Found(Physics(env), Limit(_EPISODE_LENGTH))


def refuse_training_wrappers(env: Any, maker: str) -> None:
    while env is not None:
        if type(env).__name__.endswith(("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper")):
            raise InputError(
                f"env: {type(env).__name__} hides where episodes end, and jaxrl does its work "
                f"itself. Pass the bare environment, as {maker} makes it."
            )
        env = vars(env).get("env") or vars(env).get("_env")
