"""An environment, a network and an algorithm, fitted together from a config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, UInt32

from jaxrl.algorithms.base import Algorithm
from jaxrl.algorithms.registry import ALGORITHMS
from jaxrl.config.schema import Config
from jaxrl.engine import counter
from jaxrl.engine.state import Normalizers, Settings
from jaxrl.envs.interface import Environment
from jaxrl.envs.making import make_env
from jaxrl.envs.spaces import Percept
from jaxrl.networks.distributions import Categorical, Distribution
from jaxrl.networks.making import make_network
from jaxrl.networks.network import Inputs, Network, Params
from jaxrl.networks.normalizers import Moments


class Decision(NamedTuple):
    action: Array
    """As drawn: continuous actions are not yet clipped."""
    behaviour: Distribution
    value: Float[Array, " observer"] | None
    memory: PyTree[Array]


Actor = Callable[[Percept, PyTree[Array], Array, UInt32[Array, "observer 1"] | None], Decision]
"""Decides from percepts, memory, action noise and dropout bits."""

Manner = Literal["sampled", "greedy", "random"]


@dataclass(frozen=True, eq=False)
class Agent:
    config: Config
    """Read only for what shapes the programs; what may vary comes from `Settings`."""
    env: Environment
    network: Network

    @property
    def plays_whole_episodes(self) -> bool:
        return self.config.algorithm.rollout_steps is None

    @property
    def ticks(self) -> int:
        """The rows of a rollout."""
        ticks = self.config.algorithm.rollout_steps or self.env.limit
        assert ticks is not None
        return ticks

    @property
    def time_limit_is_terminal(self) -> bool:
        chosen = self.config.env.time_limit_is_terminal
        return self.env.horizon_is_task if chosen is None else chosen

    @property
    def evaluation_manner(self) -> Manner:
        return "greedy" if self.config.evaluation.greedy else "sampled"

    def algorithm(self, settings: Settings) -> Algorithm[Any]:
        config = self.config.algorithm.model_copy(update=settings.algorithm)
        return ALGORITHMS[config.name](config, self.network)

    def settings(self, configs: Sequence[Config]) -> Settings:
        """Stack the traced values of configs that share this agent's structure."""

        def column(values: Any) -> Any:
            return np.array(list(values), np.float32)

        seeds: Any = np.array([config.seed for config in configs], np.uint32)
        budgets: Any = counter.to_words([config.total_steps for config in configs])
        return Settings(
            seeds,
            budgets,
            column(np.inf if c.stop_at_return is None else c.stop_at_return for c in configs),
            {
                name: column(getattr(config.algorithm, name) for config in configs)
                for name in traced_keys(self.config)
            },
            {name: column(c.env.params[name] for c in configs) for name in self.env.numbers},
        )

    def initial_normalizers(self) -> Normalizers:
        wanted, fields = self.config.normalize, self.env.spaces.observation
        return Normalizers(
            jax.tree.map(lambda field: Moments.initial(field.encoded_shape), fields)
            if wanted.observations
            else None,
            Moments.initial(()) if wanted.rewards else None,
        )

    def inputs(self, normalizers: Normalizers, percept: Percept, memory: Any) -> Inputs:
        features = self.env.spaces.encode(percept.observation)
        if normalizers.observations is not None:
            features = jax.tree.map(
                lambda part, moments: moments.standardize(part), features, normalizers.observations
            )
        return Inputs(features, percept.mask, memory)

    def actor(
        self,
        params: Params,
        normalizers: Normalizers,
        settings: Settings,
        share_done: Any,
        manner: Manner = "sampled",
    ) -> Actor:
        algorithm = self.algorithm(settings)

        def decide(percept: Percept, memory: Any, noise: Array, dropout: Array | None) -> Decision:
            inputs = self.inputs(normalizers, percept, memory)._replace(dropout=dropout)
            policy, value, memory = self.network.step(params, inputs)
            if manner == "greedy":
                return Decision(policy.mode(), policy, value, memory)
            if manner == "random":
                return Decision(self._at_random(percept, noise), policy, value, memory)
            behaviour = algorithm.behaviour(policy, share_done)
            return Decision(behaviour.sample(noise), behaviour, value, memory)

        return decide

    def _at_random(self, percept: Percept, noise: Array) -> Array:
        actions: Any = self.env.spaces.actions
        if self.network.discrete:
            equal = jnp.zeros((len(noise), actions.size), jnp.float32)
            return Categorical.masked(equal, percept.mask).sample(noise)
        low, high = actions.low.reshape(1, -1), actions.high.reshape(1, -1)
        uniform = low + (high - low) * (1 + jax.lax.erf(noise / 2**0.5)) / 2
        return jnp.where(jnp.isfinite(uniform), uniform, noise)


def traced_keys(config: Config) -> list[str]:
    return [name for name, value in config.algorithm if isinstance(value, float)]


def make_agent(config: Config, env: Any = None, network: Any = None) -> Agent:
    environment = make_env(config.env, env)
    heads = ALGORITHMS[config.algorithm.name].heads(config.algorithm)
    shape = config.network
    if shape.layer_norm is None:
        shape = shape.model_copy(update={"layer_norm": heads == "action_values"})
    return Agent(config, environment, make_network(shape, environment.spaces, heads, network))
