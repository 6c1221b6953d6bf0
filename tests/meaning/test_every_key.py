"""Walks the schema: changing any key changes what a run leaves behind, or is refused by name."""

import json
import shutil
from functools import cache
from typing import Literal, get_args, get_origin

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.config.algorithms import BUILT_IN
from jaxrl.config.defaults import Traits, with_defaults
from jaxrl.config.fields import Section, alternatives
from jaxrl.config.loading import load_config
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config

CONTINUOUS = ("reinforce", "ppo", "sac", "td3")
BASE = {
    "total_steps": 192,
    "num_observers": 4,
    "stop_rule": "smoothed_worst",
    "env.time_limit": 12,
    "network.hidden": [4],
    "network.activation": "tanh",
    "network.layer_norm": None,
    "normalize": {"observations": False, "rewards": False},
    "evaluation.episodes": 3,
    "evaluation.greedy": True,
    "logging.sinks": [],
    "logging.every_steps": 48,
    "monitor.enabled": False,
    "algorithm.learning_rate": 0.02,
}
OFF_POLICY = {"buffer_size": 400, "learning_starts": 16, "batch_size": 8, "rollout_steps": 2}
# So that each key has something to act on within a few updates.
OWN = {
    "reinforce": {},
    "ppo": {"rollout_steps": 8, "clip": 0.01},
    "pqn": {"rollout_steps": 8, "epsilon_fraction": 0.9, "epsilon_end": 0.4},
    "dqn": OFF_POLICY | {"target_period": 8, "epsilon_fraction": 0.9, "epsilon_end": 0.4},
    "sac": OFF_POLICY,
    "td3": OFF_POLICY,
}
# Where halving, flipping or taking the next choice gives no value, or too timid a one.
VALUES = {
    "label": "mine",
    "seed": 1,
    "total_steps": 2048,
    "stop_at_return": -1e6,
    "devices": 2,
    "env.id": "MountainCarContinuous-v0",
    "env.params": {"max_steps_in_episode": 5},
    "env.wrappers": ["gymnasium.wrappers:ClipReward"],
    "env.randomize": {"g": [5, 15]},
    "env.curriculum": {"g": {"from": 5, "to": 15, "stages": 2, "when_return": 0}},
    "env.workers": 1,
    "env.image_scale": 2.0,
    "env.time_limit_is_terminal": True,
    "algorithm.optimizer": "sgd",
    "algorithm.anneal": {"gamma": 0.1},
    "algorithm.max_grad_norm": 1e-5,
    "algorithm.adam_epsilon": 0.1,
    "algorithm.weight_decay": 0.1,
    "algorithm.entropy_weight": 0.5,
    "algorithm.rollout_steps": 4,
    "algorithm.target_kl": 1e-9,
    "algorithm.target_entropy": 50.0,
    "algorithm.target_noise_clip": 0.01,
    "algorithm.gradient_steps": 1,
    "algorithm.buffer_size": 24,
    "algorithm.n_step": 2,
    "network.kind": "gru",
    "network.hidden": [5],
    "network.critic_hidden": [5],
    "network.channels": [4],
    "network.kernels": [2],
    "network.strides": [2],
    "network.dropout": 0.5,
    "network.initial_std": 0.1,
    "network.dtype": "bfloat16",
    "network.policy_inputs": ["position"],
    "network.critic_inputs": ["position"],
    "evaluation.baseline": f"{__name__}:push",
    "agents.earlier_share": 0.5,
    "agents.shaping": "discount",
    "agents.shaping_steps": 48,
    "evaluation.opponent": "random",
    "evaluation.every_steps": 48,
    "evaluation.scenarios": {"short": {"max_steps_in_episode": 3}},
    "evaluation.best_by": "short",
    "checkpoint.every_steps": 48,
    "logging.info": ["discount"],
    "logging.info_sum": ["disc*"],
    "logging.every_steps": 96,
    "logging.sinks": ["tensorboard"],
    "logging.episode_share": 0.3,
    "callbacks.on_episode": [f"{__name__}:measure"],
    "callbacks.on_step": [f"{__name__}:measure"],
}
# These act on time, on a GPU, on another service or before training, and are tested with those.
ELSEWHERE = (
    *("deterministic", "checkpoint.every_seconds", "checkpoint.keep", "logging.options"),
    *("logging.console.", "logging.tensorboard.", "logging.wandb.", "logging.mlflow."),
    *(
        "logging.trackio.",
        "max_seconds",
        "imitate.policy",
        "monitor.interval",
        "monitor.flush_interval",
    ),
)
# These are the test's own axes, or are written by jaxrl.
NOT_VARIED = ("algorithm.name", "init_from", "encoding.")
# Every key is tried with PPO. The other algorithms try those that they could treat otherwise.
BY_ALGORITHM = ("network.critic_", "network.shared", "network.layer_norm", "network.initial_std")
BY_ALGORITHM += ("network.unscaled_means", "normalize.rewards", "env.time_limit_is_terminal")
SHARED = [f"algorithm.{key}" for key in ("optimizer", "schedule", "anneal", "rollout_steps")]
OF_THE_BUFFER = [f"algorithm.{key}" for key in ("buffer_size", "batch_size", "gradient_steps")]


