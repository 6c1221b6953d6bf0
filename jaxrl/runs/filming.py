"""Playing one episode of a policy and drawing it."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt8

from jaxrl import trees
from jaxrl.engine.agent import Agent
from jaxrl.engine.evaluation import evaluation_tick
from jaxrl.runs.evaluation import evaluation_stage, evaluation_stream
from jaxrl.runs.trained import Trained

MOST_FRAMES = 1000


def check_filmable(agent: Agent) -> None:
    from jaxrl.envs.drawing import painter_for

    painter_for(agent.config.env.id)


def film(trained: Trained) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
    """The frames of the first episode that `evaluate` plays, up to `MOST_FRAMES` of them."""
    from jaxrl.envs.drawing import painter_for
    from jaxrl.envs.gymnax_adapter import GymnaxEnvironment

    paint, env = painter_for(trained.agent.config.env.id), trained.agent.env
    assert isinstance(env, GymnaxEnvironment)
    params = env.params(trained.settings.env)
    stage, stream = evaluation_stage(trained, 1), evaluation_stream(trained)
    actor = trained.actor(trained.agent.evaluation_manner)
    advance = jax.jit(lambda index, now: evaluation_tick(stage, actor, stream, index, now))
    observers, done = jax.jit(lambda: stage.start(stream))(), False
    for index in range(MOST_FRAMES):
        seen = trees.take(jax.device_get(observers), 0)
        yield paint(seen.env_state, params, seen.percept.observation)
        if done:
            return
        observers, tick = advance(jnp.int32(index), observers)
        done = bool(tick.done[0])
