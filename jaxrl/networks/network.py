"""Linear heads on torsos, as pure functions of their parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Key, PyTree

from jaxrl.networks.products import matmul
from jaxrl.networks.torsos import Torso
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch

Params = dict[str, Any]


class Reader(NamedTuple):
    """A head's torso, and what that gets of the steps."""

    torso: Torso
    features: Callable[[Batch], PyTree[Array]]


@dataclass(frozen=True)
class Network:
    """Get one from `Algorithm.make_network`."""

    _readers: dict[str, Reader]
    _heads: dict[str, Any]
    """For each name, the shape of the head's output, or the actions that it is a policy over."""
    _shared: bool
    _initial_std: float | None
    _rank: int
    """Of the first array of one observation."""

    def init(self, key: Key[Array, ""]) -> Params:
        keys = iter(jax.random.split(key, 2 * len(self._heads)))
        params = {}
        for name, head in self._heads.items():
            torso = self._readers[name].torso
            if self._torso_of(name) == name:
                params[f"{name}_torso"] = torso.init(next(keys))
            is_policy = not isinstance(head, tuple)
            # Small weights make the first policy nearly uniform.
            weights = nn.initializers.orthogonal(0.01 if is_policy else 1.0)
            layer = nn.Dense(
                head.size if is_policy else math.prod(head), kernel_init=weights, parent=None
            )
            features = jnp.zeros((1, torso.width), jnp.float32)
            params[f"{name}_head"] = layer.init(next(keys), features)["params"]
            if is_policy and head.deviations:
                params["log_std"] = head.reals.initial_log_std(self._initial_std)
        return params

    def initial_memory(self, batch: int) -> PyTree[Array]:
        names = map(self._torso_of, self._heads) if self._recurrent else ()
        return {name: self._readers[name].torso.initial_state(batch) for name in names}

    def apply(self, params: Params, steps: Batch) -> Batch:
        """Each head's output by its name, and the `memory` after each step.

        Steps have the shape [step] or [time, observer]. With memory, a rollout's are run in order,
        so that gradients flow back through time.
        """
        shape = jax.tree.leaves(steps.observation)[0].shape
        if len(shape) < self._rank + 2:
            return self._step(params, steps, list(self._heads))
        if not (self._recurrent and "first" in steps):
            outputs = self._step(params, trees.merge_leading_axes(steps), list(self._heads))
            return jax.tree.map(lambda leaf: leaf.reshape(*shape[:2], *leaf.shape[1:]), outputs)

        def advance(memory: PyTree[Array], tick: Batch) -> tuple[PyTree[Array], Batch]:
            tick = tick.replace(memory=trees.select(tick.first, tick.memory, memory))
            outputs = self._step(params, tick, list(self._heads))
            return outputs.memory, outputs

        return jax.lax.scan(advance, trees.take(steps.memory, 0), steps)[1]

    def act(self, params: Params, inputs: Batch) -> Batch:
        """`apply` for one tick, without the heads that are better computed after the rollout.

        Those are the heads besides the policy that have their own torso and no memory.
        """
        names = list(self._heads)
        if not (self._shared or self._recurrent):
            policies = [x for x in names if x == "policy" or not isinstance(self._heads[x], tuple)]
            names = policies or names[:1]
        return self._step(params, inputs, names)

    @property
    def _recurrent(self) -> bool:
        return any(reader.torso.recurrent for reader in self._readers.values())

    def _torso_of(self, head: str) -> str:
        return next(iter(self._heads)) if self._shared else head

    def _step(self, params: Params, inputs: Batch, names: Sequence[str]) -> Batch:
        readers = dict.fromkeys(self._readers[name] for name in names)
        encoded = {reader: reader.features(inputs) for reader in readers}
        outputs: dict[str, Any] = {}
        memory: dict[str, Any] = {}
        for name in names:
            if self._torso_of(name) == name:
                reader, salt = self._readers[name], list(self._heads).index(name)
                state = inputs.memory[name] if self._recurrent else None
                state, features = reader.torso.apply(
                    params[f"{name}_torso"], state, encoded[reader], inputs.dropout, salt
                )
                memory |= {name: state} if self._recurrent else {}
            layer, head = params[f"{name}_head"], self._heads[name]
            scores = matmul(features, layer["kernel"]) + layer["bias"][None]
            if isinstance(head, tuple):
                outputs[name] = scores.reshape(scores.shape[0], *head)
            else:
                outputs[name] = head.distribution(scores, inputs.mask, params.get("log_std"))
        return Batch(**outputs, memory=memory)
