"""MuJoCo Playground's environments, without its wrapper, whose auto-reset replays one start."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, EncodingConfig, EnvConfig
from jaxrl.envs.jax.brax import BraxEnvironment, refuse_training_wrappers, with_repeats
from jaxrl.envs.jax.params import Found, refusing_params
from jaxrl.envs.protocol import TimeStep, TracedParams
from jaxrl.numerics import trees
from jaxrl.support.components import missing_extra
from jaxrl.support.errors import InputError, did_you_mean


class PlaygroundEnvironment(BraxEnvironment):
    _model_attribute = "_mjx_model"

    def _is_term(self, name: str) -> bool:
        """The manipulation tasks give their terms no prefix."""
        scales = self._env.unwrapped._config.get("reward_config", {}).get("scales", ())
        return name in scales or super()._is_term(name)

    def _to_render(self, state: Any) -> Any:
        return state

    @property
    def _mj_model(self) -> Any:
        return self._env.mj_model


class WarpEnvironment(PlaygroundEnvironment):
    """Warp keeps the contacts of all observers in one pool, which each step fills anew.

    So an observer's state leaves the pool out, and is then reset, saved and split like any other.
    """

    # The pool has room for one set of observers, and would silently drop the contacts of more.
    has_independent_copies = False

    def __init__(
        self, found: Found, config: EnvConfig, encoding: EncodingConfig, **options: Any
    ) -> None:
        import warp

        # It reports each kernel on stdout, which may be a command's JSON.
        warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)
        self._pool: dict[str, Any] = {}
        super().__init__(found, config, encoding, **options)

    def _own_part(self, state: Any) -> Any:
        from mujoco import mjx
        from mujoco.mjx.warp.types import DATA_NON_VMAP

        inner = state.data._impl
        shared = [x for x in DATA_NON_VMAP if isinstance(getattr(inner, x), jax.Array | np.ndarray)]
        if not self._pool:
            with jax.ensure_compile_time_eval():
                sizes = {key: getattr(inner, key) for key in ("naconmax", "naccdmax", "njmax")}
                blank = mjx.make_data(self._env.mj_model, impl="warp", **sizes)._impl
                self._pool = {name: np.asarray(getattr(blank, name)) for name in shared}
        # Flat, as `vmap` has a rule of its own for Warp's data.
        inner = inner.replace(**dict.fromkeys(shared))
        arrays, self._structure = jax.tree.flatten(
            state.replace(data=state.data.replace(_impl=inner))
        )
        return tuple(arrays)

    def _whole(self, state: Any) -> Any:
        state = jax.tree.unflatten(self._structure, state)
        pool = {name: x if x.any() else jnp.zeros_like(x) for name, x in self._pool.items()}
        return state.replace(data=state.data.replace(_impl=state.data._impl.replace(**pool)))


class VisionEnvironment(WarpEnvironment):
    """Its renderer is made for a fixed number of observers, so each number gets its own."""

    def __init__(
        self, found: Found, config: EnvConfig, encoding: EncodingConfig, **options: Any
    ) -> None:
        if not config.id.startswith("playground:") or config.randomize or config.curriculum:
            raise InputError(
                "env: jaxrl makes a vision task for each number of observers, so name it as "
                "env.id=playground:NAME env.params.vision=true, with no env.randomize or "
                "env.curriculum. env.randomize_model does apply."
            )
        self._by_size: dict[int, Any] = {}
        super().__init__(found, config, encoding, **options)

    def check_run(self, config: Config) -> None:
        if config.devices != 1:
            raise InputError("devices: a vision task renders on one device. Set it to 1.")

    def reset(self, keys: Any, traced: TracedParams) -> Any:
        with self._for_batch(len(keys)):
            return super().reset(keys, traced)

    def step(self, keys: Any, *others: Any) -> TimeStep:  # type: ignore[override]
        with self._for_batch(len(keys)):
            return super().step(keys, *others)

    def _trace(self) -> None:
        """Its pictures have the right shape only directly under `vmap`."""

        def alone(method: Callable[..., Any], *arguments: Any) -> Any:
            with self._for_batch(1):
                return trees.take(jax.vmap(method)(*trees.take(arguments, None)), 0)

        self._traced_reset = jax.jit(partial(alone, self._plain_reset))
        self._traced_step = jax.jit(partial(alone, self._plain_step))

    @contextlib.contextmanager
    def _for_batch(self, size: int) -> Iterator[None]:
        if size not in self._by_size:
            with jax.core.eval_context():
                self._by_size[size] = self._remake({"vision_config.nworld": size}).env
        before = self._env, vars(self).get("_traced_reset"), vars(self).get("_traced_step")
        self._env = self._by_size[size]
        self._traced_reset, self._traced_step = self._plain_reset, self._plain_step
        try:
            yield
        finally:
            self._env, self._traced_reset, self._traced_step = before


def find(name: str, params: dict[str, Any]) -> Found:
    with contextlib.redirect_stdout(sys.stderr):  # It prints what it lacks, and what it clones.
        try:
            from mujoco_playground import registry
        except ImportError as error:
            raise missing_extra("playground", "playground", '"mujoco<4"') from error
        if name not in registry.ALL_ENVS:
            hint = did_you_mean(name, registry.ALL_ENVS)
            raise InputError(f"env.id: MuJoCo Playground has no environment {name!r}. {hint}")
        config = registry.get_default_config(name)
        known, changes = flatten(config.to_dict()), flatten(params)
        for key in sorted(changes.keys() - known.keys()):
            hint = did_you_mean(key, known)
            raise InputError(f"env.params.{key}: the environment has no such parameter. {hint}")
        if "impl" in config:
            config.impl = "warp" if changes.get("vision", config.get("vision")) else "jax"
        # A parameter that varies is traced, and the config would take only a float for it.
        traced = {key: changes.pop(key) for key in list(changes) if trees.is_traced(changes[key])}
        with refusing_params(name, params):
            config.update_from_flattened_dict(changes)
            with config.ignore_type():
                config.update_from_flattened_dict(traced)
            _check(config)
            return adapt(registry.load(name, config))


def adapt(env: Any) -> Found:
    refuse_training_wrappers(env, "mujoco_playground.registry.load")
    config = env.unwrapped._config
    _check(config)
    kind: Any = WarpEnvironment if config.get("impl") == "warp" else PlaygroundEnvironment
    kind = VisionEnvironment if config.get("vision") else kind
    adapter = partial(kind, randomizer=_randomizer_of(env.unwrapped))
    return with_repeats(env, config.episode_length, config.get("action_repeat", 1), adapter)


def _randomizer_of(env: Any) -> Any:
    """By its class, so that an object that was passed in has it too. A class has at most one."""
    from mujoco_playground import locomotion, manipulation

    for suite in (locomotion, manipulation):
        for name, randomizer in suite._randomizer.items():
            if isinstance(env, getattr(suite._envs[name], "func", suite._envs[name])):
                return randomizer
    return None


def _check(config: Any) -> None:
    impl = config.get("impl", "jax")
    if impl not in ("jax", "warp"):
        raise InputError(f"env.params.impl: expected jax or warp, not {impl!r}.")
    if config.get("vision") and impl != "warp":
        raise InputError("env.params.impl: a vision task needs warp. Leave it out.")
