"""The policy that the user gets, played in a plain loop, earns the score that was reported."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.cli.main import main

QUIET = {"env.workers": 0, "logging.sinks": [], "monitor.enabled": False, "num_observers": 4}
SEEN = {
    "vector": spaces.Box(-2, 2, (3,), np.float64),
    "category": spaces.Discrete(4, start=1),
    "grid": spaces.Box(0, 9, (2, 3), np.uint8),
}
ACTIONS = {
    "choice": spaces.Discrete(3, start=-1),
    "narrow": spaces.Box(-0.1, 0.1, (2,), np.float64),
    "shifted": spaces.Box(2, 5, (1,), np.float32),
    "parts": spaces.MultiDiscrete([2, 3]),
    "mixed": spaces.Dict(b=spaces.Box(-0.3, 0.7, (1,), np.float64), a=spaces.Discrete(2)),
}
SUITED = {
    "choice": ["reinforce", "ppo", "pqn", "dqn"],
    "narrow": ["ppo", "sac", "td3"],
    "shifted": ["reinforce", "sac", "td3"],
    "parts": ["reinforce", "ppo"],
    "mixed": ["ppo"],
}


class Drawn(gymnasium.Env):
    """Pays for every number of the action, and reports the seed that each episode can be had by."""

    def __init__(self, seen, action, masked, privileged):
        self.action_space, self.masked, self.seen = ACTIONS[action], masked, seen
        self.observation_space = SEEN[seen]
        if privileged:
            self.observation_space = spaces.Dict({"own": SEEN[seen], privileged: SEEN["vector"]})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag = seed % 9973 if seed is not None else int(self.np_random.integers(9973))
        self.time = 0
        return self.show()

    def show(self):
        draws = np.random.default_rng([self.tag, self.time])
        own = {
            "vector": draws.uniform(-2, 2, 3),
            "category": int(draws.integers(1, 5)),
            "grid": draws.integers(10, size=(2, 3), dtype="u1"),
        }[self.seen]
        if isinstance(space := self.observation_space, spaces.Dict):
            own = {key: own if key == "own" else draws.uniform(-2, 2, 3) for key in space}
        self.mask = np.arange(3) != draws.integers(3)
        return own, {"tag": self.tag} | ({"action_mask": self.mask} if self.masked else {})

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.masked or self.mask[action + 1]
        self.time += 1
        numbers = np.concatenate([np.ravel(part) for part in jax.tree.leaves(action)])
        seen, info = self.show()
        return (
            seen,
            float(numbers @ np.cos(np.arange(len(numbers)) + self.time)),
            self.time == 4,
            False,
            info,
        )


class Tank(nn.Module):
    """Its memory does not start at zero."""

    def initial_state(self, batch):
        return jnp.full((batch, 4), 0.7)

    @nn.compact
    def __call__(self, state, observations):
        flat = [part.reshape(len(part), -1) for part in jax.tree.leaves(observations)]
        return nn.GRUCell(4)(state, jnp.concatenate(flat, axis=1))


def exported(run, *overrides):
    file = run.path.parent / "policy.onnx"
    assert main(["export", str(run.path), *overrides, "--allow-imports", "-o", str(file)]) == 0
    return onnxruntime.InferenceSession(str(file))


def in_python(run):
    def begin():
        state = run.policy.initial_state(1)

        def act(seen, mask):
            nonlocal state
            state, action = run.policy.step(state, seen, mask=mask)
            return action

        return act

    return begin


def in_onnx(session):
    kinds = {
        "tensor(float)": "f4",
        "tensor(int32)": "i4",
        "tensor(uint8)": "u1",
        "tensor(bool)": "?",
    }
    inputs = {each.name: each for each in session.get_inputs()}
    outputs = [each.name for each in session.get_outputs()]

    def begin():
        held = {"state": np.zeros(inputs["state"].shape[1:])} if "state" in inputs else {}

        def act(seen, mask):
            parts = {f"observation.{k}": x for k, x in seen.items()} if type(seen) is dict else {}
            given = {"observation": seen, "mask": mask} | parts | held
            feed = {
                name: np.asarray(given[name], kinds[x.type])[None] for name, x in inputs.items()
            }
            found = {k: x[0] for k, x in zip(outputs, session.run(None, feed), strict=True)}
            held.update({"state": found.pop("next_state")} if held else {})
            return found.get("action", {k.partition(".")[2]: x for k, x in found.items()})

        return act

    return begin


def played(env, begin, seeds):
    """With no privileged entry, as on a real machine."""
    returns = []
    for seed in seeds:
        (seen, info), act, total, done = env.reset(seed=int(seed)), begin(), 0.0, False
        while not done:
            seen = {"own": seen["own"]} if isinstance(seen, dict) else seen
            seen, reward, *ends, info = env.step(act(seen, info.get("action_mask")))
            total, done = total + reward, any(ends)
        returns.append(total)
    return np.array(returns)


@st.composite
def tasks(draw):
    action = draw(st.sampled_from(list(ACTIONS)))
    algorithm = draw(st.sampled_from(SUITED[action]))
    kinds = ["mlp"] if algorithm in ("dqn", "sac", "td3") else ["mlp", "gru", f"{__name__}:Tank"]
    params = {
        "seen": draw(st.sampled_from(list(SEEN))),
        "action": action,
        "masked": action == "choice" and draw(st.booleans()),
        "privileged": draw(st.sampled_from([None, "privileged_state", "world_state", "critic"])),
    }
    return algorithm, draw(st.sampled_from(kinds)), params, draw(st.booleans())


@pytest.mark.slow
@settings(max_examples=6)
@given(task=tasks())
def test_it_earns_the_evaluations_own_returns(tmp_path_factory, task):
    algorithm, kind, params, normalizes = task
    own = {"name": algorithm, "learning_rate": 0.05}
    if algorithm in ("dqn", "sac", "td3"):
        own |= {"learning_starts": 16, "buffer_size": 200, "batch_size": 8}
    elif algorithm != "reinforce":
        own |= {"rollout_steps": 8}
    config = QUIET | {"total_steps": 160, "algorithm": own, "logging.info": ["tag"]}
    config |= {"env.id": f"{__name__}:Drawn", "env.params": params, "env.time_limit": 4}
    config |= {"network.kind": kind, "normalize.observations": normalizes}
    config |= {"evaluation": {"episodes": 0, "greedy": True}}
    run = jaxrl.fit(config, run_dir=tmp_path_factory.mktemp("task") / "run")
    scores = run.evaluate(6)
    for begin in (in_python(run), in_onnx(exported(run))):
        returns = played(Drawn(**params), begin, scores.info["tag"])
        np.testing.assert_allclose(returns, scores.returns, atol=1e-4)


class Corridor(gymnasium.Env):
    """Sutton and Barto's example 13.1, which no fixed choice of action ever finishes."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = self.time = 0
        return np.ones(1, "f4"), {}

    def step(self, right):
        self.at, self.time = (
            max(0, self.at + (1 if bool(right) != (self.at == 1) else -1)),
            self.time + 1,
        )
        return np.ones(1, "f4"), -1.0, self.at == 3, self.time == 100, {}


