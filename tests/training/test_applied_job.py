"""An applied user's job, in Gymnasium and in JAX: scenarios, a rule to beat, and a picture."""

import jax.numpy as jnp
import PIL.Image
import pytest
from flax import struct
from gymnax.environments import spaces
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs.checkpoints import load_best
from tests.envs.inventory import Shop
from tests.small_runs import SMALL
from tests.tiny_envs import State, Tiny

SHOP = SMALL | {
    "total_steps": 4096,
    "num_observers": 16,
    "env": {
        "params": {"demand": (28, "7")},
        "wrappers": [{"gymnasium.wrappers:ClipReward": {"min_reward": -10}}],
        "workers": 1,
    },
    "algorithm": {"name": "ppo", "rollout_steps": 8, "minibatches": 1, "learning_rate": 0.01}
    | {"epochs": 4, "schedule": "constant", "entropy_weight": 0.01},
    "logging": {"sinks": [], "info": ["last/order", "last.luck"]},
    "evaluation": {
        "episodes": 4,
        "every_steps": 128,
        "gif": True,
        "scenarios": {"slump": {"demand": (19,), "most": 95.0}},
        "best_by": "slump",
    },
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    class InANotebook(Shop):
        pass

    return jaxrl.fit(SHOP, env=InANotebook, run_dir=tmp_path_factory.mktemp("shop"))


def test_a_class_trains_in_workers_and_a_scenario_chooses_the_best(shop):
    rows = shop.metrics.dropna(subset="eval/return_mean").set_index("step")
    order = rows["eval/info/last/order_mean"]
    assert abs(order.iloc[0] - 20) < 3 and abs(order.iloc[-1] - 28) < 3
    # Wider bounds leave the policy's orders as they are.
    inside = order < 29
    assert_allclose(rows["eval/slump/info/last/order_mean"][inside], order[inside], 1e-6)
    slump, summary = rows["eval/slump/return_mean"], shop.summary["evaluation"]
    assert slump.iloc[0] == pytest.approx(-4 * (order.iloc[0] - 19), abs=0.1)
    assert summary["best_step"] == slump.idxmax() == load_best(shop.path).notes.steps
    assert summary["best_step"] != rows["eval/return_mean"].idxmax()
    assert summary["scenarios"] == {"slump": pytest.approx(slump.iloc[-1])}


@pytest.mark.slow
def test_a_rule_plays_the_agents_episodes_after_loading(shop):
    with pytest.raises(jaxrl.InputError, match=r"env\.wrappers .* allow_imports"):
        jaxrl.load_run(shop.path, env=Shop).evaluate()
    run = jaxrl.load_run(shop.path, env=Shop, allow_imports=True)
    agent, rule = run.evaluate(19), run.evaluate(19, policy=lambda luck: 28 - luck)
    luck = agent.info["last.luck"]
    assert len(set(luck)) == 19 and rule.info["last.luck"].tolist() == luck.tolist()
    assert_allclose(rule.returns, -4 * luck, atol=1e-4)
    assert run.evaluate(2, policy=lambda luck: 99).info["last/order"].tolist() == [35, 35]
    with pytest.raises(jaxrl.InputError, match=r"returned \[1, 2\].* shape \[1\]"):
        run.evaluate(policy=lambda luck: [1, 2])


def test_its_own_render_makes_the_gif(shop):
    with PIL.Image.open(next((shop.path / "media").glob("*.gif"))) as picture:
        picture.seek(4)
        assert (picture.n_frames, picture.size) == (5, (400, 15))
        assert picture.convert("RGB").getpixel((0, 0)) == (200, 200, 200)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluation.scenarios.slump.mots": 1}, "^evaluation.scenarios.slump: env.params: .*mots"),
        ({"env.wrappers": ["gymnasium.wrappers:Nothing"]}, "^env.wrappers: .* no 'Nothing'"),
        ({"env.params.blind": True}, "cannot be drawn.* returned a NoneType"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(changes, message, tmp_path):
    def make(blind=False, **keywords):
        env = Shop(**keywords)
        env.render = (lambda: None) if blind else env.render
        return env

    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.fit(SHOP, changes, env=make, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@struct.dataclass
class LedgerParams:
    max_steps_in_episode: int = 3000
    fee: float = 0.03
    grant: float = 1e6
    stray_at: float = -1.0


class Ledger(Tiny):
    """A grant on the first step, and then a fee on each. Its place is drawn, and may stray."""

    default_params = LedgerParams()

    def observation_space(self, params):
        return spaces.Discrete(50)

    def start(self, key):
        return spaces.Discrete(50).sample(key)

    def step_env(self, key, state, action, params):
        place = jnp.where(state.time == params.stray_at, 77, self.start(key))
        reward = jnp.where(state.time == 0, params.grant, -params.fee)
        info = {"last": {"place": place[None], "action": action}}
        return place, State(state.time + 1, place), reward, False, info


LEDGER = SMALL | {
    "total_steps": 12_000,
    "env": {"id": f"{__name__}:Ledger", "params": {"fee": 0.03, "grant": 1e6, "stray_at": -1.0}},
    "algorithm": {"name": "ppo", "rollout_steps": 500, "epochs": 1, "minibatches": 1},
    "logging": {"sinks": [], "info": ["last/place", "last/action"]},
    "evaluation": {"episodes": 2, "scenarios": {"dear": {"fee": 0.05}}},
}


@pytest.mark.slow
def test_in_jax_each_member_keeps_its_params_and_small_rewards_add_up(tmp_path, capsys):
    grid = {"env.params.grant": [1e6, 2e6], "env.params.stray_at": [-1.0, 700.0]}
    first, stray, second, _ = jaxrl.sweep(LEDGER, grid=grid, run_dir=tmp_path)
    assert "total_steps=12000 makes only 6 updates of 2,000 steps" in capsys.readouterr().err
    for run, grant in ((first, 1e6), (second, 2e6)):
        last = run.metrics.iloc[-1]
        found = [*run.episodes["return"], last["eval/return_mean"], last["eval/dear/return_mean"]]
        assert_allclose(found, [grant - 2999 * 0.03] * 5 + [grant - 2999 * 0.05], 1e-7)
    assert (
        "Update 2 met the observation 77, which is outside its Discrete space of 0 to 49"
        in (stray.summary["error"])
    )

    short = {"overrides": {"env.time_limit": 3}}
    agent, rule = first.evaluate(9, **short), first.evaluate(9, policy=lambda place: 1, **short)
    assert len(set(agent.info["last/place"])) > 4
    assert rule.info["last/place"].tolist() == agent.info["last/place"].tolist()
    assert (rule.lengths.tolist(), rule.info["last/action"].tolist()) == ([3] * 9, [1] * 9)
    with pytest.raises(jaxrl.InputError, match="whole numbers from 0 to 1"):
        first.evaluate(policy=lambda place: 2)


@pytest.mark.slow
def test_the_command_trains_with_no_config_and_can_be_given_again(tmp_path, capsys):
    command = ["train", "env.id=tests.envs.inventory:Shop", "env.params.demand={py:tuple: [15]}"]
    command += ["--run-dir", str(tmp_path), "--resume", "logging.sinks=[]"]
    assert main([*command, "total_steps=10240"]) == main([*command, "total_steps=30720"]) == 0
    errors = capsys.readouterr().err
    assert (
        "Observation: float32[1] as it is. It is then normalised." in errors
        and "warning" not in errors
    )
    assert "from step 10,240" in errors
    assert jaxrl.load_run(tmp_path).summary["evaluation"]["final"] > -14  # From -20.
