"""Refusing a run that cannot train, before anything is written, and the memory that it needs."""

import math
from typing import Any, NamedTuple

import jax

from jaxrl.core.agent import Agent
from jaxrl.drivers.driver import Executables
from jaxrl.drivers.layout import Layout
from jaxrl.envs.protocol import HostEnvironment, size_key
from jaxrl.numerics import trees
from jaxrl.numerics.compiling import default_device
from jaxrl.support.errors import InputError
from jaxrl.support.resources import free_file_descriptors, free_host_bytes, host_memory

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
    algorithm = agent.untraced_algorithm(device_axis=layout.device_axis)
    env, (units, network) = _env_keys(agent), _network_units(agent)
    step = 3 * trees.byte_count(spaces.view_shapes()) + 12 * spaces.actions.size + 64
    features = 4 * spaces.feature_count  # Only the steps in the network are held as floats.
    units *= len(agent.env.roster.names) if agent.env.roster else 1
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
    for replay in algorithm._context.buffers:
        size = _algorithm_key(agent, "buffer_size", replay._size, 10**6)
        held = trees.byte_count(jax.eval_shape(replay._empty))
        buffer = Need(buffer.size + held, buffer.keys | size | env)
        rows, window, count = replay._batch_size, replay._n_step, replay._gradient_steps
        batch = _algorithm_key(agent, "batch_size", rows * layout.device_axis.size, 256)
        turns = _algorithm_key(agent, "gradient_steps", count, 1)
        others += [
            Need(rows * (step + acting) + min(rows, block) * learning, batch | env | network),
            Need(rows * 16 * window, batch | _algorithm_key(agent, "n_step", window, 1)),
            Need(count * _METRICS_BYTES, turns),
        ]
    for part in algorithm._context.minibatches:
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
    return Needs(buffer._replace(size=buffer.size * layout.device_axis.size), Need(0, {}), others)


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
    layers = {key: network[key] or () for key in ("hidden", "critic_hidden")}
    units = max(map(sum, layers.values()))
    keys = {f"network.{key}": max(widths, default=0) / 256 for key, widths in layers.items()}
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


_GIB = 2**30
_MARGIN = 4
"""By how many times an estimate may be out."""
SPARE_FILES = 64
"""Left free for the logs, the checkpoints and the libraries."""


def check_trainable(agent: Agent, layout: Layout) -> None:
    config, limit = agent.config, agent.env.limit
    if agent.plays_whole_episodes and limit is None:
        raise InputError(
            "env.time_limit: each update plays whole episodes, and this environment sets no "
            "limit to their length. Set one, or set algorithm.rollout_steps."
        )
    if agent.plays_whole_episodes and agent.env.needs_carrying:
        raise InputError(
            f"algorithm.rollout_steps: the environment carries {', '.join(agent.env.carried)} from "
            "one episode to the next, and an update of whole episodes would reset it. Set "
            "rollout_steps, as ppo does."
        )
    agent.env.check_run(config)
    if agent.opponent_name is not None:
        _check_game(agent)
    interrupts = config.env.workers == 0 and config.evaluation.every_steps
    if interrupts and isinstance(agent.env, HostEnvironment):
        agent.env.processes(1, groups=2)  # Evaluation then plays between training's steps.
    agent.task.check_info(agent.logged_info)
    agent.env.check_info(list(agent.requested_info), "request_info")
    agent.scenarios  # noqa: B018 (Making them checks them.)
    _check_device(agent, layout)
    _check_host(agent, layout)


def _check_game(agent: Agent) -> None:
    config, why = agent.config, "the return of self-play says nothing"
    if not agent.task.time_limit_is_terminal:
        raise InputError(
            "env.time_limit_is_terminal cannot be false in a turn-based game, as a player who is "
            "waiting has no observation to go on from. Leave it out."
        )
    if agent.is_contest and agent.env.variation.has_stages:
        raise InputError(
            f"env.curriculum moves on by the training return, and {why}. Use env.randomize."
        )
    if agent.is_contest and config.stop_at_return is not None and not config.evaluation.episodes:
        raise InputError(f"stop_at_return needs evaluation.episodes here, as {why}.")
    if config.evaluation.episodes:
        agent.evaluated  # noqa: B018 (Making it loads the opponent.)


