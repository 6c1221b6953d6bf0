"""Checks arrays against the shapes and dtypes in their annotations, whenever a function is called.

Only those are checked: an array may be JAX's, NumPy's or a mere `ShapeDtypeStruct`.
"""

import functools
import inspect
from typing import Any, get_args, get_origin

from jaxtyping import AbstractArray

PACKAGES = ["returns", "numerics", "networks", "algorithms", "core", "envs.jax", "envs.actions"]
PACKAGES += ["envs.spaces", "drivers.chunk", "drivers.compiled", "policy"]


def check(annotation, value):
    if get_origin(annotation) is tuple and isinstance(value, tuple):
        if ... not in (parts := get_args(annotation)):
            for part, item in zip(parts, value, strict=True):
                check(part, item)
    elif inspect.isclass(annotation) and issubclass(annotation, AbstractArray):
        is_array = hasattr(value, "shape") and hasattr(value, "dtype")
        if is_array and not isinstance(value, annotation.dtype[Any, annotation.dim_str]):
            raise TypeError(f"{value.dtype}{list(value.shape)} is no {annotation.__name__}")


def checked(function):
    """For jaxtyping, which makes the axes of one call agree."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            check(signature.parameters[name].annotation, value)
        result = function(*arguments, **keywords)
        check(signature.return_annotation, result)
        return result

    return call
