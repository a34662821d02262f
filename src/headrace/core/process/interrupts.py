"""Keeps Ctrl-C, and the other signals whose handlers raise or save, from landing in the middle of a change.

Python runs a handler on the main thread, between any two bytecodes. Inside `with deferred_signals:` the handler waits
instead for the end of the block, or for `deferred_signals.deliver()`.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple, TypeAlias

from headrace.core.process.signals import borrow, swap_python_handler

# The public wrapper converts to and from enums, which would cost 50 microseconds a batch.
from _signal import getsignal  # isort: skip

_Handler: TypeAlias = Callable[[int, FrameType | None], object]

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [int(number) for name, number in signal.Signals.__members__.items() if name in _NAMES]
_BREAK_AFTER_S = 1.0
_INSIST_AFTER_S = 10.0


class _Deferred(NamedTuple):
    """Stands in for a handler. Outside a hold it only passes the signal on, so one that is left behind is harmless."""

    handler: _Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        deferred_signals.note(self.handler, number, frame)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class SignalDeferral:
    """Defers signal handlers for the length of a `with` block. It may be nested, and acts on the main thread only."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """For a forked child, which will never leave its parent's block."""
        self._depth = 0
        self._pending: dict[int, tuple[_Handler, FrameType | None]] = {}
        self._pending_since = 0.0
        self._breakable = False
        self._alarm: tuple[threading.Timer, Callable[[], None]] | None = None

    def __enter__(self) -> None:
        if not _on_main_thread():
            return
        if not self._depth:
            for number in _SIGNALS:
                if callable(handler := getsignal(number)) and type(handler) is not _Deferred:
                    swap_python_handler(number, _Deferred(handler))
        self._depth += 1

    def __exit__(self, *exc_info: object) -> None:
        if not _on_main_thread() or not self._depth:
            return
        self._depth -= 1
        if not self._depth:
            for number in _SIGNALS:
                if type(handler := getsignal(number)) is _Deferred:
                    swap_python_handler(number, handler.handler)
            self._run_pending()

    def note(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        """A signal that comes again after a long wait is let through, since something is stuck."""
        if not self._depth or (self._pending and time.monotonic() - self._pending_since > _INSIST_AFTER_S):
            self._pending.pop(number, None)
            handler(number, frame)
            return
        if not self._pending:
            self._pending_since = time.monotonic()
        self._pending[number] = handler, frame
        if self._breakable:
            self._set_alarm()

    def deliver(self) -> None:
        """Runs the handlers that are waiting. Call it where all is in order, and no lock is held."""
        if self._pending and self._depth == 1 and _on_main_thread():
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
        """For the user's code, which may never return. A signal waits a second for it, and then breaks in."""
        if not (self._depth and _on_main_thread()):
            yield
            return
        self._breakable = True
        try:
            if self._pending:
                self._set_alarm()
            yield
        finally:
            self._breakable = False
            if self._alarm:
                timer, give_back_sigurg = self._alarm
                self._alarm = None
                timer.cancel()
                give_back_sigurg()

    def _set_alarm(self) -> None:
        """SIGURG is ignored by default, so one that comes too late does no harm."""
        if self._alarm is None and hasattr(signal, "pthread_kill"):
            timer = threading.Timer(_BREAK_AFTER_S, signal.pthread_kill, (threading.get_ident(), signal.SIGURG))
            self._alarm = timer, borrow(signal.SIGURG, self._break_in)
            timer.start()

    def _break_in(self, number: int, frame: FrameType | None) -> None:
        if self._breakable:
            self._run_pending()


deferred_signals = SignalDeferral()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=deferred_signals.reset)
