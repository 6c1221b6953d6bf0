"""A digest of all that a traced program computes, so that two with the same one compile alike.

Lowering takes nearly as long as tracing, and JAX's own digest is of the lowered program. This one
reads only what it knows to be data. A program with anything else in it has no fingerprint.
"""

import enum
import itertools
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive

from jaxrl.numerics import streams
from jaxrl.numerics.trees import is_key
from jaxrl.support.files import digest

_OUR_RULES = Path(streams.__file__).read_bytes()
"""Our own primitive and our own kind of key are lowered by that file's code."""
_PLAIN = frozenset({int, bool, str, float, type(None), np.int64})
_KINDS_OF_KEY = {"fry", "rbg", "urbg", streams.KEY_TAG}
_SHOWN_WHOLE = {"Device", "Mesh", "AbstractMesh", "FTTuple", "UnspecifiedValue"}
_SHOWN_WHOLE |= {"NamedSharding", "SingleDeviceSharding", "JaxprEqnContext"}
"""JAX's classes whose `repr` leaves nothing out."""
_NOT_LOWERED = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "remat2": {"policy"},
    "reduce": {"computation"},
}
"""Functions that a primitive keeps only in case it is transformed."""
_SET_UP_BY_LOWERING = {"eig", "geqp3"}
"""On a GPU, these cannot run in a process that has not lowered them."""
_known: set[Primitive] = set()


class _Opaque(Exception):
    """What it does depends on code, such as a callback's or another library's primitive's."""


def fingerprint(program: Any) -> str | None:
    try:
        return digest(_OUR_RULES + _Reader().value(program).encode())
    except _Opaque:
        return None


class _Reader:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}
        """By identity. It holds each value, so that no other takes its address."""

    def value(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._describe(value)
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind.__name__ == "PRNGImpl" and value.tag in _KINDS_OF_KEY:
            return value.name
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.value, value))})"
        if kind is jax.core.ShapedArray:
            if is_key(value) and value.dtype.name[4:-1] not in _KINDS_OF_KEY:
                raise _Opaque
            return repr(value)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            constants = self.value(tuple(getattr(value, "consts", ())))
            inner = getattr(value, "jaxpr", value)
            return constants + (self._jaxpr(value) if inner is value else self.value(inner))
        is_jaxs = kind.__module__.startswith(("jax.", "jaxlib."))
        if isinstance(value, np.dtype) or (
            is_jaxs and (isinstance(value, enum.Enum) or kind.__name__ in _SHOWN_WHOLE)
        ):
            return repr(value)
        if (is_jaxs and kind.__name__.startswith("Typed")) or isinstance(
            value, np.ndarray | np.generic | jax.Array
        ):
            return self._array(value)
        raise _Opaque

    def _array(self, array: Any) -> str:
        if isinstance(array, jax.core.Tracer):
            raise _Opaque
        if isinstance(array, jax.Array) and is_key(array):
            array = jax.random.key_data(array)
        array = np.asarray(array)
        return f"{self.value(array.dtype)}{array.shape}{digest(array.tobytes())}"

    def _jaxpr(self, jaxpr: Any) -> str:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        count = itertools.count()
        numbers = {id(variable): next(count) for variable in inputs}

        def operand(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return self.value(atom.aval), self.value(atom.val)
            return numbers[id(atom)]

        if jaxpr.effects:
            raise _Opaque
        lines = [str(len(jaxpr.constvars)), *(self.value(variable.aval) for variable in inputs)]
        for equation in jaxpr.eqns:
            if not _is_known(equation.primitive):
                raise _Opaque
            name = equation.primitive.name
            unused = _NOT_LOWERED.get(name, ())
            params = {k: self.value(x) for k, x in equation.params.items() if k not in unused}
            operands = list(map(operand, equation.invars))
            lines.append(f"{name} {operands} {sorted(params.items())} {self.value(equation.ctx)}")
            for variable in equation.outvars:
                numbers[id(variable)] = next(count)
        lines.append(str(list(map(operand, jaxpr.outvars))))
        return digest("\n".join(lines).encode())


def _is_known(primitive: Primitive) -> bool:
    """Whether it is JAX's own or ours. JAX loads some of its modules late, so look again."""
    if primitive not in _known:
        homes = [module for name, module in [*sys.modules.items()] if name.startswith("jax._src.")]
        members = (member for home in (*homes, streams) for member in vars(home).values())
        _known.update(member for member in members if issubclass(type(member), Primitive))
    return primitive in _known and primitive.name not in _SET_UP_BY_LOWERING
