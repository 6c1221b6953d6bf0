"""Rules for primitives that move values about without changing them."""

from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxrl.policy.onnx.graph import Graph, Rule, Tensor, Unsupported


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


RULES: dict[str, Rule] = {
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
}
