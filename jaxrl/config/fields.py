"""The base class and the value types that every part of the schema uses."""

from decimal import Decimal, InvalidOperation
from enum import Flag, auto
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def as_number(value: Any) -> Any:
    """Accept numbers however they are spelt ("1e6", 5e5, "1_000"), but never booleans."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):
        try:
            number = Decimal(value)
        except InvalidOperation:
            raise ValueError("expected a number") from None
        exact = number.is_finite() and number.copy_abs() < 2**64 and number == int(number)
        return int(number) if exact else float(number)
    return value


Integer = Annotated[int, BeforeValidator(as_number)]
Count = Annotated[Integer, Field(ge=1, lt=2**31)]
Steps = Annotated[Integer, Field(ge=1, lt=2**63)]
Real = Annotated[float, BeforeValidator(as_number), Field(allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]


class Role(Flag):
    """What a key may do. A key that names no role has those of its block."""

    FIXED = 0
    """It shapes the program, is part of the run's identity, and never changes."""
    UNCOMPILED = auto()
    """It is traced or read only by the host, so runs that differ in it share a program."""
    RESUMABLE = auto()
    """It may change when a run resumes."""
    INCIDENTAL = auto()
    """It is no part of a run's identity, so a report merges runs that differ in it."""
    OVERRIDABLE = auto()
    """It may change when a trained policy is played."""
    INTERPRETS = auto()
    """With another value the same parameters would fit, and yet compute something else."""


class Section(BaseModel):
    """A block of the config. Each field's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, coerce_numbers_to_str=True
    )

    def __getitem__(self, key: str) -> Any:
        if key not in type(self).model_fields and key not in (self.model_extra or ()):
            raise KeyError(key)
        return getattr(self, key)


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, or the type alone, without `Annotated`."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


def kinds_of(annotation: Any) -> set[Any]:
    """The plain types of an annotation's values, such as `str` for a choice of words."""
    return {
        type(get_args(kind)[0]) if get_origin(kind) is Literal else get_origin(kind) or kind
        for kind in alternatives(annotation)
    }
