"""Uses the Ray that is running, joins a cluster or starts the embedded Ray, and leaves the process as it was.

Each set of workers takes a *hold* on Ray. The first hold connects, and the last one to end disconnects.
"""

import faulthandler
import logging
import math
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager

import ray

from headrace.cluster import ray_internals
from headrace.cluster.addresses import LOCAL, chosen_address, same_cluster
from headrace.cluster.embedded_ray import EmbeddedRay
from headrace.cluster.environment import EnvironmentChanges, EnvironmentSnapshot, actor_environment, restored
from headrace.cluster.health import check_ray, ray_froze, refuse_ray_client, watching
from headrace.cluster.ray_session import RaySession, current_session
from headrace.cluster.sigterm import UnwindOnSigterm
from headrace.core.errors import HeadraceError, ResourceError

logger = logging.getLogger("headrace")

_SHUTDOWN_S = 8.0
_CANCELLED_START_S = 120.0


def _not_about_sigterm(record: logging.LogRecord) -> bool:
    """Drops Ray's warning that it sets no handler off the main thread. That is what Headrace wants."""
    return "SIGTERM handler is not set" not in record.getMessage()


class _Connection:
    """Calls `ray.init()`, and later `ray.shutdown()`, on a thread that lives from the one call to the other.

    The raylet and the GCS die with the thread that started them. And off the main thread, Ray sets no signal handler.
    """

    def __init__(self, address: str, num_cpus: int) -> None:
        self.embedded = EmbeddedRay() if address == LOCAL else None
        self.num_holds = 0
        self.started: Future[None] = Future()
        self.missed = EnvironmentChanges()
        """What this process changed after the embedded Ray's processes had inherited its environment."""
        self._address = address
        self._num_cpus = num_cpus
        self._session: RaySession | None = None
        self._closing = threading.Event()
        self._sigterm = UnwindOnSigterm()
        self.thread = threading.Thread(target=self._run, name="headrace-ray", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        try:
            self._connect()
            self._session = current_session()
        except BaseException as error:
            if not self.embedded:  # EmbeddedRay cleans up after itself, before another thread can start a Ray.
                ray.shutdown()
            self.started.set_exception(error)
            return
        self.started.set_result(None)
        self._closing.wait()
        if self.is_current():
            ray.shutdown()

    def is_current(self) -> bool:
        """False once the user has shut this Ray down. Another Ray, the user's own, may be running by then."""
        return self._session is not None and not self._session.is_over

    def _connect(self) -> None:
        wants_uv = os.environ.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "").lower() in ("1", "true")
        with ExitStack() as undo:
            undo.enter_context(restored("PYTHONBREAKPOINT"))
            undo.enter_context(ray_internals.without_side_effects(ship_uv_project=wants_uv and not self.embedded))
            if not faulthandler.is_enabled():  # `ray.init` enables it.
                undo.callback(faulthandler.disable)
            rays_logger = logging.getLogger("ray._private.worker")
            rays_logger.addFilter(_not_about_sigterm)
            undo.callback(rays_logger.removeFilter, _not_about_sigterm)
            if self.embedded:
                self.embedded.start(self._num_cpus)
            else:
                ray.init(address=self._address, logging_level=logging.WARNING)

    def wait_until_started(self) -> None:
        """The wait needs no deadline, since `ray.init()` has its own."""
        error = self.started.exception()
        if isinstance(error, HeadraceError):
            raise error
        if error:
            what = "start the embedded Ray" if self.embedded else f"join the Ray cluster at address={self._address!r}"
            raise ResourceError(f"Could not {what}: {error}") from error

    def keep_logs_if_frozen(self) -> None:
        if self.embedded and ray_froze():
            self.embedded.froze = True

    def close(self) -> None:
        """Cancels the embedded Ray's start. A join that is under way is not waited for: its thread disconnects."""
        with closing(self._sigterm):
            if self.embedded and not self.started.done():
                self.embedded.cancel_start()
                self._closing.set()
                wait([self.started], _CANCELLED_START_S)
            if not self.started.done():
                self._closing.set()
                return
            processes = ray_internals.own_processes() if self.is_current() else []
            self._closing.set()
            self.thread.join(_SHUTDOWN_S)
            if self.thread.is_alive():
                for process in processes:
                    process.kill()
                self.thread.join(_SHUTDOWN_S)
            if self.thread.is_alive():
                logger.warning("Ray does not answer, so this process could not disconnect from it.")


_lock = threading.RLock()
_connection: _Connection | None = None
_num_holds = 0
"""All holds, also those on a Ray that the user started."""
_forked_from_ray = False


