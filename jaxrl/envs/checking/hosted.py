"""Checking a Gymnasium environment by playing it at random."""

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector.utils import create_empty_array

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.checking.findings import Expected, Finding, RandomPlay, judge, raised
from jaxrl.envs.composite import describe_actions
from jaxrl.envs.interface import shorter_limit
from jaxrl.envs.suites.gymnasium.adapter import (
    GymnasiumEnvironment,
    check_spaces,
    find_mask,
    make_gymnasium_env,
    random_action,
)
from jaxrl.errors import InputError, TrainingError

_EPISODES = 16
_STEPS_COMPARED = 50


class _Fault(Exception):
    """Play cannot go on."""


def check_hosted(name: str, config: EnvConfig, expected: Expected) -> Iterator[Finding]:
    with contextlib.closing(make_gymnasium_env(name, config)) as env:
        assert env.spec is not None
        limit = shorter_limit(env.spec.max_episode_steps, config.time_limit)
        built_in = type(env.unwrapped).__module__.startswith("gymnasium.")
        try:
            check_spaces(env)
            player = _Player(env, limit, expected.steps, config.mask_layout)
            episodes = [player.play(seed) for seed in range(_EPISODES)]
            again = player.play(0)
        except (_Fault, InputError) as fault:
            yield Finding(str(fault))
            return
        except Exception as error:
            yield raised("environment", error)
            return
    stories = [episode.pop("story") for episode in episodes]
    # A start may be random in what is not yet seen, so drawing from the seed counts too.
    starts_differ = len({story[0] for story in stories}) > 1 or player.drew_at_reset
    columns = {key: np.array([episode[key] for episode in episodes]) for key in episodes[0]}
    expected = expected._replace(fixed_start=expected.fixed_start or built_in)
    yield from judge(RandomPlay(limit, starts_differ, **columns), expected, "seed")
    if again["story"] != stories[0]:
        yield Finding(
            "The environment ignores its seed: the same seed and actions gave different episodes. "
            "Call super().reset(seed=seed), draw from self.np_random, and reset all that changes."
        )
    if player.left_space:
        yield Finding("An observation was outside observation_space.", is_fault=False)
    with contextlib.ExitStack() as cleanup:
        try:
            pool = GymnasiumEnvironment(name, config).pool(1)
            cleanup.callback(pool.close)
            pool.start(0, np.zeros(1, int), restarts=True)
        except (InputError, TrainingError) as error:
            yield Finding(str(error))


class _Player:
    def __init__(self, env: gymnasium.Env, limit: int | None, steps: int, layout: Any) -> None:
        self._mask_layout = layout
        self._env, self._limit, self._horizon = env, limit, min(limit or steps, steps)
        self.left_space = self.drew_at_reset = False
        self._dtypes: dict[str, np.dtype] = {}

    def play(self, seed: int) -> dict[str, Any]:
        random = np.random.default_rng([seed, 1])
        start = self._env.reset(seed=seed)
        if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
            raise _Fault("The reset must return two values: (observation, info).")
        untouched = np.random.default_rng(seed).bit_generator.state
        generator = self._env.unwrapped._np_random
        if generator is not None and self._env.unwrapped.np_random_seed == seed:
            self.drew_at_reset |= generator.bit_generator.state != untouched
        observation, info = start
        masked = (mask := find_mask(observation, info)) is not None
        actions = describe_actions(self._env.action_space, mask, self._mask_layout)
        seen: dict[str, Any] = dict.fromkeys(("ended", "rewarded", "observation_changed"), False)
        seen |= dict.fromkeys(("bad_observation", "bad_reward", "bad_mask"), -1)
        story, reward = [], 0.0
        for length in range(self._horizon + 1):
            parts, mask = self._arrays(observation), find_mask(observation, info)
            if masked and mask is None and not seen["ended"]:
                raise _Fault("The reset's info has an action_mask, and a step's does not.")
            for name, bad in (
                ("bad_observation", not all(np.isfinite(part).all() for part in parts)),
                ("bad_reward", not np.isfinite(reward)),
                ("bad_mask", not all(map(np.any, jax.tree.leaves(mask))) and not seen["ended"]),
            ):
                seen[name] = length if bad and seen[name] < 0 else seen[name]
            shown = b"".join(part.tobytes() for part in parts)
            if length < _STEPS_COMPARED:
                story.append((shown, pickle.dumps(float(reward))))
            seen["observation_changed"] |= shown != story[0][0]
            seen["rewarded"] |= reward != 0
            if seen["ended"] or length == self._horizon:
                break
            action = random_action(self._env, actions, random, mask if masked else None)
            observation, reward, ended, info = self._step(action)
            seen["ended"] = ended or length + 1 == self._limit
        return seen | {"lengths": length, "story": story}

    def _step(self, action: Any) -> tuple[Any, float, bool, Any]:
        five = "The step must return (observation, reward, terminated, truncated, info)."
        try:
            outcome: Any = self._env.step(action)
        except ValueError as error:  # Gymnasium's time limit may be the first to unpack them.
            if "values to unpack (expected 5" in str(error):
                raise _Fault(five) from error
            raise
        if len(outcome) != 5 or not isinstance(outcome[4], Mapping):
            raise _Fault(five)
        observation, reward, terminated, truncated, info = outcome
        if np.shape(reward) != ():
            raise _Fault(f"The step's reward must be one number, not of shape {np.shape(reward)}.")
        return observation, float(reward), bool(terminated or truncated), info

    def _arrays(self, observation: Any) -> list[np.ndarray]:
        space, arrays = self._env.observation_space, []
        for path, declared in jax.tree.leaves_with_path(create_empty_array(space, 1)):
            name, part = "observation" + jax.tree_util.keystr(path), observation
            for key in path:
                try:
                    part = part[key.key if hasattr(key, "key") else key.idx]
                except (LookupError, TypeError):
                    raise _Fault(f"There is no {name}, which the space declares.") from None
            array = np.asarray(part)
            if array.shape != declared.shape[1:]:
                raise _Fault(
                    f"The shape of {name} changes from the {declared.shape[1:]} that "
                    f"observation_space declares to {array.shape}."
                )
            if (first := self._dtypes.setdefault(name, array.dtype)) != array.dtype:
                raise _Fault(f"The dtype of {name} changes from {first} to {array.dtype}.")
            if not np.can_cast(array.dtype, declared.dtype, "same_kind"):
                raise _Fault(
                    f"The dtype of {name} is {array.dtype}, which does not fit the "
                    f"{declared.dtype} that observation_space declares."
                )
            arrays.append(array)
        self.left_space = self.left_space or not space.contains(observation)
        return arrays
