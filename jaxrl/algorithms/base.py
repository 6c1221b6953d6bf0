"""What an algorithm is given, and what it must provide."""

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from jaxtyping import Array, Bool, Float, Int, Key

from jaxrl.algorithms.optimizer import Learner, Metrics, initial_learner
from jaxrl.config.algorithms import AlgorithmConfig
from jaxrl.networks.distributions import Distribution
from jaxrl.networks.network import Heads, Inputs, Network, Params
from jaxrl.reductions import WholeBatch
from jaxrl.returns import gae

ConfigT = TypeVar("ConfigT", bound=AlgorithmConfig)


class Batch(NamedTuple):
    """One rollout as [time, observer], normalised, with zeros wherever `valid` is false."""

    inputs: Inputs
    action: Array
    log_prob: Float[Array, "time observer"]
    """Under the distribution that chose the action."""
    reward: Float[Array, "time observer"]
    terminated: Bool[Array, "time observer"]
    truncated: Bool[Array, "time observer"]
    valid: Bool[Array, "time observer"]
    value: Any
    """[time, observer], or None if the network estimates no value."""
    next_value: Any
    """The value of where each step led; at a time limit, of the final observation."""

    def advantages(self, gamma: float, lam: float) -> Float[Array, "time observer"]:
        return gae(
            self.reward,
            self.value,
            self.next_value,
            terminated=self.terminated,
            truncated=self.truncated,
            gamma=gamma,
            lam=lam,
        )


class Context(NamedTuple):
    key: Key[Array, ""]
    progress: Float[Array, ""]
    """Steps done before this update, over `total_steps`."""
    whole: WholeBatch
    ticks: Int[Array, ""] | int
    """Rows of the batch from here on are all padding."""
    block: int
    """Steps to send through the network at a time."""


class Algorithm(ABC, Generic[ConfigT]):
    def __init__(self, config: ConfigT, network: Network) -> None:
        """The real numbers in `config` may be traced: compute with them, never branch on them."""
        self.config = config
        self.network = network

    @staticmethod
    @abstractmethod
    def heads(config: ConfigT) -> Heads:
        """What the network must estimate."""

    @classmethod
    def check(cls, config: ConfigT, network: Network, observers: int) -> None:
        """Raise `InputError` if this cannot train with `observers` on each device."""

    def init(self, params: Params) -> Learner:
        return initial_learner(params)

    def behaviour(self, policy: Distribution, progress: Float[Array, ""]) -> Distribution:
        """The distribution that actions are drawn from in training."""
        return policy

    @abstractmethod
    def update(self, learner: Learner, batch: Batch, context: Context) -> tuple[Learner, Metrics]:
        """Learn from one batch. The metrics include `loss` and `gradient_norm`."""
