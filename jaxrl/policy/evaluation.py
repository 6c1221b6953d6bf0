"""Playing a trained policy, or a user's rule in its place: scoring it, and filming an episode."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxrl.core import opponents
from jaxrl.core.agent import Agent, Selection
from jaxrl.core.blow_ups import marked
from jaxrl.core.collect import Collector
from jaxrl.core.evaluate import Scores, cut_episodes, play_evaluation, score_in_waves
from jaxrl.core.state import Observers, PolicyState
from jaxrl.core.team import Team, results
from jaxrl.core.tuning import tuning_for
from jaxrl.drivers.checks import check_evaluation
from jaxrl.drivers.host import actors as host
from jaxrl.drivers.layout import default_device
from jaxrl.envs.actions import checked_action
from jaxrl.envs.info import LoggedInfo, by_agent, info_entry, own_entries
from jaxrl.envs.protocol import HostEnvironment, JaxEnvironment, Moment
from jaxrl.numerics import trees
from jaxrl.numerics.streams import Purpose, Stream
from jaxrl.policy.policy import Trained
from jaxrl.support.errors import InputError

# No update has this number, so these episodes never helped to choose the best checkpoint.
_AFTER_TRAINING = np.uint32(2**32 - 1)
MOST_FRAMES = 1000

Rule = Callable[[Any], Any]
"""From one raw observation to an action."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    returns: Float[np.ndarray, " episode"]
    """Raw and undiscounted."""
    lengths: Int[np.ndarray, " episode"]
    info: dict[str, Float[np.ndarray, " episode"]]
    """For each name in `logging.info`, that entry of each episode's last `info`."""
    cut: int
    """How many episodes were cut off unfinished, in an environment with no time limit."""
    info_sum: dict[str, Float[np.ndarray, " episode"]]
    """For each name in `logging.info_sum`, that entry's sum over each episode."""
    blow_ups: int
    """How many episodes the simulator ended with a NaN. They count up to the step before."""
    agent_returns: dict[str, Float[np.ndarray, " episode"]] = field(default_factory=dict)
    """With several agents, each one's own."""
    results: Int[np.ndarray, " episode"] | None = None
    """Against an opponent: 1 for a win, 0 for a draw and -1 for a loss."""

    @property
    def wins(self) -> int | None:
        return self._count(1)

    @property
    def draws(self) -> int | None:
        return self._count(0)

    @property
    def losses(self) -> int | None:
        return self._count(-1)

    def _count(self, result: int) -> int | None:
        return None if self.results is None else int((self.results == result).sum())

    @property
    def mean(self) -> float:
        return float(self.returns.mean(dtype=np.float64))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval for the mean.

        It is NaN if all returns are equal, since they do not show that the next would be too.
        """
        from scipy.special import stdtrit

        count = len(self.returns)
        if (self.returns == self.returns[0]).all():
            return math.nan, math.nan
        error = self.returns.std(ddof=1, dtype=np.float64) / math.sqrt(count)
        margin = float(stdtrit(count - 1, 0.975) * error)
        return self.mean - margin, self.mean + margin

    def __repr__(self) -> str:
        cut = f", cut={self.cut}" if self.cut else ""
        cut += f", blow_ups={self.blow_ups}" if self.blow_ups else ""
        if self.results is not None:
            cut += f", wins={self.wins}, draws={self.draws}, losses={self.losses}"
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.returns)}{cut})"


def _logged_info(agent: Agent) -> LoggedInfo:
    """An override may have put another environment in place of the one that was trained on."""

    def is_there(name: str) -> bool:
        return getattr(info_entry(agent.env.info_shapes, name), "size", None) == 1

    if isinstance(agent.env, HostEnvironment):
        return agent.logged_info
    return LoggedInfo(*(tuple(filter(is_there, names)) for names in agent.logged_info))


def _collector(trained: Trained, episodes: Int[Array, " episode"]) -> tuple[Collector, Stream]:
    agent, tuning = trained.agent.evaluated, tuning_for(default_device().platform)
    params = trained.state.hyperparameters.env
    stream = Stream(agent.config.seed, Purpose.EVALUATION, _AFTER_TRAINING)
    return Collector(agent, params, episodes, tuning, _logged_info(agent).names), stream


def evaluate(trained: Trained, episodes: int, policy: Selection | Rule) -> Evaluation:
    agent = trained.agent.evaluated
    check_evaluation(agent, episodes)
    if isinstance(agent, Team):
        own = opponents.Rule(policy, agent.lineup, "policy") if callable(policy) else None
        scores = agent.judged(_score_policy(trained, episodes, own or policy))
        if own:
            own.raise_any_error()
    elif not callable(policy):
        scores = _score_policy(trained, episodes, policy)
    elif isinstance(agent.env, HostEnvironment):
        rule = partial(_checked_choice, agent, policy)
        scores = host.score_rule(agent, rule, int(_AFTER_TRAINING), episodes)
    else:
        scores = _score_rule(trained, partial(_checked_choice, agent, policy), episodes)
    returns, lengths, info = jax.tree.map(np.asarray, scores[:3])
    missing, names = np.full(episodes, np.nan, np.float32), agent.logged_info
    entries = {name: info.get(name, missing) for name in names.last}
    sums = {name: np.asarray(scores.info_sums.get(name, [missing])[0]) for name in names.summed}
    cut, blow_ups = cut_episodes(scores, agent.env.limit), int(np.sum(scores.blew_up))
    each = by_agent(sums)
    won = results(scores, tuple(each)) if agent.is_contest else None
    return Evaluation(returns, lengths, entries, cut, own_entries(sums), blow_ups, each, won)


def _score_policy(trained: Trained, episodes: int, selection: Any) -> Scores:
    agent = trained.agent.evaluated
    if isinstance(agent.env, HostEnvironment):
        return host.score_policy(agent, trained.state, selection, int(_AFTER_TRAINING), episodes)

    def play(state: PolicyState) -> Scores:
        collector, stream = _collector(trained, jnp.arange(episodes))
        return play_evaluation(
            collector, agent.actor(state, selection), stream, _logged_info(agent)
        )

    return jax.device_get(jax.jit(play)(trained.state))


def _checked_choice(agent: Agent, rule: Rule, observation: Any) -> Any:
    action = rule(observation)
    try:
        return checked_action(agent.actions, action)
    except (TypeError, ValueError) as error:
        raise InputError(f"policy: it returned {action!r:.80}, and the {error}.") from None


def _score_rule(trained: Trained, rule: Rule, episodes: int) -> Scores:
    """On the episodes that a policy is scored on. One at a time, as it may remember its episode."""
    agent, shapes = trained.agent, trained.agent.actions.env_shapes()

    @jax.jit
    def start(episode: Int[Array, "1"]) -> Observers:
        collector, stream = _collector(trained, episode)
        return collector.start(stream)

    @jax.jit
    def step(episode: Int[Array, "1"], tick: Array, observers: Observers, action: Any) -> Any:
        collector, stream = _collector(trained, episode)
        action = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype)[None], action, shapes)
        observers, step = collector.take_action(
            observers, action, collector.tick_draws(stream, tick)
        )
        reward = marked(step.reward, step.truncated, step.view.observation)
        return observers, (reward, step.terminated | step.truncated, step.info)

    def ticks(episode: np.ndarray, limit: int) -> Iterator[tuple[Any, ...]]:
        observers = start(episode)
        for tick in range(limit):
            action = rule(jax.tree.map(lambda leaf: np.array(leaf)[0], observers.view.observation))
            observers, outcome = step(episode, np.int32(tick), observers, action)
            reward, done, info = jax.device_get(outcome)
            yield np.ones(1, bool), reward, done, info
            if done[0]:
                return

    waves = (partial(ticks, episode) for episode in np.arange(episodes, dtype=np.int32)[:, None])
    return score_in_waves(waves, agent.env.limit, _logged_info(agent))


def check_filmable(agent: Agent) -> None:
    if isinstance(agent.env, JaxEnvironment):
        agent.env.check_drawable()
    else:
        host.check_filmable(agent)


def film(trained: Trained) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
    """The frames of the first episode that `evaluate` plays, for up to `MOST_FRAMES` steps."""
    agent, env = trained.agent.evaluated, trained.agent.env
    if not isinstance(env, JaxEnvironment):
        update = int(_AFTER_TRAINING)
        yield from host.film(agent, trained.state, trained.selection, update, MOST_FRAMES)
        return
    yield from env.draw(list(_moments(trained)))


def _moments(trained: Trained) -> Iterator[Moment]:
    collector, stream = _collector(trained, jnp.arange(1))
    actor = collector.agent.actor(trained.state, trained.selection)

    @jax.jit
    def advance(tick: Int[Array, ""], observers: Observers) -> tuple[Observers, Any]:
        observers, step = collector.advance(actor, observers, collector.tick_draws(stream, tick))
        return observers, (step.terminated[0] | step.truncated[0], step.reward[0])

    observers, done = jax.jit(lambda: collector.start(stream))(), False
    for tick in range(MOST_FRAMES):
        seen = trees.take(jax.device_get(observers), 0)
        params = {**collector.traced_params, **(seen.params or {})}
        yield Moment(seen.env_state, seen.view.observation, params)
        if done:
            return
        observers, (done, reward) = advance(np.int32(tick), observers)
        if not np.isfinite(reward):  # A state that has blown up cannot be drawn.
            return
