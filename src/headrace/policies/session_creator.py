"""Ties the context from a `session_creator` to the life of a policy."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TypeAlias

SessionCreator: TypeAlias = Callable[[], object]


def enter_session(session: object, construction: ExitStack, life: ExitStack) -> None:
    """Enters `session`, and leaves it to one of the two stacks to end it."""
    if hasattr(session, "close"):
        life.callback(session.close)
    # Scopes that set a default for the whole thread must not outlast the construction.
    if hasattr(session, "as_default"):
        if hasattr(session, "graph"):
            construction.enter_context(session.graph.as_default())
        construction.enter_context(session.as_default())
    elif isinstance(session, AbstractContextManager):
        (construction if "device" in type(session).__name__.lower() else life).enter_context(session)


class CloseWithSession:
    """Takes the place of a policy's `close`: closes the policy, and then its session, once."""

    def __init__(self, close: Callable[[], None] | None, session: ExitStack | None = None) -> None:
        self._close, self._session = close, session or ExitStack()

    def __call__(self) -> None:
        close, self._close = self._close, None
        with self._session:
            if close is not None:
                close()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of the policy does not own the session.
        return CloseWithSession, (self._close,)
