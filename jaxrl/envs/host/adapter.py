"""Ordinary Python environments, which run on the host."""

import contextlib
import copy
import difflib
import gc
import inspect
import math
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces, wrappers

from jaxrl.config.schema import Convention, EncodingConfig, EnvConfig
from jaxrl.envs.actions import describe_actions, refuse_doubtful_order
from jaxrl.envs.host.copying import Instance
from jaxrl.envs.host.making import Maker, first_env
from jaxrl.envs.host.objects import layers
from jaxrl.envs.host.pettingzoo import PettingZooMaker
from jaxrl.envs.host.pool import Pool
from jaxrl.envs.host.probe import SHORT, TWINS, Effort, Probe, place, refuse_ignored_limit
from jaxrl.envs.host.randomness import survey
from jaxrl.envs.host.stepping import (
    Copies,
    MaskSource,
    Part,
    Recipe,
    Recorder,
    as_number,
    checked_reset,
    checked_step,
    in_space,
)
from jaxrl.envs.host.varying import Varying, check_can_vary, made_with, variation_of
from jaxrl.envs.info import MASK_NAMES, by_agent, info_entries, info_entry, own_entries
from jaxrl.envs.protocol import HostEnvironment, unread_masks
from jaxrl.envs.spaces import Field, Spaces, View, as_mask, describe_observation
from jaxrl.numerics import trees
from jaxrl.support.errors import InputError, did_you_mean
from jaxrl.support.messages import warn
from jaxrl.support.resources import free_file_descriptors, host_memory, usable_cores

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_LANE_BYTES, _LANE_FILES = 2**30, 16
"""Allowed for each lane's workers, of training and of evaluation, with a large simulator loaded."""
_MESSAGE_SECONDS = 5e-5
"""Roughly what one more worker adds to a tick, when each tick needs a message."""
_POLICY_SECONDS = 5e-4
"""Roughly what it costs to send one more worker a policy, with which it plays many ticks."""
_RANDOM_STEPS = 500
_LONGEST_RANDOM_PLAY = 5.0
"""Seconds."""


