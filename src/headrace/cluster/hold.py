"""Uses the Ray that is running, joins a cluster or starts the embedded Ray, and leaves the process as it was."""

import faulthandler
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager

import ray

from headrace.cluster import ray_internals
from headrace.cluster.addresses import LOCAL, chosen_address, same_cluster
from headrace.cluster.embedded_ray import EmbeddedRay
from headrace.cluster.environment import restored
from headrace.cluster.health import check_ray, fell_silent, watching
from headrace.cluster.ray_session import RaySession, current_session
from headrace.cluster.sigterm import UnwindOnSigterm
from headrace.core.errors import HeadraceError, ResourceError

logger = logging.getLogger("headrace")

_SHUTDOWN_S = 8.0


def _not_about_sigterm(record: logging.LogRecord) -> bool:
    return "SIGTERM handler is not set" not in record.getMessage()


class _Connection:
    """Ray is started, and shut down, on a thread that lasts from the one to the other.

    The raylet and the GCS die with the thread that started them. And off the main thread, Ray sets no signal handler.
    """

    def __init__(self, address: str, num_cpus: int) -> None:
        self.embedded = EmbeddedRay() if address == LOCAL else None
        self.holds = 0
        self.started: Future[None] = Future()
        self._address, self._num_cpus = address, num_cpus
        self._session: RaySession | None = None
        self._ending = threading.Event()
        self._sigterm = UnwindOnSigterm()
        self.thread = threading.Thread(target=self._run, name="headrace-ray", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        try:
            self._connect()
            self._session = current_session()
        except BaseException as error:
            ray.shutdown()
            self.started.set_exception(error)
            return
        self.started.set_result(None)
        self._ending.wait()
        if self.is_current():
            ray.shutdown()

    def is_current(self) -> bool:
        """False once the user has shut this Ray down, who may then have started another."""
        return self._session is not None and not self._session.is_over

    def _connect(self) -> None:
        ships = not self.embedded and os.environ.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "").lower() in ("1", "true")
        with restored("PYTHONBREAKPOINT"), ray_internals.as_a_guest(ships), ExitStack() as undo:
            if not faulthandler.is_enabled():
                undo.callback(faulthandler.disable)
            rays_logger = logging.getLogger("ray._private.worker")
            rays_logger.addFilter(_not_about_sigterm)
            undo.callback(rays_logger.removeFilter, _not_about_sigterm)
            if self.embedded:
                self.embedded.start(self._num_cpus)
            else:
                ray.init(address=self._address, logging_level=logging.WARNING)

    def wait_until_started(self) -> None:
        """Ray gives up by itself."""
        if isinstance(error := self.started.exception(), HeadraceError):
            raise error
        if error:
            what = "start the embedded Ray" if self.embedded else f"join the Ray cluster at address={self._address!r}"
            raise ResourceError(f"Could not {what}: {error}") from error

    def note_silence(self) -> None:
        if self.embedded and fell_silent():
            self.embedded.froze = True

    def close(self) -> None:
        """If it is still starting, its thread shuts it down afterwards."""
        with closing(self._sigterm):
            self._ending.set()
            if not self.started.done():
                return
            processes = ray_internals.own_processes()
            self.thread.join(_SHUTDOWN_S)
            if self.thread.is_alive():
                for process in processes:
                    process.kill()
                self.thread.join(_SHUTDOWN_S)
            if self.thread.is_alive():
                logger.warning("Ray does not answer, so this process could not disconnect from it.")


_lock = threading.RLock()
_connection: _Connection | None = None
_users = 0
"""All holds, also those on a Ray that the user started."""
_forked_from_ray = False


def _after_fork() -> None:
    global _forked_from_ray
    if _users:
        _forked_from_ray = True
        ray_internals.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def hold_ray(address: str | None, num_cpus: int) -> Iterator[bool]:
    """Ray runs during the block. Yields whether it is the embedded one. The last hold stops what the first began."""
    if _forked_from_ray:
        raise ResourceError("This process was forked from one that uses Ray, and cannot use it too. Spawn it instead.")
    with ExitStack() as cleanup:
        with _lock:
            ours = _connected(address, num_cpus)
            cleanup.callback(_release, ours)
            _count(ours, 1)
            if ours:
                ours.wait_until_started()
        cleanup.enter_context(watching())
        if ours:
            cleanup.callback(ours.note_silence)
        check_ray()
        yield bool(ours and ours.embedded)


def _connected(address: str | None, num_cpus: int) -> _Connection | None:
    """None if Ray is the user's."""
    global _connection
    if _connection and not _connection.holds:
        _connection.thread.join(_SHUTDOWN_S)
        if _connection.thread.is_alive():
            raise ResourceError("This process's last connection to Ray has not ended yet. Try again, or restart it.")
        _connection = None
    if not ray.is_initialized():
        _connection = _Connection(chosen_address(address), num_cpus)
        return _connection
    if _connection and not _connection.is_current():
        _connection = None
    if address not in (None, "auto"):
        running = ray.get_runtime_context().gcs_address
        node_ip = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        if not (ray_internals.own_processes() if address == LOCAL else same_cluster(str(address), running, node_ip)):
            raise ResourceError(
                f"address={address!r}, but this process is connected to the Ray at {running}. "
                "Shut that down first, or leave address out."
            )
    return _connection


def _count(ours: _Connection | None, change: int) -> None:
    global _users
    _users += change
    if ours:
        ours.holds += change


def _release(ours: _Connection | None) -> None:
    with _lock:
        _count(ours, -1)
        if ours and not ours.holds:
            ours.close()
