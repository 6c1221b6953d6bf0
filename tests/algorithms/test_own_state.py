"""What a user's algorithm may keep and ask for, through the public names alone."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxrl
from tests.small_runs import PPO, SMALL, arrays, assert_identical, exported
from tests.tiny_envs import Fork, Params, State, Tiny

pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")


@pytest.fixture
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Clock(Tiny):
    """It shows the time and pays the action. Step t, counted from 1, costs 10 t."""

    @property
    def default_params(self):
        return Params(4)

    def see(self, state, params):
        return jnp.float32(state.time)[None]

    def step_env(self, key, state, action, params):
        state = State(state.time + 1, state.place)
        return self.see(state, params), state, 1.0 * action, False, {"cost": 10 * state.time}


class Idle(jaxrl.Algorithm):
    class Config(jaxrl.Algorithm.Config):
        rollout_steps: int = 3

    def update(self, learner, rollout, key):
        return learner, {}


def stepped(algorithm, updates, keys=None, env=Clock):
    trainer = jaxrl.make(SMALL, keys, env=env, algorithm=algorithm)
    state, metrics = jax.lax.scan(lambda x, _: trainer.step(x), trainer.init(0), length=updates)
    return trainer.params(state), {
        k.removeprefix("train/"): np.array(x) for k, x in metrics.items()
    }


class TwoBuffers(Idle):
    """One has every step with its cost. The other has only late steps, by priority."""

    def setup(self):
        super().setup()
        self.request_info("cost")
        self.every = self.make_buffer(40, 400, gradient_steps=2, columns={"cost": ()})
        columns = {"tag": jnp.zeros(2, jnp.int32)}
        self.late = self.make_buffer(200, 2000, n_step=3, columns=columns, prioritized=True)

    def update(self, learner, rollout, key):
        def learn(learner, steps, key):
            late = self.late.sample(learner, key)
            time = late.observation[:, 0]
            learner = self.late.set_priorities(learner, late, jnp.where(time == 3, 3.0, -1.0))
            return learner, {
                "cost_error": abs(steps.cost - 10 * steps.next.observation[:, 0]).max(),
                "tag_error": abs(late.tag[:, 1] - time).max(),
                "earliest": time.min(),
                "last_share": (time == 3).mean(),
                "weighted_share": ((time == 3) / late.relative_probability).mean(),
                "window_end": late.next.observation.max(),
                "valid": late.valid.mean(),
            }

        time = rollout.observation[..., 0]
        late = rollout.replace(valid=time >= 2, tag=jnp.stack([time, time], -1).astype(int))
        learner = self.late.add(learner, late)
        return self.every.train(learn, learner, rollout.replace(cost=rollout.info["cost"]), key)


def test_two_buffers_keep_their_own_steps_columns_and_priorities():
    found = stepped(TwoBuffers, 12)[1]
    assert not found["cost_error"].any() and not found["tag_error"].any()
    assert (found["earliest"] == 2).all() and (found["valid"] == 1).all()
    assert (found["window_end"][1:] == 4).all()
    # Half of the steps are last ones, and those have three times the priority.
    assert 0.65 < found["last_share"][-1] < 0.77
    assert found["weighted_share"][-1] == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
def test_they_resume_exactly_and_on_other_devices():
    def train(steps, **more):
        changes = {"total_steps": steps, "devices": more.pop("devices", 1)}
        return jaxrl.fit(SMALL, changes, env=Clock, algorithm=TwoBuffers, **more)

    whole = train(240)
    train(36, run_dir="cut")
    assert_identical(whole, train(240, run_dir="cut", resume=True))
    assert arrays(whole)["buffer/1/added"].tolist() == [30] * 4
    spread = train(480, run_dir="cut", resume=True, devices=2).metrics.iloc[-1]
    assert spread["train/tag_error"] == 0 and 0.65 < spread["train/last_share"] < 0.77


def test_steps_are_drawn_in_proportion_to_their_priorities():
    class Counting(Idle):
        class Config(Idle.Config):
            rollout_steps: int = 70

        def setup(self):
            super().setup()
            self.buffer = self.make_buffer(4 * 300, 60_000, columns={"n": ()}, prioritized=True)

        def update(self, learner, rollout, key):
            n = jnp.arange(280.0).reshape(70, 4) % 7
            learner = self.buffer.add(learner, rollout.replace(n=n))
            first, second = jax.random.split(key)
            steps = self.buffer.sample(learner, first)
            learner = self.buffer.set_priorities(learner, steps, steps.n)
            drawn = self.buffer.sample(learner, second).n
            return learner, {str(n): (drawn == n).sum() for n in range(7)}

    found = stepped(Counting, 6)[1]  # The buffer wraps around.
    first, last = (np.array([found[str(n)][at] for n in range(7)], float) for at in (0, 5))
    shares = np.arange(1, 7) / 21
    assert first[0] == last[0] == 0
    assert stats.chisquare(first[1:], 60_000 * shares).pvalue > 1e-3
    assert_allclose(last[1:] / 60_000, shares, atol=0.01)


def relabelling(store):
    class Relabelling(Idle):
        def setup(self):
            super().setup()
            self.buffer = self.make_buffer(400, 500, n_step=2)

        def update(self, learner, rollout, key):
            learner = store(self, learner, rollout.replace(reward=jnp.ones_like(rollout.reward)))
            steps = self.buffer.sample(learner, key)
            seen, reached = steps.observation[:, 0], steps.next.observation[:, 0]
            # Each step of a window pays 1, and moves the clock by 1.
            error = jnp.where(steps.valid, abs(reached - seen - steps.reward), 0)
            passes = steps.valid & (seen % 100 < 2) & (reached % 100 > 2)
            return learner, {"error": error.max(), "passes": passes.any()}

    return Relabelling


def shifted(rollout, by):
    later = rollout.next.replace(observation=rollout.next.observation + by)
    return rollout.replace(observation=rollout.observation + by, next=later)


RELABELLINGS = {
    "twice": lambda self, learner, steps: self.buffer.add(
        self.buffer.add(learner, steps), shifted(steps, 100)
    ),
    "each step its own goal": lambda self, learner, steps: self.buffer.add(
        learner, shifted(steps, 100 * jnp.arange(3.0)[:, None, None])
    ),
    "on some updates": lambda self, learner, steps: jax.lax.cond(
        (self.progress * 512).round() % 24 == 0,
        lambda: self.buffer.add(learner, steps),
        lambda: learner,
    ),
    "ended early": lambda self, learner, steps: self.buffer.add(
        learner, steps.replace(terminated=steps.observation[..., 0] == 1)
    ),
}


@pytest.mark.parametrize("how", RELABELLINGS)
def test_relabelled_steps_keep_their_own_outcomes(how):
    found = stepped(relabelling(RELABELLINGS[how]), 8, {"algorithm.gamma": 1})[1]
    assert not found["error"].any()
    assert how != "ended early" or not found["passes"].any()


@pytest.mark.slow
def test_a_buffer_that_some_devices_fill_more_is_still_drawn_from_evenly():
    class Uneven(Idle):
        def setup(self):
            super().setup()
            self.buffer = self.make_buffer(400, 8000, columns={"mark": ()})

        def update(self, learner, rollout, key):
            is_second = jax.lax.axis_index("devices") == 1
            valid = is_second | (jnp.arange(3) == 0)[:, None] & rollout.valid
            mark = jnp.full(valid.shape, 1.0) * is_second
            learner = self.buffer.add(learner, rollout.replace(valid=valid, mark=mark))
            steps = self.buffer.sample(learner, key)
            return learner, self.gradient(lambda _, x: {"loss": x.mark}, learner.params, steps)[1]

    run = jaxrl.fit(SMALL, {"devices": 2, "total_steps": 48}, env=Clock, algorithm=Uneven)
    assert_allclose(run.metrics["train/loss"], 0.75, atol=0.03)


@pytest.mark.slow
def test_devices_whose_learners_differ_stop_the_run():
    class Counting(Idle):
        class Config(Idle.Config):
            sums: bool = True

        def start(self, learner):
            return learner.replace(extra=0.0)

        def update(self, learner, rollout, key):
            count = rollout.reward.sum()
            count = self.sum_over_devices(count) if self.config.sums else count
            return learner.replace(extra=learner.extra + count), {}

    run = jaxrl.fit(SMALL, {"devices": 2, "total_steps": 480}, env=Clock, algorithm=Counting)
    assert arrays(run)["extra"] == run.episodes["return"].sum()
    with pytest.raises(jaxrl.TrainingError, match=r"different learners.*sum_over_devices"):
        jaxrl.fit(SMALL, {"devices": 2, "algorithm.sums": False}, env=Clock, algorithm=Counting)


@pytest.mark.slow
def test_an_entry_that_only_some_steps_have_needs_a_default():
    class Sparse(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"cost": 1} if action else {}

    def train(default):
        class Costly(Idle):
            def setup(self):
                super().setup()
                self.request_info("cost", default=default)

            def update(self, learner, rollout, key):
                return learner, {"error": abs(rollout.info["cost"] - rollout.action).sum()}

        env = Sparse(gymnasium.make("CartPole-v1"))
        return jaxrl.fit(SMALL, {"env.workers": 0}, env=env, algorithm=Costly)

    assert (train(0).metrics["train/error"] == 0).all()
    with pytest.raises(jaxrl.TrainingError, match=r"no finite 'cost'.*default"):
        train(None)


class Bonus(Idle):
    def setup(self):
        super().setup()
        self.buffer = self.make_buffer(40, 8, gradient_steps=1)

    def update(self, learner, rollout, key):
        def learn(learner, steps, key):
            return learner, {"least": steps.reward.min(), "count": jax.random.poisson(key, 3.0)}

        return self.buffer.train(learn, learner, rollout.replace(reward=rollout.reward + 7), key)


def test_a_changed_reward_is_stored_or_refused():
    assert (stepped(Bonus, 2)[1]["least"] >= 7).all()
    with pytest.raises(jaxrl.InputError, match="Change `raw_reward`"):
        stepped(Bonus, 1, {"normalize.rewards": True})


def test_a_buffer_that_a_subclass_replaced_is_not_stored():
    class Smaller(Bonus):
        def setup(self):
            super().setup()
            self.buffer = self.make_buffer(16, 8, gradient_steps=1)

    stored = arrays(jaxrl.fit(SMALL, env=Clock, algorithm=Smaller), "buffer")
    assert stored["buffer/steps/reward"].shape == (4, 4) and "buffer/1/added" not in stored


class Alternating(Idle):
    """Its only action is the one that its state names, which changes with each update."""

    class Config(Idle.Config):
        first: int = 0

    def start(self, learner):
        return learner.replace(act_state={"choice": self.config.first % 2})

    def act(self, params, inputs):
        rows = jnp.zeros((len(inputs.observation), 1))
        logits = rows + 100.0 * (jnp.arange(2)[None] == self.act_state["choice"])
        return jaxrl.Batch(policy=self.actions.distribution(logits))

    def update(self, learner, rollout, key):
        changed = learner.replace(act_state={"choice": 1 - learner.act_state["choice"]})
        return changed, {"action": rollout.action.mean()}


@pytest.mark.parametrize(
    "env", ["CartPole-v1", pytest.param("gymnasium:CartPole-v1", marks=pytest.mark.slow)]
)
def test_act_reads_its_own_state_wherever_the_policy_goes(env):
    config = SMALL | {"env.id": env, "total_steps": 36}
    run = jaxrl.fit(config, algorithm=Alternating)
    assert run.metrics["train/action"].tolist() == [0, 1, 0]
    seen = np.zeros((2, 4), "f4")
    assert run.policy(seen).tolist() == [1, 1]
    heir = jaxrl.fit(config, {"init_from": str(run.path)}, algorithm=Alternating)
    assert heir.metrics["train/action"].tolist() == [1, 0, 1]
    if env == "CartPole-v1":  # A key that starts the state otherwise overrules the source's.
        changes = {"init_from": str(heir.path), "algorithm.first": 1}
        assert jaxrl.fit(config, changes, algorithm=Alternating).metrics["train/action"][0] == 1


@pytest.mark.slow
def test_evaluation_the_best_policy_and_the_export_have_that_state():
    changes = {"algorithm.name": f"{__name__}:Alternating", "total_steps": 24}
    changes |= {"evaluation": {"episodes": 2, "every_steps": 12}, "env.id": f"{__name__}:Clock"}
    run = jaxrl.fit(SMALL, changes)
    assert run.metrics["eval/return_mean"].dropna().tolist() == [4, 0]
    assert (run.evaluate(2).mean, run.evaluate(2, checkpoint="best").mean) == (0, 4)
    best = exported(run, "--checkpoint", "best")
    assert best({"observation": np.zeros((1, 1), "f4")})["action"] == [1]


def test_each_network_moves_by_its_own_optimiser_and_rate():
    class Split(Idle):
        class Config(Idle.Config):
            value_rate: float = 0.5

        def setup(self):
            self.network = self.make_network(policy=self.actions, value=(), other=())
            self.set_optimizer("value", optax.sgd, learning_rate=self.config.value_rate)
            self.set_optimizer("other_head", learning_rate=0.25)

        def update(self, learner, rollout, key):
            gradient = jax.tree.map(lambda leaf: jnp.full_like(leaf, 3), learner.params)
            return self.descend(learner, gradient, {"other_head": self.progress == 0})

    keys = {"algorithm": {"learning_rate": 0.01, "schedule": "linear"}, "total_steps": 24}
    params, metrics = stepped(Split, 2, keys)
    # Biases start at 0. Adam's steps are as long as its rate, which halves for the second.
    moved = {name: -params[f"{name}_head"]["bias"][0] for name in ("policy", "value", "other")}
    assert moved == pytest.approx({"policy": 0.015, "value": 3 * 0.75, "other": 0.125}, 1e-4)
    assert metrics["value_learning_rate"].tolist() == [0.5, 0.25]


def test_it_is_told_the_observations_shape_and_gets_ordinary_keys():
    shapes = []

    class Drawing(Idle):
        def start(self, learner, key):
            shapes.append(self.observation_shape)
            return learner.replace(extra={"key": key, "first": jax.random.poisson(key, 1e4)})

        def update(self, learner, rollout, key):
            assert key.dtype == jax.random.key(0).dtype
            metrics = {"first": learner.extra["first"], "new": jax.random.poisson(key, 1e4)}
            return learner.replace(extra=learner.extra | {"key": key}), metrics

    found = stepped(Drawing, 3, env=Fork)[1]
    assert shapes[0] == {"action_mask": (3,), "place": (2,)}
    assert len({*found["first"], *found["new"]}) == 4


def declaring(declare):
    class Mine(jaxrl.PPO):
        def setup(self):
            super().setup()
            declare(self)

    return Mine


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda self: self.request_info("cots"), "request_info: .* no 'cots'.*'cost'"),
        (lambda self: self.set_optimizer("valeu"), "no head or key called 'valeu'.*'value'"),
        (lambda self: [self.set_optimizer(x) for x in ("value", "value_head")], "one already"),
        (lambda self: self.set_optimizer("value", optax.sgd(0.1)), "that of 'value' must be a"),
        (lambda self: self.make_buffer(99, 4, columns={"reward": ()}), "Rename the column"),
        (lambda self: self.set_optimizer("value", learning_rate=abs), "must be a number"),
    ],
)
def test_a_wrong_declaration_is_refused_by_name(declare, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make(PPO, env=Clock, algorithm=declaring(declare))