class PythonEnvironment(HostEnvironment):
    """What plain environments and vectors of them have in common."""

    recipe: Recipe
    can_replay = True
    """Unfinished episodes can be played again, on resuming."""
    _maker: Maker

    @abstractmethod
    def evaluators(self, most: int) -> int:
        """How many observers an evaluation has."""

    def lanes(self, observers: int, groups: int) -> int:
        """How many pools may play side by side, each for some of the groups."""
        return 1

    @abstractmethod
    def random_actions(self, generator: np.random.Generator, records: np.ndarray) -> Any:
        """The arrays of an allowed action for each of those observers."""

    def local_pool(self, info: Sequence[str] = ()) -> Pool:
        """As few observers as there can be, in this process."""
        return Pool(self.recipe._replace(info=tuple(info)), self.evaluators(1), workers=0)

    def view(self, column: np.ndarray) -> View:
        parts = [column[str(index)] for index in range(self._structure.num_leaves)]
        return self._structure.unflatten(parts)

    def random_observations(self) -> Iterator[Any]:
        for group in self._random_play():
            yield self.view(group.records["now"]).observation

    @cached_property
    def info_shapes(self) -> dict[str, Any]:  # type: ignore[override]
        """No space declares these, and some come only with an episode's end."""
        names: dict[str, None] = {}
        agents = self.roster.names if self.roster else ()
        for group in self._random_play(episodes=math.inf if agents else 4):
            entries = info_entries(group.info(0))
            names |= {n: None for n, x in entries if n and as_number(x) is not None}
        # What one agent has earned in random play, any other may earn later.
        parts = (f"{name}/".partition(f"/{agent}/") for name in list(names) for agent in agents)
        for head, _, rest in (each for each in parts if each[1]):
            names |= {f"{head}/{agent}/{rest}"[:-1]: None for agent in agents}
        return dict.fromkeys(names, jax.ShapeDtypeStruct((), np.float32))

    def check_info(self, names: Sequence[str], key: str = "logging.info") -> None:
        missing, seen = set(names) - self._checked_info, set()
        missing -= self.info_shapes.keys() if self.roster else set()
        for group in self._random_play() if missing else ():
            seen |= {name for name, _ in info_entries(own_entries(group.info(0)))}
            for name in sorted(missing):
                if (found := info_entry(group.info(0), name)) is not None:
                    if as_number(found) is None:
                        raise InputError(f"{key}: {name!r} is not a single number.")
                    missing.remove(name)
            if not missing:
                break
        for name in sorted(missing):
            hint = did_you_mean(name, seen)
            if difflib.get_close_matches(name.replace(".", "/"), seen, cutoff=0.85):
                raise InputError(f"{key}: the environment's info has no {name!r}. {hint}")
            # It may come only with a success, which random play need not reach.
            missed = "adds nothing" if key in ("logging.info_sum", "agents.shaping") else "is NaN"
            warn(f"{key}: random play met no {name!r}. It {missed} where missing. {hint}")
        self._checked_info.update(names)

    def random_action(self, generator: np.random.Generator, mask: Any) -> list[np.ndarray]:
        """The arrays of a batch of one."""
        actions = self.spaces.actions
        action = actions.for_env(actions.random_on_host(generator, actions.flat_mask(mask)))
        return [np.asarray(leaf)[None] for leaf in jax.tree.leaves(action)]

    @abstractmethod
    def _stepper(self) -> contextlib.closing[Recorder]:
        """As few observers as there can be, for random play."""

    def _random_play(self, episodes: float = math.inf) -> Iterator[Recorder]:
        """After the reset and each step, for a few hundred steps and an episode."""
        generator, began, ended = np.random.default_rng(0), time.monotonic(), 0
        try:
            with self._stepper() as group:
                group.start(range(len(group.records)), restarts=True)
                for steps in range(20 * _RANDOM_STEPS):
                    yield group
                    late = time.monotonic() - began > _LONGEST_RANDOM_PLAY and steps >= 2
                    if late or ended >= episodes or (ended and steps >= _RANDOM_STEPS):
                        return
                    group.step(self.random_actions(generator, group.records))
                    ended += int(group.records["done"][0])
        except InputError:
            raise
        except Exception:
            return  # Random actions may have gone where no policy will. If one does, it is told.

    def _check_layers(self, env: gymnasium.Env, is_new: bool) -> None:
        for layer in layers(env):
            name = type(layer).__name__
            for key, value in vars(layer).items():
                # Gymnasium's own wrappers keep one, and so do the many copies of them.
                is_running = type(value).__name__ == "RunningMeanStd"
                if is_running and getattr(layer, "update_running_mean", True):
                    self._refuse_normalizer(name, "ret" in key or "rew" in key, is_new)

    def _describe(
        self, env: gymnasium.Env, config: EnvConfig, encoding: EncodingConfig
    ) -> tuple[Any, Mapping[str, Any]]:
        """Set the spaces and the recipe. No space declares a mask, so it resets, and gives that."""
        conventions = encoding.conventions
        describe_actions(env.action_space)
        sample, left_out = _blank(
            env.observation_space, Convention.INT32_OBSERVATIONS in conventions
        )
        observation = describe_observation(sample, env.observation_space)
        self.frame_rate = env.metadata.get("render_fps") or 30
        self._checked_info: set[str] = set()

        self._compare_starts(env, left_out)
        seen, info = checked_reset(env, 0)
        one_name = Convention.ONE_MASK_NAME in conventions
        source = _find_mask(env, seen, info, one_name)
        mask = source and trees.shapes_of(as_mask(source.read(env, seen, info)))
        key = source.name if source and source.holder == "observation" else None
        if isinstance(seen, Mapping) and isinstance(sample, dict):
            if undeclared := [n for n in seen if n not in sample and n not in (*left_out, key)]:
                self.warnings.append(
                    f"The observation has {undeclared[0]!r}, which its space does not declare, so "
                    "the network does not get it."
                )
            left_out += undeclared + ([key] if key and key not in sample else [])
        actions = describe_actions(env.action_space, mask, config.mask_layout)
        if encoding.is_new:
            refuse_doubtful_order(env.action_space, actions, config.mask_layout)
        self.spaces = Spaces(observation, actions, mask, key, tuple(left_out))
        self._structure: Any = jax.tree.structure(View(observation, mask))
        parts = tuple(_parts(observation, mask, env.observation_space))
        leaves = enumerate(jax.tree.leaves(actions.env_shapes()))
        action_record = np.dtype([(str(index), leaf.dtype, leaf.shape) for index, leaf in leaves])
        self.recipe = Recipe(self._maker, parts, source, self.limit, action_record)
        self._names_at_reset = [*info, *(seen if isinstance(seen, Mapping) else ())]
        self._reads_late_masks = not one_name
        return seen, info

    def _check_masks(self, in_step: Iterable[str], attributes: Iterable[str]) -> None:
        """Find a mask that was not read, among the names in a step's `info` and elsewhere."""
        if self.recipe.mask is not None:
            return
        if self._reads_late_masks and (late := set(in_step) & set(MASK_NAMES)):
            raise InputError(
                f"A step's info has an {min(late)}, and the reset's does not. Return it there "
                "too, so that the first action is masked."
            )
        if self.spaces.actions.deviations < self.spaces.actions.size:
            remedy = "return the mask from a method action_masks()"
            remedy = "put it in each agent's info as action_mask" if self.roster else remedy
            self.warnings += unread_masks([*self._names_at_reset, *in_step], attributes, remedy)

    def _compare_starts(self, env: gymnasium.Env, texts: list[str]) -> None:
        """Text may be left out only if it tells nothing."""
        starts = [checked_reset(env, seed)[0] for seed in range(8 if texts else 0)]
        for key in texts:
            if len({repr(start[key]) for start in starts}) > 1:
                raise InputError(
                    f"The observation's {key!r} is text that differs between episodes, and jaxrl "
                    "needs numbers. In env.wrappers, encode it, or leave it out with "
                    "gymnasium.wrappers:FilterObservation."
                )


