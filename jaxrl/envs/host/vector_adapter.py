"""Gymnasium's vector environments: what one is like, and what cannot be done with it."""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode

from jaxrl.config.schema import Config, EncodingConfig, EnvConfig
from jaxrl.envs.host.adapter import PythonEnvironment, add_frame
from jaxrl.envs.host.making import first_env
from jaxrl.envs.host.objects import layers, package
from jaxrl.envs.host.pool import Pool
from jaxrl.envs.host.probe import SHORT, Effort, are_alike
from jaxrl.envs.host.randomness import ProcessGenerators
from jaxrl.envs.host.stepping import Recipe
from jaxrl.envs.host.vector import (
    DECLARE_MODE,
    FINAL_NAMES,
    ResetsInSameStep,
    VectorMaker,
    VectorStepper,
    attribute_of_each,
    declared_mode,
    is_gymnasiums,
    offered_masks,
    reset_all,
    row_of,
    sub_environments,
)
from jaxrl.numerics import trees
from jaxrl.support.errors import InputError

IGNORES_SEED = (
    "The vector environment does not repeat its play when it is reset with the same seed. So the "
    "run's seed does not choose its episodes: other seeds and evaluation may meet the same ones, "
    "and a rule other ones. EnvPool takes its seed only as it is made."
)
_PASS_A_FUNCTION = "pass a function that makes the environment"
_STEPS_COMPARED = 16
_DISTINCT_ACTIONS = 8
"""Random play without masks draws this many on each tick, however many observers there are."""
_UNTIL_AN_END = Effort(5000, 0.2)
_TO_FIND_THE_MODE = Effort(100_000, 5.0)
_NO_LIMIT = 2**31 - 1
"""EnvPool's limit for a task that has none."""