def measure(_):
    return {"measured": 1.0}


def push(_):
    return [1.0]


def keys_of(section, algorithm, prefix=""):
    for name, field in section.model_fields.items():
        kind = BUILT_IN[algorithm] if name == "algorithm" else field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from keys_of(kind, algorithm, f"{prefix}{name}.")
        elif not (prefix + name).startswith(ELSEWHERE + NOT_VARIED):
            yield prefix + name, field.annotation


def base_of(algorithm):
    own = {f"algorithm.{key}": value for key, value in OWN[algorithm].items()}
    task = "Pendulum-v1" if algorithm in CONTINUOUS else "CartPole-v1"
    own |= {"total_steps": 1536} if algorithm == "ppo" else {}  # A stop rule needs 100 episodes.
    return BASE | own | {"algorithm.name": algorithm, "env.id": task}


def as_trained(algorithm):
    traits = Traits(has_choices=algorithm not in CONTINUOUS)
    return with_defaults(load_config(base_of(algorithm)), traits)


def another(key, annotation, algorithm):
    now = flatten(as_trained(algorithm).model_dump()).get(key)
    kinds = alternatives(annotation)
    choices = [x for kind in kinds if get_origin(kind) is Literal for x in get_args(kind)]
    if key in VALUES:
        return VALUES[key]
    if choices:
        return next(choice for choice in choices if choice != now)
    if bool in kinds:
        return not (algorithm == "pqn" if now is None else now)
    assert now, f"Give {key} a value in VALUES."
    return now / 2 if isinstance(now, float) else now // 2 or 2


def outcome(run):
    """All that it left, but for its config and its times."""
    checkpoints = sorted((run.path / "checkpoints").glob("step-*.npz"))
    with np.load(checkpoints[-1]) as arrays:
        params = [arrays[name].tobytes() for name in arrays if name.startswith("params/")]
    # A logged setting is no effect.
    shown = "^(step|episode/|eval/|callback|measured|train/(loss|gradient_norm))"
    tables = run.metrics.filter(regex=shown).to_csv(), run.episodes.to_csv()
    files = {path.relative_to(run.path).parts[0] for path in run.path.rglob("*")}
    films = len(list(run.path.rglob("*.gif")))
    facts = json.dumps([run.summary["devices"], run.config.label, len(run.system) > 0])
    return params, tables, files, films, facts, len(checkpoints)


def holds(key, train, before):
    try:
        after = outcome(train())
    except jaxrl.InputError as error:
        assert key.rpartition(".")[2] in str(error), error
    else:
        assert after != before, f"{key} was accepted, and changed nothing."


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An algorithm's run."""
    return cache(lambda name: jaxrl.fit(base_of(name), run_dir=tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def continued(plain, tmp_path_factory):
    """That run's folder, and the outcomes of resuming it and of starting from it."""

    @cache
    def get(algorithm):
        folder, base, source = (
            tmp_path_factory.mktemp(algorithm),
            base_of(algorithm),
            plain(algorithm).path,
        )
        shutil.copytree(source, folder / "resumed")
        more = {"total_steps": base["total_steps"] + 96}
        resumed = jaxrl.fit(base, more, run_dir=folder / "resumed", resume=True)
        heir = jaxrl.fit(base, {"init_from": source}, run_dir=folder / "heir")
        return source, outcome(resumed), outcome(heir)

    return get


def cases():
    for algorithm in BUILT_IN:
        for key, annotation in keys_of(Config, algorithm):
            # Without a critic there is nothing to bootstrap from, so the limit is terminal anyway.
            is_met = (algorithm, key) == ("reinforce", "env.time_limit_is_terminal")
            is_shared = key in SHARED or (algorithm != "sac" and key in OF_THE_BUFFER)
            is_own = key.startswith(("algorithm.", *BY_ALGORITHM)) and not is_shared
            if (algorithm == "ppo" or is_own) and not is_met:
                yield pytest.param(algorithm, key, annotation, id=f"{algorithm}-{key}")


def test_every_key_has_a_value_to_try():
    for case in cases():
        algorithm, key, annotation = case.values
        now = flatten(as_trained(algorithm).model_dump(mode="json")).get(key)
        assert another(key, annotation, algorithm) != now, key


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "key", "annotation"), list(cases()))
def test_it_has_an_effect_or_is_refused(plain, continued, tmp_path, algorithm, key, annotation):
    new = outcome(plain(algorithm))
    base, value = base_of(algorithm), another(key, annotation, algorithm)

    def train(name, changes, **options):
        return lambda: jaxrl.fit(base, changes, run_dir=tmp_path / name, **options)

    holds(key, train("new", {key: value}), new)
    # Resuming and inheriting treat every algorithm alike, but a temperature is only a start.
    if algorithm != "ppo" and key != "algorithm.temperature":
        return
    source, resumed, heir = continued(algorithm)
    more = {"total_steps": base["total_steps"] + 96}
    shutil.copytree(source, tmp_path / "resumed")
    holds(key, train("resumed", more | {key: value}, resume=True), resumed)
    if key.startswith(("algorithm.", "network.", "normalize.", "env.image")):
        holds(key, train("heir", {"init_from": source, key: value}), heir)
    if key.startswith("algorithm.") and isinstance(value, float):
        holds(key, train("annealed", {"algorithm.anneal": {key.partition(".")[2]: value}}), new)
    stored = tmp_path / "new" / "config.yaml"
    if key.startswith(("network.", "env.")) and stored.exists():  # These are stored as resolved.
        copied = shutil.copy(stored, tmp_path / "copy.yaml")
        again = jaxrl.fit(copied, run_dir=tmp_path / "again")
        assert outcome(again) == outcome(jaxrl.load_run(stored.parent))


