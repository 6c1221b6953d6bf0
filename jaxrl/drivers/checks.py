"""Refusing a run that cannot train, before anything is written."""

from jaxrl.core.agent import Agent
from jaxrl.drivers import memory
from jaxrl.drivers.driver import Executables
from jaxrl.drivers.layout import Layout, default_device
from jaxrl.drivers.memory import Need, Needs, culprits, device_needs
from jaxrl.envs.protocol import HostEnvironment
from jaxrl.support.errors import InputError
from jaxrl.support.resources import free_file_descriptors, free_host_bytes, host_memory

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
    interrupts = config.env.workers == 0 and config.evaluation.every_steps
    if interrupts and isinstance(agent.env, HostEnvironment):
        agent.env.processes(1, groups=2)  # Evaluation then plays between training's steps.
    agent.env.check_info(config.logging.info)
    agent.scenarios  # noqa: B018 (Making them checks them.)
    _check_device(agent, layout)
    _check_host(agent, layout)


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
    waiting = layout.members_here - layout.for_one_call(agent.has_buffer).members_here
    needed += waiting * needs.buffer.size
    if needed > free:
        raise _too_large(needs, layout.members_here, needed, free)


def _alone(agent: Agent) -> Layout:
    return Layout([default_device()], 1, agent.config.num_observers)


def _largest(needs: list[Need]) -> Need:
    return max(needs, key=lambda need: need.size)


def _estimate(needs: Needs, layout: Layout) -> int:
    at_once = layout.members_here if layout.tuning.vectorize_members else 1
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
        keys = culprits(memory.rollout_keys(agent))
        raise InputError(f"One update must have fewer than 2^30 steps. Lower {keys}.")


def _check_host(agent: Agent, layout: Layout) -> None:
    _check_workers(memory.worker_processes(agent, layout.members))
    needs, free = memory.host_needs(agent, layout), host_memory().free
    if (needed := needs.size * layout.members) > free:
        raise _too_large(needs, layout.members, needed, free, " on the host")


def _check_workers(count: int) -> None:
    if not count:
        return
    room = {
        "the free memory": host_memory().free // memory.WORKER_BYTES,
        "the limit on open files": (free_file_descriptors() - SPARE_FILES) / 2,
    }
    for what, most in room.items():
        if count > most:
            raise InputError(
                f"env.workers asks for {count:,} processes in all, and {what} allows no more than "
                f"{max(int(most), 0):,}. Lower env.workers."
            )
