"""An observation of many arrays is packed, which must change nothing that a user can see."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.algorithms.parts import features
from jaxrl.config.loading import load_config
from jaxrl.core.team import make_agent
from jaxrl.drivers.host.actors import to_numpy
from jaxrl.numerics.batch import DeviceAxis
from jaxrl.numerics.packing import unpacked
from jaxrl.policy.policy import checked_view
from jaxrl.support.components import NO_OBJECTS
from tests.small_runs import PPO, arrays, exported

READINGS = [f"r{index}" for index in range(40)]


def seen(x, time, xp):
    """Dtypes alternate in the order of the names, and `critic` is privileged."""
    own = {name: xp.sin(x * (at + 1)) * (at + 1) for at, name in enumerate(READINGS)}
    own |= {"count": xp.asarray([time, 2 * time], "i4"), "critic": xp.stack([x, -x])}
    return own | {"late": xp.asarray(time > 2), "r1_phase": xp.asarray(time % 3 + 5, "i4")}


class Wide(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(READINGS, gymnasium.spaces.Box(-99, 99, ()))
        | {"count": gymnasium.spaces.Box(0, 99, (2,), np.int32)}
        | {"critic": gymnasium.spaces.Box(-99, 99, (2,))}
        | {"late": gymnasium.spaces.Box(0, 1, (), bool)}
        | {"r1_phase": gymnasium.spaces.Discrete(3, start=5)}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = np.float32(self.np_random.uniform()), 0
        return seen(self.x, 0, np), {}

    def step(self, action):
        self.x, self.time = self.x + np.float32(action - 0.5), self.time + 1
        return seen(self.x, self.time, np), -abs(self.x), False, self.time == 5, {}


@struct.dataclass
class State(environment.EnvState):
    x: jax.Array


class JaxWide(environment.Environment):
    default_params = environment.EnvParams(max_steps_in_episode=5)

    def reset_env(self, key, params):
        x = jax.random.uniform(key)
        return seen(x, 0, jnp), State(time=0, x=x)

    def step_env(self, key, state, action, params):
        x, time = state.x + action - 0.5, state.time + 1
        return seen(x, time, jnp), State(time=time, x=x), -abs(x), False, {}

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return Wide.observation_space


@pytest.fixture(scope="module")
def agent():
    return make_agent(
        load_config(PPO | {"env.id": f"{__name__}:Wide", "normalize": {}}), NO_OBJECTS
    )


def by_hand(x, time):
    """All the features, and the policy's."""
    parts = seen(x, time, np) | {"r1_phase": np.eye(3)[time % 3]}
    every = [np.ravel(parts[name]) for name in sorted(parts)]
    return np.concatenate(every), np.concatenate([every[0], *every[2:]])


def test_features_and_moments_are_those_of_each_array_in_turn(agent):
    steps = [(np.float32(x), time) for time, x in enumerate(np.linspace(-1, 2, 12))]
    rows = [seen(*step, np) for step in steps]
    rollout = jax.tree.map(lambda *leaves: np.reshape(leaves, (3, 4, *leaves[0].shape)), *rows)
    packed, own = agent.features.carried(rollout), agent.features
    assert len(jax.tree.leaves(packed)) == 3

    @jax.jit
    def encode(packed):
        moments = own.including(own.initial_moments(), packed, np.ones((3, 4), bool), DeviceAxis())
        normalizers = agent.initial_normalizers()._replace(observations=moments)
        return moments, own.encode(packed, normalizers, agent.task.groups.policy)

    moments, encoded = encode(packed)
    every, read = map(np.array, zip(*(by_hand(*step) for step in steps), strict=True))
    moments = unpacked(jax.device_get(moments))
    assert {float(each.seen) for each in moments.values()} == {12}
    assert_allclose(np.concatenate([x.mean for x in moments.values()]), every.mean(0), atol=1e-5)
    assert_allclose(np.concatenate([x.variance for x in moments.values()]), every.var(0), 1e-4)
    assert_allclose(encoded.reshape(12, -1), (read - read.mean(0)) / read.std(0), atol=1e-4)
    assert own.categories(packed).ravel().tolist() == [5, 6, 7] * 4


