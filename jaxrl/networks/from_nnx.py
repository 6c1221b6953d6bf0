"""A Flax NNX module as a Linen one, which is how torsos are called."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Key

from jaxrl.numerics import jaxprs
from jaxrl.support.errors import InputError, describe_error


class FromNNX(nn.Module):
    first_params: Callable[[Key[Array, ""]], Any]
    call: Callable[..., Any]
    """Takes a key, the parameters, the inputs and whether it is training."""

    @nn.compact
    def __call__(self, *inputs: Any, train: bool) -> Any:
        params, key = self.param("nnx", self.first_params), jax.random.key(0)
        if train and jaxprs.depends(
            lambda *arguments: self.call(*arguments, True), key, params, inputs
        ):
            key = self.make_rng("dropout")
        return self.call(key, params, inputs, train)


class RecurrentFromNNX(FromNNX):
    initial_state: Callable[[int], Any]


def as_linen(source: Any, name: str, switched: Callable[..., dict[str, bool]]) -> FromNNX:
    """An instance starts from the weights that it has. A class or a function draws them anew."""

    def make(key: Key[Array, ""]) -> Any:
        return source if isinstance(source, nnx.Module) else source(rngs=nnx.Rngs(key))

    try:
        example = make(jax.random.key(0))
        parts: Any = nnx.split(example, nnx.Param, nnx.RngKey, ...)
    except Exception as error:
        raise InputError(f"network.kind: cannot make {name} ({describe_error(error)}).") from error

    graph, like, keys, rest = parts
    again = _kept(make(jax.random.key(0)))
    for path, value in _kept(example).items():
        if not np.array_equal(value, again[path], equal_nan=True):
            raise InputError(
                f"network.kind: {name} has another {path} each time that it is made, and a "
                "checkpoint could not bring that back. Draw it from rngs."
            )

    def first_params(key: Key[Array, ""]) -> Any:
        return jax.tree.map(jnp.asarray, nnx.to_pure_dict(nnx.state(make(key), nnx.Param)))

    def call(key: Key[Array, ""], params: Any, inputs: tuple[Any, ...], train: bool) -> Any:
        streams, structure = jax.tree.flatten(keys)
        drawn = [
            jax.random.split(jax.random.fold_in(key, i), x.shape) for i, x in enumerate(streams)
        ]
        own = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(params))
        module = nnx.merge(graph, own, jax.tree.unflatten(structure, drawn), rest, copy=True)
        module.train() if train else module.eval()
        options: dict[str, Any] = switched(module, train=train)
        if "rngs" in inspect.signature(module.__call__).parameters:
            options["rngs"] = nnx.Rngs(jax.random.fold_in(key, len(streams)))
        before = _kept(module)
        found = module(*inputs, **options)
        for path, value in _kept(module).items():
            if value is not before.get(path):
                raise ValueError(f"it changes {path}, and only parameters are trained")
        return found

    if hasattr(example, "initial_state"):
        return RecurrentFromNNX(first_params, call, example.initial_state)
    return FromNNX(first_params, call)


def _kept(module: Any) -> dict[str, Any]:
    """What it holds besides its random state and what it only records."""
    state = nnx.state(module, nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate)))
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
