"""Workers that act by themselves, against a compiled call on each tick."""

from contextlib import closing
from functools import partial

import jax
import numpy as np
import pytest

from jaxrl import trees
from jaxrl.config.loading import load_config
from jaxrl.engine import host_acting
from jaxrl.engine.agent import make_agent
from jaxrl.engine.host_play import Player
from jaxrl.envs.gymnasium_adapter import GymnasiumEnvironment
from jaxrl.streams import Purpose
from tests.envs.python_envs import env_id

OBSERVERS, TICKS = 3, 135
CASES = {
    "masks": {"env.id": env_id("Recall"), "algorithm.name": "pqn"},
    "continuous": {
        "env.id": env_id("Walk"),
        "algorithm.name": "ppo",
        "normalize.observations": True,
    },
}


@pytest.fixture(scope="module", params=CASES)
def play(request):
    keys = CASES[request.param] | {"num_observers": OBSERVERS, "network.hidden": [8]}
    config = load_config({"logging": {"info": ["has_jax"]}}, keys)
    agent = make_agent(config)
    params = jax.jit(agent.network.init)(jax.random.key(0))
    settings = trees.take(agent.settings([config]), 0)
    stance = host_acting.Stance(params, agent.initial_normalizers(), settings, np.float32(0.05))
    draw = jax.jit(partial(host_acting.draw, agent, Purpose.TRAINING, OBSERVERS))

    def play(workers, act=None):
        """With no `act`, a call to it would fail."""
        env = GymnasiumEnvironment(
            config.env.id.partition(":")[2], config.env.model_copy(update={"workers": workers})
        )
        with closing(env.pool(OBSERVERS, ["has_jax"])) as pool:
            player = Player(
                agent, "sampled", pool, act and jax.jit(partial(act, agent, "sampled")), draw
            )
            seats = player.seat("training", np.arange(OBSERVERS), restarts=True)
            moves = [
                move for update in (0, 1) for move in player.moves(stance, seats, TICKS, 5, update)
            ]
            actions, _, records = zip(*moves, strict=True)
            return np.stack(actions), np.stack(records), player.evaluate(stance, 5, 2, episodes=7)

    return play


def test_workers_take_the_actions_that_the_compiled_policy_takes(play, monkeypatch):
    actions, records, scores = play(workers=0)
    monkeypatch.setattr(host_acting, "_MOST_WORK_FOR_NUMPY", 0)
    compiled_actions, compiled_records, compiled_scores = play(workers=0, act=host_acting.act)
    assert actions.shape[:2] == (2 * TICKS, OBSERVERS)
    assert len(np.unique(actions)) > 1
    np.testing.assert_allclose(actions, compiled_actions, atol=1e-5, strict=True)
    np.testing.assert_allclose(records["reward"], compiled_records["reward"], atol=1e-5)
    for name in ("now", "next", "done", "terminated"):
        assert (records[name] == compiled_records[name]).all()
    np.testing.assert_allclose(scores.returns, compiled_scores.returns, atol=1e-4)
    assert scores.lengths.tolist() == compiled_scores.lengths.tolist()


def test_uneven_shares_change_no_bit_and_import_no_jax(play):
    (actions, _, scores), (shared_actions, records, shared_scores) = (
        play(workers=0),
        play(workers=2),
    )
    assert actions.tobytes() == shared_actions.tobytes()
    assert scores.returns.tobytes() == shared_scores.returns.tobytes()
    assert scores.lengths.tolist() == shared_scores.lengths.tolist()
    assert not (records["info"]["has_jax"] == 1).any()
