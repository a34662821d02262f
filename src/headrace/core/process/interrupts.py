"""Keeps Ctrl-C, and the other signals whose handlers raise or save, from landing in the middle of a change.

Python runs a handler on the main thread, between any two bytecodes. Inside `with deferred_signals:` the handler waits
instead for the end of the block, or for `deferred_signals.deliver()`.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple, TypeAlias

from headrace.core.process.signals import Interruption, on_main_thread, swap_python_handler

# The public wrapper converts to and from enums, which would cost 50 microseconds a batch.
from _signal import getsignal  # isort: skip

_Handler: TypeAlias = Callable[[int, FrameType | None], object]

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [int(number) for name, number in signal.Signals.__members__.items() if name in _NAMES]
_BREAK_AFTER_S = 1.0
_INSIST_AFTER_S = 10.0


class _Deferred(NamedTuple):
    """Stands in for the user's handler. Outside the block it only calls that, so it is harmless if left installed."""

    handler: _Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        deferred_signals.note(self.handler, number, frame)


class SignalDeferral:
    """Defers signal handlers for the length of a `with` block. It may be nested, and acts on the main thread only."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also called in a forked child, which will never leave its parent's block."""
        self._depth = 0
        self._pending: dict[int, tuple[_Handler, FrameType | None]] = {}
        self._pending_since = 0.0
        self._breakable = False
        self._interruption: Interruption | None = None

    def __enter__(self) -> None:
        if not on_main_thread():
            return
        if not self._depth:
            for number in _SIGNALS:
                handler = getsignal(number)
                if callable(handler) and type(handler) is not _Deferred:
                    swap_python_handler(number, _Deferred(handler))
        self._depth += 1

    def __exit__(self, *exc_info: object) -> None:
        if not on_main_thread() or not self._depth:
            return
        self._depth -= 1
        if not self._depth:
            for number in _SIGNALS:
                handler = getsignal(number)
                if type(handler) is _Deferred:
                    swap_python_handler(number, handler.handler)
            self._run_pending()

    def note(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        """Defers a signal. But if an earlier one has waited for 10 s, the block is stuck, and this one runs at once."""
        if not self._depth or (self._pending and time.monotonic() - self._pending_since > _INSIST_AFTER_S):
            self._pending.pop(number, None)
            handler(number, frame)
            return
        if not self._pending:
            self._pending_since = time.monotonic()
        self._pending[number] = handler, frame
        if self._breakable:
            self._break_in_later()

    def deliver(self) -> None:
        """Runs the handlers that are waiting. Call it where the state is consistent, and no lock is held."""
        if self._pending and self._depth == 1 and on_main_thread():
            self._run_pending()

    def _run_pending(self) -> None:
        if self._pending:
            number = next(iter(self._pending))
            handler, frame = self._pending.pop(number)
            try:
                handler(number, frame)
            finally:
                self._run_pending()

    @contextmanager
    def breakable(self) -> Iterator[None]:
        """Wraps the user's code, which may never return. A signal waits a second for that code, and then breaks in."""
        if not (self._depth and on_main_thread()):
            yield
            return
        self._breakable = True
        try:
            if self._pending:
                self._break_in_later()
            yield
        finally:
            self._breakable = False
            interruption = self._interruption
            self._interruption = None
            if interruption:
                interruption.close()

    def _break_in_later(self) -> None:
        if self._interruption is None and Interruption.is_possible:
            self._interruption = Interruption(_BREAK_AFTER_S, self._break_in)
            self._interruption.start()

    def _break_in(self) -> None:
        if self._breakable:
            self._run_pending()


deferred_signals = SignalDeferral()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=deferred_signals.reset)
