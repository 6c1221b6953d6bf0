"""Dividing a study's runs into batches, each of which trains in one compiled program."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import psutil

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.drivers.checks import check_trainable, free_bytes, member_bytes
from jaxrl.drivers.layout import Layout, choose_devices, study_layout
from jaxrl.drivers.programs import agent_for, structure
from jaxrl.imports import Given
from jaxrl.policy.evaluation import check_filmable

_MOST_MEMBERS = 256
"""The host reads, logs and saves members one by one, and must still obey Ctrl-C promptly."""
_SHARE_OF_MEMORY = 0.5  # A member's size is only an estimate.
_SPARE_FILES = 64
_FILES_FOR_EACH_SINK = 4


class Batcher:
    """Keeps its agents, so that a later round of a search finds its program compiled."""

    def __init__(self, given: Given) -> None:
        self._given = given
        self._keys: dict[str, Hashable] = {}
        self._agents: dict[Hashable, Agent] = {}

    def divide(self, configs: Sequence[Config], sinks: int) -> list[tuple[Agent, list[int]]]:
        """Each batch's agent, and indices into `configs`. Refuses a config that cannot train."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, config in enumerate(configs):
            # A session has one monitor, one clock for saving and one kind of report.
            shared = config.monitor, config.checkpoint.every_seconds, config.callbacks
            groups[self._key(config), repr(shared)].append(index)
        batches = []
        for indices in groups.values():
            agent = self.agent(configs[indices[0]])
            if any(configs[index].evaluation.gif for index in indices):
                check_filmable(agent)
            devices = choose_devices(agent.config.devices)
            size = batch_size(len(indices), _room(agent, devices, sinks), len(devices))
            parts = [indices[start : start + size] for start in range(0, len(indices), size)]
            for count in {len(part) for part in parts}:
                check_trainable(agent, study_layout(devices, count, agent.config.num_observers))
            batches += [(agent, part) for part in parts]
        return batches

    def agent(self, config: Config) -> Agent:
        return self._agents[self._key(config)]

    def _key(self, config: Config) -> Hashable:
        """Equal for configs that can share a program. Only the environment knows its part."""
        if (exact := structure(config)) not in self._keys:
            agent = agent_for(config, self._given)
            env = agent.env
            # Even a traced parameter may set what is not traced, such as the actions' bounds.
            encoded = config.model_copy(update={"encoding": agent.encoding})
            self._keys[exact] = structure(encoded, env.numbers), repr(env.spaces), env.limit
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
    """How many members fit in the memory, and within the limit on open files."""
    layout = Layout(devices, len(devices), agent.config.num_observers)
    each = sum(member_bytes(agent, layout).values())
    room = min(_MOST_MEMBERS, int(_SHARE_OF_MEMORY * free_bytes(layout) / each) * len(devices))
    with suppress(ImportError):  # Windows has no such limit.
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit != resource.RLIM_INFINITY:
            files = limit - psutil.Process().num_fds() - _SPARE_FILES
            room = min(room, files // (2 + _FILES_FOR_EACH_SINK * sinks))  # Folder and lock.
    return max(room, 1)
