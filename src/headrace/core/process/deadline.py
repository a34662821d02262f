"""Gives up on a call that may never return."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from headrace.core.process.signals import Interruption, on_main_thread


class _DeadlinePassed(BaseException):
    """Not an Exception, so that the code that it interrupts does not take it for an error of its own."""


def run_within(function: Callable[[], None], timeout_s: float) -> None:
    """Returns when `function` does, or after `timeout_s`.

    Called on the main thread, it runs `function` there, since no other thread can set signal handlers or open windows.
    """
    if not (on_main_thread() and Interruption.is_possible):
        thread = threading.Thread(target=function, name="headrace-probe", daemon=True)
        thread.start()
        thread.join(timeout_s)
        return
    running = True
    deadline = time.monotonic() + timeout_s

    def interrupt() -> None:
        if running and time.monotonic() >= deadline:
            raise _DeadlinePassed

    with closing(Interruption(timeout_s, interrupt)) as interruption, suppress(_DeadlinePassed):
        try:
            interruption.start()
            function()
        finally:
            running = False
