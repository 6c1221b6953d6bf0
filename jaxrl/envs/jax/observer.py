"""The batched protocol, for a suite that gives one observer as pure functions."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key, PyTree

from jaxrl.config.schema import Convention, EncodingConfig, EnvConfig
from jaxrl.envs.actions import Actions, describe_actions, refuse_doubtful_order
from jaxrl.envs.info import MASK_NAMES, info_entries
from jaxrl.envs.jax import rendering
from jaxrl.envs.jax.params import Found, can_be_traced, checked_overrides, replace
from jaxrl.envs.protocol import (
    MODEL,
    JaxEnvironment,
    Moment,
    TimeStep,
    TracedParams,
    any_key,
    shorter_limit,
    size_key,
    unread_masks,
)
from jaxrl.envs.spaces import Spaces, View, as_mask, describe_observation, entry
from jaxrl.envs.variation import Variation, takes_real
from jaxrl.numerics import jaxprs, trees
from jaxrl.numerics.compiling import run_once
from jaxrl.support.errors import InputError, describe_error
from jaxrl.support.resources import free_host_bytes

RANDOM_EPISODES, _RANDOM_STEPS = 8, 64


class ObserverEnvironment(JaxEnvironment):
    """A subclass writes `_reset`, `_step` and `_action_space`. Each is traced only once."""

    def __init__(self, found: Found, config: EnvConfig, encoding: EncodingConfig) -> None:
        self._env, self.warnings, self.limit = found.env, [], None
        self._overrides = checked_overrides(found)
        self._params = replace(found.defaults, self._overrides)
        self._conventions, self.carried = encoding.conventions, encoding.carried or ()
        space = self._action_space()
        self._action = describe_actions(space).env_shapes()
        self._remake, self._vary = found.remake, partial(self._with_params, found.fields)
        self.variation = Variation.of(config, partial(self._is_real, found))
        self.traced_params = self._traceable()
        self._trace_variation(found.fields)
        self._trace()
        self._layout, self.info_shapes = self._shapes()
        self._size_key = size_key(config.params)
        self.require_room(RANDOM_EPISODES)

        observation, mask = self._layout[1]
        actions = describe_actions(space, mask, config.mask_layout)
        # Only integers and images need their space, and building a Box compiles small programs.
        leaves = jax.tree.leaves(observation)
        needed = any(jnp.issubdtype(x.dtype, jnp.integer) or x.ndim > 1 for x in leaves)
        fields = describe_observation(observation, self._observation_space() if needed else None)
        self.spaces = Spaces(fields, actions, mask, self._mask_key(observation))
        if mask is None and actions.deviations < actions.size:
            returned = [*dict(info_entries(observation)), *self.info_shapes]
            method = "get_avail_actions(state)" if self.roster else "action_mask(state, params)"
            remedy = f"return the mask from a method {method}"
            kept = [x for x in (*self._state_names, *dir(self._env)) if x != "get_avail_actions"]
            self.warnings += unread_masks(returned, kept, remedy)
        self.own_limit = self._find_limit()
        self.limit = shorter_limit(self.own_limit, config.time_limit)
        if encoding.is_new:
            refuse_doubtful_order(space, actions, config.mask_layout)

    # What a suite writes.

    @abstractmethod
    def _reset(self, key: Key[Array, ""], traced: TracedParams) -> tuple[PyTree[Array], View]: ...

    @abstractmethod
    def _step(
        self, key: Key[Array, ""], state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        """Its reward and flags may be anything that converts to one number."""

    @abstractmethod
    def _action_space(self) -> Any: ...

    def _observation_space(self) -> Any:
        return None

    def _traceable(self) -> TracedParams:
        return {}

    def _rendered_state(self, state: Any) -> Any:
        return state

    def _find_limit(self) -> int | None:
        return self._params.max_steps_in_episode

    def _view(self, observation: Any) -> View:
        """With the mask that the observation holds, if it holds one."""
        observation = dict(observation) if isinstance(observation, Mapping) else observation
        key = self._mask_key(observation)
        return View(observation, key and as_mask(entry(observation, key), jnp))

    # The protocol.

    def reset(self, keys: Key[Array, " observer"], traced: TracedParams) -> tuple[Any, View]:
        return jax.vmap(self.reset_one, in_axes=(0, _observer_axes(traced)))(keys, traced)

    def step(
        self,
        keys: Key[Array, " observer"],
        state: PyTree[Array],
        action: Any,
        length: Int[Array, " observer"],
        traced: TracedParams,
    ) -> TimeStep:
        step = jax.vmap(self.step_one, in_axes=(0, 0, 0, 0, _observer_axes(traced)))
        return step(keys, state, action, length, traced)

    def check_drawable(self) -> None:
        if not callable(getattr(self._env, "render", None)):
            raise InputError(
                "The environment cannot be drawn. Give it a method render(state) that returns an "
                "array of shape (height, width, 3)."
            )
        state, view = run_once(self.reset_one, any_key(), self.traced_params)
        try:
            next(self.draw([Moment(state, view.observation, self.traced_params)]))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The environment's render raised {describe_error(error)}.") from error

    def draw(self, moments: Sequence[Moment]) -> Iterator[np.ndarray]:
        def picture(moment: Moment) -> Any:
            state = trees.with_keys(jax.device_put(moment.state), self._state_types)
            with self._vary(moment.traced) as traced:
                return rendering.picture(
                    self._env.render, self._rendered_state(state), self.params(traced)
                )

        return rendering.as_frames(map(picture, moments))

    def params(self, traced: TracedParams) -> Any:
        return replace(self._params, traced)

    def random_observations(self) -> Iterator[Any]:
        yield self.play_at_random(RANDOM_EPISODES, _RANDOM_STEPS)[1]

    @property
    def state_bytes(self) -> int:
        return trees.byte_count(self._layout[0])

    # One observer, which compiles sooner than a batch.

    def reset_one(self, key: Key[Array, ""], traced: TracedParams) -> tuple[Any, View]:
        return _cast(self._traced_reset(key, traced), self._layout)

    def step_one(
        self, key: Key[Array, ""], state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        step = self._traced_step(key, state, action, length, traced)
        state, view = _cast((step.state, step.view), self._layout)
        truncated = step.truncated
        if self.limit is not None:
            truncated |= (length >= self.limit) & ~step.terminated
        restart = step.restart if self.carried else None
        restart = restart and (restart[0], _cast(restart[1], self._layout[1]))
        return step._replace(state=state, view=view, truncated=truncated, restart=restart)

    def play_at_random(self, episodes: int, horizon: Any, **changes: Any) -> tuple[Any, Any]:
        """Each episode's length, and the largest magnitude in each array of its observations.

        `horizon`, and each of the params in `changes`, may be one number or one for each episode.
        """

        def peaks(view: View) -> Any:
            return jax.tree.map(lambda x: abs(x.astype("f4")).max(initial=0), view.observation)

        def play(row: tuple[Array, Array, Any]) -> tuple[Array, Any]:
            traced = {**self.traced_params, **row[2]}
            reset_key, key = jax.random.split(jax.random.fold_in(any_key(), row[0]))

            def advance(loop: tuple[Any, ...]) -> tuple[Any, ...]:
                length, _, state, view, seen = loop
                action_key, step_key = jax.random.split(jax.random.fold_in(key, length))
                action = random_action(self.spaces.actions, action_key, view)
                step = self.step_one(step_key, state, action, length + 1, traced)
                seen = jax.tree.map(jnp.maximum, seen, peaks(step.view))
                return length + 1, step.terminated | step.truncated, step.state, step.view, seen

            state, view = self.reset_one(reset_key, traced)
            first = (jnp.int32(0), jnp.asarray(False), state, view, peaks(view))
            last = jax.lax.while_loop(lambda loop: ~loop[1] & (loop[0] < row[1]), advance, first)
            return last[0], last[-1]

        columns = np.arange(episodes) % RANDOM_EPISODES, horizon, changes
        rows = jax.tree.map(lambda column: np.broadcast_to(column, episodes), columns)
        return run_once(partial(jax.lax.map, play), rows)

    def require_room(self, observers: int) -> None:
        """Call before playing that many, whether together or in turn."""
        each, free = trees.byte_count(self._layout), free_host_bytes()
        if observers * each > free:
            advice = f"Lower {self._size_key}." if self._size_key else "Choose another env.id."
            raise InputError(
                f"Each observer of the environment would need {each / 2**30:,.1f} GiB of memory, "
                f"{observers} are needed to try it, and {free / 2**30:,.1f} GiB is free. {advice}"
            )

    @property
    def _state_names(self) -> list[str]:
        return [name.rpartition("/")[2] for name, _ in info_entries(self._state_types)]

    @property
    def _mask_names(self) -> tuple[str, ...]:
        return MASK_NAMES[:1] if Convention.ONE_MASK_NAME in self._conventions else MASK_NAMES

    def _mask_key(self, observation: Any) -> str | None:
        if Convention.ONE_MASK_NAME in self._conventions and not isinstance(observation, Mapping):
            return None
        return next((x for x in self._mask_names if entry(observation, x) is not None), None)

    def _plain_reset(self, key: Array, traced: TracedParams) -> tuple[PyTree[Array], View]:
        """With keys as plain integers, which a checkpoint can hold."""
        with self._vary(traced) as traced:
            state, view = self._reset(key, traced)
        self._state_types = jax.tree.map(jax.typeof, state)
        return trees.without_keys(state), view

    def _plain_step(
        self, key: Array, state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        with self._vary(traced) as traced:
            step = self._step(
                key, trees.with_keys(state, self._state_types), action, length, traced
            )
        terminated, truncated = (one_number("done flag", flag, bool) for flag in step[3:5])
        return step._replace(
            state=trees.without_keys(step.state),
            reward=one_number("reward", step.reward, jnp.float32),
            terminated=terminated,
            truncated=truncated & ~terminated,
        )

    def _play_once(self, traced: TracedParams) -> Any:
        key, idle = any_key(), jax.tree.map(jnp.zeros_like, self._action)
        start = self._plain_reset(key, traced)
        return start, self._plain_step(key, start[0], idle, jnp.int32(1), traced)

    def _is_real(self, found: Found, name: str) -> bool:
        if name in found.fields:
            return not isinstance(self._overrides[name], int)
        if found.constructor is None or "." in name:
            return True
        return takes_real(found.constructor, name)

    def _trace_variation(self, fields: Mapping[str, Any]) -> None:
        """Every parameter that varies must be traced, those of the constructor too."""
        for part in self.variation:
            name = part.name
            if name in fields and type(self._overrides[name]) is int and not part.is_whole:
                raise InputError(f"{part.key}: it is a whole number, so each value must be too.")
            if name not in fields and can_be_traced(self._play_once, name, part.nominal):
                spaces = repr(describe_actions(self._action_space()))
                with self._vary({name: part.opposite}):
                    if repr(describe_actions(self._action_space())) == spaces:
                        self.traced_params = {**self.traced_params, name: part.nominal}
            if name in self.traced_params and not jaxprs.depends(
                self._play_once, {name: np.float32(part.nominal)}
            ):
                raise InputError(f"{part.key}: the environment never reads this parameter.")
            if name not in self.traced_params:
                raise InputError(
                    f"{part.key} cannot change between episodes, as it is compiled in: it sets a "
                    "shape, a limit or the actions' bounds, or is read outside JAX. For a MuJoCo "
                    "model's masses, frictions and gains, use env.randomize_model."
                )

    @contextmanager
    def _with_params(self, fields: Mapping[str, Any], traced: TracedParams) -> Iterator[Any]:
        """Gives the traced fields. For any others, the environment is made again meanwhile.

        Its constructor thus sees them too, and fails if it needs their values to be known.
        """
        whole = {part.name for part in self.variation if part.is_whole}
        traced = {k: jnp.asarray(x).astype("i4") if k in whole else x for k, x in traced.items()}
        names = traced.keys() & self.variation.nominal.keys() - fields.keys()
        keywords = {name: traced.pop(name) for name in sorted(names)}
        before = self._env, self._params
        if keywords:
            with jax.ensure_compile_time_eval():
                found = self._remake(keywords)
                self._env, self._params = (
                    found.env,
                    replace(found.defaults, checked_overrides(found)),
                )
        try:
            yield traced
        finally:
            self._env, self._params = before

    def _trace(self) -> None:
        """Under jit the Python of the environment runs once, however many programs use it."""
        self._traced_reset: Any = jax.jit(lambda *arguments: self._plain_reset(*arguments))
        self._traced_step: Any = jax.jit(lambda *arguments: self._plain_step(*arguments))

    def _step_arguments(self, state: Any) -> tuple[Any, ...]:
        """Their shapes. A reset takes the first and the last."""
        key, length = jax.eval_shape(any_key), jax.ShapeDtypeStruct((), jnp.int32)
        traced = {name: jax.ShapeDtypeStruct((), jnp.float32) for name in self.traced_params}
        return key, state, self._action, length, traced

    def _shapes(self) -> tuple[Any, dict[str, Any]]:
        """Of the state with the view, and of `info`. Nothing is compiled."""
        key, *_, traced = self._step_arguments(None)
        start = jax.eval_shape(self._traced_reset, key, traced)
        shapes = _widest(start, start)
        # Widen dtypes until a step changes none: a reset often writes 0 where steps write floats.
        while True:
            after = jax.eval_shape(self._traced_step, *self._step_arguments(shapes[0]))
            wider = _widest(shapes, after[:2])
            if jax.tree.leaves(wider) == jax.tree.leaves(shapes):
                return shapes, after.info
            shapes = wider


def one_number(name: str, value: Any, dtype: Any) -> Array:
    array = jnp.asarray(value, dtype)
    if array.size != 1:
        raise InputError(f"The step's {name} must be one number, and has shape {array.shape}.")
    return array.reshape(())


def random_action(actions: Actions, key: Key[Array, ""], view: View) -> Any:
    noise = actions.noise(jax.random.uniform(key, (actions.noise_size,), jnp.float32, 1e-7))
    # A clipped policy often takes the bounds themselves, and so does wider noise.
    wider = np.arange(actions.noise_size) >= actions.noise_size - actions.deviations
    return actions.for_env(actions.random(noise * (1 + 3 * wider), actions.flat_mask(view.mask)))


def _observer_axes(traced: TracedParams) -> dict[str, int | None]:
    return {name: 0 if name == MODEL or jnp.ndim(x) else None for name, x in traced.items()}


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