class VectorEnvironment(PythonEnvironment):
    can_replay = False
    copy_bytes = 0
    probe = None
    _maker: VectorMaker

    def __init__(
        self,
        maker: VectorMaker,
        config: EnvConfig,
        encoding: EncodingConfig,
        effort: Effort = SHORT,
    ) -> None:
        if config.workers:
            raise InputError(
                "env.workers has no effect: a vector environment is stepped in this process, and "
                "starts any workers itself. Leave it out."
            )
        if config.randomize or config.curriculum:
            raise InputError(
                f"env.{'randomize' if config.randomize else 'curriculum'}: a vector environment "
                "makes its environments itself. Pass a function that makes a single one."
            )
        self.traced_params, self.warnings, self._maker = {}, [], maker
        env: Any = first_env(maker, config.id)
        with contextlib.ExitStack() as stack:
            stack.callback(maker.source.release, env)
            self.observers = int(env.num_envs)
            self._check_suite(env)
            self._check_normalizers(env, encoding.is_new)
            mode, own_limit = declared_mode(env), _own_limit(env)
            self.limit = min(filter(None, (own_limit, config.time_limit)), default=None)
            self._time_limit = config.time_limit if self.limit != own_limit else None
            # A wrapper may keep something of each episode, and know nothing of `reset_mask`.
            is_bare = is_gymnasiums(env) and env is env.unwrapped
            self._resets_singly = is_bare or mode is AutoresetMode.DISABLED
            is_standard = all(map(_is_standard, layers(env)))
            with ProcessGenerators(0):
                self._describe(_FirstObserver(env), config, encoding)
        if mode is None:
            mode = self._find_mode()
        self._mode: AutoresetMode = mode
        self.has_gaps = mode is AutoresetMode.NEXT_STEP
        self.recipe = self._recipe_for(mode)
        if encoding.is_new:
            self._check_play(max(effort, _UNTIL_AN_END), is_standard)

    def fingerprinted(self, passed: Any) -> Any:
        """An object that we step changes as it plays, so only what it was made from counts."""
        if (env := self._maker.source.only) is None or passed is not env:
            return passed
        inner, spec = env.unwrapped, getattr(env, "spec", None)
        made_from = getattr(inner, "env_fns", None), getattr(inner, "config", spec)
        return [*map(type, layers(env)), *made_from, self.observers]

    def check_run(self, config: Config) -> None:
        if config.num_observers != self.observers:
            raise InputError(
                f"num_observers is {config.num_observers:,}, and the vector environment has "
                f"{self.observers:,}, each of which is an observer. Make the two agree."
            )
        if self._time_limit and config.algorithm.rollout_steps and not self._resets_singly:
            raise InputError(
                "env.time_limit: this vector environment cannot be told to reset just one of its "
                "environments. Give it the limit as you make it, usually as max_episode_steps."
            )
        evaluation = config.evaluation
        if evaluation.episodes and evaluation.every_steps and not self.has_independent_copies:
            why, remedy = "its copies disturb each other", "give each its own state"
            if self._maker.source.only is not None:
                why, remedy = "it cannot be copied", _PASS_A_FUNCTION
            raise InputError(
                f"evaluation.every_steps: evaluating would cut training's episodes short, as this "
                f"is a vector environment and {why}. Set it to null, to evaluate only at the end, "
                f"or {remedy}."
            )

    @cached_property
    def has_independent_copies(self) -> bool:  # type: ignore[override]
        if self._maker.source.only is not None:
            return False

        def play(beside: VectorStepper | None) -> list[np.ndarray]:
            with self._stepper() as stepper:
                ticks = self._ticks(stepper, 0)
                others = self._ticks(beside, 1) if beside else range(_STEPS_COMPARED)
                return [x[0] for x in zip(ticks, others, range(_STEPS_COMPARED), strict=False)]

        alone = play(None)
        with self._stepper() as other:
            return are_alike(alone, play(other)) or not are_alike(alone, play(None))

    def processes(self, observers: int, groups: int = 1) -> int:
        return 0

    def evaluators(self, most: int) -> int:
        assert self.observers is not None
        return self.observers

    def pool(
        self,
        observers: int,
        info: Sequence[str] = (),
        ticks_at_once: int = 1,
        groups: int = 1,
        lanes: int = 1,
    ) -> Pool:
        return self.local_pool(info)

    def filming(self, frames: list[np.ndarray], most: int, info: Sequence[str] = ()) -> Pool:
        limit = min(self.limit or most - 1, most - 1)
        recipe = self._recipe_for(self._mode, time_limit=limit, on_frame=partial(add_frame, frames))
        recipe = recipe._replace(make=replace(self._maker, renders=True), info=tuple(info))
        return Pool(recipe, self.evaluators(1), workers=0)

    def random_actions(self, generator: np.random.Generator, records: np.ndarray) -> Any:
        masks = self.view(records["now"]).mask
        count = min(len(records), _DISTINCT_ACTIONS) if masks is None else len(records)
        rows = [self.random_action(generator, trees.take(masks, i)) for i in range(count)]
        parts = map(np.concatenate, zip(*rows, strict=True))
        return [part[np.arange(len(records)) % count] for part in parts]

    def _recipe_for(self, mode: AutoresetMode, **options: Any) -> Recipe:
        options = {"time_limit": self._time_limit, "random_actions": self.random_actions} | options
        return self.recipe._replace(vector=partial(VectorStepper, mode=mode, **options))

    def _stepper(self, mode: AutoresetMode | None = None) -> Any:
        """For random play. It imposes no limit that it could not restart from."""
        time_limit = self._time_limit if self._resets_singly else None
        recipe: Any = self._recipe_for(mode or self._mode, time_limit=time_limit)
        recipe = recipe if time_limit == self._time_limit else recipe._replace(limit=None)
        return contextlib.closing(recipe.vector(recipe))

    def _check_suite(self, env: Any) -> None:
        """ALE and EnvPool have options that change what a batch or a score means."""
        inner = env.unwrapped
        options = inner.config if _is_from(inner, "envpool") else {}
        is_ale = _is_from(inner, "ale_py")
        if options.get("batch_size", inner.batch_size if is_ale else 0) not in (0, env.num_envs):
            raise InputError(
                "env: the vector environment's batch_size must equal its num_envs, as every "
                "observer is stepped on each tick. Leave batch_size out."
            )
        if is_ale:  # It does not show which was chosen.
            self.warnings.append(
                "AtariVectorEnv clips rewards unless it is made with reward_clipping=False, and "
                "the returns that are logged are of the rewards that it gives."
            )
        effects = {"reward_clip": "clipped rewards", "episodic_life": "single lives"}
        self.warnings += [
            f"EnvPool's {key} is on, so the returns that are logged are of {effect}."
            for key, effect in effects.items()
            if options.get(key)
        ]

    def _check_normalizers(self, env: Any, is_new: bool) -> None:
        for each in (env, *sub_environments(env)[:1]):
            self._check_layers(each, is_new)
        if is_gymnasiums(env) and not sub_environments(env):  # They are in other processes.
            for name, key in {"Observation": "obs_rms", "Reward": "return_rms"}.items():
                has_one = any(env.unwrapped.call("has_wrapper_attr", key))
                if has_one and any(attribute_of_each(env, "update_running_mean") or [True]):
                    self._refuse_normalizer(f"Normalize{name}", name == "Reward", is_new)

    def _find_mode(self) -> AutoresetMode:
        """For one that declares none. Only what its play proves is believed."""
        try:
            with self._stepper(AutoresetMode.NEXT_STEP) as stepper:
                if self._only_resets_after_an_end(stepper, _TO_FIND_THE_MODE):
                    return AutoresetMode.NEXT_STEP
        except ResetsInSameStep:
            return AutoresetMode.SAME_STEP
        except InputError as error:
            if DECLARE_MODE not in str(error):
                raise
        raise InputError(
            "env: the vector environment has no autoreset_mode, and random play did not show when "
            f"it resets. {DECLARE_MODE}"
        )

    def _check_play(self, effort: Effort, is_standard: bool) -> None:
        """Find what no single tick can show. The suites' own classes obey their modes."""
        with self._stepper() as stepper:
            if self._mode is AutoresetMode.SAME_STEP:
                self._check_final_observations(stepper, effort)
            elif is_standard:
                pass
            elif self._mode is AutoresetMode.DISABLED:
                self._check_single_reset(stepper)
            elif self._only_resets_after_an_end(stepper, effort) is False:
                raise InputError(
                    "env: the vector environment's autoreset_mode is NEXT_STEP, but the step after "
                    f"an episode's end depends on its action, so it is no reset. {DECLARE_MODE}"
                )
            plays = [self._first_ticks(stepper, _STEPS_COMPARED) for _ in range(2)]
            self.warnings += [IGNORES_SEED] * (not are_alike(*plays))
            self._check_masks(stepper.info(0), dir(stepper.env.unwrapped))

    def _only_resets_after_an_end(self, stepper: VectorStepper, effort: Effort) -> bool | None:
        """Whether the tick after an end ignores its action, as an episode's first step does not.

        None if play cannot tell.
        """
        ends = (
            (count, int(records["done"].argmax()))
            for count, records in enumerate(self._ticks(stepper, 0, effort))
            if count and records["done"].any()
        )
        if (end := next(ends, None)) is None:
            return None
        count, observer = end
        after_end = self._outcomes(stepper, count, observer)
        if after_end is None or (at_start := self._outcomes(stepper, 0, observer)) is None:
            return None
        if len(after_end.seen) > 1:
            # Where all share one generator, a step that is thrown away may change the next start.
            return None if after_end.drew_by_action else False
        return True if len(at_start.seen) > 1 else None

    def _outcomes(self, stepper: VectorStepper, ticks: int, observer: int) -> "_Outcomes | None":
        """After that many ticks, try some actions of one observer. None if play does not repeat."""
        by_action: dict[bytes, set[bytes]] = {}
        generators = set()
        for seed in (0, 0, 1, 2, 3, 4, 5):
            records = self._first_ticks(stepper, ticks + 1)[-1]
            actions, own = (
                self.random_actions(np.random.default_rng(each), records) for each in (0, seed)
            )
            for column, part in zip(actions, own, strict=True):
                column[observer] = part[observer]
            stepper.step(actions)
            row = stepper.records[observer]
            key = b"".join(column[observer].tobytes() for column in actions)
            by_action.setdefault(key, set()).add(row["next"].tobytes() + row["reward"].tobytes())
            if (generator := getattr(stepper.env.unwrapped, "_np_random", None)) is not None:
                generators.add(repr(generator.bit_generator.state))
        if any(len(seen) > 1 for seen in by_action.values()):
            return None
        return _Outcomes(set.union(*by_action.values()), len(generators) > 1)

    def _check_single_reset(self, stepper: VectorStepper) -> None:
        """Reset only the first, with the seed that all began from. The others must not go back."""
        first, moved = (self._seen(x["now"][1:]) for x in self._first_ticks(stepper, 2))
        with ProcessGenerators(0):
            mask = np.arange(len(stepper.records)) == 0
            seen, _ = reset_all(stepper.env, self._seeds(0), {"reset_mask": mask})
        parts = (part for part in self.recipe.parts if not part.is_mask)
        after = b"".join(np.asarray(x.find(seen), x.dtype)[1:].tobytes() for x in parts)
        if moved != first == after:
            raise InputError(
                "env: the vector environment's autoreset_mode is DISABLED, so its reset must obey "
                'options["reset_mask"], but it resets every environment.'
            )

    def _check_final_observations(self, stepper: VectorStepper, effort: Effort) -> None:
        env, repeats, unchanged = stepper.env, [], []
        with _overhearing(env.unwrapped) as inner, _overhearing(env) as outer:
            ticks = self._ticks(stepper, 0, effort)
            before = next(ticks)
            for records in ticks:
                for index in np.flatnonzero(records["done"]).tolist():
                    shown, own = (
                        _both_observations(x, index, len(records)) for x in (outer, inner)
                    )
                    if shown[0] != own[0]:
                        unchanged.append(shown[1] == own[1])
                    columns = before["now"], records["next"], records["now"]
                    old, final, new = (self._seen(column[index]) for column in columns)
                    if not records["terminated"][index] and old != new:
                        repeats.append(final == new)
                if len(repeats) >= _STEPS_COMPARED or len(unchanged) >= _STEPS_COMPARED:
                    break
                before = records
        if unchanged and all(unchanged):
            raise InputError(
                'env: a vector wrapper changes the observations, but not info["final_obs"], which '
                "is learned from too. Change that as well, or use the autoreset_mode NEXT_STEP."
            )
        if repeats and all(repeats):
            self.warnings.append(
                "The vector environment's info[\"final_obs\"] is the next episode's first "
                "observation. If its reset changes that array in place, return a copy from step."
            )

    def _seen(self, column: np.ndarray) -> bytes:
        """The observations in a column of records, to compare."""
        return b"".join(leaf.tobytes() for leaf in jax.tree.leaves(self.view(column).observation))

    def _seeds(self, seed: int) -> list[int]:
        count = self.evaluators(1)
        return list(range(seed * count, (seed + 1) * count))

    def _first_ticks(self, stepper: VectorStepper, count: int) -> list[np.ndarray]:
        return list(itertools.islice(self._ticks(stepper, 0), count))

    def _ticks(
        self, stepper: VectorStepper, seed: int, effort: Effort | None = None
    ) -> Iterator[np.ndarray]:
        """The records after a reset and after each random step, for as long as `effort` allows."""
        stepper.start(self._seeds(seed), restarts=True)
        generator, began = np.random.default_rng(seed), time.monotonic()
        for steps in itertools.count():
            yield np.frombuffer(stepper.records.tobytes(), stepper.records.dtype)
            if effort and (steps >= effort.steps or time.monotonic() > began + effort.seconds):
                return
            stepper.step(self.random_actions(generator, stepper.records))


