"""An ONNX graph under construction, and the rule that adds each JAX primitive to it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from string import ascii_lowercase
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode, RoundingMethod
from onnx import NodeProto, TensorProto, helper, numpy_helper

BATCH = "batch"
Size = Any  # An int, or JAX's symbolic expression in the batch size.


class Unsupported(Exception):
    """This use of a primitive has no translation. The message says which use."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[Size, ...]
    dtype: np.dtype


Rule = Callable[..., str | list[str]]
"""Called as `rule(graph, result, *operands, **parameters)`. Returns the results' names."""


def stored_dtype(dtype: Any) -> np.dtype:
    """Half precision is widened: runtimes have few CPU kernels for it."""
    half = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if half else dtype)


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(stored_dtype(dtype))


class Graph:
    def __init__(self, batched_input: str) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._batched_input = batched_input
        self._batch_size = ""

    def add(self, operator: str, *inputs: Tensor | str, **attributes: Any) -> str:
        names = [item if isinstance(item, str) else item.name for item in inputs]
        output = f"{operator}:{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"constant:{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, stored_dtype(dtype)), name))
        return name

    def cast(self, tensor: Tensor | str, dtype: Any) -> str:
        return self.add("Cast", tensor, to=element_type(dtype))

    def reshape(self, tensor: Tensor | str, shape: Sequence[Size]) -> str:
        return self.add("Reshape", tensor, self.sizes(shape), allowzero=1)

    def transpose(self, tensor: Tensor | str, order: Sequence[int] | np.ndarray) -> str:
        if list(order) == sorted(order):
            return tensor if isinstance(tensor, str) else tensor.name
        return self.add("Transpose", tensor, perm=[int(axis) for axis in order])

    def sizes(self, sizes: Sequence[Size]) -> str:
        """A vector of int64, computed at run time where it depends on the batch size."""
        factors, offsets = [], []
        for size in sizes:
            linear = re.fullmatch(rf"(?:(\d+)\*)?{BATCH}( [+-] \d+)?|(-?\d+)", str(size))
            if linear is None:
                raise Unsupported(f"with an axis of size {size}")
            factors.append(0 if linear[3] else int(linear[1] or 1))
            offsets.append(int((linear[3] or linear[2] or "0").replace(" ", "")))
        if not any(factors):
            return self.constant(offsets)
        self._batch_size = self._batch_size or self.add("Shape", self._batched_input, end=1)
        scaled = self.add("Mul", self._batch_size, self.constant(factors))
        return self.add("Add", scaled, self.constant(offsets))


# Elementwise primitives and reductions.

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


# Primitives that move values about without changing them.


def _reshape(graph: Graph, result: Tensor, x: Tensor, *, dimensions: Any, **_: Any) -> str:
    return graph.reshape(graph.transpose(x, dimensions or ()), result.shape)


def _broadcast(
    graph: Graph, result: Tensor, x: Tensor, *, broadcast_dimensions: Any, **_: Any
) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(result.shape)))
    moved = graph.reshape(graph.transpose(x, broadcast_dimensions), aligned)
    return (
        moved if aligned == result.shape else graph.add("Expand", moved, graph.sizes(result.shape))
    )


def _iota(graph: Graph, result: Tensor, *, dimension: int, **_: Any) -> str:
    length = result.shape[dimension]
    limit = graph.reshape(graph.sizes([length]), ())
    counting = graph.add("Range", graph.constant(0), limit, graph.constant(1))
    vector = Tensor(graph.cast(counting, result.dtype), (length,), result.dtype)
    return _broadcast(graph, result, vector, broadcast_dimensions=(dimension,))


def _size_as_value(graph: Graph, result: Tensor, *, dim: Any) -> str:
    return graph.cast(graph.reshape(graph.sizes([dim]), ()), result.dtype)


def _cut(graph: Graph, x: Tensor, starts: Any, ends: Any, axes: Any, steps: Any = None) -> str:
    bounds = (starts, ends, axes, steps or [1] * len(axes))
    return graph.add("Slice", x, *map(graph.sizes, bounds)) if axes else x.name


