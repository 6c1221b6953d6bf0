"""Reading a function's bytecode, to see which names it uses."""

import dis
from collections.abc import Iterator
from types import CodeType


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Its own, and then those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)