@pytest.mark.slow
def test_each_param_of_a_scenario_has_an_effect_or_is_refused(tmp_path):
    import gymnax

    base = base_of("sac") | {"total_steps": 8}
    for name, value in vars(gymnax.make("Pendulum-v1")[1]).items():
        changed = value * 2 if name == "max_steps_in_episode" else value / 20
        scenario = {"evaluation.scenarios": {"other": {name: changed}}}
        try:
            scores = jaxrl.fit(base, scenario, run_dir=tmp_path / name).summary["evaluation"]
        except jaxrl.InputError as error:
            assert name in str(error)
        else:
            assert scores["scenarios"]["other"] != scores["final"], name


class Bonus(jaxrl.PPO):
    class Config(jaxrl.PPO.Config):
        bonus: float = 0.0
        forgotten: float = 0.0
        turns: int = 1
        first: float = 0.0

        def doubled(self):
            return 2 * self.turns

    def init(self, key):
        return super().init(key) | {"offset": jnp.asarray(self.config.first)}

    def step_loss(self, params, steps):
        log_prob = self.network.apply(params, steps).policy.log_prob(steps.action)
        return {"loss": -log_prob * (steps.advantage + self.config.bonus) * self.config.doubled()}


@pytest.mark.parametrize(
    ("keys", "refused"),
    [
        ({"bonus": 1.0, "turns": 3, "first": 2.0, "anneal": {"bonus": 0}}, None),
        ({"forgotten": 1.0}, "algorithm.forgotten"),
        ({"clip": 0.3}, "algorithm.clip"),
        ({"anneal": {"first": 1.0}}, "algorithm.anneal.first"),
    ],
)
def test_a_key_that_the_users_code_never_reads_is_refused(keys, refused):
    config = {"algorithm": keys | {"rollout_steps": 4}, "network.hidden": [4]}
    if refused:
        with pytest.raises(jaxrl.InputError, match=f"^{refused} has no effect"):
            jaxrl.make(config, algorithm=Bonus)
    else:
        trainer = jaxrl.make(config, algorithm=Bonus)
        with pytest.raises(jaxrl.InputError, match="forgotten has no effect"):
            trainer.init(0, {"algorithm.forgotten": 1.0})


@pytest.mark.slow
def test_a_key_that_an_override_leaves_idle_is_set_aside_and_not_refused(tmp_path, capsys):
    config = base_of("ppo") | {"network.kind": "gru", "network.memory": 3, "total_steps": 32}
    run = jaxrl.fit(config, {"network.kind": "mlp"}, run_dir=tmp_path / "a")
    assert "network.memory does not apply" in capsys.readouterr().err
    assert run.config.network.memory == 64
    more = {"network.kind": "mlp", "total_steps": 64}
    assert jaxrl.fit(config, more, run_dir=run.path, resume=True).summary["steps"] == 64
    with pytest.raises(jaxrl.InputError, match=r"network\.memory has no effect"):
        jaxrl.fit(config | {"network.kind": "mlp"}, run_dir=tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_limit_that_another_overrules_is_refused_in_evaluation_too(tmp_path):
    run = jaxrl.fit(base_of("ppo") | {"total_steps": 32}, run_dir=tmp_path)
    with pytest.raises(jaxrl.InputError, match=r"200 steps.*env\.params\.max_steps_in_episode"):
        run.evaluate(overrides={"env.time_limit": 2000})
    with pytest.raises(jaxrl.InputError, match=r"env\.time_limit is 12"):
        run.evaluate(overrides={"env.params.max_steps_in_episode": 2000})


@pytest.mark.parametrize(
    ("keys", "nonsense"),
    [
        ({"algorithm.cost_limit": 1}, "optimizer"),
        ({"run_dir": "a"}, "monitor"),
        ({"time_limit_seconds": 60}, "env.time_limit"),
        ({"network.kind": "lstm"}, "Did you mean"),
    ],
)
def test_nothing_is_suggested_rather_than_nonsense(keys, nonsense):
    with pytest.raises(jaxrl.InputError) as refusal:
        jaxrl.make(keys)
    assert nonsense not in str(refusal.value)