def _slice(
    graph: Graph, _: Tensor, x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any
) -> str:
    return _cut(graph, x, start_indices, limit_indices, range(len(x.shape)), strides)


def _reverse(graph: Graph, _: Tensor, x: Tensor, *, dimensions: Any) -> str:
    count = len(dimensions)
    return _cut(graph, x, [-1] * count, [-(2**62)] * count, dimensions, [-1] * count)


def _split(graph: Graph, _: Tensor, x: Tensor, *, sizes: Any, axis: int) -> list[str]:
    return [
        _cut(graph, x, [sum(sizes[:index])], [sum(sizes[: index + 1])], [axis])
        for index in range(len(sizes))
    ]


def _stack(graph: Graph, _: Tensor, *parts: Tensor, axis: int) -> str:
    axes = graph.constant([axis])
    return graph.add("Concat", *(graph.add("Unsqueeze", part, axes) for part in parts), axis=axis)


def _unstack(graph: Graph, _: Tensor, x: Tensor, *, axis: int) -> list[str]:
    return [graph.add("Gather", x, graph.constant(i), axis=axis) for i in range(x.shape[axis])]


def _pad(graph: Graph, _: Tensor, x: Tensor, fill: Tensor, *, padding_config: Any) -> str:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise Unsupported("between elements")
    return graph.add("Pad", x, graph.sizes(before + after), fill)


def _clamped(graph: Graph, starts: str, room: Any) -> str:
    """Move windows that overhang back inside, as XLA does."""
    return graph.add("Min", graph.add("Max", starts, graph.constant(0)), graph.sizes(room))


def _window(graph: Graph, x: Tensor, starts: str, axes: Any, sizes: Any) -> str:
    starts = _clamped(graph, starts, [x.shape[axis] - sizes[axis] for axis in axes])
    ends = graph.add("Add", starts, graph.sizes([sizes[axis] for axis in axes]))
    return graph.add("Slice", x, starts, ends, graph.constant(axes))


def _dynamic_slice(graph: Graph, result: Tensor, x: Tensor, *starts: Tensor, **_: Any) -> str:
    vector = graph.cast(_stack(graph, result, *starts, axis=0), np.int64)
    return _window(graph, x, vector, range(len(starts)), result.shape)


def _gather(graph: Graph, result: Tensor, x: Tensor, indices: Tensor, **parameters: Any) -> str:
    numbers, sizes = parameters["dimension_numbers"], parameters["slice_sizes"]
    indexed, shared = numbers.start_index_map, numbers.operand_batching_dims
    whole = [axis for axis in range(len(x.shape)) if axis not in indexed + shared]
    if any(sizes[axis] != x.shape[axis] for axis in whole):
        raise Unsupported("of parts of several axes")
    starts = graph.cast(indices, np.int64)
    room = [x.shape[axis] - sizes[axis] for axis in indexed]
    picks = [axis for axis in range(len(result.shape)) if axis not in numbers.offset_dims]
    if not picks:
        found = graph.reshape(_window(graph, x, starts, indexed, sizes), result.shape)
    elif set(indexed) == set(numbers.collapsed_slice_dims) and (
        numbers.start_indices_batching_dims == tuple(range(len(shared)))
    ):
        table = graph.transpose(x, [*shared, *indexed, *whole])
        found = graph.add("GatherND", table, _clamped(graph, starts, room), batch_dims=len(shared))
        found = graph.transpose(found, np.argsort([*picks, *numbers.offset_dims]))
    else:
        raise Unsupported("of many windows")
    if parameters["mode"] != GatherScatterMode.FILL_OR_DROP:
        return found
    inside = graph.cast(graph.add("Equal", starts, _clamped(graph, starts, room)), np.int32)
    inside = graph.cast(graph.add("ReduceMin", inside, graph.constant([-1])), bool)
    aligned = [size if axis in picks else 1 for axis, size in enumerate(result.shape)]
    fill = graph.constant(parameters["fill_value"], result.dtype)
    return graph.add("Where", graph.reshape(inside, aligned), found, fill)


# Matrix products, convolutions and pooling.


