"""Making an environment's state fit a loop's carry and a checkpoint."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

Shapes: TypeAlias = PyTree[jax.ShapeDtypeStruct]


def key_kinds(state: Any) -> list[Any]:
    """For each leaf, its kind of PRNG key, or None."""
    return [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in jax.tree.leaves(state)]


def without_keys(state: Any) -> PyTree[Array]:
    """Keys in a state travel as plain integers, which a checkpoint can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def with_keys(state: PyTree[Array], kinds: list[Any]) -> Any:
    leaves, structure = jax.tree.flatten(state)
    restored = [
        leaf if kind is None else jax.random.wrap_key_data(leaf, impl=kind)
        for leaf, kind in zip(leaves, kinds, strict=True)
    ]
    return jax.tree.unflatten(structure, restored)


def settled(start: Shapes, step: Callable[[Shapes], Shapes]) -> Shapes:
    """Widen dtypes until a step changes none: a reset often writes 0 where steps write floats."""
    shapes = jax.tree.map(_common, start, start)
    while True:
        wider = jax.tree.map(_common, shapes, step(shapes))
        if jax.tree.leaves(wider) == jax.tree.leaves(shapes):
            return shapes
        shapes = wider


def cast(tree: Any, shapes: Shapes) -> Any:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, shapes)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _common(first: Any, second: Any) -> jax.ShapeDtypeStruct:
    if first.shape != second.shape:
        raise ValueError(f"an array of shape {first.shape} after reset is {second.shape} later")
    same = first.dtype == second.dtype
    return jax.ShapeDtypeStruct(
        first.shape, first.dtype if same else jnp.result_type(first, second)
    )
