"""Action spaces. Each owns its distribution, its noise and the way from a draw to the environment.

An action has two forms: as the policy draws it, which is what algorithms learn from, and as the
environment gets it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxrl.errors import InputError
from jaxrl.networks.distributions import Categorical, Distribution, EpsilonGreedy, Gaussian

Mask = Bool[Array, "*batch choice"] | None
Noise = Float[Array, "*batch noise"]


class Actions(ABC):
    size: int
    """How many numbers a network gives for one action: logits, or means."""
    noise_size: int
    deviations = 0
    """How many standard deviations the policy has."""
    discrete = False
    """An action is one of `size` choices."""

    @abstractmethod
    def distribution(
        self, outputs: Float[Array, "*batch size"], mask: Mask = None, log_std: Any = None
    ) -> Distribution: ...

    @abstractmethod
    def noise(self, uniform: Noise) -> Noise:
        """Turn uniform numbers into those that the distribution's `sample` takes."""

    @abstractmethod
    def random(self, noise: Noise, mask: Mask) -> Any:
        """A draw in which every allowed action is equally likely."""

    @abstractmethod
    def for_env(self, action: Any) -> Any: ...

    def drawn_shapes(self, *leading: int) -> Any:
        noise = jax.ShapeDtypeStruct((*leading, self.noise_size), np.float32)
        return jax.eval_shape(lambda noise: self.random(noise, None), noise)

    def env_shapes(self) -> Any:
        return jax.eval_shape(self.for_env, self.drawn_shapes())


@dataclass(frozen=True)
class Discrete(Actions):
    size: int
    noise_size = 1
    discrete = True

    def distribution(self, outputs: Array, mask: Mask = None, log_std: Any = None) -> Categorical:
        return Categorical.masked(outputs, mask)

    def epsilon_greedy(self, q_values: Array, mask: Mask, epsilon: Any) -> EpsilonGreedy:
        allowed = Categorical.masked(q_values, mask).logits
        return EpsilonGreedy(allowed, jnp.full(q_values.shape[:-1], epsilon, jnp.float32))

    def noise(self, uniform: Noise) -> Noise:
        return uniform

    def random(self, noise: Noise, mask: Mask) -> Array:
        equal = jnp.zeros((*noise.shape[:-1], self.size), jnp.float32)
        return Categorical.masked(equal, mask).sample(noise)

    def for_env(self, action: Any) -> Any:
        return action


class Box(Actions):
    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high = low, high
        self.size = self.noise_size = self.deviations = low.size

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"

    def distribution(self, outputs: Array, mask: Mask = None, log_std: Any = None) -> Gaussian:
        return Gaussian(outputs, jnp.broadcast_to(log_std, outputs.shape))

    def noise(self, uniform: Noise) -> Noise:
        return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)

    def random(self, noise: Noise, mask: Mask) -> Array:
        """Where there is no bound, the noise itself."""
        low, high = (np.broadcast_to(end.ravel(), noise.shape) for end in (self.low, self.high))
        uniform = low + (high - low) * (1 + jax.lax.erf(noise / 2**0.5)) / 2
        return jnp.where(jnp.isfinite(uniform), uniform, noise)

    def for_env(self, action: Any) -> Any:
        """Shape and clip a flat draw of the policy. Learning uses the draw itself."""
        shaped = action.reshape(action.shape[:-1] + self.low.shape)
        return shaped.clip(*(np.broadcast_to(end, shaped.shape) for end in (self.low, self.high)))


def describe_actions(space: Any) -> Actions:
    """Translate a Discrete or Box space of gymnax or Gymnasium."""
    if isinstance(space, Actions):
        return space
    if hasattr(space, "n") and not getattr(space, "shape", ()):
        return Discrete(int(space.n))
    if hasattr(space, "low") and jnp.issubdtype(space.dtype, jnp.floating):
        ends = (np.asarray(end, np.float32) for end in (space.low, space.high))
        return Box(*(np.broadcast_to(end, space.shape) for end in ends))
    raise InputError(
        f"The action space is a {type(space).__name__}; "
        "jaxrl needs a Discrete or a Box of floating-point numbers."
    )
