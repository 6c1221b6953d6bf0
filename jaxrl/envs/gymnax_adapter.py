"""Environments with gymnax's interface, whether `step` returns six values or the older five."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key, PyTree

from jaxrl.config.schema import EnvConfig
from jaxrl.envs import gymnax_params
from jaxrl.envs.gymnax_classes import builtin_name, has_plain_auto_reset
from jaxrl.envs.interface import JaxEnvironment, Numbers, Outcome, shorter_limit
from jaxrl.envs.spaces import (
    MASK_KEY,
    DiscreteActions,
    Percept,
    Spaces,
    describe_actions,
    describe_observation,
)
from jaxrl.errors import InputError
from jaxrl.trees import select

_HORIZON_IS_TASK = {"DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc"}
_BOOKKEEPING = {"terminated", "truncated", "final_observation"}


class GymnaxEnvironment(JaxEnvironment):
    def __init__(self, env: Any, defaults: Any, config: EnvConfig) -> None:
        self.env = env
        self._overrides = gymnax_params.checked_overrides(defaults, config.params)
        self._params = _replace(defaults, self._overrides)
        # The action bounds are compiled in, so what sets them cannot be traced.
        self._dynamics = {
            name: value for name, value in self._overrides.items() if not self._bounds_actions(name)
        }
        self.numbers = gymnax_params.traceable(self._params, self._dynamics)
        limits = (getattr(self._params, name, None) for name in gymnax_params.LIMIT_FIELDS)
        self._own_limit = next((int(limit) for limit in limits if limit is not None), None)
        self.limit = shorter_limit(self._own_limit, config.time_limit)
        self._builtin = builtin_name(env)
        self.horizon_is_task = self._builtin in _HORIZON_IS_TASK
        self.bare = has_plain_auto_reset(type(env))
        self._inspect()

    def reset(self, key: Key[Array, ""], numbers: Numbers) -> tuple[PyTree[Array], Percept]:
        return _cast(self._traced_reset(key, numbers), self._carried)

    def step(
        self,
        key: Key[Array, ""],
        state: PyTree[Array],
        action: Array,
        length: Int[Array, ""],
        numbers: Numbers,
    ) -> Outcome:
        outcome = self._traced_step(key, state, action, length, numbers)
        state, percept = _cast((outcome.state, outcome.percept), self._carried)
        return outcome._replace(state=state, percept=percept)

    def params(self, numbers: Numbers) -> Any:
        params = _replace(self._params, numbers)
        if self._builtin == "CartPole-v1":
            return gymnax_params.with_cartpole_sums(params, self._overrides)
        return params

    def _reset(self, key: Array, numbers: Numbers) -> tuple[PyTree[Array], Percept]:
        params = self.params(numbers)
        observation, state = (self.env.reset_env if self.bare else self.env.reset)(key, params)
        self._key_kinds = [
            jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in jax.tree.leaves(state)
        ]
        return _without_keys(state), self._percept(observation, state, params)

    def _with_keys(self, state: Any) -> Any:
        leaves, structure = jax.tree.flatten(state)
        restored = [
            leaf if kind is None else jax.random.wrap_key_data(leaf, impl=kind)
            for leaf, kind in zip(leaves, self._key_kinds, strict=True)
        ]
        return jax.tree.unflatten(structure, restored)

    def _step(
        self, key: Array, state: Any, action: Array, length: Array, numbers: Numbers
    ) -> Outcome:
        params = self.params(numbers)
        step = self.env.step_env if self.bare else self.env.step
        observation, state, reward, *flags, info = step(key, self._with_keys(state), action, params)
        terminated, truncated = self._ending(flags, state, params, info, length)
        if not self.bare and "final_observation" in info:
            observation = select(terminated | truncated, info["final_observation"], observation)
        if self.limit is not None:
            truncated |= length >= self.limit
        return Outcome(
            _without_keys(state),
            self._percept(observation, state, params),
            jnp.asarray(reward, jnp.float32).reshape(()),
            terminated,
            truncated & ~terminated,
            {name: entry for name, entry in info.items() if name not in _BOOKKEEPING},
        )

    def _ending(
        self, flags: list[Any], state: Any, params: Any, info: Mapping[str, Any], length: Array
    ) -> tuple[Array, Array]:
        """Tell `terminated` from `truncated`, however the environment reports them."""
        if len(flags) == 1 and {"terminated", "truncated"} <= info.keys():
            flags = [info["terminated"], info["truncated"]]
        elif len(flags) == 1 and self.bare and hasattr(self.env, "is_truncated"):
            inherited = self.env.is_truncated.__module__.startswith("gymnax.")
            timed = hasattr(state, "time") and hasattr(params, "max_steps_in_episode")
            flags = [*flags, self.env.is_truncated(state, params) if timed or not inherited else 0]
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
                return Percept(observation, jnp.asarray(observation[MASK_KEY], bool))
        if hasattr(self.env, "action_mask"):
            if "action_mask" not in dir(self.env):  # A wrapper forwards it, but nests the state.
                while hasattr(state, "env_state"):
                    state = state.env_state
            return Percept(observation, jnp.asarray(self.env.action_mask(state, params), bool))
        return Percept(observation)

    def _bounds_actions(self, name: str) -> bool:
        value = self._overrides[name]
        if not isinstance(value, int | float) or name in gymnax_params.LIMIT_FIELDS:
            return False
        now, moved = (
            vars(describe_actions(self.env.action_space(_replace(self._params, {name: each}))))
            for each in (value, value + 1)
        )
        return not all(np.array_equal(now[key], moved[key]) for key in now)

    def _inspect(self) -> None:
        """Learn shapes and dtypes by tracing one reset and one step. Nothing is compiled."""
        params = self.params(self.numbers)
        actions = describe_actions(self.env.action_space(params))
        if isinstance(actions, DiscreteActions):
            action = jax.ShapeDtypeStruct((), jnp.int32)
        else:
            action = jax.ShapeDtypeStruct(actions.low.shape, jnp.float32)
        key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
        length = jax.ShapeDtypeStruct((), jnp.int32)

        # Under jit the Python of the environment runs once, however many programs use it.
        self._traced_reset, self._traced_step = jax.jit(self._reset), jax.jit(self._step)
        numbers = {name: jax.ShapeDtypeStruct((), jnp.float32) for name in self.numbers}
        start = jax.eval_shape(self._traced_reset, key, numbers)
        # A reset often writes 0 where steps write floats, and a loop's carry needs one dtype.
        # One widened array may widen another on the next step.
        self._carried, before = jax.tree.map(_common, start, start), None
        while before is None or jax.tree.leaves(before) != jax.tree.leaves(self._carried[0]):
            before = self._carried[0]
            outcome = jax.eval_shape(self._traced_step, key, before, action, length, numbers)
            self._carried = jax.tree.map(_common, self._carried, (outcome.state, outcome.percept))
        self.info_shapes = outcome.info

        percept = self._carried[1]
        observation = describe_observation(percept.observation, self._declared_space(percept))
        self.spaces = Spaces(observation, actions, masked=percept.mask is not None)
        if percept.mask is not None and (percept.mask.shape, action.shape) != ((actions.size,), ()):
            raise InputError("An action mask needs Discrete actions, and one entry for each.")

        def play(numbers: Numbers) -> Any:
            key = jax.random.key(0, impl="threefry2x32")
            start = self._reset(key, numbers)
            idle = jnp.zeros(action.shape, action.dtype)
            return start, self._step(key, start[0], idle, jnp.int32(1), numbers)

        gymnax_params.refuse_unused(play, self._dynamics)

    def _declared_space(self, percept: Percept) -> Any:
        # Only integers can be categories, and building a Box compiles small programs.
        leaves = jax.tree.leaves(percept.observation)
        if any(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in leaves):
            return self.env.observation_space(self.params(self.numbers))
        return None


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(state: Any) -> Any:
    """Keys in a state travel as plain integers, which a checkpoint can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _replace(params: Any, changes: Mapping[str, Any]) -> Any:
    return dataclasses.replace(params, **changes) if changes else params


def _common(first: Any, second: Any) -> jax.ShapeDtypeStruct:
    if first.shape != second.shape:
        raise ValueError(f"an array of shape {first.shape} after reset is {second.shape} later")
    same = first.dtype == second.dtype
    return jax.ShapeDtypeStruct(
        first.shape, first.dtype if same else jnp.result_type(first, second)
    )


def _cast(tree: Any, shapes: Any) -> Any:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, shapes)
