"""An environment with gymnax's interface, configured and traced once for the engine."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key, PyTree

from jaxrl.config.schema import EnvConfig
from jaxrl.envs import carrying, gymnax_params
from jaxrl.envs.gymnax_calls import GymnaxCalls, declared_observation_space
from jaxrl.envs.gymnax_classes import builtin_name
from jaxrl.envs.interface import JaxEnvironment, Numbers, Outcome, any_key, shorter_limit
from jaxrl.envs.spaces import Percept, Spaces, action_shape, describe_actions, describe_observation
from jaxrl.errors import InputError

_HORIZON_IS_TASK = {"DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc"}


class GymnaxEnvironment(JaxEnvironment):
    def __init__(self, env: Any, defaults: Any, config: EnvConfig) -> None:
        self._overrides = gymnax_params.checked_overrides(defaults, config.params)
        self._params = gymnax_params.replace(defaults, self._overrides)
        own_limit = gymnax_params.time_limit(self._params)
        self.limit = shorter_limit(own_limit, config.time_limit)
        self._builtin = builtin_name(env)
        self.horizon_is_task = self._builtin in _HORIZON_IS_TASK
        self.calls = GymnaxCalls(env, own_limit)

        actions = describe_actions(env.action_space(self._params))
        self._action = action_shape(actions)
        self.numbers = gymnax_params.traceable(env, self._params, self._overrides, self._play)
        # Under jit the Python of the environment runs once, however many programs use it.
        self._traced_reset, self._traced_step = jax.jit(self._reset), jax.jit(self._step)
        self._carried, self.info_shapes = self._shapes()

        observation, mask = self._carried[1]
        if mask is not None and (mask.shape, self._action.shape) != ((actions.size,), ()):
            raise InputError("An action mask needs Discrete actions, and one entry for each.")
        # Only integers can be categories, and building a Box compiles small programs.
        whole = any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(observation))
        declared = declared_observation_space(env, self._params) if whole else None
        self.spaces = Spaces(describe_observation(observation, declared), actions, mask is not None)

    def reset(self, key: Key[Array, ""], numbers: Numbers) -> tuple[PyTree[Array], Percept]:
        return carrying.cast(self._traced_reset(key, numbers), self._carried)

    def step(
        self,
        key: Key[Array, ""],
        state: PyTree[Array],
        action: Array,
        length: Int[Array, ""],
        numbers: Numbers,
    ) -> Outcome:
        outcome = self._traced_step(key, state, action, length, numbers)
        state, percept = carrying.cast((outcome.state, outcome.percept), self._carried)
        return outcome._replace(state=state, percept=percept)

    def params(self, numbers: Numbers) -> Any:
        params = gymnax_params.replace(self._params, numbers)
        if self._builtin == "CartPole-v1":
            return gymnax_params.with_cartpole_sums(params, self._overrides)
        return params

    def _reset(self, key: Array, numbers: Numbers) -> tuple[PyTree[Array], Percept]:
        state, percept = self.calls.reset(key, self.params(numbers))
        self._key_kinds = carrying.key_kinds(state)
        return carrying.without_keys(state), percept

    def _step(
        self, key: Array, state: Any, action: Array, length: Array, numbers: Numbers
    ) -> Outcome:
        state = carrying.with_keys(state, self._key_kinds)
        outcome = self.calls.step(key, state, action, length, self.params(numbers))
        truncated = outcome.truncated
        if self.limit is not None:
            truncated |= (length >= self.limit) & ~outcome.terminated
        return outcome._replace(state=carrying.without_keys(outcome.state), truncated=truncated)

    def _play(self, numbers: Numbers) -> Any:
        """A reset and a step, to be traced and never run."""
        key, idle = any_key(), jnp.zeros_like(self._action)
        start = self._reset(key, numbers)
        return start, self._step(key, start[0], idle, jnp.int32(1), numbers)

    def _shapes(self) -> tuple[carrying.Shapes, dict[str, Any]]:
        """Of the state with the percept, and of `info`. Nothing is compiled."""
        key, length = jax.eval_shape(any_key), jax.ShapeDtypeStruct((), jnp.int32)
        numbers = {name: jax.ShapeDtypeStruct((), jnp.float32) for name in self.numbers}

        def step(carried: carrying.Shapes) -> Outcome:
            return jax.eval_shape(self._traced_step, key, carried[0], self._action, length, numbers)

        start = jax.eval_shape(self._traced_reset, key, numbers)
        carried = carrying.settled(start, lambda carried: step(carried)[:2])
        return carried, step(carried).info
