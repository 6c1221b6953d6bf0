"""Scoring a stored policy."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxrl.engine.agent import Manner
from jaxrl.engine.evaluation import Scores, play_evaluation
from jaxrl.engine.host_acting import Stance, act, draw
from jaxrl.engine.host_play import Player
from jaxrl.engine.rollout import Stage, Wanted
from jaxrl.engine.tuning import tuning_for
from jaxrl.envs.host import HostEnvironment
from jaxrl.runs.trained import Trained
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


def evaluation_stream(trained: Trained) -> Stream:
    return Stream(trained.settings.seed, Purpose.EVALUATION, _AFTER_TRAINING)


def evaluation_stage(trained: Trained, episodes: int) -> Stage:
    agent, tuning = trained.agent, tuning_for(jax.default_backend())
    # An override may have put another environment in place of the one that was trained on.
    shapes = {name: agent.env.info_shapes.get(name) for name in agent.config.logging.info}
    info = tuple(name for name, entry in shapes.items() if getattr(entry, "shape", None) == ())
    return Stage(agent, trained.settings.env, jnp.arange(episodes), tuning, Wanted(info=info))


def evaluate(trained: Trained, episodes: int, manner: Manner) -> Evaluation:
    def play() -> Scores:
        stage = evaluation_stage(trained, episodes)
        return play_evaluation(stage, trained.actor(manner), evaluation_stream(trained))

    if isinstance(trained.agent.env, HostEnvironment):
        scores = _play_on_host(trained, trained.agent.env, episodes, manner)
    else:
        scores = jax.jit(play)()
    returns, lengths, info = jax.tree.map(np.asarray, scores)
    missing, names = np.full(episodes, np.nan, np.float32), trained.agent.config.logging.info
    return Evaluation(returns, lengths, {name: info.get(name, missing) for name in names})


def _play_on_host(trained: Trained, env: HostEnvironment, episodes: int, manner: Manner) -> Scores:
    agent, observers = trained.agent, min(episodes, trained.agent.config.num_observers)
    share_done: Any = np.float32(trained.steps / agent.config.total_steps)
    stance = Stance(trained.params, trained.normalizers, trained.settings, share_done)
    with closing(env.pool(observers, agent.config.logging.info)) as pool:
        player = Player(
            agent,
            manner,
            pool,
            jax.jit(partial(act, agent, manner)),
            jax.jit(partial(draw, agent, Purpose.EVALUATION, observers)),
        )
        seed = int(trained.settings.seed)
        return player.evaluate(jax.device_put(stance), seed, int(_AFTER_TRAINING), episodes)
