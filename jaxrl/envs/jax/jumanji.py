"""Jumanji's environments, with their time limits told from termination."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Key

from jaxrl.envs.jax.brax import refuse_training_wrappers
from jaxrl.envs.jax.observer import ObserverEnvironment
from jaxrl.envs.jax.params import Found, Limit, checked_count, refusing_params
from jaxrl.envs.protocol import TimeStep, TracedParams
from jaxrl.envs.spaces import Field, View, entry
from jaxrl.support.components import import_extra
from jaxrl.support.errors import InputError, did_you_mean

_LARGEST_COUNT = 2**16


class JumanjiEnvironment(ObserverEnvironment):
    def _reset(self, key: Key[Array, ""], traced: TracedParams) -> tuple[Any, View]:
        state, timestep = self._env.reset(jax.random.key_data(key))
        return state, self._view(timestep.observation)

    def _step(
        self, key: Key[Array, ""], state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        # Most tasks report their limit as termination. The same step without it tells which it
        # was, and the compiler merges the work that the two share.
        copied = jax.tree.map(lambda leaf: leaf, state)  # Some steps change the state in place.
        after, timestep = self._env.step(state, action)
        endless = timestep
        if hasattr(self._env, "time_limit"):
            endless = _without_time_limit(self._env).step(copied, action)[1]
        terminated = endless.last() & (endless.discount == 0).all()
        reward = jnp.sum(timestep.reward)  # Where there are several agents, the team's.
        view, info = self._view(timestep.observation), dict(timestep.extras or {})
        return TimeStep(after, view, reward, terminated, timestep.last(), info)

    def _action_space(self) -> Any:
        spec = self._env.action_spec
        low, high = (np.broadcast_to(end, spec.shape) for end in (spec.minimum, spec.maximum))
        if type(self._env.unwrapped).__name__ == "MultiCVRP":
            # Its spec allows one node more than there are, and its mask is right.
            high = np.minimum(high, self._env.observation_spec.action_mask.shape[-1] - 1)
        return spaces.Box(low, high, spec.shape, np.dtype(spec.dtype))

    def _observation_space(self) -> Any:
        sample = jax.eval_shape(self._env.reset, jax.ShapeDtypeStruct((2,), np.uint32))

        def describe(path: Any, leaf: Any) -> Field:
            spec = self._env.observation_spec
            for key in path:
                spec = entry(spec, getattr(key, "name", getattr(key, "key", None)))
            return Field(leaf.shape, leaf.dtype, scale=_scale(spec, leaf.dtype))

        return jax.tree.map_with_path(describe, sample[1].observation)


def _scale(spec: Any, dtype: np.dtype) -> float:
    """Counts of up to thousands stand beside flags, and would drown them.

    No integer is taken for a category, as several leave their specs: a position starts at -1.
    """
    ends = [np.asarray(getattr(spec, end, 1), float) for end in ("minimum", "maximum")]
    bound = max(abs(end).max() for end in ends)
    if not 1 < bound <= _LARGEST_COUNT:
        return 1
    return float(bound) if dtype.kind in "iu" else 2.0 ** math.ceil(math.log2(bound))


def _without_time_limit(env: Any) -> Any:
    endless = object.__new__(type(env))
    vars(endless).update(vars(env))
    if env.unwrapped is env:
        endless.time_limit = 2**31 - 1
    else:
        endless._env = _without_time_limit(env._env)
    return endless


def find(name: str, params: dict[str, Any]) -> Found:
    jumanji = import_extra("jumanji", "jumanji")
    if name not in jumanji.registered_environments():
        hint = did_you_mean(name, jumanji.registered_environments())
        raise InputError(f"env.id: Jumanji has no environment {name!r}. {hint}")
    if "time_limit" in params:
        params["time_limit"] = checked_count(params["time_limit"], "time_limit")
    with refusing_params(name, params):
        return adapt(jumanji.make(name, **params))


def adapt(env: Any) -> Found:
    refuse_training_wrappers(env, "jumanji.make")
    return Found(env, Limit(getattr(env, "time_limit", None)), adapter=JumanjiEnvironment)
