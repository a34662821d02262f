"""The names that a function's code mentions, from which Headrace finds the globals that it may use."""

from collections.abc import Iterator
from types import CodeType


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of each function, class and comprehension that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def code_names(code: CodeType) -> list[str]:
    """The global and attribute names that the code uses, in their order."""
    return [name for part in with_inner(code) for name in part.co_names]
