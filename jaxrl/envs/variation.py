"""What `env.randomize` and `env.curriculum` give each episode. Nothing here imports JAX."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

import numpy as np

if TYPE_CHECKING:
    from jaxrl.config.schema import EnvConfig

Stage = Any
"""For each parameter that varies, how many times it has moved. None stands for the final stage."""


class Varied(NamedTuple):
    """One parameter. A plain range is a curriculum with no move to make."""

    name: str
    first: tuple[float, float]
    last: tuple[float, float]
    moves: int = 0
    level: float = np.inf
    """The training return at which it moves."""
    is_whole: bool = False

    @property
    def key(self) -> str:
        return f"env.{'curriculum' if self.moves else 'randomize'}.{self.name}"

    @property
    def nominal(self) -> float:
        """A value to make and to try the environment with."""
        return self.last[1] if self.is_whole else float(self.last[1])

    @property
    def opposite(self) -> float:
        """The value that is furthest from the nominal one."""
        end = max((*self.first, *self.last), key=lambda end: abs(end - self.nominal))
        return end if self.is_whole else float(end)

    def bounds(self, moved: Any) -> tuple[Any, Any]:
        share = moved / max(self.moves, 1)
        low, high = (
            (1 - share) * a + share * b for a, b in zip(self.first, self.last, strict=True)
        )
        return low, high

    def value(self, moved: Any, uniform: Any) -> Any:
        """From numbers in [0, 1), of NumPy's or of JAX's. A whole one is still a float."""
        low, high = self.bounds(moved)
        if not self.is_whole:
            return low + uniform * (high - low)
        low, high = (low + 0.5) // 1, (high + 0.5) // 1
        return low + (uniform * (high - low + 1) // 1).clip(max=high - low)


class Variation(tuple[Varied, ...]):
    """Empty if no parameter varies."""

    @classmethod
    def of(
        cls, config: "EnvConfig", is_real: Callable[[str], bool] = lambda _: False
    ) -> "Variation":
        """A parameter is whole if all its values are written so, unless `is_real` knows better."""
        parts = [Varied(name, ends, ends) for name, ends in config.randomize.items()]
        for name, ramp in config.curriculum.items():
            first, last = (x if isinstance(x, tuple) else (x, x) for x in (ramp.first, ramp.last))
            parts.append(Varied(name, first, last, ramp.stages - 1, ramp.when_return))

        def is_whole(part: Varied) -> bool:
            return not is_real(part.name) and all(
                isinstance(a, int) and isinstance(b, int) and (b - a) % max(part.moves, 1) == 0
                for a, b in zip(part.first, part.last, strict=True)
            )

        # Sorted, so that a stored stage does not depend on the order of a config's keys.
        return cls(part._replace(is_whole=is_whole(part)) for part in sorted(parts))

    @property
    def moves(self) -> np.ndarray:
        return np.array([part.moves for part in self], np.int32)

    @property
    def has_stages(self) -> bool:
        return any(part.moves for part in self)

    @property
    def nominal(self) -> dict[str, float]:
        return {part.name: part.nominal for part in self}

    def values(self, stage: Stage, uniform: Callable[[int], Any]) -> dict[str, Any]:
        """Each is drawn by a hash of its name, so fixing one leaves the others as they were."""
        return {
            x.name: x.value(
                x.moves if stage is None else stage[at], uniform(crc32(x.name.encode()))
            )
            for at, x in enumerate(self)
        }

    def metrics(self, stage: Stage) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for part, moved in zip(self, stage, strict=True):
            if part.moves:
                low, high = part.bounds(moved)
                is_range = part.first[0] < part.first[1] or part.last[0] < part.last[1]
                ends = {"/low": low, "/high": high} if is_range else {"": low}
                found |= {f"curriculum/{part.name}{end}": value for end, value in ends.items()}
        return found | {"curriculum/stage": 1 + sum(stage)}

    def describe(self) -> Iterator[str]:
        def spelt(ends: tuple[float, float]) -> str:
            return f"{ends[0]:g}" if ends[0] == ends[1] else f"[{ends[0]:g}, {ends[1]:g}]"

        for part in self:
            whole = ", as a whole number" * part.is_whole
            if part.moves:
                yield (
                    f"{part.name} goes from {spelt(part.first)} to {spelt(part.last)} in "
                    f"{part.moves + 1} stages{whole}, each time that the return reaches "
                    f"{part.level:g}."
                )
            else:
                yield f"Each episode draws {part.name} from {spelt(part.first)}{whole}."


def takes_real(function: Any, name: str) -> bool:
    """Whether its argument of this name is declared a float, by its default or its annotation."""
    with suppress(TypeError, ValueError, KeyError):
        argument = inspect.signature(function).parameters[name]
        return isinstance(argument.default, float) or argument.annotation in (float, "float")
    return False
