"""Calling and scoring a user's rule: a Python function from one raw observation to an action."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrl.core import opponents
from jaxrl.core.agent import Agent
from jaxrl.core.blow_ups import marked
from jaxrl.core.collect import Collector
from jaxrl.core.evaluate import Scores, play_evaluation, score_in_waves
from jaxrl.core.state import Hyperparameters, Observers
from jaxrl.core.team import Team
from jaxrl.core.tuning import tuning_for
from jaxrl.drivers.host import actors as host
from jaxrl.envs.actions import as_drawn, checked_action
from jaxrl.envs.info import LoggedInfo
from jaxrl.envs.protocol import HostEnvironment
from jaxrl.numerics import trees
from jaxrl.numerics.compiling import default_device
from jaxrl.numerics.packing import unpacked
from jaxrl.numerics.streams import Purpose, Stream
from jaxrl.support.errors import InputError


def checked_rule(
    agent: Agent, function: Any, key: str, obeys_mask: bool = True
) -> Callable[[Any, Any], Any]:
    """From an observation and a mask to an action's arrays. `function` need not take `mask`."""
    if not callable(function):
        raise InputError(f"{key}: expected a function, and got a {type(function).__name__}.")
    takes_mask = "mask" in inspect.signature(function).parameters

    def choose(observation: Any, mask: Any) -> Any:
        action = function(observation, mask=mask) if takes_mask else function(observation)
        try:
            checked = checked_action(agent.actions, action)
            if obeys_mask and mask is not None:
                as_drawn(agent.actions, checked, agent.actions.flat_mask(mask))
            return checked
        except (TypeError, ValueError) as error:
            hint = " Give it an argument `mask`." * ("forbids" in str(error) and not takes_mask)
            raise InputError(f"{key}: it returned {action!r:.80}, and the {error}.{hint}") from None

    return choose


def evaluation_collector(
    agent: Agent,
    hyperparameters: Hyperparameters,
    update: Any,
    episodes: Int[Array, " episode"],
    info: LoggedInfo,
) -> tuple[Collector, Stream]:
    """For the episodes that the policy of that update is scored on."""
    tuning = tuning_for(default_device().platform)
    stream = Stream(hyperparameters.seed, Purpose.EVALUATION, update)
    return Collector(agent, hyperparameters.env, episodes, tuning, info.names), stream


class RuleScorer:
    """Plays a rule on the episodes of an evaluation. What it compiles serves every later one."""

    def __init__(
        self, agent: Agent, function: Any, key: str, info: LoggedInfo, obeys_mask: bool = True
    ) -> None:
        self._agent, self._info = agent.evaluated, info
        self._rule: Any = (
            opponents.Rule(function, agent.lineup, key)
            if isinstance(agent, Team)
            else checked_rule(agent, function, key, obeys_mask)
        )
        self._start, self._step = jax.jit(self._start_episode), jax.jit(self._take_step)
        self._play_together = jax.jit(self._play_team)

    def __call__(self, hyperparameters: Hyperparameters, update: int, episodes: int) -> Scores:
        agent, indices = self._agent, np.arange(episodes, dtype=np.int32)
        where = hyperparameters, np.uint32(update)
        if isinstance(agent, Team):
            if isinstance(agent.env, HostEnvironment):
                policy = agent.untrained(None, hyperparameters)
                scores = host.score_policy(agent, policy, self._rule, update, episodes)
            else:
                scores = jax.device_get(self._play_together(*where, indices))
            self._rule.raise_any_error()
            return agent.judged(scores)
        if isinstance(agent.env, HostEnvironment):
            return host.score_rule(agent, self._rule, int(hyperparameters.seed), update, episodes)
        # One at a time, as the rule may remember its episode.
        waves = (partial(self._ticks, jax.device_put((*where, x))) for x in indices[:, None])
        return score_in_waves(waves, agent.env.limit, self._info)

    def _ticks(self, episode: Any, limit: int) -> Iterator[tuple[Any, ...]]:
        observers = self._start(episode)
        for tick in range(limit):
            view = unpacked(jax.tree.map(np.array, observers.view))
            action = self._rule(*trees.take(view, 0))
            observers, outcome = self._step(episode, np.int32(tick), observers, action)
            reward, done, info = jax.tree.map(np.asarray, outcome)
            yield np.ones(1, bool), reward, done, info
            if done[0]:
                return

    def _collector(
        self, hyperparameters: Hyperparameters, update: Any, episodes: Int[Array, " episode"]
    ) -> tuple[Collector, Stream]:
        return evaluation_collector(self._agent, hyperparameters, update, episodes, self._info)

    def _start_episode(self, episode: Any) -> Observers:
        collector, stream = self._collector(*episode)
        return collector.start(stream)

    def _take_step(self, episode: Any, tick: Array, observers: Observers, action: Any) -> Any:
        collector, stream = self._collector(*episode)
        shapes, draws = self._agent.actions.env_shapes(), collector.tick_draws(stream, tick)
        action = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype)[None], action, shapes)
        observers, step = collector.take_action(observers, action, draws)
        reward = marked(step.reward, step.truncated, step.view.observation)
        return observers, (reward, step.terminated | step.truncated, step.info)

    def _play_team(
        self, hyperparameters: Hyperparameters, update: Any, episodes: Int[Array, " episode"]
    ) -> Scores:
        agent, (collector, stream) = self._agent, self._collector(hyperparameters, update, episodes)
        actor = agent.actor(agent.untrained(None, hyperparameters), self._rule)
        return play_evaluation(collector, actor, stream, self._info)
