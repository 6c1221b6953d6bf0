"""The blocks `env.randomize` and `env.curriculum`, which vary `env.params` between episodes."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from jaxrl.config.arguments import with_values
from jaxrl.config.fields import Count, Real, Section, as_number

BLOCKS = ("randomize", "curriculum")
_KEYS = {"from", "to", "stages", "when_return"}
_LARGEST = 1e37
"""The width of a range must fit a float32."""


def _range(value: Any) -> tuple[float, float]:
    """Whole numbers stay integers, as that is how a user asks for whole draws."""
    ends = list(map(as_number, value)) if isinstance(value, list | tuple) else []
    if len(ends) != 2 or not all(isinstance(x, int | float) and abs(x) < _LARGEST for x in ends):
        raise ValueError("expected two numbers, as [low, high]")
    if ends[0] > ends[1]:
        raise ValueError(f"expected [low, high], and {ends[0]} is above {ends[1]}")
    return ends[0], ends[1]


def _number_or_range(value: Any) -> Any:
    return _range(value) if isinstance(value, list | tuple) else _range([value, value])[0]


Range = Annotated[Any, PlainValidator(_range)]
_End = Annotated[Any, PlainValidator(_number_or_range)]


class Ramp(Section):
    """How a curriculum moves one parameter. Each end is a number, or a range to draw from."""

    model_config = ConfigDict(serialize_by_alias=True)

    first: _End = Field(alias="from")
    last: _End = Field(alias="to")
    stages: Annotated[Count, Field(ge=2, le=10_000)]
    when_return: Real

    @model_validator(mode="before")
    @classmethod
    def _has_its_keys(cls, block: Any) -> Any:
        if not isinstance(block, Ramp) and not (
            isinstance(block, Mapping) and block.keys() == _KEYS
        ):
            raise ValueError("expected the keys from, to, stages and when_return, and no other")
        return block


def _is_ramp(value: Mapping[str, Any]) -> bool:
    return bool(value.keys() & _KEYS)


def entries(block: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each parameter of such a block, with its path. A nested parameter has a longer one."""
    for key, value in block.items() if isinstance(block, Mapping) else ():
        if isinstance(value, Mapping) and not _is_ramp(value):
            yield from entries(value, (*above, key))
        else:
            yield (*above, key), value


def _dotted(block: Any) -> Any:
    if not isinstance(block, Mapping):
        return block
    if _is_ramp(block) and not any(isinstance(x, Mapping | list | tuple) for x in block.values()):
        raise ValueError("name the parameter first, as in {gravity: ...}")
    return {".".join(path): value for path, value in entries(block) if value is not None}


Ranges = Annotated[dict[str, Range], BeforeValidator(_dotted)]
Ramps = Annotated[dict[str, Ramp], BeforeValidator(_dotted)]


def overrule(env: Any, changes: Any) -> None:
    """Let an override of a parameter that varies take the place of its range or its ramp.

    Both are raw `env` blocks, and are changed. A pair given as a parameter becomes its new range.
    """
    if not (isinstance(env, dict) and isinstance(changes, dict)):
        return
    for block, other in (BLOCKS, BLOCKS[::-1]):
        for path, _ in list(entries(env.get(block))):
            if _holder(changes, block, *path) is not None:
                continue
            params = _holder(changes, "params", *path)
            if params is None and _holder(changes, other, *path) is None:
                continue
            del _holder(env, block, *path)[path[-1]]
            if params is not None and isinstance(params[path[-1]], list | tuple):
                ranged = {".".join(path): list(params.pop(path[-1]))}
                changes["randomize"] = with_values(changes.get("randomize") or {}, ranged)


def _holder(nested: Any, *path: str) -> Any:
    """The dict that has the last key of `path`, or None."""
    for key in path[:-1]:
        nested = nested.get(key) if isinstance(nested, dict) else None
    return nested if isinstance(nested, dict) and path[-1] in nested else None
