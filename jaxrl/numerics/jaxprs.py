"""Reading traced programs, to translate them or to see what they use."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl.numerics.trees import without_keys

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}


def needed(jaxpr: Any) -> list[JaxprEqn]:
    """Leave out what no output depends on, such as a value head."""
    wanted = {id(variable) for variable in jaxpr.outvars}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in wanted for variable in equation.outvars):
            wanted.update(map(id, operands(equation)))
            equations.append(equation)
    return equations[::-1]


def depends(function: Callable[..., Any], suspect: Any, *others: Any) -> bool:
    """Whether the result of `function(suspect, *others)` is computed from `suspect` at all."""
    return any(used(function, suspect, *others))


def used(function: Callable[..., Any], suspect: Any, *others: Any) -> list[bool]:
    """The same for each of its leaves."""
    jaxpr = jax.make_jaxpr(function)(suspect, *others).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][: len(jax.tree.leaves(suspect))]


def traced_alike(function: Callable[..., Any], *shapes: Any) -> Any:
    """Its program, or None if its Python gives another each time that it runs."""

    def contents(program: Any) -> tuple[str, list[bytes]]:
        text = re.sub(r"0x[0-9a-f]+", "", str(program.jaxpr))
        return text, [np.asarray(constant).tobytes() for constant in without_keys(program.consts)]

    # A new function each time, or JAX would recall the first trace.
    first, second = (jax.make_jaxpr(lambda *inputs: function(*inputs))(*shapes) for _ in range(2))
    return first if contents(first) == contents(second) else None


def operands(equation: JaxprEqn) -> list[Any]:
    return list(equation.invars[_is_by_device(equation) :])


def called(equation: JaxprEqn) -> Any:
    """The program that an equation merely calls, or None. Of one per device, the default."""
    if _is_by_device(equation):
        return equation.params["branches"][equation.params["branches_platforms"].index(None)]
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def _is_by_device(equation: JaxprEqn) -> bool:
    return None in (equation.params.get("branches_platforms") or ())


def opened(program: Any) -> tuple[Any, Any]:
    """The jaxpr and its constants, whether or not it came closed over them."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())
