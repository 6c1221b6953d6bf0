"""Dividing a study's runs into batches, each of which trains in one compiled program."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.core.idle_keys import without_idle_keys
from jaxrl.core.update import Recording
from jaxrl.drivers.checks import (
    SPARE_FILES,
    check_compiled_memory,
    check_trainable,
    device_needs,
    free_bytes,
    host_needs,
    plainly_fits,
    worker_processes,
)
from jaxrl.drivers.layout import Layout, choose_devices, study_layout
from jaxrl.drivers.programs import agent_for, program_for, structure
from jaxrl.policy.evaluation import check_filmable
from jaxrl.support.components import UserObjects
from jaxrl.support.resources import free_file_descriptors, host_memory

_MOST_MEMBERS = 256
"""The host reads, logs and saves members one by one, and must still obey Ctrl-C promptly."""
_SHARE_OF_MEMORY = 0.5  # A member's size is only an estimate.
_FILES_FOR_EACH_SINK = 4


class Batcher:
    """Keeps its agents, so that a later round of a search finds its program compiled."""

    def __init__(self, objects: UserObjects) -> None:
        self._objects = objects
        self._keys: dict[str, Hashable] = {}
        self._agents: dict[Hashable, Agent] = {}

    def divide(self, configs: Sequence[Config], sinks: int) -> list[tuple[Agent, list[int]]]:
        """Each batch's agent, and indices into `configs`. Refuses a config that cannot train."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, config in enumerate(configs):
            # A session has one monitor, one clock for saving and one set of callbacks.
            shared = config.monitor, config.checkpoint.every_seconds, config.callbacks
            groups[self._key(config), repr(shared)].append(index)
            without_idle_keys(config, self.agent(config))
        batches = []
        for indices in groups.values():
            agent = self.agent(configs[indices[0]])
            if any(configs[index].evaluation.gif for index in indices):
                check_filmable(agent)
            devices = choose_devices(agent.config.devices)
            size = batch_size(len(indices), _room(agent, devices, sinks), len(devices))
            parts = [indices[start : start + size] for start in range(0, len(indices), size)]
            for count in {len(part) for part in parts}:
                layout = study_layout(devices, count, agent.config.num_observers)
                check_trainable(agent, layout)
                if jax.process_count() == 1:  # Several processes must compile together.
                    _check_close_case(agent, layout)
            batches += [(agent, part) for part in parts]
        return batches

    def agent(self, config: Config) -> Agent:
        return self._agents[self._key(config)]

    def traced(self, agent: Agent) -> Agent:
        if not agent.reads.stages_of("learning_rate"):
            layout = study_layout(
                choose_devices(agent.config.devices), 2, agent.config.num_observers
            )
            program_for(agent, layout, Recording())
        return agent

    def _key(self, config: Config) -> Hashable:
        """Equal for configs that can share a program. Only the environment knows its part."""
        if (exact := structure(config)) not in self._keys:
            agent = agent_for(config, self._objects)
            env = agent.env
            # Even a traced parameter may set what is not traced, such as the actions' bounds.
            encoded = agent.config.model_copy(update={"encoding": agent.encoding}).leaving_out(())
            self._keys[exact] = structure(encoded, env.traced_params), repr(env.spaces), env.limit
            self._agents.setdefault(self._keys[exact], agent)
        return self._keys[exact]


def batch_size(runs: int, room: int, devices: int) -> int:
    """Each different size compiles again, so prefer one that divides the runs."""
    step = devices if room >= devices else 1
    room -= room % step
    if runs <= room:
        return runs
    sizes = range(room, room // 2, -step)
    even = math.ceil(runs / math.ceil(runs / room) / step) * step
    return next((size for size in sizes if runs % size == 0), even)


def _room(agent: Agent, devices: list[Any], sinks: int) -> int:
    """How many members fit in the devices' memory, the host's, and the limit on open files."""
    if not agent.env.has_independent_copies:
        return 1
    layout = Layout(devices, len(devices), agent.config.num_observers)
    on_each_device = _SHARE_OF_MEMORY * free_bytes(layout) // device_needs(agent, layout).size
    on_host = _SHARE_OF_MEMORY * host_memory().free / max(host_needs(agent, layout).size, 1)
    files = free_file_descriptors() - SPARE_FILES - 2 * worker_processes(agent)
    by_files = files / (2 + _FILES_FOR_EACH_SINK * sinks)  # Folder and lock.
    return max(int(min(_MOST_MEMBERS, on_each_device * len(devices), on_host, by_files)), 1)


def _check_close_case(agent: Agent, layout: Layout) -> None:
    """A run that may not fit even alone is compiled now, before the study has a folder."""
    if layout.members_here == 1 and not plainly_fits(agent, layout):
        program = program_for(agent, layout, Recording())
        check_compiled_memory(agent, layout, program.executables)
