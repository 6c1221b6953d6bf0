"""A torso with the heads that an algorithm needs, as pure functions of its parameters."""

import inspect
import math
from typing import Any, Literal, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key, PyTree, UInt32

from jaxrl import streams, trees
from jaxrl.envs.spaces import DiscreteActions, Spaces
from jaxrl.networks.distributions import Categorical, Distribution, Gaussian
from jaxrl.networks.products import dense

Heads = Literal["policy", "policy_and_value", "action_values"]
Params = dict[str, Any]


class Inputs(NamedTuple):
    features: PyTree[Float[Array, "batch ..."]]
    mask: Bool[Array, "batch action"] | None
    memory: PyTree[Array]
    """The memory before this step; empty for a network without one."""
    dropout: UInt32[Array, "batch 1"] | None = None
    """Fixes each step's dropout mask, so that learning sees the network that acted."""
    fresh: Bool[Array, " batch"] | None = None
    """Where a replay takes up the stored `memory`: at the start of a rollout or an episode."""


class Outputs(NamedTuple):
    policy: Distribution
    """With action values, they are its logits."""
    value: Float[Array, " batch"] | None
    memory: PyTree[Array]


class Network:
    def __init__(
        self, torso: nn.Module, spaces: Spaces, heads: Heads, *, shared: bool, initial_std: float
    ) -> None:
        self.spaces = spaces
        self.heads = heads
        self.recurrent = hasattr(torso, "initial_state")
        self.has_value = heads != "policy"
        self.discrete = isinstance(spaces.actions, DiscreteActions)
        self.noise = (Categorical if self.discrete else Gaussian).noise
        self.noise_size = 1 if self.discrete else spaces.actions.size
        self._torso = torso
        self._initial_std = initial_std
        self._takes_train = "train" in inspect.signature(torso.__call__).parameters
        self._towers = ("policy", "value") if heads == "policy_and_value" else ("policy",)
        self._torso_names = ("policy",) if shared else self._towers
        # Acting does not need a critic with a torso of its own, and one large batch is faster.
        self.value_can_wait = len(self._torso_names) > 1 and not self.recurrent
        self._inspect()

    def init(self, key: Key[Array, ""]) -> Params:
        keys = iter(jax.random.split(key, 4))
        params = {}
        for tower in self._towers:
            if tower in self._torso_names:
                params[f"{tower}_torso"] = self._init_torso(next(keys)).get("params", {})
            features = jnp.zeros((1, self.width))
            params[f"{tower}_head"] = self._head(tower).init(next(keys), features)["params"]
        if not self.discrete:
            size = self.spaces.actions.size
            params["log_std"] = jnp.full(size, math.log(self._initial_std), jnp.float32)
        return params

    def initial_memory(self, batch: int) -> PyTree[Array]:
        if not self.recurrent:
            return {}
        return {name: self._torso.initial_state(batch) for name in self._torso_names}

    def step(self, params: Params, inputs: Inputs) -> Outputs:
        """Apply the network to a batch of single steps."""
        memory: dict[str, Any] = {}
        scores: dict[str, Any] = {}
        for tower in self._towers:
            if tower in self._torso_names:
                state, features = self._features(params[f"{tower}_torso"], inputs, tower)
                memory |= {tower: state} if self.recurrent else {}
            scores[tower] = self._head(tower).apply({"params": params[f"{tower}_head"]}, features)
        value = scores["value"][:, 0] if "value" in scores else None
        if not self.discrete:
            mean = scores["policy"]
            log_std = jnp.broadcast_to(params["log_std"], mean.shape)
            return Outputs(Gaussian(mean, log_std), value, memory)
        policy = Categorical.masked(scores["policy"], inputs.mask)
        return Outputs(
            policy, policy.logits.max(-1) if self.heads == "action_values" else value, memory
        )

    def replay(self, params: Params, inputs: Inputs) -> Outputs:
        """Apply the network to [step] inputs or, if it has memory, to [observer, time] ones."""
        if not self.recurrent:
            return self.step(params, inputs)

        def advance(memory: PyTree[Array], now: Inputs) -> tuple[PyTree[Array], Outputs]:
            assert now.fresh is not None
            memory = trees.select(now.fresh, now.memory, memory)
            outputs = self.step(params, now._replace(memory=memory))
            return outputs.memory, outputs

        by_time = trees.swap_leading_axes(inputs)
        _, outputs = jax.lax.scan(advance, trees.take(by_time.memory, 0), by_time)
        return trees.swap_leading_axes(outputs)

    def _head(self, tower: str) -> nn.Dense:
        # A small start makes the first policy nearly uniform.
        scale = 0.01 if tower == "policy" and self.heads != "action_values" else 1.0
        size = self.spaces.actions.size if tower == "policy" else 1
        return dense(size, kernel_init=nn.initializers.orthogonal(scale), parent=None)

    def _features(self, params: Params, inputs: Inputs, tower: str) -> tuple[Any, Array]:
        def apply(state: Any, features: Any, rngs: dict[str, Array]) -> tuple[Any, Array]:
            return self._call(self._torso.apply, {"params": params}, state, features, rngs)

        def apply_to_one(state: Any, features: Any, bits: Array) -> tuple[Any, Array]:
            key = jax.random.fold_in(streams.library_keys(bits), self._towers.index(tower))
            state, features = trees.take((state, features), None)
            return trees.take(apply(state, features, {"dropout": key}), 0)

        state = inputs.memory.get(tower)
        if inputs.dropout is None:
            state, features = apply(state, inputs.features, {})
        else:
            state, features = jax.vmap(apply_to_one)(state, inputs.features, inputs.dropout)
        return state, features.reshape(features.shape[0], -1).astype(jnp.float32)

    def _call(
        self, method: Any, first: Any, state: Any, features: Any, rngs: dict[str, Array]
    ) -> tuple[Any, Any]:
        """Call the torso's `init` or `apply` in whichever of the four ways it takes."""
        options: dict[str, Any] = {"rngs": rngs} if rngs else {}
        options |= {"train": bool(rngs)} if self._takes_train else {}
        if self.recurrent:
            return method(first, state, features, **options)
        return None, method(first, features, **options)

    def _example(self) -> tuple[Any, PyTree[Array]]:
        features = jax.tree.map(
            lambda field: jnp.zeros((1, *field.encoded_shape), "f4"), self.spaces.observation
        )
        return self.initial_memory(1).get("policy"), features

    def _init_torso(self, key: Array) -> Params:
        def init(key: Array, *arguments: Any, **options: Any) -> Any:
            variables = self._torso.init(key, *arguments, **options)
            return (None, variables) if self.recurrent else variables

        return self._call(init, key, *self._example(), {})[1]

    def _inspect(self) -> None:
        """Trace the torso to find how large it is, and whether it draws dropout masks."""
        self.has_dropout = False

        def features(key: Array) -> Array:
            variables = self._init_torso(key)
            if others := sorted(variables.keys() - {"params"}):
                raise ValueError(f"it keeps {others[0]}, and only parameters are trained")

            torso_size = sum(leaf.size for leaf in jax.tree.leaves(variables))
            self.parameter_count = torso_size * len(self._torso_names)

            def train(rngs: dict[str, Array]) -> Array:
                return self._call(self._torso.apply, variables, *self._example(), rngs)[1]

            try:
                return train({"unused": key})
            except flax.errors.InvalidRngError:
                self.has_dropout = True
                train({"dropout": key})
            try:
                return train({})
            except flax.errors.InvalidRngError:
                raise ValueError("it must take `train`, and drop nothing when false") from None

        shape = jax.eval_shape(
            features, jax.eval_shape(streams.library_keys, np.zeros(1, "u4"))
        ).shape
        if shape[:1] != (1,):
            raise ValueError(f"it must return a row for each observation, but gave {shape} for 1")
        self.width = math.prod(shape[1:])
