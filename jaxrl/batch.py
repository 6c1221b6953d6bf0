"""The container that algorithms get their steps in."""

from types import SimpleNamespace
from typing import Any, Self

import jax


@jax.tree_util.register_pytree_node_class
class Batch(SimpleNamespace):
    """Named arrays, or trees of arrays, that share their leading axes. It is a pytree."""

    def replace(self, **columns: Any) -> Self:
        """A copy with these columns changed or added."""
        return type(self)(**vars(self) | columns)

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This batch has no {name!r}. It has {', '.join(vars(self))}.")

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(vars(self)))
        return [vars(self)[name] for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], columns: list[Any]) -> Self:
        return cls(**dict(zip(names, columns, strict=True)))
