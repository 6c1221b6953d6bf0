"""An environment with gymnax's interface, configured and traced once."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key, PyTree

from jaxrl.config.schema import Convention, EncodingConfig, EnvConfig
from jaxrl.envs.composite import describe_actions, refuse_doubtful_order
from jaxrl.envs.info import info_entries
from jaxrl.envs.jax.gymnax import params as gymnax_params
from jaxrl.envs.jax.gymnax import probe
from jaxrl.envs.jax.gymnax.calls import (
    GymnaxCalls,
    builtin_name,
    declared_observation_space,
    layers,
)
from jaxrl.envs.jax.gymnax.random_play import random_episode, run_once
from jaxrl.envs.protocol import (
    JaxEnvironment,
    Numbers,
    Outcome,
    any_key,
    shorter_limit,
    size_key,
    unread_masks,
)
from jaxrl.envs.spaces import Spaces, View, describe_observation
from jaxrl.numerics import trees
from jaxrl.support.errors import InputError
from jaxrl.support.resources import free_host_bytes

_HORIZON_IS_TASK = {"DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc"}
_TRIAL_LIMITS = np.array([1, 2, 4], np.int32)
_RANDOM_EPISODES, _RANDOM_STEPS = 8, 64
_MOST_TO_TRACE_AGAIN = 2000
"""Operations in a step."""
_MOST_TO_WAIT = 10_000
"""Steps, to see whether a limit has been lifted."""


class GymnaxEnvironment(JaxEnvironment):
    def __init__(
        self, found: gymnax_params.Found, config: EnvConfig, encoding: EncodingConfig
    ) -> None:
        env, self.warnings, conventions = found.env, [], encoding.conventions
        self._overrides = gymnax_params.checked_overrides(found)
        self._params = gymnax_params.replace(found.defaults, self._overrides)
        self._builtin = builtin_name(env)
        self.horizon_is_task = self._builtin in _HORIZON_IS_TASK
        self.calls, self.limit = GymnaxCalls(env, Convention.ONE_MASK_NAME in conventions), None
        self.carried = encoding.carried or ()

        space = env.action_space(self._params)
        self._action = describe_actions(space).env_shapes()
        self.numbers = gymnax_params.traceable(env, self._params, self._overrides, self._play)
        self._trace()
        self._layout, self.info_shapes = self._shapes()
        self._size_key = size_key(config.params)
        self.require_room(_RANDOM_EPISODES)

        observation, mask = self._layout[1]
        actions = describe_actions(space, mask, config.mask_layout)
        # Only integers and images need their space, and building a Box compiles small programs.
        leaves = jax.tree.leaves(observation)
        needed = any(jnp.issubdtype(x.dtype, jnp.integer) or x.ndim > 1 for x in leaves)
        declared = declared_observation_space(env, self._params) if needed else None
        fields = describe_observation(observation, declared)
        self.spaces = Spaces(fields, actions, mask, self.calls.mask_key(observation))
        in_state = [name.rpartition("/")[2] for name, _ in info_entries(self._state_types)]
        if mask is None and actions.deviations < actions.size:
            returned = [*dict(info_entries(observation)), *self.info_shapes]
            remedy = "return the mask from a method action_mask(state, params)"
            self.warnings += unread_masks(returned, [*in_state, *dir(env)], remedy)
        for name in (type(layer).__name__ for layer in layers(env)):
            if "normali" in name.lower() and "count" in in_state:  # As in PureJaxRL.
                self._refuse_normalizer(name, "rew" in name.lower(), encoding.is_new)

        self.calls.own_limit = self._own_limit(Convention.DECLARED_LIMIT in conventions)
        self.limit = shorter_limit(self.calls.own_limit, config.time_limit)
        if self.calls.own_limit is not None and not self.calls.has_two_flags:
            self._trace()  # Its one flag is read by the limit.
        if encoding.is_new:
            refuse_doubtful_order(space, actions, config.mask_layout)
            # Our adapters and gymnax's own tasks and wrappers are known to be sound.
            if any(not type(x).__module__.startswith(("jaxrl.", "gymnax.")) for x in layers(env)):
                self._probe(found.defaults)

    @property
    def state_bytes(self) -> int:
        return trees.byte_count(self._layout[0])

    def require_room(self, observers: int) -> None:
        """Call before playing that many, whether together or in turn."""
        each, free = trees.byte_count(self._layout), free_host_bytes()
        if observers * each > free:
            advice = f"Lower {self._size_key}." if self._size_key else "Choose another env.id."
            raise InputError(
                f"Each observer of the environment would need {each / 2**30:,.1f} GiB of memory, "
                f"{observers} are needed to try it, and {free / 2**30:,.1f} GiB is free. {advice}"
            )

    def random_observations(self) -> Iterator[Any]:
        def play(index: Array) -> Any:
            reset_key, key = jax.random.split(jax.random.fold_in(any_key(), index))
            start = self.reset(reset_key, self.numbers)
            step = partial(self.step, numbers=self.numbers)
            return random_episode(start, step, self.spaces.actions, key, _RANDOM_STEPS)[1]

        yield run_once(play, np.arange(_RANDOM_EPISODES))

    def reset(self, key: Key[Array, ""], numbers: Numbers) -> tuple[PyTree[Array], View]:
        return _cast(self._traced_reset(key, numbers), self._layout)

    def step(
        self,
        key: Key[Array, ""],
        state: PyTree[Array],
        action: Array,
        length: Int[Array, ""],
        numbers: Numbers,
    ) -> Outcome:
        outcome = self._traced_step(key, state, action, length, numbers)
        state, view = _cast((outcome.state, outcome.view), self._layout)
        truncated = outcome.truncated
        if self.limit is not None:
            truncated |= (length >= self.limit) & ~outcome.terminated
        restart = outcome.restart if self.carried else None
        restart = restart and (restart[0], _cast(restart[1], self._layout[1]))
        return outcome._replace(state=state, view=view, truncated=truncated, restart=restart)

    def params(self, numbers: Numbers) -> Any:
        params = gymnax_params.replace(self._params, numbers)
        if self._builtin == "CartPole-v1":
            return gymnax_params.with_cartpole_sums(params, self._overrides)
        return params

    def _probe(self, defaults: Any) -> None:
        key, length = jax.eval_shape(any_key), jax.ShapeDtypeStruct((), jnp.int32)
        numbers = {name: jax.ShapeDtypeStruct((), jnp.float32) for name in self.numbers}
        stepping = key, self._layout[0], self._action, length, numbers
        if len(self._traced_step.trace(*stepping).jaxpr.eqns) <= _MOST_TO_TRACE_AGAIN:
            calls: Any = {"step": (self._step, stepping), "reset": (self._reset, (key, numbers))}
            self.warnings += probe.tracing_warnings(calls)
        for name, default in gymnax_params.limit_fields(defaults).items():
            wanted = min(self._overrides.get(name, 0), self.limit or 0)
            is_raised = 1 < default < min(wanted - 1, _MOST_TO_WAIT)
            if is_raised and probe.usual_length(self, default + 2) in (default, default + 1):
                raise InputError(
                    f"env.params.{name} has no effect: the environment's own code still ends its "
                    f"episodes after {default:,} steps."
                )
        if not self.calls.bare:
            self.carried = ("anything",)  # So that steps say where it resets itself.
            known = self._state_types, self.calls.own_limit, self.calls.shows_its_resets
            carried = probe.carried_state(self, *known)
            self.carried, self.needs_carrying = tuple(carried), any(carried.values())
        if self.needs_carrying and self.limit != self.calls.own_limit:
            raise InputError(
                f"env.time_limit: the environment carries {', '.join(self.carried)} from one "
                "episode to the next, and cutting one off would reset that. Let it end its own."
            )

    def _reset(self, key: Array, numbers: Numbers) -> tuple[PyTree[Array], View]:
        state, view = self.calls.reset(key, self.params(numbers))
        self._state_types = jax.tree.map(jax.typeof, state)
        return trees.without_keys(state), view

    def _step(
        self, key: Array, state: Any, action: Array, length: Array, numbers: Numbers
    ) -> Outcome:
        state = trees.with_keys(state, self._state_types)
        outcome = self.calls.step(key, state, action, length, self.params(numbers))
        return outcome._replace(state=trees.without_keys(outcome.state))

    def _trace(self) -> None:
        """Under jit the Python of the environment runs once, however many programs use it."""
        self._traced_reset = jax.jit(lambda *given: self._reset(*given))
        self._traced_step = jax.jit(lambda *given: self._step(*given))

    def _own_limit(self, is_believed: bool) -> int | None:
        """The length of the longest episode, from a field that really sets it."""
        limits = gymnax_params.limit_fields(self._params)
        inherited = gymnax_params.inherits_limit(self._params)
        first = next(iter(limits.values()), None)
        if self.calls.uses_gymnaxs_limit and inherited and hasattr(self._state_types, "time"):
            self.warnings.append(
                "Every episode lasts one step, as the parameters inherit max_steps_in_episode = 1 "
                "from gymnax. If that is not meant, set env.params.max_steps_in_episode."
            )
            return 1
        is_ours = isinstance(self._params, gymnax_params.Limit) or self._builtin is not None
        if is_believed or is_ours or (self.calls.uses_gymnaxs_limit and not inherited):
            return first
        for name, limit in limits.items():
            overrun = self._overrun(name, doubtful=inherited)
            if overrun is not None or name in self._overrides:
                return limit + (overrun or 0)
        if limits and not inherited:
            self.warnings.append(
                f"The environment's episodes do not end after {' or '.join(limits)} steps, so "
                "that is not taken for a time limit. env.time_limit sets one."
            )
        return None

    def _overrun(self, name: str, doubtful: bool) -> int | None:
        """Set a field to a few steps, and see by how many episodes outlast it: 0, 1 or None."""

        def play(trial: tuple[Array, Array]) -> Array:
            numbers = {**self.numbers, name: trial[1]}
            reset_key, key = jax.random.split(jax.random.fold_in(any_key(), trial[0]))

            def step(key: Array, state: Any, action: Array, length: Array) -> Outcome:
                outcome = self._step(key, state, action, length, numbers)
                state, view = _cast((outcome.state, outcome.view), self._layout)
                return outcome._replace(state=state, view=view)

            start = _cast(self._reset(reset_key, numbers), self._layout)
            return random_episode(start, step, self.spaces.actions, key, trial[1] + 2)[0]

        episodes, limits = np.meshgrid(np.arange(_RANDOM_EPISODES), _TRIAL_LIMITS)
        try:
            lengths = run_once(play, (episodes.ravel(), limits.ravel()))
        except (TypeError, ValueError, IndexError):
            return 0  # It is read in Python, for instance to size an array.
        lengths = lengths.reshape(limits.shape)
        overrun = max(int((lengths - limits).max()), 0)
        has_effect = (lengths != lengths[:1]).any()  # Very short episodes never reach it.
        return overrun if overrun < 2 and (has_effect or not doubtful) else None

    def _play(self, numbers: Numbers) -> Any:
        """A reset and a step, to be traced and never run."""
        key, idle = any_key(), jax.tree.map(jnp.zeros_like, self._action)
        start = self._reset(key, numbers)
        return start, self._step(key, start[0], idle, jnp.int32(1), numbers)

    def _shapes(self) -> tuple[Any, dict[str, Any]]:
        """Of the state with the view, and of `info`. Nothing is compiled."""
        key, length = jax.eval_shape(any_key), jax.ShapeDtypeStruct((), jnp.int32)
        numbers = {name: jax.ShapeDtypeStruct((), jnp.float32) for name in self.numbers}

        start = jax.eval_shape(self._traced_reset, key, numbers)
        shapes = _widest(start, start)
        # Widen dtypes until a step changes none: a reset often writes 0 where steps write floats.
        while True:
            after = jax.eval_shape(self._traced_step, key, shapes[0], self._action, length, numbers)
            wider = _widest(shapes, after[:2])
            if jax.tree.leaves(wider) == jax.tree.leaves(shapes):
                return shapes, after.info
            shapes = wider


def _cast(tree: Any, shapes: Any) -> Any:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, shapes)


def _widest(before: Any, after: Any) -> Any:
    def common(path: Any, first: Any, second: Any) -> jax.ShapeDtypeStruct:
        if first.shape != second.shape:
            name = ("" if path[0].idx else "state") + jax.tree_util.keystr(path[1:])
            raise ValueError(
                f"the {name.lstrip('.')} of shape {first.shape} after reset is {second.shape} later"
            )
        dtype = first.dtype if first.dtype == second.dtype else jnp.result_type(first, second)
        return jax.ShapeDtypeStruct(first.shape, dtype)

    return jax.tree.map_with_path(common, before, after)
