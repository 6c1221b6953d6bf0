"""Roughly how much memory a run needs, for what, and which keys make it so much."""

import math
from typing import Any, NamedTuple

import jax

from jaxrl.algorithms.parts.minibatches import Minibatches
from jaxrl.core.agent import Agent
from jaxrl.drivers.layout import Layout
from jaxrl.envs.protocol import HostEnvironment, size_key
from jaxrl.numerics import trees

Keys = dict[str, float]
"""For each key that a size grows with, how many times its usual value it is."""

WORKER_BYTES = 20 * 2**20  # An interpreter that has imported NumPy and Gymnasium takes more.
_METRICS_BYTES = 40  # What each gradient step keeps until its update ends.
_LARGE_OBSERVATION = 2**15
_FEW_COPIES = 1000


class Need(NamedTuple):
    size: int
    """In bytes."""
    keys: Keys


class Needs(NamedTuple):
    """Of one member. The buffer's size is known, and the others are estimates."""

    buffer: Need
    evaluation: Need
    others: list[Need]

    @property
    def each(self) -> list[Need]:
        return [self.buffer, self.evaluation, *self.others]

    @property
    def size(self) -> int:
        return sum(need.size for need in self.each)


def culprits(keys: Keys) -> str:
    """The key that is furthest above its usual value, and then any others that are above theirs."""
    first, *rest = sorted(keys, key=lambda key: -keys[key])
    return " or ".join([first, *(key for key in rest if keys[key] > 1)])


def device_needs(agent: Agent, layout: Layout, episodes: int | None = None) -> Needs:
    """On each device. `episodes` stands in for `evaluation.episodes`."""
    spaces, config = agent.env.spaces, agent.config
    algorithm = agent.untraced_algorithm(whole=layout.whole)
    env, (units, network) = _env_keys(agent), _network_units(agent)
    step = 3 * trees.byte_count(spaces.view_shapes()) + 12 * spaces.actions.size + 64
    features = 4 * spaces.feature_count  # Only the steps in the network are held as floats.
    acting, learning = features + 8 * units, features + 16 * units
    state = 2 * agent.env.state_bytes
    steps, rollout = _ticks(agent) * layout.observers_here, rollout_keys(agent)
    block = steps if agent.recurrent else layout.tuning.block_for(agent)
    others = [
        Need(steps * step, rollout | env),
        Need(layout.observers_here * (state + acting), _observer_keys(agent) | env | network),
        Need(min(steps, block) * learning, (rollout if steps <= block else {}) | env | network),
        Need(6 * 4 * agent.parameter_count, env | network),
    ]
    buffer = Need(0, {})
    if replay := algorithm._buffer:
        size = _algorithm_key(agent, "buffer_size", replay._size, 10**6)
        buffer = Need(trees.byte_count(jax.eval_shape(replay._empty)), size | env)
        rows, window, count = replay._batch_size, replay._n_step, replay._gradient_steps
        batch = _algorithm_key(agent, "batch_size", rows * layout.whole.shards, 256)
        turns = _algorithm_key(agent, "gradient_steps", count, 1)
        others += [
            Need(rows * (step + acting) + min(rows, block) * learning, batch | env | network),
            Need(rows * 16 * window, batch | _algorithm_key(agent, "n_step", window, 1)),
            Need(count * _METRICS_BYTES, turns),
        ]
    for part in vars(algorithm).values():
        if isinstance(part, Minibatches):
            epochs = _algorithm_key(agent, "epochs", part._epochs, 4)
            parts = _algorithm_key(agent, "minibatches", part._count, 4)
            shuffled = (part._count > 1) * (layout.observers_here if agent.recurrent else steps)
            others += [
                Need(part._epochs * shuffled * 12, epochs | rollout),
                Need(part._epochs * part._count * _METRICS_BYTES, epochs | parts),
            ]
    episodes = episodes or config.evaluation.episodes
    keys = {"evaluation.episodes": episodes / 100} | env | network
    return Needs(buffer, Need(episodes * (step + state + acting), keys), others)


def host_needs(agent: Agent, layout: Layout) -> Needs:
    """The least, whatever the device. Saving and resuming hold the whole buffer on the host."""
    buffer, env, others = device_needs(agent, layout).buffer, agent.env, []
    if isinstance(env, HostEnvironment) and (copies := agent.config.num_observers) > _FEW_COPIES:
        others.append(Need(copies * env.copy_bytes, _observer_keys(agent)))
    return Needs(buffer._replace(size=buffer.size * layout.whole.shards), Need(0, {}), others)


def worker_processes(agent: Agent, members: int = 1) -> int:
    """How many must start, with those of evaluation and of each scenario."""
    if not isinstance(env := agent.env, HostEnvironment):
        return 0
    observers, evaluation = agent.config.num_observers, agent.config.evaluation
    scoring = env.processes(min(observers, evaluation.episodes)) * (1 + len(evaluation.scenarios))
    return env.processes(observers, members) + scoring


def rollout_keys(agent: Agent) -> Keys:
    env, ticks, key = agent.config.env, _ticks(agent), "algorithm.rollout_steps"
    if agent.plays_whole_episodes:
        params = (f"env.params.{k}" for k, value in env.params.items() if _is(value, ticks))
        key = "env.time_limit" if env.time_limit == ticks else next(params, "env.time_limit")
    return _observer_keys(agent) | {key: ticks / 128}


def _ticks(agent: Agent) -> int:
    """A run that is only evaluated may have no limit."""
    return agent.config.algorithm.rollout_steps or agent.env.limit or 1


def _observer_keys(agent: Agent) -> Keys:
    return {"num_observers": agent.config.num_observers / 16}


def _env_keys(agent: Agent) -> Keys:
    env = agent.env
    size = max(env.spaces.feature_count, env.spaces.actions.size, env.state_bytes // 4)
    key = size_key(agent.config.env.params, env.limit)
    return {key: size / _LARGE_OBSERVATION} if key else {}


def _network_units(agent: Agent) -> tuple[int, Keys]:
    """How many numbers the layers put out for one step."""
    network = agent.config.network
    units = sum(network.hidden)
    keys = {"network.hidden": max(network.hidden, default=0) / 256}
    if agent.recurrent:
        units += 8 * network.memory
        keys["network.memory"] = network.memory / 256
    if network.kind == "cnn" and network.channels:
        keys["network.channels"] = max(network.channels) / 64
        pixels = sum(math.prod(shape[at : at + 2]) for shape, at in agent.env.spaces.height_axes)
        strides = network.strides or [2] * len(network.channels)
        for channels, stride in zip(network.channels, strides, strict=True):
            pixels = max(pixels // stride**2, 1)
            units += pixels * channels
    return units, keys


def _algorithm_key(agent: Agent, ours: str, value: int, usual: int) -> Keys:
    """A user's algorithm may have its own name for a size that it gives to one of the parts."""
    keys = dict(agent.config.algorithm)
    if ours not in keys:
        ours = next((key for key in keys if _is(keys[key], value)), ours)
    return {f"algorithm.{ours}": value / usual}


def _is(setting: Any, count: int) -> bool:
    return type(setting) in (int, float) and setting == count
