"""Each adapter for several agents, against the suite's own `reset` and `step`."""

import sys
from importlib import import_module
from importlib.util import find_spec

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.cli.main import main
from jaxrl.config.loading import load_config
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.info import by_agent
from jaxrl.envs.protocol import Moment
from jaxrl.envs.registry import find_env, make_env
from jaxrl.envs.roster import Turn
from jaxrl.runs.trust import named_code
from tests.small_runs import PPO

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rank_promotion")]


def key(seed):
    return jax.random.key(seed, impl="threefry2x32")


def installed(env_id, params):
    if not find_spec(env_id.partition(":")[0]):
        pytest.skip(f"{env_id} needs its extra.")
    streams = sys.stdout, sys.stderr
    env = make_env(EnvConfig(id=env_id, params=params))
    assert (sys.stdout, sys.stderr) == streams
    return env


def played(env, seed):
    """Each step's key, the view that it began from, its action and its outcome."""
    actions, random = env.spaces.actions, np.random.default_rng(seed)
    step, (state, view) = jax.jit(env.step_one), jax.jit(env.reset_one)(key(seed), {})
    for length in range(1, 1000):
        action = actions.for_env(
            actions.random_on_host(random, actions.flat_mask(jax.device_get(view.mask)))
        )
        outcome = jax.device_get(step(key(length), state, action, np.int32(length), {}))
        yield key(length), view, action, outcome
        state, view = outcome[:2]
        if outcome.terminated or outcome.truncated:
            return


@pytest.mark.parametrize(
    ("name", "params", "limit"),
    [
        ("MPE_simple_tag_v3", {}, 26),
        ("overcooked", {"layout": "coord_ring", "max_steps": 30}, 30),
        ("HeuristicEnemySMAX", {"scenario": "3m"}, None),
    ],
)
def test_jaxmarl(name, params, limit):
    env = installed(f"jaxmarl:{name}", params)
    theirs, waited = env._env, False
    seen, state = theirs.reset(key(0))
    for length, (step_key, view, action, ours) in enumerate(played(env, 0), 1):
        for agent in theirs.agents:
            assert_allclose(view.observation["agents"][agent], seen[agent], atol=1e-5)
        if "world_state" in seen:
            assert_allclose(view.observation["world_state"], seen["world_state"], atol=1e-5)
            assert all(theirs.get_avail_actions(state)[x][action[x]] for x in theirs.agents)
        seen, state, rewards, dones, _ = theirs.step_env(step_key, state, action)
        assert_allclose(
            [by_agent(ours.info)[x] for x in theirs.agents],
            [rewards[x] for x in theirs.agents],
            atol=1e-5,
        )
        assert ours.reward == pytest.approx(np.mean([rewards[x] for x in theirs.agents]), abs=1e-5)
        assert (ours.terminated or ours.truncated) == dones["__all__"]
        assert ours.truncated == (length == limit)
        alive = [bool(ours.truncated or not dones[x]) for x in theirs.agents]
        assert (ours.view.observation["turns"] == Turn.ACTS).tolist() == alive
        waited |= not all(alive) and not dones["__all__"]
    assert waited or length == limit == env.limit
    if limit:
        (frame,) = env.draw([Moment(ours.state, ours.view.observation, {})])
        assert len(np.unique(frame.reshape(-1, 3), axis=0)) > 3


def test_a_kitchen_of_four_rows_is_not_read_as_four_channels():
    env = installed("jaxmarl:overcooked", {"layout": "cramped_room"})
    assert set(env.spaces.height_axes) == {((4, 5, 26), 0)}


def test_a_parameter_that_jaxmarl_would_ignore_is_refused():
    assert installed("jaxmarl:MPE_simple_spread_v3", {"max_steps": 5, "num_agents": 2}).limit == 6
    with pytest.raises(jaxrl.InputError, match=r"env\.params\.num_agent: .*num_agents"):
        installed("jaxmarl:MPE_simple_spread_v3", {"num_agent": 2})


