"""Ties what an object has started to that object, and to the process that made it."""

import atexit
import os
import threading
import warnings
import weakref
from collections.abc import Callable

from headrace.core.errors import ClosedError


class Lifetime:
    """Calls `close` at exit if nobody has, and never in a forked child, where it would end what the parent is using."""

    def __init__(self, name: str, close: Callable[[], object]) -> None:
        self._name = name
        self._close = close
        self._pid = os.getpid()
        self._finalizer: weakref.finalize[..., object] | None = None
        atexit.register(self.close)

    def watch(self, owner: object, stop: Callable[[], object], *, in_thread: bool) -> None:
        """If `owner` is dropped unclosed, warns and calls `stop`. Neither that nor `close` may refer to `owner`.

        The garbage collector runs on any thread and under any lock, so a `stop` that takes a lock needs `in_thread`.
        """
        self._finalizer = weakref.finalize(owner, self._dropped, stop, in_thread)
        self._finalizer.atexit = False

    def stop_watching(self) -> None:
        if self._finalizer:
            self._finalizer.detach()

    def _dropped(self, stop: Callable[[], object], in_thread: bool) -> None:
        if os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        if in_thread:
            threading.Thread(target=stop, name="headrace-close", daemon=False).start()
        else:
            stop()
        message = f"A {self._name} was dropped without close(), so it is being closed now. Use it in `with`."
        warnings.warn(message, ResourceWarning, stacklevel=1)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise ClosedError(
                f"This {self._name} belongs to process {self._pid}, and cannot be used in a forked child. "
                "With a DataLoader, pass num_workers=0: the stream has workers of its own, and prefetches."
            )

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:
            self.stop_watching()
            self._close()
