"""Trace a function with a symbolic batch size, and walk its jaxpr."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from onnx import helper

from jaxrl import __version__
from jaxrl.numerics import jaxprs
from jaxrl.policy.onnx.rules import (
    BATCH,
    RULES,
    Graph,
    Tensor,
    Unsupported,
    element_type,
    stored_dtype,
)
from jaxrl.support.errors import InputError

# Old enough for onnxruntime 1.14. The onnx package's default is newer than most runtimes read.
_OPSET = 18
_IR_VERSION = 8


def to_onnx(
    function: Callable[..., Sequence[jax.Array]],
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    output_names: Sequence[str],
    draws: Mapping[str, int] = {},
) -> onnx.ModelProto:
    """Translate `function(**inputs)`, which treats each row of a batch by itself.

    Each input's shape includes a leading batch axis, whose given size is ignored. Arrays that
    the function closes over become the model's weights. Half precision becomes float32.

    `function` also gets a row of random numbers for each of `draws`, which has how many are to be
    `uniform` and how many `normal`. The model draws them itself.
    """
    if clash := set(inputs) & set(output_names):
        raise InputError(f"ONNX cannot give an input and an output one name: {min(clash)!r}.")

    def on_batch(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(function(**dict(zip([*inputs, *draws], arrays, strict=True))))

    def on_row(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(result[0] for result in on_batch(*(array[None] for array in arrays)))

    batch = jax.export.symbolic_shape(BATCH)
    shapes = [jax.ShapeDtypeStruct((*batch, *s.shape[1:]), s.dtype) for s in inputs.values()]
    shapes += [jax.ShapeDtypeStruct((*batch, size), np.float32) for size in draws.values()]
    names = list(inputs), list(draws), output_names
    try:
        return _build(jax.make_jaxpr(on_batch)(*shapes), *names)
    except Exception:
        # Without a real batch size, code that hands its shapes to NumPy fails in many ways, and
        # JAX turns strided slices into general gathers. Under vmap the function sees one row,
        # at the price of a wordier graph. Any other fault is raised again.
        pass
    return _build(jax.make_jaxpr(jax.vmap(on_row))(*shapes), *names)


def _build(
    traced: ClosedJaxpr, input_names: list[str], draws: list[str], output_names: Sequence[str]
) -> onnx.ModelProto:
    graph = Graph(batched_input=input_names[0])
    arguments = [
        _tensor(name, variable.aval)
        for name, variable in zip(input_names + draws, traced.jaxpr.invars, strict=True)
    ]
    for kind, like in zip(draws, arguments[len(input_names) :], strict=True):
        blank = graph.add("ConstantOfShape", graph.sizes(like.shape))
        ends: Any = {"low": 2.0**-24, "high": 1 - 2.0**-23} if kind == "uniform" else {}
        graph.nodes.append(helper.make_node(f"Random{kind.title()}Like", [blank], [kind], **ends))
    outputs = []
    for name, result in zip(output_names, _translate(graph, traced, arguments), strict=True):
        tensor = _in_graph(graph, result)
        graph.nodes.append(helper.make_node("Identity", [tensor.name], [name]))
        outputs.append(_declare(name, tensor))
    declared = [_declare(argument.name, argument) for argument in arguments[: len(input_names)]]
    used = {name for node in graph.nodes for name in node.input}
    weights = [constant for constant in graph.constants if constant.name in used]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", declared, outputs, weights),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jaxrl",
        producer_version=__version__,
    )
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.shape_inference.InferenceError as error:
        raise InputError(f"This policy cannot be written as ONNX: {error}") from error
    return model


def _translate(graph: Graph, program: Any, arguments: Sequence[Any]) -> list[Any]:
    """Each value is a `Tensor` or, if no input bears on it, an array computed here and now."""
    jaxpr, constants = jaxprs.opened(program)
    values = dict(zip(jaxpr.constvars, constants, strict=True))
    values |= zip(jaxpr.invars, arguments, strict=True)

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
        return values[variable]

    for equation in jaxprs.needed(jaxpr):
        results = _apply(graph, equation, list(map(read, jaxprs.operands(equation))))
        values |= zip(equation.outvars, results, strict=True)
    return [read(variable) for variable in jaxpr.outvars]


def _apply(graph: Graph, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    primitive, parameters = equation.primitive, equation.params
    if (inner := jaxprs.called(equation)) is not None:
        return _translate(graph, inner, operands)
    if primitive.name == "cond" and not isinstance(operands[0], Tensor):
        return _translate(graph, parameters["branches"][int(operands[0])], operands[1:])
    shapes: list[Any] = [variable.aval for variable in equation.outvars]
    if not (
        primitive.name == "dim_as_value"
        or any(isinstance(operand, Tensor) for operand in operands)
        or any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape.shape)
    ):
        computed = primitive.bind(*operands, **parameters)
        return list(computed) if primitive.multiple_results else [computed]
    try:
        if primitive.name not in RULES:
            raise Unsupported
        tensors = [_in_graph(graph, operand) for operand in operands]
        names = RULES[primitive.name](graph, _tensor("", shapes[0]), *tensors, **parameters)
    except Unsupported as error:
        operation = f"{primitive.name!r} {error}".strip()
        scope = str(equation.source_info.name_stack)
        raise InputError(
            f"This policy cannot be written as ONNX: it uses JAX's operation {operation}"
            f"{f' in {scope}' if scope else ''}, for which jaxrl has no translation."
        ) from None
    return list(map(_tensor, [names] if isinstance(names, str) else names, shapes))


def _tensor(name: str, like: Any) -> Tensor:
    return Tensor(name, tuple(like.shape), stored_dtype(like.dtype))


def _in_graph(graph: Graph, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    return _tensor(graph.constant(array, array.dtype), array)


def _declare(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return helper.make_tensor_value_info(name, element_type(tensor.dtype), shape)
