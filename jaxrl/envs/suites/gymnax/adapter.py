"""An environment with gymnax's interface, configured and traced once."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key, PyTree

from jaxrl import trees
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.composite import describe_actions
from jaxrl.envs.interface import JaxEnvironment, Numbers, Outcome, any_key, shorter_limit
from jaxrl.envs.spaces import Percept, Spaces, describe_observation
from jaxrl.envs.suites.gymnax import params as gymnax_params
from jaxrl.envs.suites.gymnax.calls import GymnaxCalls, builtin_name, declared_observation_space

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

        space = env.action_space(self._params)
        self._action = describe_actions(space).env_shapes()
        self.numbers = gymnax_params.traceable(env, self._params, self._overrides, self._play)
        # Under jit the Python of the environment runs once, however many programs use it.
        self._traced_reset, self._traced_step = jax.jit(self._reset), jax.jit(self._step)
        self._carried, self.info_shapes = self._shapes()

        observation, mask = self._carried[1]
        actions = describe_actions(space, mask, config.mask_layout)
        # Only integers can be categories, and building a Box compiles small programs.
        whole = any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(observation))
        declared = declared_observation_space(env, self._params) if whole else None
        self.spaces = Spaces(describe_observation(observation, declared), actions, mask)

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
        params = gymnax_params.replace(self._params, numbers)
        if self._builtin == "CartPole-v1":
            return gymnax_params.with_cartpole_sums(params, self._overrides)
        return params

    def _reset(self, key: Array, numbers: Numbers) -> tuple[PyTree[Array], Percept]:
        state, percept = self.calls.reset(key, self.params(numbers))
        self._state_types = jax.tree.map(jax.typeof, state)
        return trees.without_keys(state), percept

    def _step(
        self, key: Array, state: Any, action: Array, length: Array, numbers: Numbers
    ) -> Outcome:
        state = trees.with_keys(state, self._state_types)
        outcome = self.calls.step(key, state, action, length, self.params(numbers))
        truncated = outcome.truncated
        if self.limit is not None:
            truncated |= (length >= self.limit) & ~outcome.terminated
        return outcome._replace(state=trees.without_keys(outcome.state), truncated=truncated)

    def _play(self, numbers: Numbers) -> Any:
        """A reset and a step, to be traced and never run."""
        key, idle = any_key(), jax.tree.map(jnp.zeros_like, self._action)
        start = self._reset(key, numbers)
        return start, self._step(key, start[0], idle, jnp.int32(1), numbers)

    def _shapes(self) -> tuple[Any, dict[str, Any]]:
        """Of the state with the percept, and of `info`. Nothing is compiled."""
        key, length = jax.eval_shape(any_key), jax.ShapeDtypeStruct((), jnp.int32)
        numbers = {name: jax.ShapeDtypeStruct((), jnp.float32) for name in self.numbers}

        start = jax.eval_shape(self._traced_reset, key, numbers)
        shapes = jax.tree.map(_common, start, start)
        # Widen dtypes until a step changes none: a reset often writes 0 where steps write floats.
        while True:
            after = jax.eval_shape(self._traced_step, key, shapes[0], self._action, length, numbers)
            wider = jax.tree.map(_common, shapes, after[:2])
            if jax.tree.leaves(wider) == jax.tree.leaves(shapes):
                return shapes, after.info
            shapes = wider


def _cast(tree: Any, shapes: Any) -> Any:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, shapes)


def _common(first: Any, second: Any) -> jax.ShapeDtypeStruct:
    if first.shape != second.shape:
        raise ValueError(f"an array of shape {first.shape} after reset is {second.shape} later")
    dtype = first.dtype if first.dtype == second.dtype else jnp.result_type(first, second)
    return jax.ShapeDtypeStruct(first.shape, dtype)