class GymnasiumEnvironment(PythonEnvironment):
    """Each observer has a copy of its own."""

    def __init__(
        self, maker: Maker, config: EnvConfig, encoding: EncodingConfig, effort: Effort = SHORT
    ) -> None:
        conventions = encoding.conventions
        maker = replace(maker, replaces_limit=Convention.INNER_LIMIT not in conventions)
        self.variation = variation_of(maker, config)
        maker = made_with(maker, self.variation.nominal)
        self.traced_params, self.warnings = {}, []
        self._workers, self._maker = config.workers, maker
        with contextlib.ExitStack() as on_error:
            env = on_error.enter_context(contextlib.closing(first_env(maker, config.id)))
            limits = (own for own in layers(env) if isinstance(own, wrappers.TimeLimit))
            self.limit = min((own._max_episode_steps for own in limits), default=None)
            if isinstance(maker, PettingZooMaker):
                self.roster = env.get_wrapper_attr("roster")
                self.horizon_is_task = self.roster.takes_turns
            self._check_layers(env, encoding.is_new)
            action = self._try_steps(env, *self._describe(env, config, encoding))
            on_error.pop_all()
        self._maker = replace(maker, randomness=survey(env, maker, action))
        self.recipe = self.recipe._replace(make=self._maker)
        self.probe = Probe(self.recipe, self.random_actions, effort)
        if encoding.is_new:
            refuse_ignored_limit(self.probe, config)
            self.warnings += [TWINS] * (self.probe.are_twins and not config.randomize)
        if self.variation:
            if encoding.is_new:
                carries = self.probe.carries
                self.warnings += check_can_vary(self._maker, self.variation, config.id, carries)
            stages = len(self.variation) * self.variation.has_stages
            self.recipe = self.recipe._replace(make=self._varying(self._maker), stages=stages)

    def fingerprinted(self, passed: Any) -> Any:
        """With the changes to an instance that pickling it loses, as MuJoCo's does."""
        source = self._maker.source
        has_changes = isinstance(source, Instance) and source.differences
        return (passed, [source.differences]) if has_changes else passed  # type: ignore[union-attr]

    def info_of(self, name: str, agent: str) -> str:
        """In PettingZoo every entry is some agent's, whether or not random play has met it."""
        head, *rest = re.split("[/.]", name)
        is_named = self.roster and any(
            f"/{x}/" in f"{name}/" or x in rest for x in self.roster.names
        )
        if is_named or f"{name}/{agent}" in self.info_shapes:
            return name if is_named else f"{name}/{agent}"
        return "/".join([head, agent, *rest])

    def pays_all_alike(self) -> bool:
        returns, games = np.zeros(len(self.roster.names) if self.roster else 0), []
        for group in self._random_play():
            if rewards := by_agent(group.info(0)):
                returns = returns + list(rewards.values())
                if group.records["done"][0]:
                    games.append(returns)
                    returns = np.zeros_like(returns)
        return bool(np.any(games) and not np.ptp(games, axis=1).any())

    def processes(self, observers: int, groups: int = 1) -> int:
        workers, is_exclusive = self._placement(observers, groups) if observers else (0, False)
        return min(workers or 0, observers) * (groups if is_exclusive else 1)

    def lanes(self, observers: int, groups: int) -> int:
        if self._placement(observers, groups)[0] is not None:  # The processes are not ours to add.
            return 1
        room = host_memory().free // _LANE_BYTES, free_file_descriptors() / _LANE_FILES
        return max(int(min(groups, usable_cores(), *room)), 1)

    def pool(
        self,
        observers: int,
        info: Sequence[str] = (),
        ticks_at_once: int = 1,
        groups: int = 1,
        lanes: int = 1,
    ) -> Pool:
        workers, is_exclusive = self._placement(observers, groups)
        if workers is None:
            workers = self._best_workers(observers, ticks_at_once, lanes)
        return Pool(self.recipe._replace(info=tuple(info)), observers, workers, is_exclusive)

    def evaluators(self, most: int) -> int:
        # Several copies would each play the first few of a series of episodes.
        return 1 if self.probe.carries else most

    @cached_property
    def copy_bytes(self) -> int:  # type: ignore[override]
        """Only what Python and NumPy allocate is seen, and not a simulator's own memory."""
        import tracemalloc

        with contextlib.ExitStack() as stack:
            if not tracemalloc.is_tracing():
                tracemalloc.start()
                stack.callback(tracemalloc.stop)
            before = tracemalloc.get_traced_memory()[0]
            checked_reset(stack.enter_context(contextlib.closing(self._maker())), 0)
            gc.collect()
            return max(tracemalloc.get_traced_memory()[0] - before, 0)

    def filming(self, frames: list[np.ndarray], most: int, info: Sequence[str] = ()) -> Pool:
        maker = replace(self._maker, renders=True)
        limit = min(self.limit or most - 1, most - 1)

        def make() -> gymnasium.Env:
            return _Camera(wrappers.TimeLimit(self._varying(maker)(), limit), frames)

        return Pool(self.recipe._replace(make=make, info=tuple(info)), 1, workers=0)

    def random_actions(self, generator: np.random.Generator, records: np.ndarray) -> Any:
        return self.random_action(generator, trees.take(self.view(records["now"]).mask, 0))

    def _stepper(self) -> contextlib.closing[Recorder]:
        return contextlib.closing(Copies(self.recipe, 1))

    def _varying(self, maker: Maker) -> Callable[[], gymnasium.Env]:
        return partial(Varying, maker, self.variation) if self.variation else maker

    def _placement(self, observers: int, groups: int) -> tuple[int | None, bool]:
        workers, is_exclusive, warning = place(self.probe, self._workers, observers, groups)
        if warning and warning not in self.warnings:
            self.warnings.append(warning)
        return workers, is_exclusive

    def _best_workers(self, observers: int, ticks_at_once: int, lanes: int = 1) -> int:
        """A tick lasts about `observers * step / workers + workers * message`."""
        message = min(_MESSAGE_SECONDS, _POLICY_SECONDS / ticks_at_once)
        best = round(math.sqrt(observers * self._step_seconds / message))
        return max(min(best, usable_cores() // lanes), 1)

    def _try_steps(self, env: gymnasium.Env, seen: Any, info: Mapping[str, Any]) -> Any:
        """Time a step, and see what its `info` holds. Returns the first action."""
        parts, source = self.recipe.parts, self.recipe.mask
        self._step_seconds, generator = math.inf, np.random.default_rng(0)
        taken: list[Any] = []
        step_names: list[str] = []
        for _ in range(2):  # The first step is slower than the rest.
            allowed = source and source.read(env, seen, info)
            arrays = [
                np.ones(part.shape, bool)
                if part.is_mask and allowed is None
                else np.asarray(part.read(allowed if part.is_mask else seen), part.dtype)
                for part in parts
            ]
            action = self.random_action(generator, self._structure.unflatten(arrays).mask)
            (chosen,) = in_space(env.action_space, iter(action))
            taken.append(copy.deepcopy(chosen))
            began = time.perf_counter()
            seen, _, terminated, truncated, info = checked_step(env, chosen)
            self._step_seconds = min(self._step_seconds, time.perf_counter() - began)
            step_names += info
            if terminated or truncated:
                break
        self._check_masks(step_names, dir(env.unwrapped))
        return taken[0]


class _Camera(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, frames: list[np.ndarray]) -> None:
        super().__init__(env)
        self._frames = frames

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._filmed(self.env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return self._filmed(self.env.step(action))

    def _filmed(self, outcome: Any) -> Any:
        add_frame(self._frames, self.env.render())
        return outcome


def add_frame(frames: list[np.ndarray], rendered: Any) -> None:
    from jaxrl.envs.drawing import as_frame

    frames.append(as_frame(rendered, *frames[:1]))


def _blank(space: Any, narrows: bool, outermost: bool = True) -> tuple[Any, list[str]]:
    """The shapes and dtypes that observations are kept in, and the keys that hold text."""
    if isinstance(space, spaces.Tuple):
        return tuple(_blank(part, narrows, False)[0] for part in space), []
    if isinstance(space, spaces.Dict):
        texts = [key for key, part in space.items() if part.dtype and part.dtype.kind == "U"]
        texts = texts if outermost and len(texts) < len(space) else []
        kept = {key: part for key, part in space.items() if key not in texts}
        return {key: _blank(part, narrows, False)[0] for key, part in kept.items()}, texts
    if not isinstance(space, _ARRAY_SPACES):
        raise InputError(
            f"The observation space holds a {type(space).__name__}; jaxrl needs arrays of "
            "fixed shape: Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple."
        )
    dtype: Any = space.dtype
    if not narrows and dtype.kind in "iu" and dtype.itemsize == 8:
        # JAX's integers have 32 bits, and a float at least keeps a larger one's size.
        ends = [getattr(space, name, 0) for name in ("low", "high", "nvec")]
        if max(abs(np.asarray(end, float)).max(initial=0) for end in ends) >= 2**31:
            dtype = np.float32
    return jax.ShapeDtypeStruct(space.shape, dtype), []


def _parts(observation: Any, mask: Any, space: Any) -> Iterator[Part]:
    for (_, *keys), leaf in jax.tree.leaves_with_path((observation, mask)):
        path = tuple(key.key if hasattr(key, "key") else key.idx for key in keys)
        if isinstance(leaf, Field):
            own = space
            for key in path:
                own = own[key]
            named = f"its space, {' '.join(str(own).split()):.80}"
            yield Part(False, path, leaf.shape, leaf.dtype, leaf.categories, named)
        else:
            yield Part(True, path, leaf.shape, leaf.dtype, None, "the action space")


def _find_mask(
    env: gymnasium.Env, observation: Any, info: Mapping[str, Any], one_name: bool
) -> MaskSource | None:
    holders = ("observation", "info") if one_name else ("observation", "info", "environment")
    for holder in holders:
        for name in MASK_NAMES[:1] if one_name else MASK_NAMES:
            source = MaskSource(holder, name)
            if holder == "environment" and not _is_offered(env, name):
                continue
            if source.read(env, observation, info) is not None:
                return source
    return None


def _is_offered(env: gymnasium.Env, name: str) -> bool:
    """Whether it has such an attribute, or a method that needs no arguments."""
    if not env.has_wrapper_attr(name):
        return False
    try:
        if callable(found := env.get_wrapper_attr(name)):
            inspect.signature(found).bind()
    except TypeError:
        return False
    return True
