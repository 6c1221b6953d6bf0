"""Turn-based games: what each player learns from, and the score against a fixed opponent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from tests.agents.envs import Race, TurnBasedRace, always_one
from tests.small_runs import PPO, SMALL, arrays, assert_identical

pytestmark = pytest.mark.slow

RULES = "tests.agents.envs"
GAME = PPO | {"evaluation": {"episodes": 200, "greedy": True}, "total_steps": 2560}


class Winning(jaxrl.Algorithm):
    """It always plays 1, and remembers the sum of what it has seen."""

    def initial_memory(self, observers):
        return jnp.zeros((observers, 4))

    def act(self, params, inputs):
        scores = jnp.broadcast_to(jnp.array([0.0, 99, 0]), inputs.mask.shape)
        policy = self.actions.distribution(scores, inputs.mask)
        return jaxrl.Batch(policy=policy, memory=inputs.memory + inputs.observation + 10)

    def update(self, learner, rollout, key):
        returns = jaxrl.discounted_returns(rollout.reward, rollout.terminated, self.config.gamma)
        metrics = {}
        for move in range(3):
            is_it = rollout.valid & (rollout.observation[..., move] == 1)
            shown = {"count": 1, "return": returns, "memory": rollout.memory.sum(-1)}
            shown["first"] = rollout.first
            metrics |= {f"{x}_{move}": (is_it * own).sum() for x, own in shown.items()}
        return learner, metrics


@pytest.mark.parametrize(("env", "ticks"), [(Race, None), (Race, 2), (TurnBasedRace, 6)])
def test_the_winner_and_the_loser_each_learn_of_it_and_remember_only_their_turns(
    tmp_path, env, ticks
):
    keys = {"algorithm": {"gamma": 0.9, "rollout_steps": ticks}, "total_steps": 24}
    keys |= {"env.time_limit": 3} | ({} if env is Race else {"env.workers": 0})
    run = jaxrl.fit(SMALL, keys, env=env, algorithm=Winning, run_dir=tmp_path)

    def each(name):
        return run.metrics.filter(like=f"train/{name}_").sum().to_numpy() / 8

    assert_allclose(
        [each("count"), each("first"), each("memory")], [[1] * 3, [1, 1, 0], [0, 0, 41]]
    )
    # This sum does not bootstrap, so it is whole only where rollouts end with the games.
    assert_allclose(each("return"), [-1, 0.45 if ticks == 2 else 0.9, 1], 1e-5)
    assert run.episodes.filter(like="return").drop_duplicates().to_numpy().tolist() == [[0, -1, 1]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    keys = {"agents.earlier_share": 0.5}
    return jaxrl.fit(GAME, keys, env=Race, run_dir=tmp_path_factory.mktemp("race"))


def test_the_score_is_against_random_play_from_both_seats(trained):
    scored = trained.metrics.dropna(subset="eval/return_mean")
    last = scored.iloc[-1]
    assert len(scored) == 21 and (trained.episodes["return"] == 0).all()
    assert last["eval/win_rate"] == 0.5 and 0.1 < last["eval/loss_rate"] < 0.4
    assert last["eval/draw_rate"] == pytest.approx(0.5 - last["eval/loss_rate"])
    assert last["eval/return_mean"] == pytest.approx(0.5 - last["eval/loss_rate"])
    assert last["eval/return/player_1_mean"] == 1
    assert trained.summary["evaluation"]["best"] == pytest.approx(scored["eval/return_mean"].max())
    assert trained.summary["peak"] is None


def test_some_games_are_against_earlier_policies(trained):
    late = trained.episodes[trained.episodes["step"] > 1600]
    won = late.groupby("observer")["return/player_1"].mean()
    assert won[0] < won[1:].min() and won[1:].min() > 0.95
    pool = arrays(trained, "earlier/pool/params")
    assert len(np.unique(pool["earlier/pool/params/player/policy_head/bias"], axis=0)) == 16


@pytest.mark.parametrize(
    ("opponent", "results"), [(f"{RULES}:always_one", (2, 0, 2)), (f"{RULES}:never_one", (2, 2, 0))]
)
def test_the_opponent_may_be_a_rule(trained, opponent, results):
    found = trained.evaluate(4, overrides={"evaluation.opponent": opponent})
    assert (found.wins, found.draws, found.losses) == results


def test_the_opponent_may_be_a_run_and_a_rule_may_take_the_policys_seat(trained):
    found = trained.evaluate(4, overrides={"evaluation.opponent": trained.path}, policy=lambda _: 0)
    assert found.returns.tolist() == [-1, 0, -1, 0] == found.results.tolist()
    with pytest.raises(jaxrl.InputError, match=r"evaluation\.opponent.*mask forbids"):
        trained.evaluate(4, overrides={"evaluation.opponent": f"{RULES}:cheat"})


def test_reports_and_diagnosis_go_by_that_score(trained, tmp_path):
    keys = {
        "agents.earlier_share": 0.5,
        "algorithm.learning_rate": 1e-7,
        "evaluation.greedy": False,
    }
    stuck = jaxrl.fit(GAME, keys, env=Race, run_dir=tmp_path / "stuck")
    assert [finding.code for finding in stuck.diagnose()] == ["steps_too_small"]
    assert trained.diagnose() == []
    table = (jaxrl.report([trained, stuck], tmp_path / "report").path / "table.md").read_text()
    assert "Final evaluation" in table and "training return" not in table
    assert "eval/win_rate" in [axes.get_ylabel() for axes in trained.plot().axes]


def test_a_run_resumes_exactly_with_its_open_moves_and_its_earlier_policies(trained, tmp_path):
    keys = {"agents.earlier_share": 0.5}
    jaxrl.fit(GAME, keys | {"total_steps": 640}, env=Race, run_dir=tmp_path)
    assert arrays(jaxrl.load_run(tmp_path))["rollout/tally/waiting/player/is_open"].any()
    assert_identical(trained, jaxrl.fit(GAME, keys, env=Race, run_dir=tmp_path, resume=True))


def test_seeds_on_two_devices_stop_by_the_score_against_a_rule(tmp_path):
    keys = {"evaluation.opponent": f"{RULES}:never_one", "stop_at_return": 0.5, "devices": 2}
    for run in jaxrl.sweep(GAME, keys, seeds=[0, 1], env=Race, run_dir=tmp_path):
        scored = run.metrics.dropna(subset="eval/return_mean")
        assert scored["eval/return_mean"].tolist() == [0] * (len(scored) - 1) + [0.5]
        assert run.summary["solved_at_step"] == run.summary["steps"] == scored["step"].iloc[-1]
    stranger = jaxrl.load_run(run.path, env=Race)
    assert stranger.policy(np.eye(4)[2], mask=[1, 1, 0]) == 1
    with pytest.raises(jaxrl.InputError, match="allow-imports"):
        stranger.evaluate()


def test_pettingzoos_games_are_scored_alike_and_partners_by_their_own_play(tmp_path):
    keys = {"env.workers": 0, "agents.earlier_share": 0.5, "evaluation.every_steps": 2560}
    run = jaxrl.fit(GAME, keys, env=TurnBasedRace(), run_dir=tmp_path / "rivals")
    assert (
        run.config.evaluation.opponent == "random" and run.summary["evaluation"]["win_rate"] == 0.5
    )
    found = run.evaluate(6, overrides={"evaluation.opponent": f"{RULES}:{always_one.__name__}"})
    assert found.results.tolist() == [-1, 1] * 3
    keys |= {"env.params.partners": True}
    run = jaxrl.fit(GAME, keys, env=TurnBasedRace, run_dir=tmp_path / "partners")
    assert run.config.evaluation.opponent == "self" and run.summary["evaluation"]["final"] == 1


def test_rewards_that_last_would_not_give_are_refused(tmp_path):
    class Forgetful(TurnBasedRace):
        def _accumulate_rewards(self):
            pass

    with pytest.raises(jaxrl.InputError, match=r"paid -1 in `rewards`, but last\(\) gives it 0"):
        jaxrl.fit(GAME, env=Forgetful, run_dir=tmp_path)


@pytest.mark.usefixtures("rank_promotion")
def test_a_players_memory_holds_nothing_of_the_others_card(tmp_path):
    steps = []
    keys = {"env.id": "pgx:kuhn_poker", "network.kind": "gru", "algorithm.learning_rate": 0}
    jaxrl.fit(PPO, keys | {"total_steps": 1024}, run_dir=tmp_path, on_step=steps.append)
    chances = {}
    for step in steps:
        mover = f"player_{step.index % 2}"
        situation = step.index, step.observation[mover].tobytes(), step.action[mover]
        chances.setdefault(situation, set()).add(round(step.log_prob[mover], 6))
    assert len(chances) == 24 and {len(each) for each in chances.values()} == {1}
    assert len(set.union(*chances.values())) == 18  # A first move looks alike from both seats.


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"agents.earlier_share": 0.1}, "too few for each of the 2 seats"),
        ({"evaluation.opponent": "randon"}, "must be random, self, my_module:function or a run"),
        ({"stop_rule": "smoothed_worst"}, "stopped by its evaluations"),
        ({"stop_at_return": 1, "evaluation.episodes": 0}, "needs evaluation.episodes"),
        ({"env.time_limit_is_terminal": False}, "cannot be false in a turn-based game"),
    ],
)
def test_what_cannot_work_is_refused_by_name(keys, words):
    with pytest.raises(jaxrl.InputError, match=words):
        jaxrl.make(GAME, keys, env=Race)


def test_the_observers_of_a_game_may_be_split_over_devices(trained, tmp_path):
    keys = {"agents.earlier_share": 0.5, "devices": 2, "total_steps": 64, "evaluation.episodes": 0}
    split = jaxrl.fit(GAME, keys, env=Race, run_dir=tmp_path)
    assert len(jax.devices()) == 2
    assert split.episodes.equals(trained.episodes[trained.episodes["update"] == 1])
