"""Turning an error from tracing a user's code into one that names the class, line and key."""

import dis
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from jaxrl.config.schema import Config
from jaxrl.support.components import Component, Components
from jaxrl.support.errors import InputError, describe_error, users_frames, where

_NEEDS_A_PYTHON_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.TracerArrayConversionError,
)


@contextmanager
def explaining_user_errors(components: Components, config: Config) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if not any(component.is_users for component in components):
            raise
        raise InputError(_explain(error, components.algorithm, config)) from error


def _explain(error: Exception, algorithm: Component, config: Config) -> str:
    if not algorithm.is_users:
        return (
            f"The environment, network or optimiser cannot be compiled: {describe_error(error)}. "
            "`jaxrl check-env` explains the usual mistakes in environments."
        )
    name = algorithm.short_name
    if isinstance(error, _NEEDS_A_PYTHON_VALUE) and (keys := _keys_read(error, config)):
        return (
            f"{name} uses {' or '.join(keys)} as a Python value{where(error)}. Real-valued keys "
            "are traced, so that they can be swept and annealed. Use jnp.where in place of `if`, "
            "or make the key a bool or an int."
        )
    return f"{name} cannot be compiled: {describe_error(error)}."


def _keys_read(error: Exception, config: Config) -> list[str]:
    """The traced keys that the failing line reads, or else that its function does."""
    for frame, line in users_frames(error)[-1:]:
        reads = [
            (operation.positions and operation.positions.lineno, f"algorithm.{operation.argval}")
            for operation in dis.get_instructions(frame.f_code)
            if operation.opname == "LOAD_ATTR" and operation.argval in config.algorithm.traced()
        ]
        return sorted({key for at, key in reads if at == line} or {key for _, key in reads})
    return []
