"""A digest of all that a traced program computes, so that two with the same one compile alike.

Lowering takes nearly as long as tracing, and JAX's own digest is of the lowered program. This one
reads only what it knows to be data. A program with anything else in it has no fingerprint.
"""

import enum
import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive

from jaxrl.numerics import streams

_OUR_RULES = Path(streams.__file__).read_bytes()
"""Our own primitive and our own kind of key are lowered by that file's code."""
_KINDS_OF_KEY = {"fry", "rbg", "urbg", streams.KEY_TAG}
_SHOWN_WHOLE = {"Device", "Mesh", "AbstractMesh", "FTTuple", "UnspecifiedValue"}
_SHOWN_WHOLE |= {"NamedSharding", "SingleDeviceSharding"}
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


class _Opaque(Exception):
    """What it does depends on code, such as a callback's or another library's primitive's."""


def fingerprint(program: Any) -> str | None:
    try:
        return _digest(_OUR_RULES + _Reader().value(program).encode())
    except _Opaque:
        return None


class _Reader:
    def __init__(self) -> None:
        self._primitives = _known_primitives(len(sys.modules))
        self._jaxprs: dict[int, str] = {}
        self._text = cache(repr)

    def value(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (int, bool, str, float) or isinstance(value, np.dtype):
            return repr(value)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            constants = self.value(list(getattr(value, "consts", ())))
            return self._jaxpr(getattr(value, "jaxpr", value)) + constants
        if kind.__name__ == "PRNGImpl" and value.tag in _KINDS_OF_KEY:
            return value.name
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.value, value))})"
        is_jaxs = kind.__module__.startswith(("jax.", "jaxlib."))
        if is_jaxs and (isinstance(value, enum.Enum) or kind.__name__ in _SHOWN_WHOLE):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array) or (
            is_jaxs and kind.__name__.startswith("Typed")
        ):
            return self._array(value)
        raise _Opaque

    def _array(self, array: Any) -> str:
        if isinstance(array, jax.core.Tracer):
            raise _Opaque
        if isinstance(array, jax.Array) and _is_key(array):
            array = jax.random.key_data(array)
        array = np.asarray(array)
        return f"{array.dtype}{array.shape}{_digest(array.tobytes())}"

    def _type(self, variable: Any) -> str:
        kind = variable.aval
        if type(kind) is not jax.core.ShapedArray:
            raise _Opaque
        if _is_key(kind) and kind.dtype.name[4:-1] not in _KINDS_OF_KEY:
            raise _Opaque
        return self._text(kind)

    def _jaxpr(self, jaxpr: Any) -> str:
        if id(jaxpr) not in self._jaxprs:
            self._jaxprs[id(jaxpr)] = _digest("\n".join(self._lines(jaxpr)).encode())
        return self._jaxprs[id(jaxpr)]

    def _lines(self, jaxpr: Any) -> list[str]:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        defined = list(inputs)
        numbers = {id(variable): number for number, variable in enumerate(inputs)}

        def operand(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return self._type(atom), self.value(atom.val)
            return numbers[id(atom)]

        if jaxpr.effects:
            raise _Opaque
        lines = [str(len(jaxpr.constvars)), *map(self._type, inputs)]
        for equation in jaxpr.eqns:
            if equation.primitive not in self._primitives:
                raise _Opaque
            name = equation.primitive.name
            unused = _NOT_LOWERED.get(name, ())
            params = {k: self.value(x) for k, x in equation.params.items() if k not in unused}
            operands = list(map(operand, equation.invars))
            lines.append(f"{name} {operands} {sorted(params.items())} {self._text(equation.ctx)}")
            for variable in equation.outvars:
                numbers[id(variable)] = len(defined)
                defined.append(variable)
        return [*lines, str(list(map(operand, jaxpr.outvars)))]


@cache
def _known_primitives(modules_loaded: int) -> frozenset[Primitive]:
    """JAX's own and ours. The argument is there because JAX loads some of its modules late."""
    homes = [module for name, module in [*sys.modules.items()] if name.startswith("jax._src.")]
    members = (member for home in (*homes, streams) for member in vars(home).values())
    found = (member for member in members if issubclass(type(member), Primitive))
    return frozenset(each for each in found if each.name not in _SET_UP_BY_LOWERING)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
