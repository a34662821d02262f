"""Makes SIGTERM finish the recordings, and raise SystemExit in a program that has no handler of its own.

Only the main thread can set a handler. One that C code has set is never replaced.
"""

import logging
import math
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

from headrace.core.process.deadline import run_within
from headrace.core.process.signals import on_main_thread, os_handler, swap_python_handler

logger = logging.getLogger("headrace")

# A scheduler signals the whole job, and a launcher passes its own signal on, so SIGTERM often comes twice. A second
# one within this time is ignored, since it would break into the clean-up that the first began.
_IGNORE_REPEATS_S = 30.0
# Slurm and Kubernetes kill a job 30 s after the signal, and the user's own handler needs its share of that.
_FLUSH_S = 20.0

_flushers: list["FlushOnSigterm"] = []
_unwinders: list["UnwindOnSigterm"] = []


def _forget_parents_callbacks() -> None:
    _flushers.clear()
    _unwinders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_callbacks)


class _Handler:
    """Installs itself as the SIGTERM handler.

    Off the main thread it cannot be removed. That is harmless: with nothing to flush or unwind it passes the signal on.
    """

    def __init__(self, earlier: Callable[[int, FrameType | None], object] | None) -> None:
        """`earlier` is the user's handler, or None for the default action."""
        self._earlier = earlier
        self._raised_at = -math.inf
        if earlier:
            swap_python_handler(signal.SIGTERM, self)
        else:
            signal.signal(signal.SIGTERM, self)
        self._os_handler = os_handler(signal.SIGTERM)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _flushers:
            _flush_all()
        if self._earlier:
            self._earlier(number, frame)
        elif not _unwinders:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif time.monotonic() - self._raised_at > _IGNORE_REPEATS_S:
            self._raised_at = time.monotonic()
            raise SystemExit(number)

    def remove_if_idle(self) -> None:
        if _flushers:
            return
        if self._earlier:
            swap_python_handler(signal.SIGTERM, self._earlier)
        elif not _unwinders and os_handler(signal.SIGTERM) == self._os_handler:
            # If C code has installed a handler since, this one must stay, because that handler may call it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _flush_all() -> None:
    """A failure is logged and not raised, since the signal must still have its effect."""

    def flush_each(waiting: list[FlushOnSigterm]) -> None:
        while waiting:
            try:
                waiting[0].flush()
            except Exception as error:
                logger.error("A recording could not be finished at SIGTERM: %s", error)
            del waiting[0]

    waiting = list(_flushers)
    run_within(partial(flush_each, waiting), _FLUSH_S)
    if waiting:
        logger.error("A recording could not be finished within %g s of SIGTERM.", _FLUSH_S)


def _replace_the_default() -> None:
    """Installs the handler, unless Python or C code has set one."""
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not os_handler(signal.SIGTERM):
        _Handler(None)


def _remove_if_idle() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if on_main_thread() and isinstance(handler, _Handler):
        handler.remove_if_idle()


class UnwindOnSigterm:
    """Until `close()`, SIGTERM raises SystemExit in a program that has no handler of its own."""

    def __init__(self) -> None:
        _unwinders.append(self)
        if on_main_thread():
            _replace_the_default()

    def close(self) -> None:
        if self in _unwinders:
            _unwinders.remove(self)
        _remove_if_idle()


class FlushOnSigterm:
    """Until `close()`, SIGTERM first calls `flush`, and then does what it would have done."""

    def __init__(self, flush: Callable[[], object]) -> None:
        self.flush = flush
        _flushers.append(self)
        if not on_main_thread():
            return
        earlier = signal.getsignal(signal.SIGTERM)
        if not callable(earlier):
            _replace_the_default()
        elif not isinstance(earlier, _Handler):
            _Handler(earlier)

    def close(self) -> None:
        if self in _flushers:
            _flushers.remove(self)
        _remove_if_idle()


def hear_sigterm() -> None:
    """Unblocks SIGTERM in an actor of the embedded Ray. Otherwise the actor and its envs' processes would ignore it."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
