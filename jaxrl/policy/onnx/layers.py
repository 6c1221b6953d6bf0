"""Rules for matrix products, convolutions and pooling."""

import math
from functools import partial
from string import ascii_lowercase
from typing import Any

import numpy as np

from jaxrl.policy.onnx.graph import Graph, Rule, Tensor, Unsupported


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
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "reduce_window_max": partial(_pool, "MaxPool"),
    "reduce_window_sum": partial(_pool, "AveragePool"),
}
