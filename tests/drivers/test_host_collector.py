"""Workers that act by themselves, against a compiled call on each tick."""

from contextlib import closing

import numpy as np
import pytest

from jaxrl.config.loading import load_config
from jaxrl.core.state import PolicyState, to_words
from jaxrl.drivers.host import actors
from jaxrl.drivers.host.collect import Address, HostCollector
from jaxrl.envs.registry import make_env
from jaxrl.numerics.streams import Purpose
from tests.core.harness import make_agent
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
    numbers = agent.own_hyperparameters
    steps = to_words([config.total_steps // 20])[0]
    now = PolicyState(agent.initial_params(numbers), agent.initial_normalizers(), steps, numbers)

    def play(workers, compiled=False):
        env = make_env(config.env.model_copy(update={"workers": workers}))
        with closing(env.pool(OBSERVERS, ["has_jax"])) as pool:
            policy = actors.HostPolicy(agent, pool, "sampled", Purpose.TRAINING)
            if not compiled:
                policy._compiled_act = None  # A call to it would fail.
            collector, actor = HostCollector(agent, pool), policy.actor(now)
            group = collector.start("training", np.arange(OBSERVERS), restarts=True, traced=True)
            ticks = [
                tick
                for update in (0, 1)
                for tick in collector.play(actor, group, TICKS, Address(5, update))
            ]
            actions, _, records = zip(*ticks, strict=True)
            return np.stack(actions), np.stack(records), collector.scores(actor, 5, 2, episodes=7)

    return play


def test_workers_take_the_actions_that_the_compiled_policy_takes(play, monkeypatch):
    actions, records, scores = play(workers=0)
    monkeypatch.setattr(actors, "_MOST_WORK_FOR_NUMPY", 0)
    compiled_actions, compiled_records, compiled_scores = play(workers=0, compiled=True)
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