def test_workers_can_encode_it_in_numpy(agent):
    def encode(_, observation):
        plain = agent.initial_normalizers()._replace(observations=None)
        return agent.features.encode(agent.features.carried(observation), plain, groups.policy)

    groups, step = agent.task.groups, (np.float32(0.3), 4)
    batch = jax.tree.map(lambda leaf: leaf[None], seen(*step, np))
    (found,) = to_numpy(encode, (), batch).bind([])(*jax.tree.leaves(batch))
    assert_allclose(found[0], by_hand(*step)[1], rtol=1e-6)


@pytest.mark.slow
def test_a_run_that_was_stored_apart_resumes_packed_and_shows_each_array(tmp_path, monkeypatch):
    keys = PPO | {"total_steps": 64, "normalize": {"observations": True}}
    keys["algorithm"] = {"name": "dqn", "learning_starts": 16, "buffer_size": 256, "batch_size": 8}
    keys["env.id"] = f"{__name__}:JaxWide"

    def fit(name, **more):
        return jaxrl.fit(keys, run_dir=tmp_path / name, **more)

    monkeypatch.setitem(globals(), "READINGS", READINGS[:5])
    with monkeypatch.context() as patch:
        patch.setattr(features, "MOST_APART", 99)
        apart = arrays(fit("apart"))
    steps = []
    packed = arrays(fit("packed", on_step=steps.append))
    assert apart.keys() == packed.keys() and "normalizers/observations/r3/mean" in packed
    for name, array in apart.items():
        assert_allclose(packed[name], array, rtol=1e-3, atol=1e-5, err_msg=name)

    keys["total_steps"] = 128
    run = fit("apart", resume=True, on_step=steps.append)
    assert run.summary["steps"] == 128 == len(steps)
    for step in steps:
        for observation in (step.observation, step.next_observation):
            expected = seen(observation["critic"][0], observation["count"][0], np)
            jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), observation, expected)
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *(x.observation for x in steps))
    batch = jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), batch)
    inputs = {f"observation.{name}": x for name, x in batch.items() if name != "critic"}
    assert exported(run)(inputs)["action"].tolist() == run.policy(batch).tolist()


class Straying(JaxWide):
    def step_env(self, key, state, action, params):
        observation, *rest = super().step_env(key, state, action, params)
        return observation | {"z_gear": jnp.int32(9)}, *rest

    def reset_env(self, key, params):
        observation, state = super().reset_env(key, params)
        return observation | {"z_gear": jnp.int32(0)}, state

    def observation_space(self, params):
        return gymnasium.spaces.Dict(**Wide.observation_space, z_gear=gymnasium.spaces.Discrete(2))


@pytest.mark.slow
def test_the_entry_that_leaves_its_space_is_named(tmp_path):
    with pytest.raises(jaxrl.TrainingError, match=r"observation\.z_gear 9, .* of 0 to 1"):
        jaxrl.fit(PPO, env=Straying, run_dir=tmp_path)


def test_a_policy_names_the_entry_that_is_wrong(agent):
    good = seen(np.float32(0), 0, np)
    for wrong, words in (
        (good | {"r1_phase": 4}, "r1_phase: .* from 5 to 7"),
        (good | {"r30": np.nan}, "r30: .* no NaN"),
        (good | {"count": [1, 2, 3]}, r"count: .* shape \[2\]"),
        ({name: x for name, x in good.items() if name != "r7"}, "keys 'r7', which are missing"),
        (good | {"extra": 1}, "without the keys 'extra'"),
    ):
        with pytest.raises(jaxrl.InputError, match=words):
            checked_view(agent, wrong, None)


@pytest.mark.parametrize("name", ["a/b", "a.b"])
def test_two_entries_cannot_share_a_name(name):
    class Twins(Wide):
        box = gymnasium.spaces.Box(0, 1, ())
        observation_space = gymnasium.spaces.Dict({name: box, "a": gymnasium.spaces.Dict(b=box)})

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 0.0, True, False, {}

    with pytest.raises(jaxrl.InputError, match=f"both be called '{name}'"):
        jaxrl.make(PPO, env=Twins)
