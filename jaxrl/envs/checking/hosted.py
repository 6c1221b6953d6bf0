"""Checking a Gymnasium environment by playing it at random."""

import contextlib
import pickle
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.envs.checking.findings import Expected, Finding, RandomPlay, judge, notes, raised
from jaxrl.envs.host.adapter import GymnasiumEnvironment
from jaxrl.envs.host.making import Maker, first_env
from jaxrl.envs.host.pool import Pool
from jaxrl.envs.host.probe import LONG, LOST_IN_WORKER, SHARES_STATE, TWINS
from jaxrl.envs.host.stepping import checked_reset, checked_step, in_space
from jaxrl.envs.host.vector import VectorMaker
from jaxrl.envs.registry import adapt
from jaxrl.envs.spaces import as_mask
from jaxrl.support.errors import InputError, TrainingError

_EPISODES = 16
_STEPS_COMPARED = 50


def check_hosted(maker: Maker, config: EnvConfig, expected: Expected) -> Iterator[Finding]:
    check = _check_vector if isinstance(maker, VectorMaker) else _check_plain
    return check(maker, config, expected)


def _check_vector(maker: Maker, config: EnvConfig, expected: Expected) -> Iterator[Finding]:
    try:
        adapted = adapt(maker, config, EncodingConfig(), LONG)
        with contextlib.closing(adapted.local_pool()) as pool:
            waves = range(-(-_EPISODES // pool.observers))
            played = [_play_vector(adapted, pool, wave, expected.steps) for wave in waves]
    except (InputError, TrainingError) as fault:
        yield Finding(str(fault))
        return
    except Exception as error:
        yield raised("environment", error)
        return
    yield from notes(adapted, config)
    columns = {key: np.concatenate([wave[key] for wave in played]) for key in played[0]}
    starts_differ = len(set(columns.pop("start").tolist())) > 1
    yield from judge(RandomPlay(adapted.limit, starts_differ, **columns), expected, "seed")


def _play_vector(adapted: Any, pool: Pool, wave: int, steps: int) -> dict[str, np.ndarray]:
    """One random episode of each observer: the columns of `RandomPlay`, and its `start`."""

    def rows(tree: Any) -> list[np.ndarray]:
        return [leaf.reshape(count, -1) for leaf in jax.tree.leaves(tree)]

    count, generator = pool.observers, np.random.default_rng(wave)
    records = pool.start(0, wave * count + np.arange(count), restarts=False)
    view, playing = adapted.view(records["now"]), np.ones(count, bool)
    start = np.hstack(rows(view.observation))
    seen = {key: np.zeros(count, bool) for key in ("ended", "rewarded", "observation_changed")}
    seen |= {key: np.full(count, -1) for key in ("bad_observation", "bad_reward", "bad_mask")}
    seen |= {"lengths": np.zeros(count, int), "start": np.array([hash(x.tobytes()) for x in start])}
    for length in range(steps + 1):
        observation = np.hstack(rows(view.observation))
        is_stuck = np.any([~part.any(axis=1) for part in rows(view.mask)], axis=0)
        for name, bad in (
            ("bad_observation", ~np.isfinite(observation).all(axis=1)),
            ("bad_reward", ~np.isfinite(records["reward"])),
            ("bad_mask", is_stuck & ~seen["ended"]),
        ):
            seen[name][playing & bad & (seen[name] < 0)] = length
        seen["observation_changed"] |= playing & (observation != start).any(axis=1)
        seen["rewarded"] |= records["reward"] != 0
        seen["lengths"][playing] = length
        if not (playing := ~seen["ended"]).any() or length == steps:
            break
        records = pool.step(0, adapted.random_actions(generator, records))
        view = adapted.view(records["next"])
        seen["ended"] |= records["done"]
    return seen


def _check_plain(maker: Maker, config: EnvConfig, expected: Expected) -> Iterator[Finding]:
    with contextlib.closing(first_env(maker, config.id)) as env:
        built_in = type(env.unwrapped).__module__.startswith("gymnasium.")
        try:
            adapted = adapt(maker, config, EncodingConfig(), LONG)
            player = _Player(env, adapted, expected.steps)
            episodes = [player.play(seed) for seed in range(_EPISODES)]
            again = player.play(0)
        except InputError as fault:
            yield Finding(str(fault))
            return
        except Exception as error:
            yield raised("environment", error)
            return
    probe = adapted.probe
    adapted.warnings = [line for line in adapted.warnings if line != TWINS]
    yield from notes(adapted, config)
    if probe.shares_state or probe.shared_by_resets:
        yield Finding(f"{SHARES_STATE} So each needs a process of its own.", is_fault=False)
    if lost := probe.lost_in_worker():
        yield Finding(LOST_IN_WORKER.format(lost))
    if probe.are_twins:
        yield Finding(TWINS)
    stories = [episode.pop("story") for episode in episodes]
    # A start may be random in what is not yet seen, so drawing from the seed counts too.
    starts_differ = len({story[0] for story in stories}) > 1 or player.drew_at_reset
    columns = {key: np.array([episode[key] for episode in episodes]) for key in episodes[0]}
    expected = expected._replace(fixed_start=expected.fixed_start or built_in)
    yield from judge(RandomPlay(adapted.limit, starts_differ, **columns), expected, "seed")
    if again["story"] != stories[0]:
        yield Finding(
            "The environment ignores its seed: the same seed and actions gave different episodes. "
            "Call super().reset(seed=seed), draw from self.np_random, and reset all that changes."
        )
    if player.stray:
        yield Finding(
            f"An observation was outside observation_space: {player.stray}.", is_fault=False
        )
    with contextlib.ExitStack() as cleanup:
        try:
            pool = adapted.pool(1)
            cleanup.callback(pool.close)
            pool.start(0, np.zeros(1, int), restarts=True)
        except (InputError, TrainingError) as error:
            yield Finding(str(error))


class _Player:
    def __init__(self, env: gymnasium.Env, adapted: GymnasiumEnvironment, steps: int) -> None:
        self._env, self._adapted = env, adapted
        self._horizon = min(adapted.limit or steps, steps)
        self.stray, self.drew_at_reset = "", False
        self._dtypes: dict[str, np.dtype] = {}

    def play(self, seed: int) -> dict[str, Any]:
        env, source = self._env, self._adapted.recipe.mask
        observation, info = checked_reset(env, seed)
        untouched = np.random.default_rng(seed).bit_generator.state
        generator = env.unwrapped._np_random
        if generator is not None and env.unwrapped.np_random_seed == seed:
            self.drew_at_reset |= generator.bit_generator.state != untouched
        seen: dict[str, Any] = dict.fromkeys(("ended", "rewarded", "observation_changed"), False)
        seen |= dict.fromkeys(("bad_observation", "bad_reward", "bad_mask"), -1)
        story, reward, terminated, random = [], 0.0, False, np.random.default_rng([seed, 1])
        for length in range(self._horizon + 1):
            parts, masked = self._arrays(observation, terminated), source and not seen["ended"]
            mask = as_mask(source.read(env, observation, info)) if source and masked else None
            if masked and mask is None:
                raise InputError("The reset gives an action mask, and a step does not.")
            for name, bad in (
                ("bad_observation", not all(np.isfinite(part).all() for part in parts)),
                ("bad_reward", not np.isfinite(reward)),
                ("bad_mask", not all(map(np.any, jax.tree.leaves(mask)))),
            ):
                seen[name] = length if bad and seen[name] < 0 else seen[name]
            shown = b"".join(part.tobytes() for part in parts)
            if length < _STEPS_COMPARED:
                story.append((shown, pickle.dumps(reward)))
            seen["observation_changed"] |= shown != story[0][0]
            seen["rewarded"] |= reward != 0
            if seen["ended"] or length == self._horizon:
                break
            (action,) = in_space(env.action_space, iter(self._adapted.random_action(random, mask)))
            observation, reward, terminated, truncated, info = checked_step(env, action)
            seen["ended"] = terminated or truncated
        return seen | {"lengths": length, "story": story}

    def _arrays(self, observation: Any, terminal: bool) -> list[np.ndarray]:
        parts = [part for part in self._adapted.recipe.parts if not part.is_mask]
        arrays = [np.array(part.read(observation, terminal), part.dtype) for part in parts]
        for part in parts:
            if isinstance(found := part.find(observation), np.ndarray):
                first = self._dtypes.setdefault(part.name, found.dtype)
                if first != found.dtype:
                    change = f"from {first} to {found.dtype}"
                    raise InputError(f"The dtype of {part.name} changes {change}.")
        with warnings.catch_warnings(action="ignore"):  # It warns of a bare number.
            self.stray = self.stray or _stray(self._env.observation_space, observation)
        return arrays


def _stray(space: Any, value: Any, name: str = "observation") -> str:
    """Describes the first part of `value` that is not in its space, if there is one."""
    if space.contains(value):
        return ""
    if isinstance(space, gymnasium.spaces.Dict) and set(space.keys()) == set(value):
        parts = (_stray(space[key], value[key], f"{name}.{key}") for key in value)
        return next(filter(None, parts), f"{name} is no dict")
    kind = getattr(value, "dtype", type(value).__name__)
    return f"{name} is {textwrap.shorten(str(value), 80)} ({kind}), in {space}"
