"""Runs a user's coroutines on one lasting event loop, for callers on other threads."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future

_CLOSE_S = 5.0


async def _called(function: Callable[[], object]) -> object:
    result = function()
    return await result if inspect.isawaitable(result) else result


class EventLoop:
    """An asyncio loop on a thread of its own, which starts at the first `submit`."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[[], object]) -> Future[object]:
        """Calls `function` on the loop, and awaits its result if that can be awaited."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=_serve, args=(self._loop,), name="headrace-loop", daemon=True)
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(_called(function), self._loop)

    def close(self) -> None:
        """Cancels the loop's tasks, and ends its thread."""
        if self._loop and self._thread:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_CLOSE_S)
            self._loop = None
            self._thread = None


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # On the way out, it cancels what is left and closes the loop.
        loop.run_forever()
