"""Keeps a SIGTERM for the whole job away from the embedded Ray, which ends when the learner's process ends it.

At SIGTERM a raylet kills its workers at once, before they can finish their recordings or hand over their replay.
"""

import importlib
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from headrace.cluster import ray_internals


@contextmanager
def shielded_from_sigterm() -> Iterator[None]:
    """Start Ray in this block. Its processes inherit this thread's signal mask, which is how Ray evades Ctrl-C."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        # `ray.shutdown()` would wait a second for each in vain, and then leave the raylet's children behind.
        for process in ray_internals.own_processes():
            process.terminate = partial(_kill_with_descendants, process.pid)


def _kill_with_descendants(pid: int) -> None:
    psutil = importlib.import_module("psutil")  # Ray brings its own.
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        parent.suspend()  # So that it starts no further child.
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
