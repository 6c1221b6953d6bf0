"""Tasks that learn in seconds, and the faults that are planted in them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from textbook import textbook

Settings = dict[str, Any]


class Task(NamedTuple):
    env: str
    algorithm: str
    settings: Settings
    held_out: bool
    """Its runs are for the report. The thresholds were set from the others."""

    @property
    def name(self) -> str:
        return f"{self.env.split('-')[0].split(':')[-1].lower()}-{self.algorithm}"

    @property
    def config(self) -> Settings:
        name = "faults.user_code:A2C" if self.algorithm == "a2c" else self.algorithm
        config = {"env.id": self.env, "algorithm.name": name}
        return textbook(config | _COMMON[self.algorithm] | self.settings)


class Fault(NamedTuple):
    code: str
    """The finding that names it."""
    name: str
    settings: Settings
    reward_unit: float = 1
    """What its returns are divided by, to compare them with the unharmed task's."""
    mend: Settings | None = None
    """The settings that follow the advice, where its first sentence does not give them."""


def _keys(**settings: Any) -> Settings:
    return {f"algorithm.{key}": value for key, value in settings.items()}


_LINEAR = _keys(schedule="linear")
_REPLAY = _LINEAR | {"num_observers": 4, "network.activation": "relu", "network.hidden": [32, 32]}
_REPLAY |= _keys(learning_rate=3e-3, batch_size=64, n_step=3, buffer_size=50_000)
_ACTOR_CRITIC = _REPLAY | _keys(gamma=0.98, tau=0.02, gradient_steps=2) | {"total_steps": 16_000}
_COMMON: dict[str, Settings] = {
    "ppo": _LINEAR
    | _keys(learning_rate=2e-3, rollout_steps=32, minibatches=2, gae_lambda=0.9, gamma=0.98)
    | {"network.hidden": [32, 32], "total_steps": 80_000},
    "reinforce": _keys(learning_rate=0.02)
    | {"network.hidden": [32], "network.activation": "relu", "total_steps": 200_000},
    "a2c": _keys(learning_rate=2e-3, rollout_steps=16, gamma=0.98)
    | {"network.hidden": [32, 32], "total_steps": 150_000},
    "pqn": _LINEAR
    | _keys(learning_rate=2e-3, rollout_steps=16, epsilon_fraction=0.2, minibatches=2)
    | {"network.hidden": [32, 32], "network.activation": "relu", "total_steps": 120_000},
    "dqn": _REPLAY
    | _keys(rollout_steps=4, gradient_steps=4, target_period=100, epsilon_fraction=0.2)
    | {"total_steps": 40_000},
    "sac": _ACTOR_CRITIC,
    "td3": _ACTOR_CRITIC,
}
_INPUTS, _REWARDS = {"normalize.observations": True}, {"normalize.rewards": True}
_NOISY = {"evaluation.episodes": 200}
_REACHER = _NOISY | {"total_steps": 30_000} | _keys(gamma=0.95, gradient_steps=1)
_CORRIDOR = "faults.user_code:Corridor"
_UPLOADS = ("upload", "upload_batch")
_SAMPLED = {"evaluation.greedy": False, "total_steps": 40_000}

TASKS = [
    Task("CartPole-v1", "ppo", {}, False),
    Task("CartPole-v1", "reinforce", {}, False),
    Task("CartPole-v1", "a2c", {}, False),
    Task("CartPole-v1", "pqn", {}, False),
    Task("CartPole-v1", "dqn", {}, False),
    Task("Pendulum-v1", "ppo", _INPUTS | _REWARDS | {"total_steps": 250_000}, False),
    Task("Pendulum-v1", "sac", {}, False),
    Task("Pendulum-v1", "td3", {}, False),
    Task(_CORRIDOR, "reinforce", _SAMPLED, False),
    Task(_CORRIDOR, "ppo", _SAMPLED | {"env.params": {"cells": 5}}, True),
    Task("Acrobot-v1", "ppo", _INPUTS | _REWARDS, True),
    Task("Acrobot-v1", "dqn", _INPUTS | {"total_steps": 50_000}, True),
    Task("Catch-bsuite", "reinforce", {"total_steps": 40_000}, True),
    Task("Catch-bsuite", "a2c", {"total_steps": 80_000} | _keys(learning_rate=5e-3), True),
    Task("Catch-bsuite", "pqn", {"total_steps": 60_000}, True),
    Task("MemoryChain-bsuite", "reinforce", {"network.kind": "gru", "total_steps": 100_000}, True),
    Task("Reacher-misc", "ppo", _INPUTS | _REWARDS | _NOISY | {"total_steps": 400_000}, True),
    Task("Reacher-misc", "sac", _REACHER | _keys(temperature=0.1), True),
    Task("Reacher-misc", "td3", _REACHER | _keys(exploration_noise=0.4), True),
]