def _after_fork() -> None:
    global _forked_from_ray
    if _num_holds:
        _forked_from_ray = True
        ray_internals.detach_forked_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def hold_ray(address: str | None, num_cpus: float) -> Iterator[bool]:
    """Ray runs during the block. Yields whether it is the embedded Ray."""
    with _hold(address, num_cpus) as connection, ExitStack() as cleanup:
        if connection:
            connection.wait_until_started()
        cleanup.enter_context(watching())
        if connection:
            cleanup.callback(connection.keep_logs_if_frozen)
        check_ray()
        yield bool(connection and connection.embedded)


@contextmanager
def starting_ray(address: str | None, num_cpus: float, held_until: ExitStack) -> Iterator[None]:
    """If the embedded Ray is needed, it starts while the block does slow work, such as making an env.

    The block begins once Ray's processes exist, so that they never inherit a variable or a working directory that it
    sets for a moment. Its lasting changes are in `changes_that_ray_missed`. Ray runs on until `held_until` closes.
    """
    if ray.is_initialized() or chosen_address(address) != LOCAL:
        yield
        return
    before = EnvironmentSnapshot()
    with ExitStack() as cleanup:
        connection = cleanup.enter_context(_hold(address, num_cpus))
        if connection is None or connection.embedded is None or connection.started.done():
            # Another thread has just connected, and `before` may hold variables that its start set only briefly.
            yield
            return
        connection.embedded.launched.wait()  # `ray.init()` has its own deadlines.
        # The start sets variables for its duration. Code that saves and restores `os.environ` would bring them back.
        rays_variables = [name for name in before.changes().variables if name.startswith("RAY_")]
        try:
            yield
            connection.wait_until_started()
            held_until.push(cleanup.pop_all())
        finally:
            cleanup.close()
            before.restore(rays_variables)
    changes = before.changes()
    set_for_actors = {*actor_environment(), "CUDA_VISIBLE_DEVICES"}  # An actor has values of its own for these.
    variables = {name: value for name, value in changes.variables.items() if name not in set_for_actors}
    connection.missed = changes._replace(variables=variables)


def changes_that_ray_missed() -> EnvironmentChanges:
    """What an actor of the embedded Ray must apply, to be as if Ray had started after the block of `starting_ray`."""
    connection = _connection
    return connection.missed if connection and connection.is_current() else EnvironmentChanges()


@contextmanager
def _hold(address: str | None, num_cpus: float) -> Iterator[_Connection | None]:
    """Yields Headrace's own connection, which may still be starting, or None if the user has connected to Ray."""
    if _forked_from_ray:
        raise ResourceError("This process was forked from one that uses Ray, and cannot use it too. Spawn it instead.")
    with ExitStack() as cleanup:
        with _lock:
            connection = _connection_for(address, num_cpus)
            cleanup.callback(_release, connection)
            _count_holds(connection, 1)
        yield connection


def _connection_for(address: str | None, num_cpus: float) -> _Connection | None:
    """Headrace's connection, which is made if Ray is not running. None if the running Ray is the user's."""
    global _connection
    refuse_ray_client()
    if _connection and _connection.num_holds:
        _connection.wait_until_started()
    elif _connection:  # Its last hold has ended, but it may still be disconnecting.
        _connection.thread.join(_SHUTDOWN_S)
        if _connection.thread.is_alive():
            raise ResourceError("This process's last connection to Ray has not ended yet. Try again, or restart it.")
        _connection = None
    if not ray.is_initialized():
        whole_cpus = max(math.ceil(num_cpus), 1)
        _connection = _Connection(chosen_address(address), whole_cpus)
        return _connection
    if _connection and not _connection.is_current():
        _connection = None
    if address not in (None, "auto"):
        _check_is_running_ray(str(address))
    return _connection


def _check_is_running_ray(address: str) -> None:
    with current_session():
        running = ray.get_runtime_context().gcs_address
        node_ip = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    started_here = bool(ray_internals.own_processes())
    matches = started_here if address == LOCAL else same_cluster(address, running, node_ip)
    if not matches:
        raise ResourceError(
            f"address={address!r}, but this process is connected to the Ray at {running}. "
            "Shut that down first, or leave address out."
        )


def _count_holds(connection: _Connection | None, change: int) -> None:
    global _num_holds
    _num_holds += change
    if connection:
        connection.num_holds += change


def _release(connection: _Connection | None) -> None:
    with _lock:
        _count_holds(connection, -1)
        if connection and not connection.num_holds:
            connection.close()
