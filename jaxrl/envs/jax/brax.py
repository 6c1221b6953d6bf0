"""Brax's environments, without its wrappers, whose auto-reset replays one cached start."""

import contextlib
import math
import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxrl.envs.actions import Box
from jaxrl.envs.jax.observer import ObserverEnvironment
from jaxrl.envs.jax.params import Found, Limit, checked_count, refusing_params
from jaxrl.envs.protocol import TimeStep, TracedParams
from jaxrl.envs.spaces import View
from jaxrl.support.components import missing_extra
from jaxrl.support.errors import InputError, did_you_mean

_EPISODE_LENGTH = 1000  # As in `brax.envs.create`.


class BraxEnvironment(ObserverEnvironment):
    """MuJoCo Playground's environments have the same interface."""

    def __init__(self, *arguments: Any, repeats: int) -> None:
        self._repeats = repeats
        super().__init__(*arguments)

    def _reset(self, key: Key[Array, ""], traced: TracedParams) -> tuple[Any, View]:
        state = self._env.reset(key)
        return state, self._view(state.obs)

    def _step(
        self, key: Key[Array, ""], state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        def repeat(_: Array, loop: tuple[Any, Array]) -> tuple[Any, Array]:
            state = self._env.step(loop[0], action)
            return state, loop[1] + state.reward

        state = self._env.step(state, action)
        reward = state.reward
        if self._repeats > 1:
            first = state, jnp.zeros_like(reward)
            state, later = jax.lax.fori_loop(1, self._repeats, repeat, first)
            reward += later
        # `info["time_out"]` is no guide: the inverted pendulum sets it when the pole falls.
        truncated = jnp.asarray(False)
        view = self._view(state.obs)
        return TimeStep(state, view, reward, state.done, truncated, dict(state.metrics))

    def _action_space(self) -> Box:
        bound = np.ones(self._env.action_size, np.float32)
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
    length, repeats = params.pop("episode_length", _EPISODE_LENGTH), params.pop("action_repeat", 1)
    with refusing_params(f"Brax's {name}", params):
        return with_repeats(envs.get_environment(name, **params), length, repeats)


def adapt(env: Any) -> Found:
    refuse_training_wrappers(env, "brax.envs.get_environment")
    return with_repeats(env, _EPISODE_LENGTH, 1)


def with_repeats(env: Any, episode_length: Any, action_repeat: Any) -> Found:
    """As in Brax's EpisodeWrapper, `episode_length` counts each repeat of an action."""
    length = checked_count(episode_length, "episode_length")
    repeats = checked_count(action_repeat, "action_repeat")
    return Found(
        env, Limit(math.ceil(length / repeats)), adapter=partial(BraxEnvironment, repeats=repeats)
    )


def refuse_training_wrappers(env: Any, maker: str) -> None:
    while env is not None:
        if type(env).__name__.endswith(("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper")):
            raise InputError(
                f"env: {type(env).__name__} hides where episodes end, and jaxrl does its work "
                f"itself. Pass the bare environment, as {maker} makes it."
            )
        env = vars(env).get("env") or vars(env).get("_env")
