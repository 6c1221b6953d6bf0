"""Playing a stored policy: scoring it, and filming an episode."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt8

from jaxrl.core.agent import Agent, Selection
from jaxrl.core.evaluation import Scores, cut_episodes, evaluation_tick, play_evaluation
from jaxrl.core.rollout import VectorEnv
from jaxrl.core.tuning import tuning_for
from jaxrl.drivers.checks import check_evaluation
from jaxrl.drivers.host import actors as host
from jaxrl.drivers.layout import default_device
from jaxrl.envs.info import info_entry
from jaxrl.envs.protocol import HostEnvironment
from jaxrl.numerics import trees
from jaxrl.numerics.streams import Purpose, Stream
from jaxrl.policy.rules import Rule, score_rule
from jaxrl.policy.trained import Trained

# No update has this number, so these episodes never helped to choose the best checkpoint.
_AFTER_TRAINING = np.uint32(2**32 - 1)


@dataclass(frozen=True, repr=False)
class Evaluation:
    returns: Float[np.ndarray, " episode"]
    """Raw and undiscounted."""
    lengths: Int[np.ndarray, " episode"]
    info: dict[str, Float[np.ndarray, " episode"]]
    """For each name in `logging.info`, that entry of each episode's last `info`."""
    cut: int
    """How many episodes were cut off unfinished, in an environment with no time limit."""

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
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.returns)}{cut})"


def _stream(trained: Trained) -> Stream:
    return Stream(trained.agent.config.seed, Purpose.EVALUATION, _AFTER_TRAINING)


def _logged_info(agent: Agent) -> tuple[str, ...]:
    """An override may have put another environment in place of the one that was trained on."""
    names = agent.config.logging.info
    if isinstance(agent.env, HostEnvironment):
        return names
    entries = {name: info_entry(agent.env.info_shapes, name) for name in names}
    return tuple(name for name, entry in entries.items() if getattr(entry, "size", None) == 1)


def _envs(trained: Trained, episodes: int) -> VectorEnv:
    agent, tuning = trained.agent, tuning_for(default_device().platform)
    numbers = trained.state.hyperparameters.env
    return VectorEnv(agent, numbers, jnp.arange(episodes), tuning, _logged_info(agent))


def evaluate(trained: Trained, episodes: int, policy: Selection | Rule) -> Evaluation:
    agent = trained.agent
    check_evaluation(agent, episodes)
    if callable(policy):
        scores = score_rule(agent, policy, _AFTER_TRAINING, episodes, _logged_info(agent))
    elif isinstance(agent.env, HostEnvironment):
        scores = host.score_policy(agent, trained.state, policy, int(_AFTER_TRAINING), episodes)
    else:

        def play(state: Any) -> Scores:
            actor = agent.actor(state, policy)
            return play_evaluation(_envs(trained, episodes), actor, _stream(trained))

        scores = jax.jit(play)(trained.state)
    returns, lengths, info = jax.tree.map(np.asarray, scores[:3])
    missing, names = np.full(episodes, np.nan, np.float32), agent.config.logging.info
    entries = {name: info.get(name, missing) for name in names}
    return Evaluation(returns, lengths, entries, cut_episodes(scores, agent.env.limit))


MOST_FRAMES = 1000


def check_filmable(agent: Agent) -> None:
    from jaxrl.envs.drawing import painter_for

    if isinstance(agent.env, HostEnvironment):
        host.check_filmable(agent)
    else:
        painter_for(agent.config.env.id)


def frame_rate(agent: Agent) -> float:
    from jaxrl.envs import drawing

    if isinstance(agent.env, HostEnvironment):
        return agent.env.frame_rate
    return drawing.frame_rate(agent.config.env.id)


def film(trained: Trained) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
    """The frames of the first episode that `evaluate` plays, up to `MOST_FRAMES` of them."""
    from jaxrl.envs.drawing import painter_for
    from jaxrl.envs.jax.gymnax.adapter import GymnaxEnvironment

    agent, env = trained.agent, trained.agent.env
    if isinstance(env, HostEnvironment):
        update = int(_AFTER_TRAINING)
        yield from host.film(agent, trained.state, trained.selection, update, MOST_FRAMES)
        return
    assert isinstance(env, GymnaxEnvironment)
    paint, params = painter_for(agent.config.env.id), env.params(trained.state.hyperparameters.env)
    envs, stream = _envs(trained, 1), _stream(trained)
    actor = agent.actor(trained.state, trained.selection)
    advance = jax.jit(lambda index, now: evaluation_tick(envs, actor, stream, index, now))
    observers, done = jax.jit(lambda: envs.start(stream))(), False
    for index in range(MOST_FRAMES):
        seen = trees.take(jax.device_get(observers), 0)
        yield paint(seen.env_state, params, seen.view.observation)
        if done:
            return
        observers, step = advance(jnp.int32(index), observers)
        done = bool(step.terminated[0] | step.truncated[0])
