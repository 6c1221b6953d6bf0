"""Rules for elementwise primitives and reductions."""

from functools import partial
from typing import Any

import numpy as np
from jax.lax import RoundingMethod

from jaxrl.policy.onnx.graph import Graph, Rule, Tensor

_SAME_MEANING = {
    **{name: name.title() for name in ("abs", "add", "ceil", "cos", "div", "erf", "exp", "floor")},
    **{name: name.title() for name in ("log", "max", "min", "mul", "neg", "pow", "sign", "sin")},
    **{name: name.title() for name in ("sqrt", "sub", "tanh")},
    **dict.fromkeys(("copy", "name", "stop_gradient"), "Identity"),
    "logistic": "Sigmoid",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}


def _direct(operator: str, graph: Graph, result: Tensor, *operands: Tensor, **_: Any) -> str:
    return graph.add(operator, *operands)


def _logical(operator: str, graph: Graph, result: Tensor, *operands: Tensor, **_: Any) -> str:
    return graph.add(operator if result.dtype == bool else f"Bitwise{operator}", *operands)


def _one(graph: Graph, like: Tensor) -> str:
    return graph.constant(1, like.dtype)


def _is_finite(graph: Graph, result: Tensor, x: Tensor) -> str:
    return graph.add("Not", graph.add("Or", graph.add("IsNaN", x), graph.add("IsInf", x)))


def _round(graph: Graph, result: Tensor, x: Tensor, *, rounding_method: RoundingMethod) -> str:
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return graph.add("Round", x)
    shifted = graph.add("Add", graph.add("Abs", x), graph.constant(0.5, x.dtype))
    return graph.add("Mul", graph.add("Sign", x), graph.add("Floor", shifted))


def _select(graph: Graph, result: Tensor, which: Tensor, *cases: Tensor) -> str:
    # onnxruntime's Where takes neither booleans nor most small integers.
    narrow = result.dtype.itemsize < 4
    chosen, *others = (graph.cast(case, np.int32) if narrow else case.name for case in cases)
    for index, case in enumerate(others, start=1):
        matches = which.name
        if which.dtype != bool:
            matches = graph.add("Equal", which, graph.constant(index, which.dtype))
        chosen = graph.add("Where", matches, case, chosen)
    return graph.cast(chosen, result.dtype) if narrow else chosen


def _reduce(operator: str, graph: Graph, result: Tensor, x: Tensor, *, axes: Any, **_: Any) -> str:
    narrow = x.dtype.itemsize < 4
    operand = graph.cast(x, np.int32) if narrow else x
    reduced = graph.add(operator, operand, graph.constant(axes), keepdims=0, noop_with_empty_axes=1)
    return graph.cast(reduced, result.dtype) if narrow else reduced


def _locate(operator: str, graph: Graph, result: Tensor, x: Tensor, *, axes: Any, **_: Any) -> str:
    operand = graph.cast(x, np.int32) if x.dtype.itemsize < 4 else x
    return graph.cast(graph.add(operator, operand, axis=axes[0], keepdims=0), result.dtype)


RULES: dict[str, Rule] = {
    **{name: partial(_direct, operator) for name, operator in _SAME_MEANING.items()},
    **{name: partial(_logical, name.title()) for name in ("and", "not", "or", "xor")},
    "argmax": partial(_locate, "ArgMax"),
    "argmin": partial(_locate, "ArgMin"),
    "clamp": lambda g, _, low, x, high: g.add("Min", g.add("Max", x, low), high),
    "convert_element_type": lambda g, result, x, **_: g.cast(x, result.dtype),
    "cumsum": lambda g, _, x, *, axis, reverse: g.add(
        "CumSum", x, g.constant(axis), reverse=int(reverse)
    ),
    "erfc": lambda g, _, x: g.add("Sub", _one(g, x), g.add("Erf", x)),
    "expm1": lambda g, _, x, **__: g.add("Sub", g.add("Exp", x), _one(g, x)),
    "integer_pow": lambda g, _, x, *, y: g.add("Pow", x, g.constant(y, x.dtype)),
    "is_finite": _is_finite,
    "log1p": lambda g, _, x, **__: g.add("Log", g.add("Add", x, _one(g, x))),
    "ne": lambda g, _, x, y: g.add("Not", g.add("Equal", x, y)),
    "reduce_and": partial(_reduce, "ReduceMin"),
    "reduce_max": partial(_reduce, "ReduceMax"),
    "reduce_min": partial(_reduce, "ReduceMin"),
    "reduce_or": partial(_reduce, "ReduceMax"),
    "reduce_prod": partial(_reduce, "ReduceProd"),
    "reduce_sum": partial(_reduce, "ReduceSum"),
    "rem": lambda g, _, x, y: g.add("Mod", x, y, fmod=1),
    "round": _round,
    "rsqrt": lambda g, _, x, **__: g.add("Reciprocal", g.add("Sqrt", x)),
    "select_n": _select,
    "square": lambda g, _, x: g.add("Mul", x, x),
}
