"""Brax's environments, without its wrappers, whose auto-reset replays one cached start."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Key

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.actions import Box
from jaxrl.envs.suites.gymnax.adapter import GymnaxEnvironment
from jaxrl.errors import InputError, did_you_mean
from jaxrl.imports import missing_extra

_EPISODE_LENGTH = 1000  # As in `brax.envs.create`.


class BraxEnvironment(GymnaxEnvironment):
    def __init__(self, name: str, config: EnvConfig) -> None:
        super().__init__(*find_brax_env(name, config), config.model_copy(update={"params": {}}))


@dataclass(frozen=True)
class _Limit:
    max_steps_in_episode: int


class _Physics:
    """A Brax environment with gymnax's interface."""

    def __init__(self, env: Any) -> None:
        self._brax = env

    def reset_env(self, key: Key[Array, ""], params: _Limit) -> tuple[Any, Any]:
        state = self._brax.reset(key)
        return state.obs, state

    def step_env(
        self, key: Key[Array, ""], state: Any, action: Array, params: _Limit
    ) -> tuple[Any, ...]:
        state = self._brax.step(state, action)
        # `info["time_out"]` is no guide: the inverted pendulum sets it when the pole falls.
        return state.obs, state, state.reward, state.done, False, dict(state.metrics)

    def action_space(self, params: _Limit) -> Any:
        bound = np.ones(self._brax.action_size, np.float32)
        return Box(-bound, bound)


def find_brax_env(name: str, config: EnvConfig) -> tuple[_Physics, _Limit]:
    with contextlib.redirect_stdout(sys.stderr):  # MuJoCo prints which of its extras it lacks.
        try:
            from brax import envs
        except ImportError as error:
            # Brax 0.14 reads fields that MuJoCo 4 has dropped.
            raise missing_extra("brax", "brax", '"mujoco<4"', '"mujoco-mjx<4"') from error
    if name not in envs._envs:
        hint = did_you_mean(name, envs._envs)
        raise InputError(f"env.id: Brax has no environment {name!r}. {hint}")
    options = dict(config.params)
    limit = options.pop("episode_length", _EPISODE_LENGTH)
    if isinstance(limit, bool) or not isinstance(limit, int | float) or limit % 1 or limit < 1:
        raise InputError(f"env.params.episode_length: expected a whole number, not {limit!r}.")
    try:
        return _Physics(envs.get_environment(name, **options)), _Limit(int(limit))
    except (TypeError, ValueError) as error:
        if not options:
            raise
        raise InputError(f"env.params: Brax's {name} refuses {options} ({error}).") from error