class _Outcomes(NamedTuple):
    seen: set[bytes]
    """The different observations and rewards that an observer's actions led to."""
    drew_by_action: bool
    """How much was drawn from the generator that all observers share depended on the action."""


class _FirstObserver(gymnasium.Env):
    """Enough of a plain environment to show one observer's spaces, start and mask."""

    def __init__(self, env: Any) -> None:
        self._env, self.metadata = env, env.metadata
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        size = self._env.num_envs
        start = reset_all(self._env, [(seed or 0) + index for index in range(size)])
        return tuple(row_of(part, 0, size) for part in start)

    def has_wrapper_attr(self, name: str) -> bool:
        return self.get_wrapper_attr(name) is not None

    def get_wrapper_attr(self, name: str) -> Any:
        return (offered_masks(self._env, name, [0]) or [None])[0]


def _own_limit(env: Any) -> int | None:
    """None where it does not show, as in ALE's."""
    inner = env.unwrapped
    if is_gymnasiums(env):
        return max(attribute_of_each(env, "_max_episode_steps") or [None])
    if _is_from(inner, "envpool"):
        limit = inner.config.get("max_episode_steps")
    else:
        arguments = getattr(inner.spec, "kwargs", {})  # `make_vec` passes the id's limit there.
        limit = getattr(inner, "max_episode_steps", arguments.get("max_episode_steps"))
    return int(limit) if isinstance(limit, int | np.integer) and 0 < limit < _NO_LIMIT else None


