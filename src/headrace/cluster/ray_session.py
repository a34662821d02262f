"""Lets the user call `ray.shutdown()` at any moment, from any thread, while Headrace's threads use Ray.

Ray has no guard of its own. A call that meets a shutdown ends the process with status 1 and no message, and a call that
comes after one starts a new Ray with Ray's defaults. So the learner's process calls Ray only inside `with session:`,
and a shutdown waits until every thread has left that block.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from headrace.cluster import ray_internals
from headrace.core.errors import ResourceError

logger = logging.getLogger("headrace")

_LEAVE_S = 5.0
_LOOK_EVERY_S = 0.002


class RayShutDownError(ResourceError):
    """The Ray that a call was meant for has been shut down, or is about to be."""


class RaySession:
    """One life of Ray in this process, from `ray.init()` to `ray.shutdown()`.

    As a context manager it holds off that shutdown, or raises RayShutDownError if it has begun. A long wait inside the
    block must call `check`, or `check_ray`, several times a second.
    """

    def __init__(self, is_over: bool = False) -> None:
        self.is_over = is_over
        self._threads_inside: list[int] = []
        """A thread's id for each open block. The list has no lock, since signal handlers open blocks too."""

    def check(self) -> None:
        if self.is_over:
            raise RayShutDownError(
                "Ray was shut down while this stream or its workers were open. Save what you need, close them, and "
                "open new ones."
            )

    def __enter__(self) -> "RaySession":
        # The entry comes before the check, so that either `end` sees this thread or this thread sees `is_over`.
        self._threads_inside.append(threading.get_ident())
        if self.is_over:
            self.__exit__()
            self.check()
        return self

    def __exit__(self, *_: object) -> None:
        self._threads_inside.remove(threading.get_ident())

    def end(self) -> None:
        """Lets no more threads enter, and waits for those inside. It gives up on one that is stuck in a frozen Ray."""
        self.is_over = True
        deadline = time.monotonic() + _LEAVE_S
        while set(self._threads_inside) - {threading.get_ident()}:
            if time.monotonic() > deadline:
                logger.warning("Ray is shut down while a call to it has not returned in %g s.", _LEAVE_S)
                return
            time.sleep(_LOOK_EVERY_S)


_NOT_RUNNING = RaySession(is_over=True)
_lock = threading.RLock()
_current = _NOT_RUNNING


def current_session() -> RaySession:
    """The session of the running Ray. If no Ray is running, a session that is over."""
    global _current
    if _current is _NOT_RUNNING:
        with _lock:
            if _current is _NOT_RUNNING and ray.is_initialized():
                _current = RaySession()
                ray_internals.around_disconnect(_ending(_current, os.getpid()))
    return _current


@contextmanager
def _ending(session: RaySession, pid: int) -> Iterator[None]:
    global _current
    try:
        if os.getpid() == pid:  # A forked child has none of the threads that it would wait for.
            session.end()
        yield
    finally:
        _current = _NOT_RUNNING
