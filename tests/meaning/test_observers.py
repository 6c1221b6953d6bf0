"""Each observer plays as the user's own object would, or the run is refused."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnax.environments import spaces as gymnax_spaces

import jaxrl
from jaxrl.cli.main import main
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.host.objects import shared_by_resets
from jaxrl.envs.registry import make_env
from tests.meaning import simulators
from tests.meaning.simulators import Task, Traffic

PPO = {"num_observers": 2, "total_steps": 64, "algorithm": {"name": "ppo", "rollout_steps": 8}}
PPO |= {"logging.sinks": [], "monitor.enabled": False, "evaluation.episodes": 0}
HERE = PPO | {"env.workers": 0}


class Days(Task):
    day = -1

    def begin(self):
        self.day += 1

    def draw(self):
        return self.day


class Reseeding(Task):
    def begin(self):
        self.rng = np.random.default_rng(0)

    def draw(self):
        return self.rng.normal()


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "CliffWalking-v1", "Blackjack-v1"]
)
def test_a_sound_environment_draws_no_finding(name):
    env = make_env(EnvConfig(id=f"gymnasium:{name}"))
    probe = env.probe
    assert not (probe.shares_state or probe.are_twins or probe.carries or probe.lost_in_worker())
    assert not env.warnings


@pytest.mark.slow
def test_a_simulator_that_is_one_to_a_process_gets_a_process_for_each_copy(tmp_path):
    keys = {"evaluation": {"episodes": 2, "every_steps": 16}}
    for run in jaxrl.sweep(PPO, keys, seeds=[0, 1], env=Traffic, run_dir=tmp_path / "a"):
        assert set(run.episodes["return"]) == {run.summary["evaluation"]["final"]} == {1 + 2 + 3}
    for workers in (0, 1):
        with pytest.raises(jaxrl.InputError, match=r"env\.workers: .* disturb each other"):
            jaxrl.fit(PPO, {"env.workers": workers}, env=Traffic, run_dir=tmp_path / "b")


def test_so_does_one_whose_reset_clears_what_only_skilled_play_fills():
    class Coins(Task):
        taken = set()  # noqa: RUF012

        def reset(self, **options):
            self.taken.clear()
            return super().reset(**options)

    class Sound(Coins):
        def __init__(self):
            self.taken = set()

    assert [make_env(EnvConfig(), kind).processes(4) for kind in (Coins, Sound)] == [4, 0]


def test_a_change_to_a_module_is_not_lost_on_the_way_to_a_worker(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(simulators, "WAGE", 5.0)
    run = jaxrl.fit(PPO, env=Task, run_dir=tmp_path / "a")
    assert set(run.episodes["return"]) == {15} and "in this process" in capsys.readouterr().err
    with pytest.raises(
        jaxrl.InputError, match=r"env\.workers: .* WAGE is not the same in a worker"
    ):
        jaxrl.fit(PPO, {"env.workers": 1}, env=Task, run_dir=tmp_path / "b")
    assert main(["check-env", "tests.meaning.simulators:Task", "--fixed-start"]) == 1


@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [
        (simulators, "PRIZE", 9.0),
        (simulators.Quest, "odds", (0.5, 0.7)),
        (simulators.Quest, "prize", lambda self: 9.0),
    ],
)
def test_nor_is_one_that_random_play_never_meets(monkeypatch, holder, name, value):
    assert make_env(EnvConfig(), simulators.Quest).probe.lost_in_worker() is None
    monkeypatch.setattr(holder, name, value)
    assert make_env(EnvConfig(), simulators.Quest).probe.lost_in_worker() == name


@pytest.mark.parametrize("kind", [Days, Reseeding])
def test_twins_are_pointed_out(kind):
    (warning,) = make_env(EnvConfig(), kind).warnings
    assert "all observers play the same" in warning


def test_a_key_of_jaxs_is_seeded_for_each_observer(tmp_path):
    class Keyed(Task):
        def __init__(self):
            self.key = jax.random.PRNGKey(3)

        def draw(self):
            self.key, own = jax.random.split(self.key)
            return jax.random.normal(own)

    assert jaxrl.fit(HERE, env=Keyed, run_dir=tmp_path).episodes["return"].is_unique


def test_evaluation_walks_through_a_series_as_one_copy_would(tmp_path):
    keys = {"evaluation": {"episodes": 5, "every_steps": 32}}
    run = jaxrl.fit(HERE, keys, env=Days, run_dir=tmp_path)
    assert run.metrics["eval/return_mean"].dropna().tolist() == [6, 6]
    for rule in (None, lambda _: 0):
        assert run.evaluate(5, policy=rule).returns.tolist() == [0, 3, 6, 9, 12]


def test_no_evaluation_keeps_anything_of_an_earlier_one(tmp_path):
    class Late(Days):
        def draw(self):
            return self.day // 250  # Later than any probe looks.

    keys = {"evaluation": {"episodes": 400, "every_steps": 32}}
    run = jaxrl.fit(HERE, keys, env=Late, run_dir=tmp_path)
    assert run.metrics["eval/return_mean"].dropna().tolist() == [0, 0]


def test_state_that_a_checkpoint_cannot_hold_is_named_on_resuming(tmp_path, capsys):
    class Counting(Task):
        def __init__(self):
            self.visits, self.table, self.trace = np.zeros(50_000), np.ones(50_000), []

        def begin(self):
            self.visits[0] += 1
            self.trace = [object()]

    for steps in (1600, 1616):
        jaxrl.fit(HERE, {"total_steps": steps}, env=Counting, run_dir=tmp_path, resume=True)
    assert "The environment's visits outlasts episodes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "given", [gymnasium.make("Pendulum-v1"), lambda: gymnasium.make("Pendulum-v1")]
)
def test_a_longer_limit_replaces_that_of_a_made_environment(given):
    assert make_env(EnvConfig(params={"max_episode_steps": 300}), given).limit == 300


@pytest.mark.parametrize("keys", [{"params": {"max_episode_steps": 9}}, {"time_limit": 9}])
def test_a_limit_that_the_environment_ignores_is_refused(keys):
    class Stubborn(Task):
        def step(self, action):
            seen, reward, done, _, info = super().step(action)
            return seen, reward, False, done, info

    with pytest.raises(jaxrl.InputError, match=r"has no effect.* after 3 steps"):
        make_env(EnvConfig(**keys), Stubborn)
    assert make_env(EnvConfig(**keys), Task).limit == 9  # It ends, and is not cut short.


@pytest.mark.slow
def test_a_long_episode_is_scored_whole(tmp_path):
    class Year(Task):
        def step(self, action):
            self.time += 1
            is_over = self.time == 100_010
            return np.zeros(1, "f4"), -2e5 if is_over else 1.0, is_over, False, {}

    run = jaxrl.fit(HERE, env=Year, run_dir=tmp_path)
    for rule in (None, lambda _: 0):
        scores = run.evaluate(1, policy=rule)
        assert (scores.mean, scores.cut) == (100_009 - 2e5, 0)


def test_one_mask_over_keys_that_may_have_been_sorted_is_refused():
    class Squad(Task):
        action_space = spaces.Dict({"unit": spaces.Discrete(2), "move": spaces.Discrete(3)})

        def action_masks(self):
            return np.ones(5, bool)

    with pytest.raises(jaxrl.InputError, match="covers move, unit"):
        make_env(EnvConfig(), Squad)
    make_env(EnvConfig(mask_layout="parts"), Squad)
    with pytest.raises(jaxrl.InputError, match="not one of combinations"):
        make_env(EnvConfig(mask_layout="combinations"), Squad)
    Squad.action_space = spaces.Dict([("unit", spaces.Discrete(2)), ("move", spaces.Discrete(3))])
    make_env(EnvConfig(), Squad)


class Rebuilt(Task, EzPickle):
    def __init__(self):
        EzPickle.__init__(self)
        self.gravity = np.array([9.8])


@pytest.mark.slow
def test_runs_are_told_apart_by_the_task_inside_and_by_changes_to_it(tmp_path):
    def identity(name, env):
        run = jaxrl.fit(HERE | {"total_steps": 16}, env=env, run_dir=tmp_path / name)
        return run.config.env.id, run.summary["code"]["env"]

    moon = Rebuilt()
    moon.gravity[0] = 1.6
    assert identity("a", Rebuilt()) == identity("b", Rebuilt()) != identity("c", moon)
    assert identity("d", gymnasium.make("CartPole-v1"))[0] == "given:CartPole-v1"


@struct.dataclass
class Params:
    max_steps_in_episode: int = 10


@struct.dataclass
class State:
    time: int
    level: float
    episodes: int


class Ladder:
    """Resets itself after two steps, one level higher."""

    default_params = Params()
    climbs = True

    def action_space(self, params):
        return gymnax_spaces.Discrete(2)

    def reset(self, key, params):
        return jnp.ones(1), State(jnp.int32(0), jnp.float32(1), jnp.int32(0))

    def step(self, key, state, action, params):
        done = state.time >= 1
        level = state.level + done if self.climbs else state.level
        level = level if self.climbs is not None else jnp.float32(1)
        after = State(jnp.where(done, 0, state.time + 1), level, state.episodes + done)
        return level[None], after, state.level, done, {}


@pytest.mark.slow
def test_a_level_that_a_jax_environment_carries_is_kept_and_resumed(tmp_path, capsys):
    seen = []
    for steps in (16, 32):
        keys = {"total_steps": steps, "algorithm.rollout_steps": 4}
        record = {"on_step": lambda step: seen.append(step)}
        run = jaxrl.fit(PPO, keys, env=Ladder(), run_dir=tmp_path, resume=True, **record)
    assert run.episodes.query("observer == 0")["return"].tolist() == list(range(2, 17, 2))
    assert all(step.observation[0] == step.reward for step in seen)
    assert "passes level on to the next" in capsys.readouterr().err
    for keys, named in (
        ({"algorithm.name": "reinforce"}, "rollout_steps"),
        (PPO | {"env.time_limit": 1}, "time_limit"),
    ):
        with pytest.raises(jaxrl.InputError, match=f"{named}: the environment carries level"):
            jaxrl.make(keys, env=Ladder())


def test_only_state_that_outlasts_a_reset_and_is_ever_seen_counts_as_carried():
    class Sound(Ladder):
        climbs = None

    class Waiting(Ladder):
        climbs = False  # Its level would rise only with a success.

    class NeverResets(Ladder):
        def step(self, key, state, action, params):
            return jnp.ones(1), state.replace(time=state.time + 1), state.level, state.time >= 1, {}

    class Counting(Sound):
        def step(self, key, state, action, params):
            return *super().step(key, state, action, params)[:4], {"count": state.episodes}

    kinds = Sound, Waiting, NeverResets, Counting
    found = [make_env(EnvConfig(), kind()).carried for kind in kinds]
    assert found == [(), ("level",), (), ("episodes",)]
    jaxrl.make({}, env=Counting())  # Play does not depend on it, so whole episodes will do.


def test_python_that_runs_only_once_is_refused():
    class FromNumPy(Ladder):
        rng = np.random.default_rng(0)

        def reset(self, key, params):
            return jnp.asarray(self.rng.normal(size=1), "f4"), super().reset(key, params)[1]

    class OnSelf(Ladder):
        count = 0

        def step(self, key, state, action, params):
            self.count += 1
            seen, state, _, done, info = super().step(key, state, action, params)
            return seen, state, float(self.count), done, info

    for kind, method in ((FromNumPy, "reset"), (OnSelf, "step")):
        with pytest.raises(jaxrl.InputError, match=f"{method} gives something else each time"):
            make_env(EnvConfig(), kind())


def test_jax_twins_and_an_ignored_limit_are_caught():
    class FixedKey(Ladder):
        def reset(self, key, params):
            return jax.random.normal(jax.random.key(0), (1,)), super().reset(key, params)[1]

    class Stubborn(Ladder):
        default_params = Params(2)

    assert any("fixed key" in line for line in make_env(EnvConfig(), FixedKey()).warnings)
    with pytest.raises(jaxrl.InputError, match="still ends its episodes after 2 steps"):
        make_env(EnvConfig(params={"max_steps_in_episode": 9}), Stubborn())


RESETS = 1


def test_a_global_that_a_reset_sets_to_a_small_number_is_seen_in_every_python():
    class Zeroing(gymnasium.Env):
        def reset(self, *, seed=None, options=None):
            global RESETS
            RESETS = 0

    assert shared_by_resets(Zeroing()) == ["RESETS"]
