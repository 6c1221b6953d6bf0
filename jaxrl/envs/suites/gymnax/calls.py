"""Calling an environment in any version of gymnax's interface, and reading what it returns."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key

from jaxrl.envs.interface import Outcome
from jaxrl.envs.spaces import MASK_KEY, Percept, as_mask
from jaxrl.trees import select

_BOOKKEEPING = {"terminated", "truncated", "final_observation"}


class GymnaxCalls:
    def __init__(self, env: Any, own_limit: int | None) -> None:
        self._env, self._own_limit = env, own_limit
        self.bare = has_plain_auto_reset(type(env))

    def reset(self, key: Key[Array, ""], params: Any) -> tuple[Any, Percept]:
        observation, state = (self._env.reset_env if self.bare else self._env.reset)(key, params)
        return state, self._percept(observation, state, params)

    def step(
        self, key: Key[Array, ""], state: Any, action: Array, length: Int[Array, ""], params: Any
    ) -> Outcome:
        step = self._env.step_env if self.bare else self._env.step
        observation, state, reward, *flags, info = step(key, state, action, params)
        terminated, truncated = self._ending(flags, state, params, info, length)
        if not self.bare and "final_observation" in info:
            observation = select(terminated | truncated, info["final_observation"], observation)
        return Outcome(
            state,
            self._percept(observation, state, params),
            jnp.asarray(reward, jnp.float32).reshape(()),
            terminated,
            truncated & ~terminated,
            {name: entry for name, entry in info.items() if name not in _BOOKKEEPING},
        )

    def _ending(
        self, flags: list[Any], state: Any, params: Any, info: Mapping[str, Any], length: Array
    ) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
        """Tell `terminated` from `truncated`, however the environment reports them."""
        if len(flags) == 1 and {"terminated", "truncated"} <= info.keys():
            flags = [info["terminated"], info["truncated"]]
        elif len(flags) == 1 and self.bare and hasattr(self._env, "is_truncated"):
            inherited = self._env.is_truncated.__module__.startswith("gymnax.")
            timed = hasattr(state, "time") and hasattr(params, "max_steps_in_episode")
            flags = [*flags, self._env.is_truncated(state, params) if timed or not inherited else 0]
        first, last = (jnp.asarray(flags[i], bool).reshape(()) for i in (0, -1))
        if len(flags) == 2:
            return first, last
        # The older interface folds the time limit into `done`. It can be told apart, but
        # bootstrapping also needs the final observation, which an auto-reset hides.
        limit = self._own_limit if self.bare or "final_observation" in info else None
        truncated = jnp.asarray(False) if limit is None else length >= limit
        return first & ~truncated, truncated

    def _percept(self, observation: Any, state: Any, params: Any) -> Percept:
        if isinstance(observation, Mapping):
            observation = dict(observation)
            if MASK_KEY in observation:
                return Percept(observation, as_mask(observation[MASK_KEY], jnp))
        if hasattr(self._env, "action_mask"):
            if "action_mask" not in dir(self._env):  # A wrapper forwards it, but nests the state.
                while hasattr(state, "env_state"):
                    state = state.env_state
            return Percept(observation, as_mask(self._env.action_mask(state, params), jnp))
        return Percept(observation)


def declared_observation_space(env: Any, params: Any) -> Any:
    """None for an environment that declares none, which it need not."""
    try:
        return env.observation_space(params) if hasattr(env, "observation_space") else None
    except NotImplementedError:
        return None


def builtin_name(env: Any) -> str | None:
    """The id of the gymnax environment that this is, or wraps."""
    while "_env" in getattr(env, "__dict__", ()):
        env = env._env
    return env.name if type(env).__module__.startswith("gymnax.env") else None


def has_plain_auto_reset(env_type: type) -> bool:
    """Whether `step` and `reset` only add an auto-reset, so that we may go beneath them.

    That saves a reset on every step. A wrapper, or a subclass with a `step` of its own, is
    called through the front door instead.
    """

    def owner(method: str) -> int | None:
        return next((i for i, base in enumerate(env_type.__mro__) if method in vars(base)), None)

    for outer, inner in (("step", "step_env"), ("reset", "reset_env")):
        outer_depth, inner_depth = owner(outer), owner(inner)
        if inner_depth is None or (outer_depth is not None and outer_depth <= inner_depth):
            return False
    return True
