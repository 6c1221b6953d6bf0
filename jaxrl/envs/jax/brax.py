"""Brax's environments, without its wrappers, whose auto-reset replays one cached start."""

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key, UInt32

from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.envs.actions import Box
from jaxrl.envs.jax import rendering
from jaxrl.envs.jax.observer import ObserverEnvironment
from jaxrl.envs.jax.params import Found, Limit, checked_count, refusing_params
from jaxrl.envs.protocol import MODEL, Moment, TimeStep, TracedParams
from jaxrl.envs.spaces import View
from jaxrl.numerics import jaxprs, trees
from jaxrl.support.components import import_object, missing_extra
from jaxrl.support.errors import InputError, describe_error, did_you_mean

_EPISODE_LENGTH = 1000  # As in `brax.envs.create`.
_REWARD_TERM = re.compile(r"reward[/_].+|.+_reward")
_LARGEST_SOUND = 1e10
"""Beyond this, MuJoCo itself takes a simulation to be unstable."""
_MOST_FRAMES_A_SECOND = 30
_TRIAL_KEYS: Any = np.zeros((2, 2), np.uint32)


class BraxEnvironment(ObserverEnvironment):
    """MuJoCo Playground's environments have the same interface."""

    has_model = True
    _model_attribute = "sys"

    def __init__(
        self,
        found: Found,
        config: EnvConfig,
        encoding: EncodingConfig,
        *,
        repeats: int,
        randomizer: Callable[..., Any] | None = None,
    ) -> None:
        """`randomizer` is the task's own."""
        self._repeats, self._randomizer = repeats, _chosen_randomizer(config, randomizer)
        super().__init__(found, config, encoding)
        self.reward_terms = tuple(
            name for name, x in self.info_shapes.items() if self._is_term(name) and x.size == 1
        )
        if self._randomizer and encoding.is_new:
            self._check_model_is_read()

    def draw_models(self, keys: UInt32[Array, "observer 2"]) -> TracedParams:
        if self._randomizer is None:
            return {}
        model, axes = self._randomized(keys)
        arrays = zip(jax.tree.leaves(model), axes, strict=True)
        return {MODEL: tuple(jnp.moveaxis(x, axis, 0) for x, axis in arrays if axis is not None)}

    @property
    def frame_rate(self) -> float:  # type: ignore[override]
        return self._steps_a_second / self._frame_skip

    def check_drawable(self) -> None:
        if self._mj_model is None:
            super().check_drawable()
        else:
            rendering.check_opengl()

    def draw(self, moments: Sequence[Moment]) -> Iterator[np.ndarray]:
        states = [self._to_render(self._whole(each.state)) for each in moments[:: self._frame_skip]]
        return rendering.as_frames(rendering.trajectory(self._env.render, states, self._mj_model))

    def _reset(self, key: Key[Array, ""], traced: TracedParams) -> tuple[Any, View]:
        with self._with_model(traced):
            state = self._env.reset(key)
        return self._own_part(state), self._view(state.obs)

    def _step(
        self, key: Key[Array, ""], state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        def advance(state: Any) -> tuple[Any, Any]:
            state = self._env.step(state, action)
            terms = {name: x for name, x in state.metrics.items() if self._is_term(name)}
            return state, (state.reward, terms)

        def repeat(_: Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
            state, earned = advance(loop[0])
            return state, jax.tree.map(jnp.add, loop[1], earned)

        with self._with_model(traced):
            state, (reward, terms) = advance(self._whole(state))
            if self._repeats > 1:
                state, (reward, terms) = jax.lax.fori_loop(
                    1, self._repeats, repeat, (state, (reward, terms))
                )
        # Many tasks end by a comparison, which a NaN never meets, or hide it from their reward.
        numbers = jax.tree.leaves((state.obs, reward))
        is_sound = jnp.array(
            [(abs(x) < _LARGEST_SOUND).all() for x in map(jnp.float32, numbers)]
        ).all()
        reward, terminated = jnp.where(is_sound, reward, jnp.nan), (state.done != 0) | ~is_sound
        # `info["time_out"]` is no guide: the inverted pendulum sets it when the pole falls.
        view, info = self._view(state.obs), {**state.metrics, **terms}
        return TimeStep(self._own_part(state), view, reward, terminated, jnp.asarray(False), info)

    def _action_space(self) -> Box:
        bound = np.ones(self._env.action_size, np.float32)
        return Box(-bound, bound)

    def _step_arguments(self, state: Any) -> tuple[Any, ...]:
        """With a model, so that the step that is traced now is the one that training uses."""
        *others, traced = super()._step_arguments(state)
        one = jax.eval_shape(lambda: trees.take(self.draw_models(_TRIAL_KEYS), 0))
        return *others, traced | dict(one)

    # Where Playground differs.

    def _is_term(self, name: str) -> bool:
        return bool(_REWARD_TERM.fullmatch(name))

    def _own_part(self, state: Any) -> Any:
        """What an observer keeps of the suite's state. `_whole` undoes it."""
        return state

    def _whole(self, state: Any) -> Any:
        return state

    def _to_render(self, state: Any) -> Any:
        return state if self._mj_model is None else state.pipeline_state

    @property
    def _mj_model(self) -> Any:
        return getattr(self._model, "mj_model", None)

    @property
    def _model(self) -> Any:
        return getattr(self._env.unwrapped, self._model_attribute, None)

    @property
    def _steps_a_second(self) -> float:
        return 1 / (float(getattr(self._env, "dt", 1 / 25)) * self._repeats)

    @property
    def _frame_skip(self) -> int:
        return math.ceil(round(self._steps_a_second / _MOST_FRAMES_A_SECOND, 3))

    def _randomized(self, keys: Any) -> tuple[Any, list[int | None]]:
        """The randomiser's model, and for each of its arrays the observer axis, if it has one."""
        assert self._randomizer is not None
        if (nominal := self._model) is None:
            raise InputError(f"env.randomize_model: the task has no {self._model_attribute}.")
        try:
            model, in_axes = self._randomizer(nominal, keys)
            structure: Any = jax.tree.structure(model)
            axes = structure.flatten_up_to(in_axes)
        except Exception as error:
            raise InputError(
                "env.randomize_model: it must take (model, keys) and return a batched model with "
                f"its in_axes, and failed with {describe_error(error)}."
            ) from error
        if all(axis is None for axis in axes):
            raise InputError("env.randomize_model: its in_axes says that no array differs.")
        arrays = jax.tree.leaves_with_path(model), jax.tree.leaves(nominal), axes
        for (path, array), one, axis in zip(*arrays, strict=True):
            shape = list(np.shape(one))
            if axis is not None:
                shape.insert(axis, len(keys))
            if list(np.shape(array)) != shape:
                raise InputError(
                    f"env.randomize_model: by its in_axes, the model{jax.tree_util.keystr(path)} "
                    f"for {len(keys)} keys must have shape {shape}, not {list(np.shape(array))}."
                )
        return model, axes

    def _check_model_is_read(self) -> None:
        """Brax's own pipelines keep copies of many of MuJoCo's arrays, under other names."""
        key, *others, traced = self._step_arguments(self._layout[0])

        def play(model: Any, key: Array, others: Any, traced: Any) -> Any:
            traced = traced | {MODEL: model}
            return self._traced_reset(key, traced), self._traced_step(key, *others, traced)

        def names() -> None:
            model, axes = self._randomized(_TRIAL_KEYS)
            paths = zip(jax.tree.leaves_with_path(model), axes, strict=True)
            drawn.extend(jax.tree_util.keystr(x[0])[1:] for x, axis in paths if axis is not None)

        drawn: list[str] = []
        jax.eval_shape(names)
        are_read = jaxprs.used(play, traced.pop(MODEL), key, others, traced)
        if unread := [name for name, is_read in zip(drawn, are_read, strict=True) if not is_read]:
            problem = f"env.randomize_model: the simulator never reads the model's {unread[0]}."
            problem += " Brax's own pipelines read link.inertia.mass." * ("body_mass" in unread)
            if not any(are_read):
                raise InputError(problem)
            self.warnings.append(problem)

    @contextlib.contextmanager
    def _with_model(self, traced: TracedParams) -> Iterator[None]:
        """The environment has the observer's own model meanwhile, as in the suites' wrappers."""
        if MODEL not in traced:
            yield
            return
        # Drawn again only for the arrays that all observers share. The rest is never computed.
        model, axes = self._randomized(_TRIAL_KEYS)
        (arrays, structure), own, nominal = (
            jax.tree.flatten(model),
            iter(traced[MODEL]),
            self._model,
        )
        arrays = [x if axis is None else next(own) for x, axis in zip(arrays, axes, strict=True)]
        setattr(self._env.unwrapped, self._model_attribute, jax.tree.unflatten(structure, arrays))
        try:
            yield
        finally:
            setattr(self._env.unwrapped, self._model_attribute, nominal)


def _chosen_randomizer(config: EnvConfig, own: Any) -> Any:
    if isinstance(config.randomize_model, str):
        return import_object(config.randomize_model, "env.randomize_model")
    if config.randomize_model and own is None:
        raise InputError(
            f"env.randomize_model: {config.id} has no randomiser of its own. Name a function of "
            "(model, keys), as my_module:function."
        )
    return own if config.randomize_model else None


def find(name: str, params: dict[str, Any]) -> Found:
    with contextlib.redirect_stdout(sys.stderr):  # MuJoCo prints which of its extras it lacks.
        try:
            from brax import envs
        except ImportError as error:
            # Brax 0.14 reads fields that MuJoCo 4 has dropped.
            raise missing_extra("brax", "brax", '"mujoco<4"', '"mujoco-mjx<4"') from error
    if name not in envs._envs:
        hint = did_you_mean(name, envs._envs)
        raise InputError(f"env.id: Brax has no environment {name!r}. {hint}")
    length, repeats = params.pop("episode_length", _EPISODE_LENGTH), params.pop("action_repeat", 1)
    with refusing_params(f"Brax's {name}", params):
        return with_repeats(envs.get_environment(name, **params), length, repeats)


def adapt(env: Any) -> Found:
    refuse_training_wrappers(env, "brax.envs.get_environment")
    return with_repeats(env, _EPISODE_LENGTH, 1)


def with_repeats(
    env: Any, episode_length: Any, action_repeat: Any, adapter: Any = BraxEnvironment
) -> Found:
    """As in Brax's EpisodeWrapper, `episode_length` counts each repeat of an action."""
    length = checked_count(episode_length, "episode_length")
    repeats = checked_count(action_repeat, "action_repeat")
    return Found(env, Limit(math.ceil(length / repeats)), adapter=partial(adapter, repeats=repeats))


def refuse_training_wrappers(env: Any, maker: str) -> None:
    names = []
    while env is not None:
        names.append(type(env).__name__)
        env = vars(env).get("env") or vars(env).get("_env")
    randomizes = any("DomainRandomization" in name for name in names)
    for name in names:
        if name.endswith(("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper")):
            raise InputError(
                f"env: jaxrl batches and resets the environment itself, and {name} is in the way. "
                f"Pass the bare environment, as {maker} makes it."
                + " Give its randomiser as env.randomize_model."
                * randomizes
            )
