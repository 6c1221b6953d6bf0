"""`imitate.policy` copies a rule or a run, and training goes on from there."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.policy import imitation
from jaxrl.policy.transfer import inherit_encoding
from jaxrl.support.components import UserObjects
from tests.small_runs import arrays
from tests.tiny_envs import Recall, Tiny, Toll

KEYS = {"network.hidden": [16], "logging.sinks": [], "monitor.enabled": False}
KEYS |= {"imitate.steps": 1000, "imitate.warm_up_updates": 4, "algorithm.rollout_steps": 16}
WARM_UP = 4 * 16 * 16


class Lock(gymnasium.Env):
    """Twelve digits, which chance never finds. A wrong one ends the episode."""

    observation_space, action_space = gymnasium.spaces.Discrete(13), gymnasium.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, digit):
        is_right = digit == code(self.place)
        self.place += 1
        is_open = bool(is_right and self.place == 12)
        return self.place, float(is_open), is_open or not is_right, False, {}


class Hint(Tiny):
    """The answer is among the privileged entries, and follows from what anyone sees."""

    def start(self, key):
        return jax.random.uniform(key, minval=-1)

    def see(self, state, params):
        return {"state": state.place[None], "privileged_state": jnp.sign(state.place)[None]}

    def move(self, key, state, action, params):
        return state.place, 1.0 * (action == (state.place > 0)), jnp.asarray(True)


def code(place):
    return place * place % 5


def four(observation):
    return 4.0


def recall(observation, bits=[]):  # noqa: B006 (It remembers its episode.)
    bits.extend(bit for bit in observation[:1] if bit)
    return int(bits[-1] > 0)


@pytest.fixture(autouse=True)
def few_gradient_steps(monkeypatch):
    monkeypatch.setattr(imitation, "_GRADIENT_STEPS", 300)


def fit(folder, teacher, env, **more):
    name = f"{__name__}:{teacher.__name__}" if callable(teacher) else teacher
    keys = KEYS | {"imitate.policy": name, "total_steps": WARM_UP} | more
    return jaxrl.fit(keys, env=env, run_dir=folder, resume=True)


@pytest.mark.slow
def test_the_copy_waits_for_the_critic_and_then_improves_with_no_dip(tmp_path):
    every = {"evaluation.every_steps": 512, "evaluation.episodes": 1, "checkpoint.keep": 100}
    run = fit(tmp_path, four, Toll, total_steps=20_480, **every, **{"checkpoint.every_steps": 512})
    scores = run.metrics["eval/return_mean"].dropna().to_numpy()
    assert scores[0] == scores[1] == pytest.approx(3 * 0.75, rel=0.01)
    assert scores.min() > 0.95 * 3 * 0.75 and scores[-1] > 2.9

    early, late = (np.load(path) for path in sorted(tmp_path.glob("checkpoints/step-*.npz"))[:2])
    assert (early["params/value_head/kernel"] != late["params/value_head/kernel"]).any()
    assert run.summary["imitate"]["steps"] == 1000

    more = fit(tmp_path, four, Toll, total_steps=20_736, **every)  # It is not copied again.
    assert more.summary["evaluation"]["final"] > 2.9

    heir = inherit_encoding(load_config({"init_from": str(run.path)}), UserObjects(), None)
    pace = {"algorithm.learning_rate": 3e-4, "algorithm.epochs": 4}
    assert {key: heir.value_of(key) for key in pace.keys() - heir.left_out} == pace


@pytest.mark.slow
@pytest.mark.parametrize("is_vector", [False, True])
def test_it_follows_a_rule_to_where_chance_never_gets(tmp_path, is_vector):
    env = (lambda: gymnasium.vector.SyncVectorEnv([Lock] * 4)) if is_vector else Lock
    keys = {"evaluation.episodes": 4} | ({} if is_vector else {"env.workers": 0})
    assert fit(tmp_path, code, env, **keys).summary["evaluation"]["final"] == 1


@pytest.mark.slow
def test_a_network_with_memory_copies_a_rule_with_memory(tmp_path):
    run = fit(tmp_path, recall, Recall, **{"network.kind": "gru", "network.memory": 4})
    assert run.summary["evaluation"]["final"] == 1


@pytest.mark.slow
def test_a_privileged_teacher_is_copied_by_a_policy_that_reads_other_inputs(tmp_path):
    keys = {"network.policy_inputs": ["privileged_state"], "total_steps": 5000}
    teacher = jaxrl.fit(keys, {"logging.sinks": []}, env=Hint, run_dir=tmp_path / "teacher")
    assert teacher.summary["evaluation"]["final"] == 1
    student = fit(tmp_path / "student", str(teacher.path), Hint)
    assert arrays(student)["params/policy_torso/Dense_0/kernel"].shape == (1, 16)
    assert student.policy({"state": np.array([[-0.2], [0.2]])}).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("teacher", "more", "cause"),
    [
        (four, {"algorithm.name": "sac"}, "Use ppo or reinforce"),
        (four, {"network.shared": True}, r"network\.shared to false"),
        (four, {"init_from": "a"}, "both say where to start"),
        ("no/such/run", {}, "there is no run in"),
        (recall, {}, r"imitate\.policy: .*recall failed with IndexError"),
    ],
)
def test_what_cannot_be_copied_is_refused_before_anything_is_written(
    tmp_path, teacher, more, cause
):
    with pytest.raises(jaxrl.InputError, match=cause):
        fit(tmp_path / "a", teacher, Toll, **more)
    assert not (tmp_path / "a").exists()
