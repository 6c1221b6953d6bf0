"""Playing a stored policy: scoring it, and filming an episode."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt8

from jaxrl import trees
from jaxrl.core.agent import Agent, Selection
from jaxrl.core.evaluation import Scores, evaluation_tick, play_evaluation
from jaxrl.core.rollout import VectorEnv
from jaxrl.core.tuning import tuning_for
from jaxrl.drivers.checks import check_evaluation
from jaxrl.drivers.host.player import Player
from jaxrl.envs.interface import HostEnvironment
from jaxrl.policy.trained import Trained
from jaxrl.streams import Purpose, Stream

# No update has this number, so these episodes never helped to choose the best checkpoint.
_AFTER_TRAINING = np.uint32(2**32 - 1)


@dataclass(frozen=True, repr=False)
class Evaluation:
    returns: Float[np.ndarray, " episode"]
    """Raw and undiscounted."""
    lengths: Int[np.ndarray, " episode"]
    info: dict[str, Float[np.ndarray, " episode"]]
    """For each name in `logging.info`, that entry of each episode's last `info`."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean(dtype=np.float64))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval for the mean; NaN for a single episode."""
        from scipy.special import stdtrit

        count = len(self.returns)
        if count < 2:
            return math.nan, math.nan
        error = self.returns.std(ddof=1, dtype=np.float64) / math.sqrt(count)
        margin = float(stdtrit(count - 1, 0.975) * error)
        return self.mean - margin, self.mean + margin

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.returns)})"


def _stream(trained: Trained) -> Stream:
    return Stream(trained.agent.config.seed, Purpose.EVALUATION, _AFTER_TRAINING)


def _envs(trained: Trained, episodes: int) -> VectorEnv:
    agent, tuning = trained.agent, tuning_for(jax.default_backend())
    # An override may have put another environment in place of the one that was trained on.
    shapes = {name: agent.env.info_shapes.get(name) for name in agent.config.logging.info}
    info = tuple(name for name, entry in shapes.items() if getattr(entry, "shape", None) == ())
    return VectorEnv(agent, trained.state.hyperparameters.env, jnp.arange(episodes), tuning, info)


def evaluate(trained: Trained, episodes: int, selection: Selection) -> Evaluation:
    agent, names = trained.agent, trained.agent.config.logging.info

    check_evaluation(agent, episodes)

    def play(state: Any) -> Scores:
        actor = agent.actor(state, selection)
        return play_evaluation(_envs(trained, episodes), actor, _stream(trained))

    if isinstance(agent.env, HostEnvironment):
        with closing(agent.env.pool(min(episodes, agent.config.num_observers), names)) as pool:
            player = Player(agent, pool, selection, Purpose.EVALUATION)
            state = jax.device_put(trained.state)
            scores = player.evaluate(state, agent.config.seed, int(_AFTER_TRAINING), episodes)
    else:
        scores = jax.jit(play)(trained.state)
    returns, lengths, info = jax.tree.map(np.asarray, scores)
    missing = np.full(episodes, np.nan, np.float32)
    return Evaluation(returns, lengths, {name: info.get(name, missing) for name in names})


MOST_FRAMES = 1000


def check_filmable(agent: Agent) -> None:
    from jaxrl.envs.drawing import painter_for

    painter_for(agent.config.env.id)


def film(trained: Trained) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
    """The frames of the first episode that `evaluate` plays, up to `MOST_FRAMES` of them."""
    from jaxrl.envs.drawing import painter_for
    from jaxrl.envs.suites.gymnax.adapter import GymnaxEnvironment

    paint, env = painter_for(trained.agent.config.env.id), trained.agent.env
    assert isinstance(env, GymnaxEnvironment)
    params = env.params(trained.state.hyperparameters.env)
    envs, stream = _envs(trained, 1), _stream(trained)
    actor = trained.agent.actor(trained.state, trained.agent.evaluation_selection)
    advance = jax.jit(lambda index, now: evaluation_tick(envs, actor, stream, index, now))
    observers, done = jax.jit(lambda: envs.start(stream))(), False
    for index in range(MOST_FRAMES):
        seen = trees.take(jax.device_get(observers), 0)
        yield paint(seen.env_state, params, seen.percept.observation)
        if done:
            return
        observers, step = advance(jnp.int32(index), observers)
        done = bool(step.terminated[0] | step.truncated[0])
