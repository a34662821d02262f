"""Changes Python's signal handlers, and keeps those that C code has installed.

Python does not see a handler from C, such as faulthandler's, MPI's or a JVM's, and `signal.signal` overwrites it.
"""

import ctypes
import os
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


def borrow(number: int, handler: object) -> Callable[[], None]:
    """Gives the signal to `handler` alone. Returns the function that gives it back, to Python's handler and to C's."""
    action = _Action()
    saved = _sigaction(number, None, action) == 0
    earlier = _set_python_handler(number, handler)

    def give_back() -> None:
        try:
            # Python has None for a handler that was there before it started.
            _set_python_handler(number, SIG_DFL if earlier is None else earlier)
        finally:
            if saved:
                _sigaction(number, action, None)

    return give_back
