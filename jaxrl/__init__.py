"""Fast reinforcement learning in JAX that logs every episode and watches the GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from jaxrl.algorithms.base import Algorithm
    from jaxrl.algorithms.dqn import DQN
    from jaxrl.algorithms.parts.learner import Learner
    from jaxrl.algorithms.ppo import PPO
    from jaxrl.algorithms.pqn import PQN
    from jaxrl.algorithms.reinforce import Reinforce
    from jaxrl.algorithms.sac import SAC
    from jaxrl.algorithms.td3 import TD3
    from jaxrl.analysis.report import report
    from jaxrl.analysis.run import Run, load_run
    from jaxrl.numerics.batch import Batch
    from jaxrl.numerics.histograms import histogram
    from jaxrl.returns import discounted_returns, gae
    from jaxrl.runs.logger import Logger
    from jaxrl.studies.sweep import sweep
    from jaxrl.studies.tune import tune
    from jaxrl.support.errors import InputError, StopTraining, TrainingError
    from jaxrl.telemetry.sink import (
        Episodes,
        Histogram,
        Image,
        Metrics,
        RunInfo,
        Sink,
        SystemSample,
    )
    from jaxrl.training.fit import fit
    from jaxrl.training.make import make
    from jaxrl.training.plan import batched, with_trajectory

__all__ = [
    "DQN",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "Algorithm",
    "Batch",
    "Episodes",
    "Histogram",
    "Image",
    "InputError",
    "Learner",
    "Logger",
    "Metrics",
    "Reinforce",
    "Run",
    "RunInfo",
    "Sink",
    "StopTraining",
    "SystemSample",
    "TrainingError",
    "batched",
    "discounted_returns",
    "fit",
    "gae",
    "histogram",
    "load_run",
    "make",
    "report",
    "sweep",
    "tune",
    "with_trajectory",
]

# Names load on first use, so that importing jaxrl neither imports JAX nor takes the GPU.
_HOMES = {
    "algorithms.base": ("Algorithm",),
    "algorithms.parts.learner": ("Learner",),
    "algorithms.ppo": ("PPO",),
    "algorithms.pqn": ("PQN",),
    "algorithms.reinforce": ("Reinforce",),
    "algorithms.dqn": ("DQN",),
    "algorithms.sac": ("SAC",),
    "algorithms.td3": ("TD3",),
    "numerics.batch": ("Batch",),
    "numerics.histograms": ("histogram",),
    "training.make": ("make",),
    "support.errors": ("InputError", "StopTraining", "TrainingError"),
    "analysis.report": ("report",),
    "studies.sweep": ("sweep",),
    "studies.tune": ("tune",),
    "returns": ("discounted_returns", "gae"),
    "runs.logger": ("Logger",),
    "analysis.run": ("Run", "load_run"),
    "telemetry.sink": (
        "Episodes",
        "Histogram",
        "Image",
        "Metrics",
        "RunInfo",
        "Sink",
        "SystemSample",
    ),
    "training.plan": ("batched", "with_trajectory"),
    "training.fit": ("fit",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"jaxrl.{module}"), name)
    raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
