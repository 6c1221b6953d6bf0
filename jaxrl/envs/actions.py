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

from jaxrl.networks.bounded import BoundedBox
from jaxrl.networks.distributions import (
    FORBIDDEN,
    Categorical,
    Distribution,
    EpsilonGreedy,
    Gaussian,
)
from jaxrl.support.errors import InputError

Mask = Bool[Array, "*batch choice"] | None
"""As algorithms get it: true for each of the network's logits that is allowed."""
Noise = Float[Array, "*batch noise"]

_UNBOUNDED = 1e12
"""A bound this far out, such as the largest float, is a way to say that there is none."""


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

    @property
    def reals(self) -> "Box | None":
        """All its continuous parts as one."""
        return None

    def flat_mask(self, mask: Any) -> Mask:
        """From the mask as the environment gives it."""
        return mask

    def epsilon_greedy(self, q_values: Array, mask: Mask, epsilon: Any) -> EpsilonGreedy:
        allowed = Categorical.masked(q_values, mask).logits
        if mask is not None:  # At a dead end, as of a trapped snake, some action must be played.
            allowed = jnp.where(allowed.max(-1, keepdims=True) > FORBIDDEN, allowed, q_values)
        return EpsilonGreedy(allowed, jnp.full(q_values.shape[:-1], epsilon, jnp.float32))

    def bounded_box(self, algorithm: str) -> BoundedBox:
        """For an algorithm that needs continuous actions between finite bounds."""
        box = self.reals
        if box is None or box.size != self.size:
            raise InputError(
                f"algorithm.name: {algorithm} needs continuous actions. Use dqn for discrete ones, "
                "or ppo, which takes any action space."
            )
        if np.maximum(-box.low, box.high).max() >= _UNBOUNDED:
            raise InputError(
                f"algorithm.name: {algorithm} needs finite bounds on every action. Give the action "
                "space some, or use ppo."
            )
        return BoundedBox(tuple(box.centre.tolist()), tuple(box.unit.tolist()))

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
        self.inner_bounds = _inside(low, np.inf), _inside(high, -np.inf)
        """Rounding to float32 may put a bound just outside the space. These are within it."""
        self.low, self.high = low, high = low.astype(np.float32), high.astype(np.float32)
        self.size = self.noise_size = self.deviations = low.size
        # A trained policy keeps these, whatever the bounds that it later plays within.
        self.centre, self.unit = _middle(low.ravel(), high.ravel())
        self.scaled_means = True

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"

    @property
    def reals(self) -> "Box":
        return self

    def initial_log_std(self, std: float | None) -> Float[Array, " size"]:
        logs = np.log(self.unit) if std is None else np.full(self.size, math.log(std))
        return jnp.asarray(logs, jnp.float32)

    def distribution(self, outputs: Array, mask: Mask = None, log_std: Any = None) -> Gaussian:
        """In the action's own units, as `log_std` is. Outputs of -1 and 1 mean the bounds."""
        if self.scaled_means and (self.centre.any() or (self.unit != 1).any()):
            leading = (None,) * (outputs.ndim - 1)
            outputs = self.centre[leading] + self.unit[leading] * outputs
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


def _inside(bound: np.ndarray, inwards: float) -> np.ndarray:
    rounded = bound.astype(np.float16 if bound.dtype == np.float16 else np.float32)
    is_outside = rounded < bound if inwards > 0 else rounded > bound
    return np.where(is_outside, np.nextafter(rounded, rounded.dtype.type(inwards)), rounded)


def _middle(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half the range. With an end open, 1 and the nearest to 0 that is 1 inside."""
    bounded = np.maximum(-low, high) < _UNBOUNDED
    start, end = (np.where(bounded, bound, 0).astype(float) for bound in (low, high))
    centre = np.where(bounded, (start + end) / 2, np.clip(0, low + 1, high - 1))
    return centre.astype("f4"), np.where(end > start, (end - start) / 2, 1).astype("f4")