@pytest.mark.parametrize("name", ["tic_tac_toe", "leduc_holdem"])
def test_pgx(name):
    env, firsts = installed(f"pgx:{name}", {}), set()
    theirs = import_module("pgx").make(name)
    init, step = jax.jit(theirs.init), jax.jit(theirs.step)
    for seed in range(5):
        state = init(key(seed))
        firsts.add(first := int(state.current_player))
        for step_key, view, action, ours in played(env, seed):
            mover = int(state.current_player != first)
            assert view.observation["turns"].tolist() == [mover == 0, mover == 1]
            assert (view.observation["agents"][f"player_{mover}"] == state.observation).all()
            assert not view.observation["agents"][f"player_{1 - mover}"].any()
            assert state.legal_action_mask[action[f"player_{mover}"]]
            state = step(state, action[f"player_{mover}"], step_key)
            expected = {"player_0": state.rewards[first], "player_1": state.rewards[1 - first]}
            assert by_agent(ours.info) == expected and ours.terminated == state.terminated
    assert firsts == {0, 1}


def test_pettingzoos_parallel_interface():
    module = pytest.importorskip("mpe2.simple_tag_v4")
    ours = find_env(EnvConfig(id="pettingzoo:mpe2.simple_tag_v4", params={"max_cycles": 7}))()
    theirs = module.parallel_env(max_cycles=7)
    (view, _), (seen, _), lengths = ours.reset(seed=3), theirs.reset(seed=3), 0
    while theirs.agents:
        np.testing.assert_equal([view["agents"], view["world_state"]], [seen, theirs.state()])
        action, lengths = ours.action_space.sample(), lengths + 1
        view, mean, terminated, truncated, info = ours.step(action)
        seen, rewards, *_ = theirs.step(action)
        assert by_agent(info) == rewards and mean == pytest.approx(np.mean([*rewards.values()]))
        assert (terminated, truncated) == (False, not theirs.agents)
    assert lengths == 7 and (view["turns"] == Turn.TRUNCATED).all()


def test_pettingzoos_turn_based_interface():
    module = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")
    ours, theirs = find_env(EnvConfig(id=f"pettingzoo:{module.__name__}"))(), module.env()
    for seed in range(10):
        (view, info), random = ours.reset(seed=seed), np.random.default_rng(seed)
        theirs.reset(seed=seed)
        returns, expected = np.zeros(2), dict.fromkeys(theirs.agents, 0)
        for agent in theirs.agent_iter():
            seen, reward, terminated, truncated, _ = theirs.last()
            expected[agent] += reward
            assert (terminated or truncated) == (Turn.ACTS not in view["turns"])
            action = None if terminated else random.choice(np.flatnonzero(seen["action_mask"]))
            theirs.step(action)
            if action is not None:
                np.testing.assert_equal(view["agents"][agent], seen)
                np.testing.assert_equal(info["action_mask"][agent], seen["action_mask"])
                view, *_, info = ours.step({agent: action})
                returns += list(by_agent(info).values())
        assert returns.tolist() == list(expected.values())


def test_the_commands_take_a_team_of_pettingzoos(tmp_path, capsys):
    pytest.importorskip("mpe2")
    env_id = "pettingzoo:mpe2.simple_tag_v4"
    run = jaxrl.fit(PPO, {"env.id": env_id, "total_steps": 128}, run_dir=tmp_path / "run")
    assert "adversary_2 share the policy 'adversary'" in capsys.readouterr().err
    assert (run.episodes["length"] == 25).all() and len(run.episodes) == 4
    assert main(["evaluate", str(run.path), "env.workers=0", "--episodes", "2"]) == 0
    assert (
        main(["export", str(run.path), "--agent", "agent_0", "-o", str(tmp_path / "a.onnx")]) == 0
    )
    printed = capsys.readouterr().out
    assert "Mean return/agent_0" in printed and "takes observation; gives action" in printed


def test_a_received_run_imports_no_module_that_its_id_names():
    for name, is_code in {"mpe2.simple_tag_v4": False, "mine": True, "mpe2.__main__": True}.items():
        assert ("env.id" in named_code(load_config({"env.id": f"pettingzoo:{name}"}))) == is_code
