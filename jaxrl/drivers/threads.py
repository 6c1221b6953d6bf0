"""Doing a driver's work in other threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import jax

T = TypeVar("T")

_OF_EACH_THREAD: tuple[Any, ...] = (
    *(jax.debug_nans, jax.debug_infs, jax.default_device),
    *(jax.enable_x64, jax.default_matmul_precision, jax.numpy_rank_promotion),
)


class Threads:
    """Each call runs with the JAX settings of the thread that submitted it."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "jaxrl-xla")

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        values = [setting.value for setting in _OF_EACH_THREAD]

        def call() -> T:
            with ExitStack() as stack:
                for setting, value in zip(_OF_EACH_THREAD, values, strict=True):
                    if setting.value != value:
                        stack.enter_context(setting(value))
                return function(*arguments)

        return self._pool.submit(call)

    def close(self, waits: bool = False) -> None:
        self._pool.shutdown(waits, cancel_futures=not waits)
