"""Linear heads on torsos, as pure functions of their parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Key, PyTree

from jaxrl import trees
from jaxrl.batch import Batch
from jaxrl.networks.products import matmul
from jaxrl.networks.torsos import Torso

Params = dict[str, Any]


@dataclass(frozen=True)
class Network:
    """Get one from `Algorithm.make_network`."""

    _torso: Torso
    _heads: dict[str, Any]
    """For each name, the shape of the head's output, or the actions that it is a policy over."""
    _shared: bool
    _initial_std: float | None
    _features: Callable[[Batch], PyTree[Array]]

    def init(self, key: Key[Array, ""]) -> Params:
        keys = iter(jax.random.split(key, 2 * len(self._heads)))
        params = {}
        for name, head in self._heads.items():
            if self._torso_of(name) == name:
                params[f"{name}_torso"] = self._torso.init(next(keys))
            is_policy = not isinstance(head, tuple)
            # Small weights make the first policy nearly uniform.
            weights = nn.initializers.orthogonal(0.01 if is_policy else 1.0)
            layer = nn.Dense(
                head.size if is_policy else math.prod(head), kernel_init=weights, parent=None
            )
            features = jnp.zeros((1, self._torso.width), jnp.float32)
            params[f"{name}_head"] = layer.init(next(keys), features)["params"]
            if is_policy and head.deviations:
                params["log_std"] = head.reals.initial_log_std(self._initial_std)
        return params

    def initial_memory(self, batch: int) -> PyTree[Array]:
        names = map(self._torso_of, self._heads) if self._torso.recurrent else ()
        return {name: self._torso.initial_state(batch) for name in names}

    def apply(self, params: Params, steps: Batch) -> Batch:
        """Each head's output by its name, and the `memory` after each step.

        With memory, steps of shape [time, observer] are run in order, so that gradients flow back
        through time.
        """
        if not (self._torso.recurrent and "first" in steps):
            return self._step(params, steps, list(self._heads))

        def advance(memory: PyTree[Array], now: Batch) -> tuple[PyTree[Array], Batch]:
            now = now.replace(memory=trees.select(now.first, now.memory, memory))
            outputs = self._step(params, now, list(self._heads))
            return outputs.memory, outputs

        return jax.lax.scan(advance, trees.take(steps.memory, 0), steps)[1]

    def act(self, params: Params, inputs: Batch) -> Batch:
        """`apply` for one tick, without the heads that are better computed after the rollout.

        Those are the heads after the first that have their own torso and no memory.
        """
        names = list(self._heads)
        return self._step(
            params, inputs, names if self._shared or self._torso.recurrent else names[:1]
        )

    def _torso_of(self, head: str) -> str:
        return next(iter(self._heads)) if self._shared else head

    def _step(self, params: Params, inputs: Batch, names: Sequence[str]) -> Batch:
        encoded, outputs = self._features(inputs), {}
        memory: dict[str, Any] = {}
        for index, name in enumerate(names):
            if self._torso_of(name) == name:
                state = inputs.memory[name] if self._torso.recurrent else None
                state, features = self._torso.apply(
                    params[f"{name}_torso"], state, encoded, inputs.dropout, index
                )
                memory |= {name: state} if self._torso.recurrent else {}
            layer, head = params[f"{name}_head"], self._heads[name]
            scores = matmul(features, layer["kernel"]) + layer["bias"][None]
            if isinstance(head, tuple):
                outputs[name] = scores.reshape(scores.shape[0], *head)
            else:
                outputs[name] = head.distribution(scores, inputs.mask, params.get("log_std"))
        return Batch(**outputs, memory=memory)