@pytest.mark.slow
def test_where_greedy_play_is_far_worse_the_sampled_policy_is_scored_and_given(tmp_path, capsys):
    config = QUIET | {
        "total_steps": 1024,
        "algorithm.name": "ppo",
        "env.id": f"{__name__}:Corridor",
    }
    run = jaxrl.fit(config, run_dir=tmp_path / "run")
    scores, session = run.summary["evaluation"], exported(run)
    assert "samples its actions" in capsys.readouterr().err
    assert scores["greedy"] == run.metrics["eval/greedy_return_mean"].iloc[-1] == -100
    # With even odds, an episode takes 12 steps on average, with a deviation of 10.
    for mean in (
        scores["final"],
        run.evaluate().mean,
        played(Corridor(), in_python(run), range(100)).mean(),
        played(Corridor(), in_onnx(session), range(400)).mean(),
    ):
        assert mean == pytest.approx(-12, abs=4)
    facts = session.get_modelmeta().custom_metadata_map
    assert (facts["run_id"], int(facts["step"])) == (run.summary["id"], run.summary["steps"])
    assert (float(facts["score"]), facts["selection"]) == (scores["final"], "sampled")
    greedy = exported(run, "evaluation.greedy=true")
    assert played(Corridor(), in_onnx(greedy), [0]).tolist() == [-100]
    assert "score" not in greedy.get_modelmeta().custom_metadata_map
    first, second = (run.policy_at("best")(np.ones((64, 1))) for _ in range(2))
    assert (first != second).any()
    keys = {"total_steps": 2048, "evaluation.greedy": True}
    run = jaxrl.fit(config, keys, run_dir=run.path, resume=True)
    assert run.summary["evaluation"]["best"] == run.evaluate(1, checkpoint="best").mean == -100


@pytest.mark.parametrize(("action", "algorithm"), [("mixed", "ppo"), ("shifted", "sac")])
@pytest.mark.slow
def test_a_sampled_export_draws_as_the_policy_does(tmp_path, action, algorithm):
    params = {"seen": "vector", "action": action, "masked": False, "privileged": None}
    config = QUIET | {"total_steps": 8, "env.id": f"{__name__}:Drawn", "env.params": params}
    config |= {"algorithm": {"name": algorithm, "rollout_steps": 2}}
    config |= {"evaluation": {"episodes": 0, "greedy": False}}
    run = jaxrl.fit(config, run_dir=tmp_path / "run")
    seen = np.ones((20_000, 3), "f4")
    drawn = exported(run).run(None, {"observation": seen})
    for ours, theirs in zip(jax.tree.leaves(run.policy(seen)), drawn, strict=True):
        assert ours.std() > 0.1
        np.testing.assert_allclose(
            [theirs.mean(), theirs.std()], [ours.mean(), ours.std()], atol=0.05
        )