def check_evaluation(agent: Agent, episodes: int) -> None:
    layout = _alone(agent)
    needed, free = device_needs(agent, layout, episodes).evaluation.size, free_bytes(layout)
    if needed > free:
        raise InputError(
            f"episodes: {episodes:,} at once would need about {needed / _GIB:,.1f} GiB of memory, "
            f"and {free / _GIB:,.1f} GiB is free. Lower --episodes."
        )
    if isinstance(env := agent.env, HostEnvironment):
        _check_workers(env.processes(min(agent.config.num_observers, episodes)))


def out_of_memory_message(agent: Agent) -> str:
    """For a run that passed the checks, and ran out all the same."""
    largest = _largest(device_needs(agent, _alone(agent)).each)
    return f"The device ran out of memory. Lower {culprits(largest.keys)}."


def free_bytes(layout: Layout) -> int:
    """What each of the devices has room for."""
    local = layout.local_devices
    stats = local[0].memory_stats() or {}
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    return free_host_bytes() // len(local)


def plainly_fits(agent: Agent, layout: Layout) -> bool:
    return _MARGIN * _estimate(device_needs(agent, layout), layout) < free_bytes(layout)


def check_compiled_memory(agent: Agent, layout: Layout, executables: Executables) -> None:
    """Wait for the compiler's own figure, unless the host's memory is plainly enough."""
    if layout.devices[0].platform == "cpu" and plainly_fits(agent, layout):
        return
    needs, free = device_needs(agent, layout), free_bytes(layout)
    analyses = [compiled.result().memory_analysis() for compiled in executables.compile()]
    needed = max(
        (
            each.argument_size_in_bytes
            + each.output_size_in_bytes
            - each.alias_size_in_bytes
            + each.temp_size_in_bytes
            for each in analyses
            if each is not None
        ),
        default=0,
    )
    # The members that take their turns in other calls hold their buffers meanwhile.
    waiting = layout.members_here - layout.for_one_call().members_here
    needed = needed * min(layout.calls_at_once, 1 + waiting) + waiting * needs.buffer.size
    if needed > free:
        raise _too_large(needs, layout.members_here, needed, free)


def _alone(agent: Agent) -> Layout:
    return Layout([default_device()], 1, agent.config.num_observers)


def _largest(needs: list[Need]) -> Need:
    return max(needs, key=lambda need: need.size)


def _estimate(needs: Needs, layout: Layout) -> int:
    at_once = layout.members_here if layout.tuning.vectorize_members else layout.calls_at_once
    at_once = min(at_once, layout.members_here)
    buffers = needs.buffer.size * layout.members_here  # Each stays, whoever's turn it is.
    return (needs.size - needs.buffer.size) * at_once + buffers


def _too_large(needs: Needs, members: int, needed: int, free: int, whose: str = "") -> InputError:
    buffers = needs.buffer.size * members / _GIB
    of_which = f", {buffers:,.1f} GiB of it for the replay buffer" if buffers >= 0.05 else ""
    return InputError(
        f"Training would need about {needed / _GIB:,.1f} GiB of memory{whose}{of_which}, and "
        f"{free / _GIB:,.1f} GiB is free. Lower {culprits(_largest(needs.each).keys)}."
    )


def _check_device(agent: Agent, layout: Layout) -> None:
    """A buffer's size is known. The rest is rough, so the compiler decides the close cases."""
    needs, free = device_needs(agent, layout), free_bytes(layout)
    needed, buffers = _estimate(needs, layout), needs.buffer.size * layout.members_here
    if buffers + (needed - buffers) / _MARGIN > free:
        raise _too_large(needs, layout.members_here, needed, free)
    if agent.ticks * agent.config.num_observers >= 2**30:
        keys = culprits(rollout_keys(agent))
        raise InputError(f"One update must have fewer than 2^30 steps. Lower {keys}.")


def _check_host(agent: Agent, layout: Layout) -> None:
    _check_workers(worker_processes(agent, layout.members))
    needs, free = host_needs(agent, layout), host_memory().free
    if (needed := needs.size * layout.members) > free:
        raise _too_large(needs, layout.members, needed, free, " on the host")


def _check_workers(count: int) -> None:
    if not count:
        return
    room = {
        "the free memory": host_memory().free // WORKER_BYTES,
        "the limit on open files": (free_file_descriptors() - SPARE_FILES) / 2,
    }
    for what, most in room.items():
        if count > most:
            raise InputError(
                f"env.workers asks for {count:,} processes in all, and {what} allows no more than "
                f"{max(int(most), 0):,}. Lower env.workers."
            )
