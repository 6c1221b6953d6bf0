"""A small traced function, run with NumPy. Workers act with one, and so need no JAX.

Each row's result has the same bits however many rows there are.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Operation = Callable[..., Any]


class Instruction(NamedTuple):
    primitive: str
    options: dict[str, Any]
    """The primitive's parameters, and the `shape` and `dtype` of its result."""
    operands: tuple[int, ...]
    result: int


class NumpyFunction(NamedTuple):
    """Values live in numbered slots: first the fixed arguments, then the varying ones."""

    slots: tuple[Any, ...]
    """Constants, and None for the rest."""
    once: tuple[Instruction, ...]
    """The steps that no varying argument bears on."""
    each_call: tuple[Instruction, ...]
    results: tuple[int, ...]

    def bind(self, fixed: Sequence[np.ndarray]) -> Callable[..., list[np.ndarray]]:
        """A function of the varying arguments alone."""
        values = [*fixed, *self.slots[len(fixed) :]]
        _run(_operations(self.once), values)
        operations = _operations(self.each_call)

        def call(*varying: np.ndarray) -> list[np.ndarray]:
            values[len(fixed) : len(fixed) + len(varying)] = varying
            _run(operations, values)
            return [values[slot] for slot in self.results]

        return call


def _operations(steps: Sequence[Instruction]) -> list[tuple[Operation, tuple[int, ...], int]]:
    return [(RULES[step.primitive](**step.options), step.operands, step.result) for step in steps]


@np.errstate(all="ignore")  # As in JAX, a NaN is silent; the update reports it.
def _run(operations: Sequence[tuple[Operation, tuple[int, ...], int]], values: list[Any]) -> None:
    for operation, operands, result in operations:
        values[result] = operation(*[values[slot] for slot in operands])


def _plain(function: Operation) -> Callable[..., Operation]:
    return lambda **_: function


def _reduction(function: np.ufunc) -> Callable[..., Operation]:
    return lambda axes, dtype, **_: lambda x: function.reduce(x, axes, dtype)


def _reshape(shape: tuple[int, ...], **_: Any) -> Operation:
    return lambda x: x.reshape(shape)


def _broadcast(shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: Any) -> Operation:
    index = tuple(
        slice(None) if axis in broadcast_dimensions else None for axis in range(len(shape))
    )
    return lambda x: wide if (wide := x[index]).shape == shape else np.broadcast_to(wide, shape)


def _slice(start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Operation:
    index = tuple(map(slice, start_indices, limit_indices, strides or [1] * len(start_indices)))
    return lambda x: x[index]


def _unstack(axis: int, part: int, **_: Any) -> Operation:
    index = (*[slice(None)] * axis, part)
    return lambda x: x[index]


def _iota(shape: tuple[int, ...], dtype: np.dtype, dimension: int, **_: Any) -> Operation:
    return lambda: np.indices(shape, dtype)[dimension]


def _divide(dtype: np.dtype, **_: Any) -> Operation:
    """Whole numbers are rounded towards zero."""
    return np.divide if dtype.kind == "f" else lambda x, y: (x - np.fmod(x, y)) // y


def _convert(dtype: np.dtype, **_: Any) -> Operation:
    def saturate(x: np.ndarray) -> np.ndarray:
        """Where NumPy would wrap a float that is out of range, JAX takes the nearest end."""
        if x.dtype.kind == "f":
            x = np.nan_to_num(x.astype(float)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return x.astype(dtype)

    return saturate if dtype.kind in "iu" else lambda x: x.astype(dtype)


_ELEMENTWISE: dict[str, Operation] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "rem": np.fmod,
    "sign": np.sign,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda choice, otherwise, chosen: np.where(choice, chosen, otherwise),
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": lambda x: x,
    "sub": np.subtract,
    "tanh": np.tanh,
}

RULES: dict[str, Callable[..., Operation]] = {
    **{name: _plain(function) for name, function in _ELEMENTWISE.items()},
    "argmax": lambda axes, dtype, **_: lambda x: x.argmax(axes[0]).astype(dtype),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda dimension, **_: lambda *parts: np.concatenate(parts, dimension),
    "convert_element_type": _convert,
    "div": _divide,
    # Row by row, as one product would round by the number of rows.
    "dot_general": _plain(lambda x, kernel: (x[:, None] @ kernel)[:, 0]),
    "gather": _plain(lambda x, places: x.take(places[:, 0], axis=-1, mode="clip")),
    "integer_pow": lambda y, **_: lambda x: x**y,
    "iota": _iota,
    "reduce_max": _reduction(np.maximum),
    "reduce_sum": _reduction(np.add),
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": _reshape,
    "unstack": _unstack,
}
"""From a primitive's name, and a step's options, to its function."""