def _is_from(env: Any, suite: str) -> bool:
    return any(package(kind) == suite for kind in type(env).__mro__)


def _is_standard(layer: Any) -> bool:
    return package(type(layer)) in ("gymnasium", "ale_py") or _is_from(layer, "envpool")


@contextlib.contextmanager
def _overhearing(env: Any) -> Iterator[list[Any]]:
    """Gives a list that holds the observations and `info` of its latest step."""
    latest: list[Any] = []
    step: Callable[[Any], Any] = env.step
    had_its_own = "step" in vars(env)

    def overheard(actions: Any) -> Any:
        outcome = step(actions)
        latest[:] = copy.deepcopy(outcome[0]), _finals(outcome[-1])
        return outcome

    env.step = overheard
    try:
        yield latest
    finally:
        env.step = step
        if not had_its_own:
            del env.step


def _finals(infos: Any) -> Any:
    """A copy of just the final observations, since a wrapper may change them in place."""
    if isinstance(infos, list):
        return list(map(_finals, infos))
    return {name: copy.deepcopy(infos[name]) for name in FINAL_NAMES if name in infos}


def _both_observations(overheard: list[Any], index: int, size: int) -> list[list[Any]]:
    """An observer's new observation and its final one, as numbers that can be compared."""
    rows = (row_of(batch, index, size) for batch in overheard)
    return [[np.ravel(x).astype("f4").tolist() for x in _arrays(row)] for row in rows]


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if not isinstance(leaf, str)]