def faults(task: Task) -> Iterator[Fault]:
    """Each is planted wherever the algorithm has the key, whether or not it does harm there."""
    config, algorithm = task.config, task.algorithm
    rate, steps = config["algorithm.learning_rate"], config["total_steps"]

    def among(names: str) -> bool:
        return algorithm in names.split()

    def setting(code: str, **settings: Any) -> Fault:
        return Fault(code, ",".join(f"{k}={v:g}" for k, v in settings.items()), _keys(**settings))

    def units(code: str, key: str, factor: float) -> Fault:
        env = {"env.id": "faults.user_code:rescaled", "env.params": {"task": task.env, key: factor}}
        settings = env | {f"normalize.{key}": False}
        return Fault(code, f"{key}*{factor:g}", settings, factor if key == "rewards" else 1)

    if task.env == _CORRIDOR:
        yield Fault("evaluation_disagrees", "greedy", {"evaluation.greedy": True})
        return
    if task.name == "memorychain-reinforce":
        yield Fault("no_progress", "mlp", {"network.kind": "mlp"}, mend={"network.kind": "gru"})
        return
    yield setting("diverged", learning_rate=1e20)
    yield setting("steps_too_large", learning_rate=rate * 30)
    yield setting("steps_too_large", learning_rate=rate * 300)
    yield setting("steps_too_small", learning_rate=rate / 1000)
    yield setting("discount_too_short", gamma=0.3)
    yield Fault("budget_too_short", "total_steps*0.2", {"total_steps": steps // 5})
    yield units("observations_out_of_scale", "observations", 1000)
    if among("ppo sac dqn"):
        yield units("rewards_out_of_scale", "rewards", 1e-4 if algorithm == "sac" else 1e4)
    if among("ppo reinforce a2c"):
        yield setting("entropy_bonus_too_large", entropy_weight=20)
    if among("ppo a2c"):
        yield setting("critic_explains_nothing", value_weight=0)
    if task.name in ("pendulum-ppo", "reacher-ppo"):
        yield Fault("entropy_collapsed", "initial_std=0.001", {"network.initial_std": 1e-3})
        yield Fault("actions_saturated", "initial_std=100", {"network.initial_std": 100})
    if among("sac"):
        yield setting("entropy_bonus_too_large", target_entropy=3)
        yield setting("buffer_too_small", buffer_size=64)
    if among("reinforce"):
        yield Fault("entropy_collapsed", "baseline=none", _keys(baseline="none"))
    if among("a2c"):
        yield setting("score_collapsed", learning_rate=0.015)
    if among("dqn"):
        constant = _keys(schedule="constant", learning_rate=0.01)
        yield Fault("score_collapsed", "schedule=constant", constant)
    if among("dqn sac td3"):
        yield setting("target_too_slow", tau=1e-5)
        late = _keys(learning_starts=steps - 200)
        yield Fault("learning_starts_late", "learning_starts", late)
    if among("td3"):
        yield setting("values_out_of_range", gamma=1, tau=1)
    if among("dqn"):
        yield setting("values_out_of_range", gamma=1, target_period=1, n_step=1)
    if limit := {"cartpole-ppo": 6, "acrobot-ppo": 40, "catch-a2c": 5}.get(task.name):
        code = "no_reward" if "Catch" in task.env else "same_return"
        yield Fault(code, f"time_limit={limit}", {"env.time_limit": limit})
    if task.name in ("cartpole-ppo", "acrobot-ppo"):
        slow, quick = ({"callbacks.on_episode": [f"faults.slow:{name}"]} for name in _UPLOADS)
        many = {"env.time_limit": 10, "total_steps": 4096}
        yield Fault("slow_callback", "callback", many | slow, mend=quick)
        remote = {"env.id": f"gymnasium:{task.env}", "env.wrappers": ["faults.slow:Remote"]}
        remote |= {"env.workers": 1, "num_observers": 4, "total_steps": 1024}
        remote |= {"monitor.enabled": True, "evaluation.episodes": 0}
        yield Fault("slow_environment", "remote", remote)
