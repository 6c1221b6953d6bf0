"""What random play showed, and what that says about an environment of any kind."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxrl.config.schema import Config, EnvConfig, NetworkConfig
from jaxrl.envs.encoding import describe_carried, describe_encoding, describe_inputs, guesses
from jaxrl.envs.groups import choose_groups
from jaxrl.envs.lineup import Lineup
from jaxrl.envs.protocol import Environment
from jaxrl.envs.task import Task
from jaxrl.support.errors import describe_error


class Remark(NamedTuple):
    """One line of what `check-env` prints."""

    text: str
    is_fault: bool = True
    """Otherwise it may well be meant, and is only noted."""


class Expected(NamedTuple):
    steps: int
    """Within which an episode should end."""
    fixed_start: bool
    """Starts that are all the same are no mistake."""


@dataclass(frozen=True)
class RandomPlay:
    """One episode of each of several observers. A `bad_*` step is the first, or -1 for none."""

    limit: int | None
    starts_differ: bool
    lengths: Int[np.ndarray, " episode"]
    ended: Bool[np.ndarray, " episode"]
    rewarded: Bool[np.ndarray, " episode"]
    observation_changed: Bool[np.ndarray, " episode"]
    bad_observation: Int[np.ndarray, " episode"]
    bad_reward: Int[np.ndarray, " episode"]
    bad_mask: Int[np.ndarray, " episode"]


def judge(played: RandomPlay, expected: Expected, source: str) -> Iterator[Remark]:
    """`source` is what the environment's randomness should come from: a key, or a seed."""
    episodes = len(played.lengths)
    for steps, problem in (
        (played.bad_observation, "The observation holds a NaN or an infinity"),
        (played.bad_reward, "The reward is a NaN or an infinity"),
        (played.bad_mask, "The action mask allows no action"),
    ):
        if len(found := steps[steps >= 0]):
            when = f"step {found.min():,}" if found.min() else "the reset"
            yield Remark(f"{problem} in {len(found)} of {episodes} episodes, first at {when}.")
    if not played.starts_differ and expected.fixed_start:
        yield Remark("Every episode starts from the same state.", is_fault=False)
    elif not played.starts_differ:
        yield Remark(
            f"The reset ignores its {source}: different {source}s all gave the same start. Draw "
            f"the start from the {source}, or pass --fixed-start if there is only one."
        )
    if not played.ended.any():
        limit = "there is no time limit"
        if played.limit is not None:
            limit = f"the time limit is {played.limit:,}"
        yield Remark(
            f"Episodes never end: none of {episodes} did in {played.lengths.max():,} random steps, "
            f"and {limit}. Set env.time_limit, or raise --steps if they are this long."
        )
    elif played.limit is None:
        yield Remark(
            "There is no time limit, so a good policy's episodes may never end, and REINFORCE "
            "cannot play whole ones. env.time_limit sets one.",
            is_fault=False,
        )
    if not played.rewarded.any():
        yield Remark("Every reward was 0 under random actions.", is_fault=False)
    if not played.observation_changed.any():
        yield Remark("The observation never changed within an episode.", is_fault=False)
    if played.limit == 1:
        yield Remark("The time limit is a single step.", is_fault=False)


def notes(env: Environment, config: EnvConfig) -> Iterator[Remark]:
    """What training with a CNN would say at its start."""
    inputs = choose_groups(env.spaces, NetworkConfig(), env.encoding.privileged)
    if env.roster:
        lineup = Lineup(Task(env, inputs, False, env.spaces), Config(env=config))
        reading = lineup.describe(convolves=True, normalizes=False, has_critic=True)
    else:
        reading = describe_encoding(env.spaces, True) + describe_inputs(inputs, has_critic=True)
    reading += describe_carried(env)
    lines = [reading, *env.warnings, *guesses(env, config, True)]
    return (Remark(line, is_fault=False) for line in lines)


def raised(method: str, error: BaseException) -> Remark:
    return Remark(f"The {method} raised {describe_error(error)}.")
