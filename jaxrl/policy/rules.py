"""Scoring a user's own rule on the episodes that a policy is scored on, one after another."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.agent import Agent
from jaxrl.core.evaluation import CUT_AT, LONGEST_EPISODE, Scores
from jaxrl.core.rollout import draw_ticks
from jaxrl.drivers.host import actors as host
from jaxrl.envs.composite import checked_action
from jaxrl.envs.info import info_entry
from jaxrl.envs.protocol import HostEnvironment
from jaxrl.numerics import streams
from jaxrl.numerics.streams import Draw, Purpose, Stream
from jaxrl.support.errors import InputError

Rule = Callable[[Any], Any]
"""From one raw observation to an action."""
Steps = Iterator[tuple[Any, Any, Any]]
"""Of one episode: each step's reward, whether it is the last, and its named `info`."""


def score_rule(
    agent: Agent, rule: Rule, update: Any, episodes: int, info: tuple[str, ...]
) -> Scores:
    def act(observation: Any) -> Any:
        action = rule(observation)
        try:
            return checked_action(agent.actions, action)
        except (TypeError, ValueError) as error:
            raise InputError(f"policy: it returned {action!r:.80}, and the {error}.") from None

    if isinstance(agent.env, HostEnvironment):
        return host.score_rule(agent, act, int(update), episodes)
    scores: Any = Scores.zeros(episodes, info)
    returns, limit = np.zeros(episodes), agent.env.limit or LONGEST_EPISODE
    with closing(_compiled(agent, act, update, episodes, info)) as played:
        for episode, steps in enumerate(played):
            for reward, done, entries in steps:
                returns[episode] += reward
                scores.lengths[episode] += 1
                for name in info:
                    scores.info[name][episode] = entries[name]
                if scores.lengths[episode] == CUT_AT:
                    start = returns[episode], {name: float(entries[name]) for name in info}
                if done or scores.lengths[episode] == limit:
                    break
            if not (done or agent.env.limit):
                returns[episode], scores.lengths[episode], limit = start[0], CUT_AT, CUT_AT
                for name in info:
                    scores.info[name][episode] = start[1][name]
    return scores._replace(returns=returns.astype(np.float32))


def _compiled(agent: Agent, act: Rule, update: Any, episodes: int, info: tuple[str, ...]) -> Any:
    env: Any = agent.env
    numbers, shapes = agent.own_hyperparameters.env, agent.actions.env_shapes()

    def stream() -> Stream:
        return Stream(agent.config.seed, Purpose.EVALUATION, update)

    @jax.jit
    def reset(episode: Any) -> Any:
        bits = stream().bits(Draw.RESET, jnp.zeros(1, "i4"), episode[None], 2)[0]
        return env.reset(streams.env_keys(bits)[0], numbers)

    @jax.jit
    def step(episode: Any, tick: Any, state: Any, action: Any) -> Any:
        bits = draw_ticks(agent, stream(), tick[None], episode[None]).step[0]
        action = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), action, shapes)
        outcome = env.step(streams.env_keys(bits)[0], state, action, tick + 1, numbers)
        entries = {name: info_entry(outcome.info, name).reshape(()) for name in info}
        done = outcome.terminated | outcome.truncated
        return outcome.state, (outcome.view.observation, outcome.reward, done, entries)

    def play(episode: np.int32) -> Steps:
        state, view = reset(episode)
        observation = jax.device_get(view.observation)
        for tick in range(2**31):
            action = act(jax.tree.map(lambda leaf: np.array(leaf)[()], observation))
            state, seen = step(episode, np.int32(tick), state, action)
            observation, reward, done, entries = jax.device_get(seen)
            yield reward, done, entries

    yield from map(play, np.arange(episodes, dtype=np.int32))
