"""The container that algorithms get their steps in."""

from types import SimpleNamespace
from typing import Any, Self

import jax


class Batch(SimpleNamespace):
    """Named arrays, or trees of arrays, that share their leading axes. It is a pytree."""

    def replace(self, **columns: Any) -> Self:
        """A copy with these columns changed or added."""
        return type(self)(**vars(self) | columns)

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This batch has no {name!r}. It has {', '.join(vars(self))}.")


jax.tree_util.register_pytree_node(
    Batch,
    lambda batch: ([vars(batch)[name] for name in sorted(vars(batch))], tuple(sorted(vars(batch)))),
    lambda names, columns: Batch(**dict(zip(names, columns, strict=True))),
)
