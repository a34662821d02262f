"""Changes Python's signal handlers, and keeps those that C code has installed.

Python does not see a handler from C, such as faulthandler's, MPI's or a JVM's, and `signal.signal` overwrites it.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable

# The public wrappers convert to and from enums, which would cost 50 microseconds a batch.
from _signal import SIG_DFL  # isort: skip
from _signal import signal as _set_python_handler  # isort: skip

# Room for a `struct sigaction` of any system. It is only ever handed back, so its fields do not matter.
_Action = ctypes.c_uint64 * 32

# PyDLL keeps the GIL. Giving it up for so short a call would let another thread take it for milliseconds.
_sigaction: Callable[..., int] = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: -1
_get_os_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def os_handler(number: int) -> int:
    """The address of the function that the system calls for this signal. 0 stands for the default action."""
    return int(_get_os_handler(int(number)))


def swap_python_handler(number: int, handler: object) -> None:
    """Changes only what Python runs once the signal reaches it. The system goes on calling the same C function."""
    action = _Action()
    saved = _sigaction(number, None, action) == 0
    try:
        _set_python_handler(number, handler)
    finally:
        if saved:
            _sigaction(number, action, None)


def on_main_thread() -> bool:
    """Only the main thread can set a handler, and only there do handlers run."""
    return threading.get_ident() == threading.main_thread().ident


class Interruption:
    """After `delay_s`, calls `handler` on the main thread in the middle of whatever runs there, unless it is closed.

    It borrows SIGURG. SIGALRM is often the user's, and a SIGURG that comes too late is ignored by default.
    """

    is_possible = hasattr(signal, "pthread_kill")

    def __init__(self, delay_s: float, handler: Callable[[], None]) -> None:
        """Call it on the main thread, and then `start`."""
        self._timer = threading.Timer(delay_s, signal.pthread_kill, (threading.get_ident(), signal.SIGURG))
        self._os_action = _Action()
        self._has_os_action = _sigaction(signal.SIGURG, None, self._os_action) == 0
        self._python_handler = _set_python_handler(signal.SIGURG, lambda number, frame: handler())

    def start(self) -> None:
        self._timer.start()

    def close(self) -> None:
        """Gives SIGURG back, to Python's handler and to C's."""
        self._timer.cancel()
        try:
            # Python has None for a handler that was there before it started.
            _set_python_handler(signal.SIGURG, SIG_DFL if self._python_handler is None else self._python_handler)
        finally:
            if self._has_os_action:
                _sigaction(signal.SIGURG, self._os_action, None)
