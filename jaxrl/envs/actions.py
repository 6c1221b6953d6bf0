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
from jaxrl.networks.bounded import BoundedBox
from jaxrl.networks.distributions import Categorical, Distribution, EpsilonGreedy, Gaussian

Mask = Bool[Array, "*batch choice"] | None
"""As algorithms get it: true for each of the network's logits that is allowed."""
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
    def random_on_host(self, random: np.random.Generator, mask: Any) -> Any:
        """One such draw in NumPy, which compiles nothing."""

    @abstractmethod
    def for_env(self, action: Any) -> Any:
        """It takes JAX's arrays or NumPy's, with any leading axes."""

    def flat_mask(self, mask: Any) -> Mask:
        """From the mask as the environment gives it."""
        return mask

    def epsilon_greedy(self, q_values: Array, mask: Mask, epsilon: Any) -> EpsilonGreedy:
        allowed = Categorical.masked(q_values, mask).logits
        return EpsilonGreedy(allowed, jnp.full(q_values.shape[:-1], epsilon, jnp.float32))

    def bounded_box(self, algorithm: str) -> BoundedBox:
        """For an algorithm that needs continuous actions between finite bounds."""
        box = self if isinstance(self, Box) else getattr(self, "_box", None)
        if box is None or box.size != self.size:
            raise InputError(
                f"algorithm.name: {algorithm} needs continuous actions. Use dqn for discrete ones, "
                "or ppo, which takes any action space."
            )
        low, high = (end.ravel().astype(float) for end in (box.low, box.high))
        if max(abs(low).max(), abs(high).max()) >= np.finfo(np.float32).max:
            raise InputError(
                f"algorithm.name: {algorithm} needs finite bounds on every action. Give the action "
                "space some, or use ppo."
            )
        radius = np.where(high > low, (high - low) / 2, 1)  # A fixed action is clipped later.
        return BoundedBox(tuple(((high + low) / 2).tolist()), tuple(radius.tolist()))

    def drawn_shapes(self, *leading: int) -> Any:
        noise = jax.ShapeDtypeStruct((*leading, self.noise_size), np.float32)
        return jax.eval_shape(lambda noise: self.random(noise, None), noise)

    def env_shapes(self) -> Any:
        return jax.eval_shape(self.for_env, self.drawn_shapes())


@dataclass(frozen=True)
class Discrete(Actions):
    size: int
    start: int = 0
    noise_size = 1
    discrete = True

    def distribution(self, outputs: Array, mask: Mask = None, log_std: Any = None) -> Categorical:
        return Categorical.masked(outputs, mask)

    def noise(self, uniform: Noise) -> Noise:
        return uniform

    def random(self, noise: Noise, mask: Mask) -> Array:
        equal = jnp.zeros((*noise.shape[:-1], self.size), jnp.float32)
        return Categorical.masked(equal, mask).sample(noise)

    def random_on_host(self, random: np.random.Generator, mask: Any) -> Any:
        return (random.random(self.size) + (0 if mask is None else mask)).argmax()

    def for_env(self, action: Any) -> Any:
        return action + self.start if self.start else action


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

    def random_on_host(self, random: np.random.Generator, mask: Any) -> Any:
        low = np.where(np.isfinite(self.low), self.low, np.minimum(self.high, 1) - 2)
        high = np.where(np.isfinite(self.high), self.high, low + 2)
        # A clipped policy often takes the bounds themselves, so draw a little beyond them.
        return np.ravel(low + random.uniform(-0.1, 1.1, low.shape) * (high - low)).astype("f4")

    def for_env(self, action: Any) -> Any:
        """Shape and clip a flat draw of the policy. Learning uses the draw itself."""
        shaped = action.reshape(action.shape[:-1] + self.low.shape)
        return shaped.clip(*(np.broadcast_to(end, shaped.shape) for end in (self.low, self.high)))