def _dot(
    graph: Graph, result: Tensor, x: Tensor, y: Tensor, *, dimension_numbers: Any, **_: Any
) -> str:
    (x_summed, y_summed), (x_shared, y_shared) = (map(tuple, pair) for pair in dimension_numbers)
    operands = [t if t.dtype == result.dtype else graph.cast(t, result.dtype) for t in (x, y)]
    rank = len(x.shape)
    if (x_summed, y_summed, x_shared, len(y.shape)) == ((rank - 1,), (0,), (), 2):
        return graph.add("MatMul", *operands)
    left, right = ascii_lowercase[:rank], list(ascii_lowercase[rank : rank + len(y.shape)])
    for x_axis, y_axis in zip(x_summed + x_shared, y_summed + y_shared, strict=True):
        right[y_axis] = left[x_axis]
    kept = [left[axis] for axis in x_shared]
    kept += [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return graph.add("Einsum", *operands, equation=f"{left},{''.join(right)}->{''.join(kept)}")


def _pads(padding: Any) -> list[int]:
    pads = [int(pair[side]) for side in (0, 1) for pair in padding]
    if min(pads) < 0:
        raise Unsupported("with negative padding")
    return pads


def _convolve(graph: Graph, result: Tensor, x: Tensor, kernel: Tensor, **parameters: Any) -> str:
    if set(parameters["lhs_dilation"]) != {1} or parameters["batch_group_count"] != 1:
        raise Unsupported("as a transposed convolution")
    x_order, kernel_order, result_order = parameters["dimension_numbers"]
    convolved = graph.add(
        "Conv",
        graph.transpose(x, x_order),
        graph.transpose(kernel, kernel_order),
        strides=parameters["window_strides"],
        pads=_pads(parameters["padding"]),
        dilations=parameters["rhs_dilation"],
        group=parameters["feature_group_count"],
    )
    return graph.transpose(convolved, np.argsort(result_order))


def _pool(operator: str, graph: Graph, result: Tensor, x: Tensor, **parameters: Any) -> str:
    window, strides = parameters["window_dimensions"], parameters["window_strides"]
    padding = parameters["padding"]
    axes = range(len(x.shape))
    pooled = [a for a in axes if (window[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    if not pooled:
        return x.name
    if len(pooled) > 3 or {*parameters["base_dilation"], *parameters["window_dilation"]} != {1}:
        raise Unsupported("with dilation, or over more than three axes")
    # ONNX pools the trailing axes of [batch, channel, ...].
    others = [axis for axis in axes if axis not in pooled]
    images = math.prod(x.shape[axis] for axis in others)
    stacked = graph.reshape(
        graph.transpose(x, others + pooled), [images, 1, *(x.shape[axis] for axis in pooled)]
    )
    is_sum = operator == "AveragePool"
    found = graph.add(
        operator,
        stacked,
        kernel_shape=[window[axis] for axis in pooled],
        strides=[strides[axis] for axis in pooled],
        pads=_pads([padding[axis] for axis in pooled]),
        **({"count_include_pad": 1} if is_sum else {}),
    )
    if is_sum:
        found = graph.add("Mul", found, graph.constant(math.prod(window), result.dtype))
    found = graph.reshape(found, [result.shape[axis] for axis in others + pooled])
    return graph.transpose(found, np.argsort(others + pooled))


RULES: dict[str, Rule] = {
    # Elementwise primitives and reductions.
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
    # Primitives that move values about without changing them.
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda g, _, *parts, dimension: g.add("Concat", *parts, axis=dimension),
    "dim_as_value": _size_as_value,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda g, result, x, **_: g.reshape(x, result.shape),
    "stack": _stack,
    "tile": lambda g, _, x, *, reps: g.add("Tile", x, g.sizes(reps)),
    "transpose": lambda g, _, x, *, permutation: g.transpose(x, permutation),
    "unstack": _unstack,
    # Matrix products, convolutions and pooling.
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "reduce_window_max": partial(_pool, "MaxPool"),
    "reduce_window_sum": partial(_pool, "AveragePool"),
}
