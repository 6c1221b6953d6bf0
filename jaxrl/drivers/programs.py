"""Building the program for a set of runs, or reusing the one that an earlier call compiled."""

import json
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import jax

from jaxrl.config.fields import Role
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, has_role
from jaxrl.config.secrets import variables_in
from jaxrl.core.agent import Agent
from jaxrl.core.team import make_agent
from jaxrl.core.tracing_errors import explaining_user_errors
from jaxrl.core.update import Recording
from jaxrl.drivers.compiled import CompiledProgram
from jaxrl.drivers.driver import Program
from jaxrl.drivers.host.driver import HostProgram
from jaxrl.drivers.layout import Layout
from jaxrl.envs.protocol import HostEnvironment
from jaxrl.networks.products import full_precision
from jaxrl.support.components import UserObjects, is_users

T = TypeVar("T")

_KEPT = 16
_recent: OrderedDict[Hashable, Any] = OrderedDict()


def structure(config: Config, env_numbers: Collection[str] = ()) -> str:
    """Configs with the same structure can share a program."""
    traced = {f"algorithm.{key}" for key in config.algorithm.traced()}
    traced |= {f"env.params.{name}" for name in env_numbers}
    compiled = {
        key: "traced" if key in traced and not isinstance(value, bool | str) else value
        for key, value in flatten(config.model_dump()).items()
        if not has_role(key, Role.UNCOMPILED)
    }
    left_out = sorted(config.left_out - traced - {"algorithm.name"})
    text = json.dumps([compiled, left_out], sort_keys=True, default=repr)
    return text + json.dumps(variables_in(text))


def _may_change(config: Config) -> bool:
    """Whether code that is not ours or gymnax's plays a part, which may have been edited."""
    names = config.env.id, config.network.kind, config.algorithm.name, config.algorithm.optimizer
    return any(map(is_users, names)) or config.evaluation.opponent not in (None, "random", "self")


def agent_for(config: Config, objects: UserObjects) -> Agent:
    if _may_change(config):
        return make_agent(config, objects)
    return _reused(structure(config), lambda: make_agent(config, objects))


def program_for(agent: Agent, layout: Layout, recording: Recording) -> Program:
    recording = recording.for_agent(agent)

    def trace() -> Program:
        with explaining_user_errors(agent.components, agent.config), full_precision():
            if isinstance(agent.env, HostEnvironment):
                return HostProgram(agent, layout, recording)
            return CompiledProgram(agent, layout, recording)

    return _reused((agent, tuple(layout.devices), *_shape(layout), recording), trace)


def _shape(layout: Layout) -> tuple[Hashable, ...]:
    return layout.for_one_call().members, layout.sharers, layout.tuning


def _reused(key: Hashable, make: Callable[[], T]) -> T:
    key = (
        key,
        jax.enable_x64.value,
        jax.config.values["jax_disable_jit"],
        jax.default_matmul_precision.value,
    )
    if key not in _recent:
        _recent[key] = make()
    _recent.move_to_end(key)
    if len(_recent) > _KEPT:
        _recent.popitem(last=False)
    return _recent[key]
