"""Navix's grid worlds, without the reset that it makes on the step after an episode's end."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Key

from jaxrl.envs.jax.gymnax.params import Found, Limit, checked_count, refusing_params
from jaxrl.support.components import import_extra
from jaxrl.support.errors import InputError, did_you_mean

_MAX_STEPS = 100  # Navix's own default differs between its versions.
# A config cannot hold a function, so it names one in the module that has those of its kind.
_FUNCTIONS = {
    "observation_fn": "observations",
    "reward_fn": "rewards",
    "termination_fn": "terminations",
    "transitions_fn": "transitions",
}


class _GridWorld:
    """A Navix environment with gymnax's interface. Its state is Navix's timestep."""

    def __init__(self, env: Any) -> None:
        self._navix = env

    def reset_env(self, key: Key[Array, ""], params: Limit) -> tuple[Any, Any]:
        timestep = self._navix.reset(key)
        return timestep.observation, timestep

    def step_env(
        self, key: Key[Array, ""], timestep: Any, action: Array, params: Limit
    ) -> tuple[Any, ...]:
        # With a constant step type, the compiler drops the branch that resets.
        going = timestep.replace(step_type=jnp.zeros((), timestep.step_type.dtype))
        after = self._navix.step(going, action)
        ending = after.is_termination(), after.is_truncation()
        return after.observation, after, after.reward, *ending, dict(after.info)

    def action_space(self, params: Limit) -> Any:
        return spaces.Discrete(int(self._navix.action_space.maximum) + 1)

    def observation_space(self, params: Limit) -> Any:
        space = self._navix.observation_space
        low, high = (np.full(space.shape, end, "f4") for end in (space.minimum, space.maximum))
        return spaces.Box(low, high)


def find(name: str, params: dict[str, Any]) -> Found:
    navix = import_extra("navix", "navix")
    if name not in navix.registry():
        hint = did_you_mean(name, navix.registry())
        raise InputError(f"env.id: Navix has no environment {name!r}. {hint}")
    for key in params.keys() & _FUNCTIONS.keys():
        known = {n: f for n, f in vars(getattr(navix, _FUNCTIONS[key])).items() if callable(f)}
        if (wanted := str(params[key])) not in known:
            hint = did_you_mean(wanted, known)
            raise InputError(f"env.params.{key}: navix.{_FUNCTIONS[key]} has no {wanted!r}. {hint}")
        params[key] = known[wanted]
    limit = checked_count(params.pop("max_steps", _MAX_STEPS), "max_steps")
    with refusing_params(name, params):
        return adapt(navix.make(name, max_steps=limit, **params))


def adapt(env: Any) -> Found:
    return Found(_GridWorld(env), Limit(int(env.max_steps)))
