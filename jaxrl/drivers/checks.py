"""Refusing a run that cannot train, before anything is written."""

import jax
import psutil

from jaxrl import trees
from jaxrl.core.agent import Agent
from jaxrl.drivers.driver import Executables
from jaxrl.drivers.layout import Layout, default_device
from jaxrl.errors import InputError
from jaxrl.messages import warn

_GIB = 2**30
_MARGIN = 4
"""By how many times an estimate may be out."""
_BUFFER = "algorithm.buffer_size"


def check_trainable(agent: Agent, layout: Layout) -> None:
    config, limit = agent.config, agent.env.limit
    if agent.plays_whole_episodes and limit is None:
        raise InputError(
            "env.time_limit: each update plays whole episodes, and this environment sets no "
            "limit to their length. Set one, or set algorithm.rollout_steps."
        )
    if config.env.time_limit is not None and limit != config.env.time_limit:
        warn(f"env.time_limit has no effect: the environment's own limit is {limit} steps.")
    agent.env.check_info(config.logging.info)
    if config.evaluation.scenarios and not agent.scenarios:
        warn("evaluation.scenarios has no effect, as evaluation.episodes is 0.")
    agent.untraced_algorithm(whole=layout.whole)
    _check_size(agent, layout)


def member_bytes(agent: Agent, layout: Layout, episodes: int | None = None) -> dict[str, int]:
    """Roughly what one member needs on one device, by the keys that would lower it."""
    network, spaces = agent.config.network, agent.env.spaces
    layers = sum(network.hidden) + 8 * network.memory * agent.recurrent
    each_step = 3 * trees.byte_count(spaces.percept_shapes()) + 12 * spaces.actions.size + 64
    features = 4 * spaces.feature_count  # Only the steps in the network are held as floats.
    steps = (agent.config.algorithm.rollout_steps or agent.env.limit or 1) * layout.observers_here
    block = layout.tuning.block_for(agent)
    at_once = steps if agent.recurrent else min(steps, block)
    length = "env.time_limit" if agent.plays_whole_episodes else "algorithm.rollout_steps"
    algorithm = agent.untraced_algorithm(whole=layout.whole)
    buffer = jax.eval_shape(algorithm._buffer._empty) if algorithm._buffer else None
    in_gru = network.kind == "gru" and network.memory > max(network.hidden, default=0)
    return {
        _BUFFER: trees.byte_count(buffer),
        f"num_observers or {length}": steps * each_step + (16 * layers + features) * at_once,
        "network.memory" if in_gru else "network.hidden": 6 * 4 * agent.parameter_count,
        "evaluation.episodes": (episodes or agent.config.evaluation.episodes)
        * (each_step + features + 8 * layers),
    }


def check_evaluation(agent: Agent, episodes: int) -> None:
    layout = Layout([default_device()], 1, agent.config.num_observers)
    needed, free = member_bytes(agent, layout, episodes)["evaluation.episodes"], free_bytes(layout)
    if needed > free:
        raise InputError(
            f"episodes: {episodes:,} at once would need about {needed / _GIB:,.1f} GiB of memory, "
            f"and {free / _GIB:,.1f} GiB is free. Lower --episodes."
        )


def free_bytes(layout: Layout) -> int:
    """What each of the devices has room for."""
    local = layout.local_devices
    stats = local[0].memory_stats() or {}
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    return psutil.virtual_memory().available // len(local)


def check_compiled_memory(agent: Agent, layout: Layout, executables: Executables) -> None:
    """Wait for the compiler's own figure, unless the host's memory is plainly enough."""
    needs, free = member_bytes(agent, layout), free_bytes(layout)
    if layout.devices[0].platform == "cpu" and _MARGIN * _estimate(needs, layout) < free:
        return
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
    waiting = layout.members_here - layout.for_one_call(agent.has_buffer).members_here
    needed += waiting * needs[_BUFFER]
    if needed > free:
        raise _too_large(needs, layout, needed, free)


def _estimate(needs: dict[str, int], layout: Layout) -> int:
    at_once = layout.members_here if layout.tuning.vectorize_members else 1
    buffers = needs[_BUFFER] * layout.members_here  # Every member's stays, whoever's turn it is.
    return (sum(needs.values()) - needs[_BUFFER]) * at_once + buffers


def _too_large(needs: dict[str, int], layout: Layout, needed: int, free: int) -> InputError:
    buffers = needs[_BUFFER] * layout.members_here
    of_which = f", {buffers / _GIB:,.1f} GiB of it for the replay buffer" if buffers else ""
    return InputError(
        f"Training would need about {needed / _GIB:,.1f} GiB of memory{of_which}, and "
        f"{free / _GIB:,.1f} GiB is free. Lower {max(needs, key=lambda keys: needs[keys])}."
    )


def _check_size(agent: Agent, layout: Layout) -> None:
    """A buffer's size is known. The rest is rough, so the compiler decides the close cases."""
    needs, free = member_bytes(agent, layout), free_bytes(layout)
    needed, buffers = _estimate(needs, layout), needs[_BUFFER] * layout.members_here
    if buffers + (needed - buffers) / _MARGIN > free:
        raise _too_large(needs, layout, needed, free)
    if agent.ticks * agent.config.num_observers >= 2**30:
        raise InputError("One update must have fewer than 2^30 steps. Lower num_observers.")
