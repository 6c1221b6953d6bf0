"""An ONNX graph under construction."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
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
