"""Makes SIGTERM unwind the stack, in a program that has no handler of its own."""

import math
import os
import signal
import threading
import time
from types import FrameType

# A scheduler signals the whole job, and a launcher passes its own signal on. The second must not end the clean-up.
_ECHO_S = 30.0


class UnwindOnSigterm:
    """Only the main thread can set a handler. One that outlasts `close()`, or is forked, acts as the default does."""

    def __init__(self) -> None:
        self._pid: int | None = os.getpid()
        self._raised_at = -math.inf
        earlier = signal.getsignal(signal.SIGTERM)
        if earlier is signal.SIG_DFL or isinstance(earlier, UnwindOnSigterm):
            self._set(self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._pid != os.getpid():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif time.monotonic() - self._raised_at > _ECHO_S:
            self._raised_at = time.monotonic()
            raise SystemExit(number)

    def _set(self, handler: "UnwindOnSigterm | signal.Handlers") -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    def _is_set(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def close(self) -> None:
        self._pid = None
        if self._is_set():
            self._set(signal.SIG_DFL)
