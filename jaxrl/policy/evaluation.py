"""Playing a trained policy, or a user's rule in its place: scoring it, and filming an episode."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxrl.core.agent import Agent, Selection
from jaxrl.core.collect import Collector
from jaxrl.core.evaluate import Scores, cut_episodes, play_evaluation
from jaxrl.core.state import Observers, PolicyState
from jaxrl.core.team import results
from jaxrl.drivers.checks import check_evaluation
from jaxrl.drivers.host import actors as host
from jaxrl.envs.info import LoggedInfo, by_agent, info_entry, own_entries
from jaxrl.envs.protocol import HostEnvironment, JaxEnvironment, Moment
from jaxrl.numerics import trees
from jaxrl.numerics.compiling import cached_jit
from jaxrl.numerics.packing import unpacked
from jaxrl.numerics.streams import Stream
from jaxrl.policy.policy import Trained
from jaxrl.policy.rules import RuleScorer, evaluation_collector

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
    agent, hyperparameters = trained.agent.evaluated, trained.state.hyperparameters
    return evaluation_collector(
        agent, hyperparameters, _AFTER_TRAINING, episodes, _logged_info(agent)
    )


def evaluate(trained: Trained, episodes: int, policy: Selection | Rule) -> Evaluation:
    agent = trained.agent.evaluated
    check_evaluation(agent, episodes)
    if callable(policy):
        scorer = RuleScorer(agent, policy, "policy", _logged_info(agent), obeys_mask=False)
        scores = scorer(trained.state.hyperparameters, int(_AFTER_TRAINING), episodes)
    else:
        scores = agent.judged(_score_policy(trained, episodes, policy))
    returns, lengths, info = jax.tree.map(np.asarray, scores[:3])
    missing, names = np.full(episodes, np.nan, np.float32), agent.logged_info
    entries = {name: info.get(name, missing) for name in names.last}
    sums = {name: np.asarray(scores.info_sums.get(name, [missing])[0]) for name in names.summed}
    cut, blow_ups = cut_episodes(scores, agent.env.limit), int(np.sum(scores.blew_up))
    each = by_agent(sums)
    won = results(scores, tuple(each)) if agent.is_contest else None
    return Evaluation(returns, lengths, entries, cut, own_entries(sums), blow_ups, each, won)


def _score_policy(trained: Trained, episodes: int, selection: Selection) -> Scores:
    agent = trained.agent.evaluated
    if isinstance(agent.env, HostEnvironment):
        return host.score_policy(agent, trained.state, selection, int(_AFTER_TRAINING), episodes)

    def play(state: PolicyState) -> Scores:
        collector, stream = _collector(trained, jnp.arange(episodes))
        return play_evaluation(
            collector, agent.actor(state, selection), stream, _logged_info(agent)
        )

    return jax.device_get(cached_jit(play)(trained.state))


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
        yield Moment(seen.env_state, unpacked(seen.view.observation), params)
        if done:
            return
        observers, (done, reward) = advance(np.int32(tick), observers)
        if not np.isfinite(reward):  # A state that has blown up cannot be drawn.
            return
