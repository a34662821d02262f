"""Notices that Ray itself has died or frozen. Ray says nothing: its calls just wait, or end the process."""

import itertools
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

import ray

from headrace.cluster import ray_internals
from headrace.cluster.nodes import describe_loss, lost_among
from headrace.cluster.ray_session import RaySession, RayShutDownError, current_session
from headrace.core.errors import OptionError, ResourceError

logger = logging.getLogger("headrace")

T = TypeVar("T")

_LONGEST_SILENCE_S = 20.0
_EVERY_S = 1.0
_TICKS_BETWEEN_NODE_TABLES = 5
_TICK_S = 0.1


def in_background(function: Callable[[], T]) -> Future[T]:
    """Runs a call into Ray that may never return, on a daemon thread. An executor's thread would block the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ray-call", daemon=True).start()
    return future


class _Watch:
    """A thread that asks the GCS and this node's raylet every second, and warns of other nodes that die.

    Attributes:
        lost: Why Ray is of no more use, once that is so.
        froze: Whether Ray was lost through silence, and not because the raylet's port had closed.
    """

    def __init__(self, session: RaySession) -> None:
        self.session = session
        self.num_users = 0
        self.lost: str | None = None
        self.froze = False
        self._gcs = ray_internals.gcs_client()
        here = ray.get_runtime_context().get_node_id()
        nodes = {node["NodeID"]: node for node in ray.nodes()}  # type: ignore[no-untyped-call]
        self._raylet_address = nodes[here]["NodeManagerAddress"], nodes[here]["NodeManagerPort"]
        # Nodes whose death needs no warning: this one, whose death is an error, and those that are known to be dead.
        self._not_to_report = {node_id for node_id, node in nodes.items() if node_id == here or not node["Alive"]}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="headrace-watch", daemon=True)
        self._thread.start()

    def raylet_answers(self) -> bool:
        """Connects to the raylet's port and hangs up. A frozen raylet does not react to that, and a dead one refuses.

        Ray's own calls cannot serve as this probe. They reach the raylet only through an object in its store, and Ray
        ends a process that owns such an object when the raylet dies.
        """
        try:
            with socket.create_connection(self._raylet_address, _EVERY_S) as connection:
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
        except ConnectionRefusedError as error:
            if not self.session.is_over:
                self._note_lost(f"Ray's raylet on this node has died ({error})")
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

    def _warn_of_lost_nodes(self) -> None:
        # A GCS that does not answer is asked again at the next look, and `_gcs_answers` counts its silence.
        with suppress(RayShutDownError, ray.exceptions.RayError), self.session:
            lost = lost_among(ray_internals.node_table(self._gcs, _EVERY_S))
            new = [node for node in lost if node.node_id not in self._not_to_report]
            if new:
                self._not_to_report.update(node.node_id for node in new)
                logger.warning("%s.", describe_loss(new, self._gcs.address))

    def _run(self) -> None:
        probes = {"GCS": self._gcs_answers, "raylet on this node": self.raylet_answers}
        silent_s = dict.fromkeys(probes, 0.0)
        probed_at = time.monotonic()
        for tick in itertools.count(1):
            if self._stopping.wait(_EVERY_S) or self.lost or self.session.is_over:
                return
            answered = {name: probe() for name, probe in probes.items()}
            # The limit keeps a pause of this process, such as Ctrl-Z, from being counted as Ray's silence.
            elapsed_s = min(time.monotonic() - probed_at, 3 * _EVERY_S)
            probed_at = time.monotonic()
            for name in probes:
                silent_s[name] = 0.0 if answered[name] else silent_s[name] + elapsed_s
                if silent_s[name] > _LONGEST_SILENCE_S and not self.lost:
                    self.froze = True
                    self._note_lost(f"Ray's {name} has died or frozen: it gave no answer in {_LONGEST_SILENCE_S:g} s")
            if answered["GCS"] and tick % _TICKS_BETWEEN_NODE_TABLES == 0:
                self._warn_of_lost_nodes()

    def _note_lost(self, why: str) -> None:
        self.lost = self.lost or f"{why}. Save what you need, close this stream, and open a new one."
        ray_internals.unhook_exceptions()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(5 * _EVERY_S)


_lock = threading.Lock()
_watch: _Watch | None = None


def refuse_ray_client() -> None:
    if ray_internals.is_ray_client():
        raise OptionError(
            "This process is connected through Ray Client (ray://), but the learner has to run on a node of the "
            "cluster. Run it there with address='auto', for example through `ray job submit`."
        )


@contextmanager
def watching() -> Iterator[None]:
    """During the block, `check_ray` knows whether Ray is alive. All blocks on one Ray share one watch."""
    global _watch
    refuse_ray_client()
    if not ray.is_initialized():
        raise ResourceError("Ray is not running. Start it, and then the actors.")
    with _lock, current_session() as session:
        if _watch is None or _watch.session is not session:
            _watch = _Watch(session)
        watch = _watch
        watch.num_users += 1
    try:
        yield
    finally:
        with _lock:
            watch.num_users -= 1
            if not watch.num_users:
                if _watch is watch:
                    _watch = None
                watch.stop()


def check_ray() -> None:
    """Raises ResourceError if Ray is known to be lost or shut down. It makes no call."""
    watch = _watch
    if watch and watch.lost:
        raise ResourceError(watch.lost)
    current_session().check()


def confirm_ray() -> None:
    """As `check_ray`, but asks the raylet now.

    Call it before passing a large argument. That goes to the object store, and Ray ends a process that uses the store
    of a dead raylet.
    """
    check_ray()
    while (watch := _watch) and not watch.raylet_answers():
        check_ray()  # It raises once the watch has given the raylet up, which ends this loop.
        time.sleep(_TICK_S)


def ray_froze() -> bool:
    watch = _watch
    return watch is not None and watch.froze


def call_unless_ray_is_lost(function: Callable[[], T]) -> T:
    """Makes a call into Ray that takes no timeout. The wait for it ends with a ResourceError if Ray is lost."""
    check_ray()
    session = current_session()

    def call() -> T:
        with session:
            return function()

    future = in_background(call)
    while not wait([future], _TICK_S).done:
        check_ray()
    return future.result()


def explained(error: Exception) -> ResourceError:
    """Turns an error of Ray's into Headrace's. If Ray is lost it raises that instead, since that is the cause."""
    confirm_ray()
    return ResourceError(f"A call to Ray failed: {error}")


@contextmanager
def without_rays_errors() -> Iterator[None]:
    """An error of Ray's leaves the block as a ResourceError."""
    try:
        yield
    except ray.exceptions.RayError as error:
        raise explained(error) from error
    except OSError:  # Ray reports a dead raylet with an OSError, but the user's code may raise one too.
        confirm_ray()
        raise
