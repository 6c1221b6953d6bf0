"""From a JAX function to a `NumpyFunction`, if NumPy can do each of its operations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrl.envs.host.numpy_function import RULES, Instruction, NumpyFunction
from jaxrl.numerics import jaxprs

_PLAIN_PRODUCT = (((1,), (0,)), ((), ()))


class _Unsupported(Exception):
    pass


def to_numpy(function: Callable[[Any, Any], Any], fixed: Any, varying: Any) -> NumpyFunction | None:
    """The result takes and returns the leaves of these trees, of the same shapes."""
    traced = jax.make_jaxpr(function)(fixed, varying)
    writer = _Writer(len(jax.tree.leaves(fixed)), len(traced.jaxpr.invars))
    try:
        results = writer.write(traced, range(len(traced.jaxpr.invars)))
    except _Unsupported:
        return None
    return NumpyFunction(tuple(writer.slots), tuple(writer.once), tuple(writer.each_call), results)


class _Writer:
    def __init__(self, fixed: int, arguments: int) -> None:
        self.slots: list[Any] = [None] * arguments
        self.once: list[Instruction] = []
        self.each_call: list[Instruction] = []
        self._varying = set(range(fixed, arguments))

    def write(self, program: Any, arguments: Sequence[int]) -> tuple[int, ...]:
        jaxpr, constants = jaxprs.opened(program)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        slots |= zip(jaxpr.constvars, map(self._constant, jaxpr.constvars, constants), strict=True)

        def read(variable: Any) -> int:
            is_literal = isinstance(variable, Literal)
            return self._constant(variable, variable.val) if is_literal else slots[variable]

        for equation in jaxprs.needed(jaxpr):
            operands = tuple(map(read, jaxprs.operands(equation)))
            inner = jaxprs.called(equation)
            results = (
                self._steps(equation, operands) if inner is None else self.write(inner, operands)
            )
            slots |= zip(equation.outvars, results, strict=True)
        return tuple(map(read, jaxpr.outvars))

    def _steps(self, equation: JaxprEqn, operands: tuple[int, ...]) -> tuple[int, ...]:
        if not _is_supported(equation):
            raise _Unsupported
        # The others, such as shardings, would import JAX when unpickled.
        options = {name: value for name, value in equation.params.items() if _is_plain(value)}
        varies, first = not self._varying.isdisjoint(operands), len(self.slots)
        for part, variable in enumerate(equation.outvars):
            like: Any = variable.aval
            own = options | {"shape": like.shape, "dtype": _dtype(variable), "part": part}
            step = Instruction(equation.primitive.name, own, operands, first + part)
            (self.each_call if varies else self.once).append(step)
            self.slots.append(None)
        results = tuple(range(first, len(self.slots)))
        self._varying.update(results if varies else ())
        return results

    def _constant(self, variable: Any, value: Any) -> int:
        self.slots.append(np.array(value, _dtype(variable)))
        return len(self.slots) - 1


def _is_supported(equation: JaxprEqn) -> bool:
    name, options, operands = equation.primitive.name, equation.params, equation.invars
    for operand in operands:
        _dtype(operand)
    if name == "select_n":
        return len(operands) == 3
    if name == "reshape":
        return options["dimensions"] is None
    if name == "dot_general":
        matrices = all(getattr(operand.aval, "ndim", 0) == 2 for operand in operands)
        return matrices and options["dimension_numbers"] == _PLAIN_PRODUCT
    return name in RULES


def _dtype(variable: Any) -> np.dtype:
    dtype = variable.aval.dtype
    if jnp.issubdtype(dtype, jax.dtypes.extended) or dtype.kind not in "biuf":
        raise _Unsupported
    if dtype.kind == "f" and dtype.itemsize < 4:
        raise _Unsupported
    return dtype


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | np.integer)
