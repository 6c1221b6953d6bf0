"""The real compiled programs, driven with no run folder or host loop."""

import dataclasses

import jax
import numpy as np

from jaxrl.config.loading import load_config
from jaxrl.core import team
from jaxrl.core.state import to_words
from jaxrl.core.update import Recording
from jaxrl.drivers.chunk import Limits
from jaxrl.drivers.compiled import CompiledProgram
from jaxrl.drivers.driver import Play
from jaxrl.drivers.layout import Layout
from jaxrl.numerics import trees
from jaxrl.numerics.packing import unpack
from jaxrl.support.components import UserObjects
from tests.tiny_envs import Ruler, RulerParams


def make_config(keys):
    """The plain algorithm, with nothing chosen from the task. REINFORCE, unless one is named."""
    base = {"evaluation.episodes": 0, "network.hidden": [], "algorithm.name": "reinforce"}
    return load_config(base, keys).leaving_out(())


def make_agent(config, env=None, network=None):
    given = UserObjects(env, network)
    return team.make_agent(load_config(config, None, given), given)


def make_program(keys, env=None, network=None, *, members=1, tuning=None, transitions=False):
    """Trace, and compile nothing. `keys` are dotted."""
    config = make_config(keys)
    layout = Layout(jax.devices()[:1], members, config.num_observers, tuning)
    return CompiledProgram(make_agent(config, env, network), layout, Recording(transitions))


def limits(until, members=1):
    return Limits(np.full(members, 2**30, np.int32), to_words([until] * members))


class Training:
    """One member of `program`, started afresh. `changes` may only touch traced keys."""

    def __init__(self, program, changes=None):
        program.executables.compile()
        self.agent = program.agent
        self.config = load_config(self.agent.config, changes)
        self.driver = program.driver([self.config])
        self.driver.start()
        self.reports = []

    def until(self, steps=None):
        """Train to `steps`, or to the budget."""
        while True:
            (report,) = self.driver.chunk(limits(steps or self.config.total_steps))
            self.last_report = trees.take(jax.device_get(report), 0)
            if not self.last_report.updates:
                return self
            self.reports.append(self.last_report)

    @property
    def state(self):
        return self.driver.snapshot()[0]

    def each_update(self, column):
        return np.concatenate([column(report)[: report.updates] for report in self.reports])

    def metric(self, name):
        return self.each_update(lambda r: unpack(r.metrics)[name])

    def transitions(self, field):
        """[time, observer, ...] over the whole training."""
        by_update = self.each_update(lambda report: report.transitions[field])
        return by_update.reshape(-1, *by_update.shape[2:])

    def episodes(self, field, observer=None):
        """Observer by observer, each one's in order."""
        observers = range(self.config.num_observers) if observer is None else [observer]
        return [
            value
            for one in observers
            for report in self.reports
            for value in getattr(report.episodes, field)[: report.episode_count[one], one].tolist()
        ]

    def outputs(self, view):
        now = self.state.for_acting(self.agent.hyperparameters(self.config))
        algorithm, inputs = self.agent.algorithm(now), self.agent.inputs(view, {})
        return jax.jit(algorithm.network.apply)(unpack(now.params), inputs)

    def evaluate(self):
        return trees.take(self.driver.evaluate(np.int32([Play.GREEDY])), 0)


# Named in the config, so that they are traced and one program serves every case.
_RULER = {f"env.params.{name}": value for name, value in dataclasses.asdict(RulerParams()).items()}


def ruler_rollouts(**options):
    """PPO with 4 observers and rollouts of 4, which makes 16 steps an update."""
    keys = {
        "num_observers": 4,
        "algorithm": {"name": "ppo", "rollout_steps": 4, "schedule": "linear"},
        "normalize": {"observations": True, "rewards": True},
    }
    return make_program(keys | _RULER, Ruler(), **options)


def ruler_episodes(evaluation=1000, **options):
    """REINFORCE with a value baseline, in which 8 observers each play an episode an update."""
    keys = {
        "num_observers": 8,
        "algorithm.baseline": "value",
        "normalize": {"observations": True, "rewards": True},
        "evaluation.episodes": evaluation,
    }
    return make_program(keys | _RULER, Ruler(), **options)


def ruler_training(program, keys=None, **params):
    changes = {f"env.params.{name}": float(value) for name, value in params.items()}
    return Training(program, changes | (keys or {}))
