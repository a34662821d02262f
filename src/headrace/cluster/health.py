"""Notices that Ray itself has died or frozen. Ray says nothing: its calls just wait, or end the process."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

import ray

from headrace.cluster import ray_internals
from headrace.cluster.ray_session import RaySession, RayShutDownError, current_session
from headrace.core.errors import ResourceError

T = TypeVar("T")

SILENCE_S = 20.0
_EVERY_S = 1.0
_TICK_S = 0.1


def in_background(function: Callable[[], T]) -> Future[T]:
    """For a call into Ray that may never return. An executor's thread would then keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ray-call", daemon=True).start()
    return future


class _Watch:
    """Asks the GCS, and this node's raylet, every second."""

    def __init__(self, session: RaySession) -> None:
        self.session, self.holders = session, 0
        self.lost: str | None = None
        self.silent = False
        """Whether Ray was lost through silence, while this node's raylet still had its port."""
        self._gcs = ray_internals.gcs_client()
        here = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == here)  # type: ignore[no-untyped-call]
        self._raylet_address = node["NodeManagerAddress"], node["NodeManagerPort"]
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="headrace-watch", daemon=True)
        self._thread.start()

    def raylet_answers(self) -> bool:
        """Connects to its port and hangs up. A frozen raylet does not react to that, and a dead one refuses.

        Ray's own calls reach the raylet only about a stored object, and Ray ends a process that owns one when it learns
        of the raylet's death.
        """
        try:
            with socket.create_connection(self._raylet_address, _EVERY_S) as connection:
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
        except ConnectionRefusedError as error:
            if not self.session.is_over:
                self._lose(f"Ray's raylet on this node has died ({error})")
            return False
        except OSError:
            return False
        return True

    def _gcs_answers(self) -> bool:
        try:
            with suppress(RayShutDownError), self.session:
                self._gcs.internal_kv_exists(b"headrace", None, timeout=_EVERY_S)
        except ray.exceptions.RayError:
            return False
        return True

    def _run(self) -> None:
        silence = {"GCS": 0.0, "raylet on this node": 0.0}
        last = time.monotonic()
        while not (self._stopping.wait(_EVERY_S) or self.lost or self.session.is_over):
            answers = self._gcs_answers(), self.raylet_answers()
            # Time in which this process did not run either, as after Ctrl-Z, is not Ray's silence.
            elapsed, last = min(time.monotonic() - last, 3 * _EVERY_S), time.monotonic()
            for name, answered in zip(silence, answers, strict=True):
                silence[name] = 0.0 if answered else silence[name] + elapsed
                if silence[name] > SILENCE_S and not self.lost:
                    self.silent = True
                    self._lose(f"Ray's {name} has died or frozen: it gave no answer in {SILENCE_S:g} s")

    def _lose(self, why: str) -> None:
        self.lost = self.lost or f"{why}. Save what you need, close this stream, and open a new one."
        ray_internals.unhook_exceptions()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(5 * _EVERY_S)


_lock = threading.Lock()
_watch: _Watch | None = None


@contextmanager
def watching() -> Iterator[None]:
    """During the block, `check_ray` knows how Ray is."""
    global _watch
    if not ray.is_initialized():
        raise ResourceError("Ray is not running. Start it, and then the actors.")
    with _lock, current_session() as session:
        mine = _watch = _watch if _watch and _watch.session is session else _Watch(session)
        mine.holders += 1
    try:
        yield
    finally:
        with _lock:
            mine.holders -= 1
            if not mine.holders:
                _watch = None if _watch is mine else _watch
                mine.stop()


def check_ray() -> None:
    if (watch := _watch) and watch.lost:
        raise ResourceError(watch.lost)
    current_session().check()


def fell_silent() -> bool:
    return _watch is not None and _watch.silent


def patiently(function: Callable[[], T]) -> T:
    """Makes a call into Ray that has no deadline, and waits for it until Ray is lost."""
    check_ray()
    session = current_session()

    def call() -> T:
        with session:
            return function()

    future = in_background(call)
    while not wait([future], _TICK_S).done:
        check_ray()
    return future.result()


def confirm_ray() -> None:
    """Asks the raylet now. Ray ends a process that uses the object store of a dead one, as any large argument does."""
    check_ray()
    while (watch := _watch) and not watch.raylet_answers():
        check_ray()
        time.sleep(_TICK_S)


def explained(error: Exception) -> ResourceError:
    """For an error of Ray's. It raises if Ray is lost, since that is then the cause."""
    confirm_ray()
    return ResourceError(f"A call to Ray failed: {error}")


@contextmanager
def without_rays_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise explained(error) from error
    except OSError:  # It is how Ray tells of a dead raylet, but may be the user's too.
        confirm_ray()
        raise
