"""Checking a Gymnasium environment by playing it at random."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.envs.checking.remarks import Expected, RandomPlay, Remark, judge, notes, raised
from jaxrl.envs.host.adapter import PythonEnvironment
from jaxrl.envs.host.making import Maker, first_env
from jaxrl.envs.host.probe import LONG, LOST_IN_WORKER, SHARES_STATE, TWINS
from jaxrl.envs.host.stepping import Copies, Part, Recorder, checked_reset, checked_step
from jaxrl.envs.host.vector import VectorMaker
from jaxrl.envs.info import by_agent
from jaxrl.envs.registry import adapt
from jaxrl.support.errors import InputError, TrainingError

_EPISODES = 16
_STEPS_COMPARED = 50


def check_hosted(maker: Maker, config: EnvConfig, expected: Expected) -> Iterator[Remark]:
    if isinstance(maker, VectorMaker):
        return _check_vector(maker, config, expected)
    return _check_plain(maker, config, expected)


def _check_vector(maker: Maker, config: EnvConfig, expected: Expected) -> Iterator[Remark]:
    try:
        adapted = adapt(maker, config, EncodingConfig(), LONG)
        with contextlib.closing(adapted.recipe.vector(adapted.recipe)) as stepper:
            seeds = range(0, _EPISODES, adapted.observers)
            waves = [_play(adapted, stepper, seed, expected.steps) for seed in seeds]
    except Exception as error:
        yield _fault(error)
        return
    yield from notes(adapted, config)
    yield from judge(_joined(waves, adapted.limit), expected, "seed")


def _check_plain(maker: Maker, config: EnvConfig, expected: Expected) -> Iterator[Remark]:
    # This copy is as the user wrote it. In training, jaxrl would seed its other generators.
    with contextlib.closing(first_env(maker, config.id)) as env:
        inner = getattr(env.unwrapped, "held", env).unwrapped
        built_in = type(inner).__module__.startswith(("gymnasium.", "pettingzoo."))
        try:
            adapted = adapt(maker, config, EncodingConfig(), LONG)
            watched = _Watched(env, adapted.recipe.parts)
            copies = Copies(adapted.recipe, 1, [watched])
            waves = [_play(adapted, copies, seed, expected.steps) for seed in range(_EPISODES)]
            again = _play(adapted, copies, 0, expected.steps)
        except Exception as error:
            yield _fault(error)
            return
    probe = adapted.probe
    adapted.warnings = [line for line in adapted.warnings if line != TWINS]
    yield from notes(adapted, config)
    if probe.shares_state or probe.shared_by_resets:
        yield Remark(f"{SHARES_STATE} So each needs a process of its own.", is_fault=False)
    if lost := probe.lost_in_worker():
        yield Remark(LOST_IN_WORKER.format(lost))
    if probe.are_twins:
        yield Remark(TWINS)
    # A start may be random in what is not yet seen, so drawing from the seed counts too.
    played = _joined(waves, adapted.limit, watched.drew_at_reset)
    yield from judge(
        played, expected._replace(fixed_start=expected.fixed_start or built_in), "seed"
    )
    if again.story != waves[0].story:
        yield Remark(
            "The environment ignores its seed: the same seed and actions gave different episodes. "
            "Call super().reset(seed=seed), draw from self.np_random, and reset all that changes."
        )
    if watched.stray:
        yield Remark(
            f"An observation was outside observation_space: {watched.stray}.", is_fault=False
        )
    try:
        with contextlib.closing(adapted.pool(1)) as pool:
            pool.start(0, np.zeros(1, int), restarts=True)
    except (InputError, TrainingError) as error:
        yield Remark(str(error))


def _fault(error: Exception) -> Remark:
    return Remark(str(error)) if isinstance(error, InputError) else raised("environment", error)


class _Wave(NamedTuple):
    """One random episode of each observer."""

    columns: dict[str, np.ndarray]
    """Those of `RandomPlay`."""
    starts: list[bytes]
    story: list[bytes]
    """The first observations and rewards."""


def _play(adapted: PythonEnvironment, stepper: Recorder, seed: int, steps: int) -> _Wave:
    def rows(tree: Any) -> list[np.ndarray]:
        return [leaf.reshape(count, -1) for leaf in jax.tree.leaves(tree)]

    records, count = stepper.records, len(stepper.records)
    records["reward"], generator = 0, np.random.default_rng([seed, 1])
    stepper.start(range(seed, seed + count), restarts=False)
    view, playing, story = adapted.view(records["now"]), np.ones(count, bool), []
    start = np.hstack(rows(view.observation))
    seen = {key: np.zeros(count, bool) for key in ("ended", "rewarded", "observation_changed")}
    seen |= {key: np.full(count, -1) for key in ("bad_observation", "bad_reward", "bad_mask")}
    seen["lengths"] = np.zeros(count, int)
    for length in range(steps + 1):
        observation = np.hstack(rows(view.observation))
        is_stuck = np.any([~part.any(axis=1) for part in rows(view.mask)], axis=0)
        for name, bad in (
            ("bad_observation", ~np.isfinite(observation).all(axis=1)),
            ("bad_reward", ~np.isfinite(records["reward"])),
            ("bad_mask", is_stuck & ~seen["ended"]),
        ):
            seen[name][playing & bad & (seen[name] < 0)] = length
        if length < _STEPS_COMPARED:
            story.append(observation.tobytes() + records["reward"].tobytes())
        seen["observation_changed"] |= playing & (observation != start).any(axis=1)
        seen["rewarded"] |= records["reward"] != 0
        seen["rewarded"] |= length > 0 and any(by_agent(stepper.info(0)).values())
        seen["lengths"][playing] = length
        if not (playing := ~seen["ended"]).any() or length == steps:
            break
        stepper.step(adapted.random_actions(generator, records))
        view = adapted.view(records["next"])
        seen["ended"] |= records["done"]
    return _Wave(seen, [row.tobytes() for row in start], story)


def _joined(waves: list[_Wave], limit: int | None, drew_at_reset: bool = False) -> RandomPlay:
    columns = {key: np.concatenate([x.columns[key] for x in waves]) for key in waves[0].columns}
    starts = {start for wave in waves for start in wave.starts}
    return RandomPlay(limit, len(starts) > 1 or drew_at_reset, **columns)


class _Watched(gymnasium.Wrapper):
    """Notes what the records would hide, since they hold observations in one dtype."""

    def __init__(self, env: gymnasium.Env, parts: Sequence[Part]) -> None:
        super().__init__(env)
        self.stray, self.drew_at_reset = "", False
        self._parts = [part for part in parts if not part.is_mask]
        self._dtypes: dict[str, np.dtype] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        start = checked_reset(self.env, seed)
        generator = self.unwrapped._np_random
        if generator is not None and self.unwrapped.np_random_seed == seed:
            untouched = np.random.default_rng(seed).bit_generator.state
            self.drew_at_reset |= generator.bit_generator.state != untouched
        self._look_at(start[0], terminal=False)
        return start

    def step(self, action: Any) -> Any:
        outcome = checked_step(self.env, action)
        self._look_at(outcome[0], terminal=outcome[2])
        return outcome

    def _look_at(self, observation: Any, terminal: bool) -> None:
        for part in self._parts:
            part.read(observation, terminal)  # A misfit is the graver fault, so it comes first.
            if isinstance(found := part.find(observation), np.ndarray):
                first = self._dtypes.setdefault(part.name, found.dtype)
                if first != found.dtype:
                    change = f"from {first} to {found.dtype}"
                    raise InputError(f"The dtype of {part.name} changes {change}.")
        with warnings.catch_warnings(action="ignore"):  # It warns of a bare number.
            self.stray = self.stray or _stray(self.observation_space, observation)


def _stray(space: Any, value: Any, name: str = "observation") -> str:
    """Describes the first part of `value` that is not in its space, if there is one."""
    if space.contains(value):
        return ""
    if isinstance(space, gymnasium.spaces.Dict) and set(space.keys()) == set(value):
        parts = (_stray(space[key], value[key], f"{name}.{key}") for key in value)
        return next(filter(None, parts), f"{name} is no dict")
    kind = getattr(value, "dtype", type(value).__name__)
    return f"{name} is {textwrap.shorten(str(value), 80)} ({kind}), in {space}"