class Blind(gymnasium.Env):
    """Only the privileged entry tells what an episode pays."""

    line = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(state=line, privileged_state=line)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret = self.np_random.choice([-1.0, 1.0])
        return {"state": np.zeros(1), "privileged_state": np.array([self.secret])}, {}

    def step(self, action):
        paid = self.secret
        return self.reset()[0], paid, True, False, {}


@pytest.mark.parametrize("critic", [None, ["state"]])
def test_the_critic_reads_what_the_policy_does_not(tmp_path, capsys, critic):
    config = QUIET | {"total_steps": 640, "evaluation.episodes": 0, "network.critic_inputs": critic}
    config["algorithm"] = {"name": "ppo", "rollout_steps": 16, "learning_rate": 0.01}
    run = jaxrl.fit(config, env=Blind, run_dir=tmp_path)
    explained = run.metrics["train/explained_variance"].iloc[-1]
    said = "Only state is read" if critic else "policy reads state, and the critic privileged_state"
    assert said in capsys.readouterr().err
    assert explained < 0.1 if critic else explained > 0.9


def test_an_algorithm_whose_act_reads_a_privileged_entry_is_refused(tmp_path):
    class Peeking(jaxrl.PPO):
        def act(self, params, inputs):
            secret = inputs.observation["privileged_state"]
            logits = self.network.apply(params, inputs).policy.logits + secret * jnp.arange(2)[None]
            return jaxrl.Batch(policy=self.actions.distribution(logits))

    with pytest.raises(jaxrl.InputError, match=r"Peeking\.act reads privileged_state"):
        jaxrl.fit(QUIET, env=Blind, algorithm=Peeking, run_dir=tmp_path)


@pytest.mark.slow
def test_an_open_run_gives_the_policy_that_is_now_the_last(tmp_path):
    config = {"env.id": "Pendulum-v1", "algorithm": {"name": "ppo", "rollout_steps": 4}}
    config |= {"logging.sinks": [], "evaluation.episodes": 2, "evaluation.greedy": True}
    run = jaxrl.fit(config | {"total_steps": 64}, run_dir=tmp_path)
    before = run.policy([1, 0, 1])
    jaxrl.fit(config, {"total_steps": 128, "evaluation.episodes": 0}, run_dir=tmp_path, resume=True)
    assert before != run.policy([1, 0, 1]) == run.policy_at(128)([1, 0, 1])
    assert "final" not in run.summary["evaluation"]  # The score was of the earlier policy.


class Pump(gymnasium.Env):
    def __init__(self, most=1.0, own="position"):
        line = spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Dict({"goal": line, own: line})
        self.action_space = spaces.Box(-most, most, (1,))

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.observation_space, np.ones(1)), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {}


def test_parameters_go_only_where_they_mean_the_same(tmp_path):
    config = QUIET | {"total_steps": 8, "evaluation.episodes": 0, "algorithm.name": "td3"}
    source = jaxrl.fit(config, env=Pump, run_dir=tmp_path / "source")
    for changes, named in (
        ({"env.params.own": "agent"}, "observation.position .*observation.agent"),
        ({"env.params.most": 5.0}, "bounds -1 to 1"),
        ({"algorithm.name": "ppo"}, "algorithm.name"),
        ({"network.hidden": [3]}, "network.hidden"),
    ):
        with pytest.raises(jaxrl.InputError, match=f"^init_from: .*{named}"):
            jaxrl.fit(
                config, changes | {"init_from": source.path}, env=Pump, run_dir=tmp_path / "b"
            )
    with pytest.raises(jaxrl.InputError, match=r"observation\.agent"):
        source.evaluate(overrides={"env.params.own": "agent"})


def test_scoring_with_edited_code_says_so(tmp_path, capsys):
    class Edited(Pump):
        def step(self, action):
            return self.reset()[0], 7.0, True, False, {}

    config = QUIET | {"total_steps": 8, "evaluation.episodes": 0}
    config["algorithm"] = {"name": "ppo", "rollout_steps": 2}
    jaxrl.fit(config, env=Pump, run_dir=tmp_path).evaluate(1)
    assert "not what it was trained with" not in capsys.readouterr().err
    jaxrl.load_run(tmp_path, env=Edited).evaluate(1)
    assert "env is not what it was trained with" in capsys.readouterr().err
