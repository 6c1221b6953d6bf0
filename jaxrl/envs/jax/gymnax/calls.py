"""Calling an environment in any version of gymnax's interface, and reading what it returns."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key

from jaxrl.envs.protocol import Outcome
from jaxrl.envs.spaces import MASK_NAMES, View, as_mask, entry
from jaxrl.numerics.trees import select
from jaxrl.support.errors import InputError

_BOOKKEEPING = {"terminated", "truncated", "final_observation"}


class GymnaxCalls:
    def __init__(self, env: Any, one_mask_name: bool) -> None:
        self._env, self._one_mask_name = env, one_mask_name
        self._mask_names = MASK_NAMES[:1] if one_mask_name else MASK_NAMES
        self.bare = has_plain_auto_reset(type(env))
        self.has_two_flags, self.shows_its_resets = True, False
        """Found out when a step is first traced."""
        self.own_limit: int | None = None
        """The step at which a `done` that includes the time limit means that limit."""

    @property
    def uses_gymnaxs_limit(self) -> bool:
        rule = getattr(self._env, "is_truncated", None)
        return self.bare and getattr(rule, "__module__", "").startswith("gymnax.")

    def mask_key(self, observation: Any) -> str | None:
        if self._one_mask_name and not isinstance(observation, Mapping):
            return None
        return next((n for n in self._mask_names if entry(observation, n) is not None), None)

    def reset(self, key: Key[Array, ""], params: Any) -> tuple[Any, View]:
        observation, state = (self._env.reset_env if self.bare else self._env.reset)(key, params)
        return state, self._percept(observation, state, params)

    def step(
        self, key: Key[Array, ""], state: Any, action: Array, length: Int[Array, ""], params: Any
    ) -> Outcome:
        step = self._env.step_env if self.bare else self._env.step
        observation, state, reward, *flags, info = step(key, state, action, params)
        terminated, truncated = self._ending(flags, state, params, info, length)
        view = shown = self._percept(observation, state, params)
        self.shows_its_resets = not self.bare and "final_observation" in info
        if self.shows_its_resets:
            observation = select(terminated | truncated, info["final_observation"], observation)
            view = self._percept(observation, state, params)
        is_over = _one_number("done flag", flags[0], bool) | _one_number(
            "done flag", flags[-1], bool
        )
        return Outcome(
            state,
            view,
            _one_number("reward", reward, jnp.float32),
            terminated,
            truncated & ~terminated,
            {name: entry for name, entry in info.items() if name not in _BOOKKEEPING},
            None if self.bare else (is_over, shown),
        )

    def _ending(
        self, flags: list[Any], state: Any, params: Any, info: Mapping[str, Any], length: Array
    ) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
        """Tell `terminated` from `truncated`, however the environment reports them."""
        if len(flags) == 1 and {"terminated", "truncated"} <= info.keys():
            flags = [info["terminated"], info["truncated"]]
        elif len(flags) == 1 and self.bare and hasattr(self._env, "is_truncated"):
            timed = hasattr(state, "time") and hasattr(params, "max_steps_in_episode")
            can_tell = timed or not self.uses_gymnaxs_limit
            flags = [*flags, self._env.is_truncated(state, params) if can_tell else 0]
        first, last = (_one_number("done flag", flags[i], bool) for i in (0, -1))
        self.has_two_flags = len(flags) == 2
        if self.has_two_flags:
            return first, last
        # The older interface folds the time limit into `done`. It can be told apart, but
        # bootstrapping also needs the final observation, which an auto-reset hides.
        limit = self.own_limit if self.bare or "final_observation" in info else None
        truncated = jnp.asarray(False) if limit is None else length >= limit
        return first & ~truncated, truncated

    def _percept(self, observation: Any, state: Any, params: Any) -> View:
        observation = dict(observation) if isinstance(observation, Mapping) else observation
        if key := self.mask_key(observation):
            return View(observation, as_mask(entry(observation, key), jnp))
        for name in self._mask_names:
            if (method := getattr(self._env, name, None)) is not None:
                if name not in dir(self._env):  # A wrapper forwards it, but nests the state.
                    while hasattr(state, "env_state"):
                        state = state.env_state
                return View(observation, as_mask(method(state, params), jnp))
        return View(observation)


def _one_number(name: str, value: Any, dtype: Any) -> Array:
    array = jnp.asarray(value, dtype)
    if array.size != 1:
        raise InputError(f"The step's {name} must be one number, and has shape {array.shape}.")
    return array.reshape(())


def declared_observation_space(env: Any, params: Any) -> Any:
    """None for an environment that declares none, which it need not."""
    try:
        space = env.observation_space
        return space(params) if callable(space) else space
    except (NotImplementedError, AttributeError, TypeError):
        return None


def layers(env: Any) -> list[Any]:
    """Each wrapper from the outermost in, and then the environment itself."""
    inner = getattr(env, "__dict__", {}).get("_env")
    return [env] if inner is None else [env, *layers(inner)]


def builtin_name(env: Any) -> str | None:
    """The id of the gymnax environment that this is, or wraps."""
    env = layers(env)[-1]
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
