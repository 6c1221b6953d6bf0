"""Navix's grid worlds, without the reset that it makes on the step after an episode's end."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Key

from jaxrl.envs.jax.observer import ObserverEnvironment
from jaxrl.envs.jax.params import Found, Limit, checked_count, refusing_params
from jaxrl.envs.protocol import TimeStep, TracedParams
from jaxrl.envs.spaces import View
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


class NavixEnvironment(ObserverEnvironment):
    """Its state is Navix's timestep."""

    def _reset(self, key: Key[Array, ""], traced: TracedParams) -> tuple[Any, View]:
        timestep = self._env.reset(key)
        return timestep, self._view(timestep.observation)

    def _step(
        self, key: Key[Array, ""], state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        # With a constant step type, the compiler drops the branch that resets.
        going = state.replace(step_type=jnp.zeros((), state.step_type.dtype))
        after = self._env.step(going, action)
        ending = after.is_termination(), after.is_truncation()
        view = self._view(after.observation)
        return TimeStep(after, view, after.reward, *ending, dict(after.info))

    def _action_space(self) -> Any:
        return spaces.Discrete(int(self._env.action_space.maximum) + 1)

    def _observation_space(self) -> Any:
        space = self._env.observation_space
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
    return Found(env, Limit(int(env.max_steps)), adapter=NavixEnvironment)
