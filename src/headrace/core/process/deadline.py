"""Gives up on a call that may never return."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress


class _Late(BaseException):
    """Not an Exception, so that the code that it interrupts does not take it for an error of its own."""


def run_within(function: Callable[[], None], timeout_s: float) -> None:
    """Returns when `function` does, or after `timeout_s`. Called on the main thread, it runs `function` there.

    Signal handlers and windows can be made on no other.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        thread = threading.Thread(target=function, name="headrace-probe", daemon=True)
        thread.start()
        thread.join(timeout_s)
        return
    running = True

    def interrupt(number: int, frame: object) -> None:
        if running and time.monotonic() >= deadline:
            raise _Late

    # SIGALRM is often the user's. SIGURG is ignored by default, so one that comes too late does no harm.
    deadline, earlier = time.monotonic() + timeout_s, signal.signal(signal.SIGURG, interrupt)
    timer = threading.Timer(timeout_s, signal.pthread_kill, (threading.get_ident(), signal.SIGURG))
    try:
        with suppress(_Late):
            try:
                timer.start()
                function()
            finally:
                running = False
    finally:
        timer.cancel()
        signal.signal(signal.SIGURG, earlier or signal.SIG_DFL)
