"""Checks arrays against the shapes and dtypes in their annotations, whenever a function is called.

Nothing else is checked: an array may be JAX's, NumPy's or a mere `ShapeDtypeStruct`. jaxtyping's
own import hook wraps every nested function each time that it is defined, which slows tracing.
"""

import functools
import inspect
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any, get_args, get_origin

from jaxtyping import AbstractArray, jaxtyped


def has_shape(annotation):
    if get_origin(annotation) is tuple:
        return ... not in get_args(annotation) and any(map(has_shape, get_args(annotation)))
    return inspect.isclass(annotation) and issubclass(annotation, AbstractArray)


def check(annotation, value, name):
    if get_origin(annotation) is tuple:
        for part, item in zip(get_args(annotation), value, strict=True):
            if has_shape(part):
                check(part, item, name)
    elif hasattr(value, "dtype") and not isinstance(
        value, annotation.dtype[Any, annotation.dim_str]
    ):
        raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, not {annotation.__name__}")


def kind_of(value):
    return (
        (value.shape, value.dtype)
        if hasattr(type(value), "dtype") and hasattr(value, "shape")
        else None
    )


def checked(function):
    shaped = {name: kind for name, kind in function.__annotations__.items() if has_shape(kind)}
    if not shaped:
        return function
    signature, passed = inspect.signature(function), set()

    @functools.wraps(function)
    def call(*arguments, **keywords):
        # Some functions are called on every tick, and checking takes longer than they do.
        kinds = tuple(map(kind_of, (*arguments, *keywords.values())))
        if kinds in passed and any(kinds):
            return function(*arguments, **keywords)
        with jaxtyped("context"):  # Within one call, axes of the same name must agree.
            for name, value in signature.bind(*arguments, **keywords).arguments.items():
                if name in shaped:
                    check(shaped[name], value, f"{function.__qualname__}'s {name}")
            result = function(*arguments, **keywords)
            if "return" in shaped:
                check(shaped["return"], result, f"{function.__qualname__}'s result")
        passed.add(kinds)
        return result

    return call


class CheckingImporter(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name.startswith("jaxrl.") else None
        if spec is not None:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)

        def own(holder):
            members = vars(holder).items()
            return [x for x in members if getattr(x[1], "__module__", None) == module.__name__]

        for holder in (module, *(kind for _, kind in own(module) if inspect.isclass(kind))):
            for name, member in own(holder):
                if inspect.isfunction(member) and not name.startswith("__"):
                    setattr(holder, name, checked(member))


def install():
    sys.meta_path.insert(0, CheckingImporter)
