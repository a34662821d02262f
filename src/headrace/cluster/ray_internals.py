"""The one place that touches Ray's private names."""

import atexit
import ctypes
import gc
import importlib
import operator
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ray

from headrace.cluster.nodes import Node
from headrace.core.errors import ResourceError

OLDEST_RAY = "2.53"
NEWEST_RAY = "2.61"

_RAYLET_START_S = 60.0
_LOOK_EVERY_S = 0.01


def _find(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(f"ray.{module}"))
    except (ImportError, AttributeError) as error:
        raise ResourceError(
            f"Ray {ray.__version__} has moved its private name ray.{module}.{name}, which Headrace needs. "
            f"Ray {OLDEST_RAY} to {NEWEST_RAY} work: pip install 'ray>={OLDEST_RAY},<={NEWEST_RAY}.99'."
        ) from error


@contextmanager
def _replaced(module: str, name: str, value: object) -> Iterator[None]:
    _find(module, name)
    with mock.patch(f"ray.{module}.{name}", value):
        yield


def class_behind_actor(cls: type) -> type:
    """The class that was given to `ray.remote`. An actor's own is a subclass of it, which wraps each method."""
    return getattr(cls, "__ray_actor_class__", cls)


@contextmanager
def without_network() -> Iterator[None]:
    """A Ray that starts in this block binds loopback alone, and has no dashboard process.

    Even when told to stay off, that process asks cloud metadata addresses who the provider is.
    """
    with (
        _replaced("_private.ray_constants", "ENABLE_RAY_CLUSTER", False),
        _replaced("_private.services", "start_api_server", lambda *args, **kwargs: ("", None)),
    ):
        yield


class StartCancelledError(Exception):
    """Ends a `ray.init` whose Ray is no longer wanted."""


@contextmanager
def starting_quickly(launched: threading.Event, cancelled: threading.Event) -> Iterator[None]:
    """A Ray that starts in this block has no autoscaler and no dashboard agent, and is used as soon as it is up.

    Those two processes have nothing to do on one machine without a dashboard, and their imports slow down the start.
    And Ray itself looks for the new raylet only once a second. If the block fails, the processes are killed.

    Args:
        launched: Is set once the raylet's process exists, and so has inherited this process's environment.
        cancelled: Set it to end the wait for the raylet with a StartCancelledError.
    """
    start_process = _find("_private.services", "start_ray_process")
    get_node = _find("_private.services", "get_node")
    processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(command: list[str], process_type: str, **options: object) -> object:
        if process_type == "raylet":
            command = _without_dashboard_agent(command)
        started = start_process(command, process_type, **options)
        processes[process_type] = started.process
        if process_type == "raylet":
            launched.set()
        return started

    def get_node_once_up(gcs_address: str, node_id: str) -> object:
        gcs = _find("_raylet", "GcsClient")(gcs_address)
        deadline = time.monotonic() + _RAYLET_START_S
        # If the raylet has died or is late, Ray's own wait comes next, and raises the error.
        while processes["raylet"].poll() is None and time.monotonic() < deadline:
            if cancelled.wait(_LOOK_EVERY_S):
                raise StartCancelledError
            if node_table(gcs, _RAYLET_START_S):
                break
        return get_node(gcs_address, node_id)

    with (
        _replaced("_private.node", "Node.start_monitor", lambda node: None),
        _replaced("_private.services", "start_ray_process", start),
        _replaced("_private.services", "get_node", get_node_once_up),
    ):
        try:
            yield
        except BaseException:
            if not own_processes():  # `ray.shutdown()` knows of the processes only once the raylet is up.
                for process in reversed(processes.values()):
                    if process.poll() is None:
                        kill_with_descendants(process.pid)
                        process.wait(_RAYLET_START_S)
            raise


def kill_with_descendants(pid: int) -> None:
    psutil = importlib.import_module("psutil")  # Ray brings its own.
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        parent.suspend()  # So that it starts no further child.
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()


@contextmanager
def other_threads_waiting() -> Iterator[None]:
    """A thread that asks whether Ray runs, starts it or shuts it down waits until this block has ended.

    Otherwise an env that uses Ray, and is made while Ray starts, would start a second Ray in this process.
    """
    lock = _find("_private.worker", "_connect_or_shutdown_lock")
    connected = _find("_private.worker", "Worker.connected").fget
    pid = os.getpid()

    def connected_after_the_block(worker: object) -> object:
        if os.getpid() != pid:  # A forked child lacks the thread that would release the lock.
            return connected(worker)
        with lock:
            return connected(worker)

    with lock, _replaced("_private.worker", "Worker.connected", property(connected_after_the_block)):
        yield


class _FixedList(list[str]):
    def extend(self, more: object) -> None:
        """Adds nothing."""


def job_config_of_this_directory() -> Any:
    """A job's config that puts the script's folder and the present working directory on its workers' import path.

    Ray would look those up at the end of its start, when an env may have changed directory for the time being.
    """
    script_folder = os.path.dirname(os.path.realpath(sys.argv[0]))
    folders = [script_folder] if script_folder in sys.path else []
    return _find("job_config", "JobConfig")(_py_driver_sys_path=_FixedList([*folders, os.getcwd()]))


def _without_dashboard_agent(raylet_command: list[str]) -> list[str]:
    """Puts an idle process in the agent's place, and reports its ports as unused, as Ray's minimal agent does.

    The raylet waits for those ports, and ends with its agent. What it waits for differs between Ray's versions, so any
    version but the one that this is tested with keeps its agent.
    """
    if not ray.__version__.startswith(f"{NEWEST_RAY}."):
        return raylet_command
    flags = dict(word.split("=", 1) for word in raylet_command if "=" in word)
    for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
        name = _find("_raylet", f"{port}_PORT_NAME")
        _find("_raylet", "persist_port")(flags["--session_dir"], flags["--node_id"], name, -1)
    # An agent's stdin is a pipe that closes when the raylet ends.
    idle = subprocess.list2cmdline([sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"])
    flag = "--dashboard_agent_command="
    return [flag + idle if word.startswith(flag) else word for word in raylet_command]


@contextmanager
def passing_to_processes(variables: Mapping[str, str]) -> Iterator[None]:
    """The processes that Ray starts in this block get these environment variables, and this process does not."""
    start_process = _find("_private.services", "start_ray_process")

    def start(*args: object, env_updates: Mapping[str, str] | None = None, **kwargs: object) -> object:
        return start_process(*args, env_updates={**variables, **(env_updates or {})}, **kwargs)

    with _replaced("_private.services", "start_ray_process", start):
        yield


@contextmanager
def without_side_effects(ship_uv_project: bool) -> Iterator[None]:
    """A `ray.init` in this block installs no failure handler, and ships a uv project only if asked to.

    The failure handler aborts the process 3 s after a SIGTERM. Under `uv run` Ray zips the project, data and all, and
    builds a second venv. Both have environment variables, but Ray has read those when it was imported.
    """
    with (
        _replaced("_private.ray_constants", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        _replaced("_private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", ship_uv_project),
    ):
        yield


def own_processes() -> list[Any]:
    """The `Popen` of each process of a Ray that this process started; none if it joined a cluster."""
    node = _find("_private.worker", "_global_node")
    if not node:
        return []
    return [info.process for infos in list(node.all_processes.values()) for info in infos]


def raylet_pid() -> int:
    """The process id of the raylet that this process has just started."""
    pid: int = _find("_private.worker", "_global_node").all_processes["raylet"][0].process.pid
    return pid


def has_crashed() -> bool:
    """Whether the GCS or the raylet that this process started has ended, and not because it was told to."""
    node = _find("_private.worker", "_global_node")
    if not node:
        return False
    infos = [*node.all_processes.get("gcs_server", []), *node.all_processes.get("raylet", [])]
    return any(info.process.poll() not in (None, 0, -signal.SIGTERM) for info in infos)


def around_shutdown(block: Callable[[], AbstractContextManager[None]]) -> None:
    """The Ray that this process has just started will end its processes inside `block`, whoever shuts it down."""
    node = _find("_private.worker", "_global_node")
    kill_all_processes = node.kill_all_processes

    def kill_in_block(*args: object, **kwargs: object) -> None:
        del node.kill_all_processes
        with block():
            kill_all_processes(*args, **kwargs)

    node.kill_all_processes = kill_in_block


def around_disconnect(block: AbstractContextManager[None]) -> None:
    """The next `ray.shutdown()` enters `block` while Ray still works, and leaves it once Ray counts as not running."""
    module = _find("_private", "worker")
    disconnect = _find("_private.worker", "disconnect")

    def disconnect_in_block(*args: object, **kwargs: object) -> None:
        module.disconnect = disconnect
        with block:
            disconnect(*args, **kwargs)
        _hide_core_worker()

    module.disconnect = disconnect_in_block


def _hide_core_worker() -> None:
    """Replaces Ray's core worker with an object that has only the method that `ray.shutdown()` is about to call.

    Ray destroys the core worker's C++ side before it forgets the Python side. An ObjectRef that is freed in between, on
    any thread, would call the C++ side, which then ends the process. It ignores a method that is missing.
    """
    worker = _find("_private.worker", "global_worker")
    if worker.mode == ray.SCRIPT_MODE and hasattr(worker, "core_worker"):
        worker.core_worker = SimpleNamespace(shutdown_driver=worker.core_worker.shutdown_driver)
        time.sleep(_LOOK_EVERY_S)  # Gives the CPU to a thread that is in the middle of freeing an ObjectRef.


def reread_environment() -> None:
    """Makes Ray read its settings and its token again. Otherwise it keeps them from one `ray.init` to the next."""
    # In this order, since Ray aborts a process whose settings ask for a token that is not there.
    _find("_raylet", "Config").initialize("")
    _find("_raylet", "AuthenticationTokenLoader").instance().reset_cache()


def is_current(actor: Any) -> bool:
    """Whether the handle is of the Ray that runs now. Ray aborts a process that kills one of an earlier Ray."""
    worker = _find("_private.worker", "global_worker")
    return bool(ray.is_initialized() and actor._ray_cluster_and_job == worker.current_cluster_and_job)  # noqa: SLF001


def gcs_client() -> Any:
    """Ray's client of the GCS. Its calls take a timeout, which Ray's public functions do not."""
    return _find("experimental.internal_kv", "internal_kv_get_gcs_client")()


def node_table(gcs: Any, timeout_s: float) -> list[Node]:
    """Asks the GCS, through the client `gcs`, for all nodes that the cluster has had."""
    return [
        Node(
            row.node_id.hex(),
            row.node_manager_hostname,
            row.node_manager_address,
            started_at=row.start_time_ms / 1000,
            died_at=row.end_time_ms / 1000 if row.state == row.DEAD else None,
            was_retired=row.death_info.reason
            in (row.death_info.EXPECTED_TERMINATION, row.death_info.AUTOSCALER_DRAIN_IDLE),
        )
        for row in gcs.get_all_node_info(timeout=timeout_s).values()
    ]


def is_ray_client() -> bool:
    """Whether this thread's calls go through Ray Client, however that connection was made."""
    return "ray.util.client" in sys.modules and bool(_find("util.client", "ray").is_connected())


def renew_gcs_client() -> None:
    """Makes Ray's GCS client anew. The first is made before `_system_config` applies, and has the default timeouts."""
    worker = _find("_private.worker", "global_worker")
    worker.gcs_client = _find("_raylet", "GcsClient")(worker.gcs_client.address, worker.gcs_client.cluster_id.hex())
    _find("experimental.internal_kv", "_initialize_internal_kv")(worker.gcs_client)


def unhook_exceptions() -> None:
    """Removes Ray's `sys.excepthook`, which reports to the GCS before it prints, and so hangs if the GCS is gone."""
    if sys.excepthook is _find("_private.worker", "custom_excepthook"):
        sys.excepthook = _find("_private.worker", "normal_excepthook")


def detach_forked_child() -> None:
    """Keeps a forked child's exit from shutting down its parent's Ray, or waiting for threads that the child lacks."""
    atexit.unregister(ray.shutdown)
    unhook_exceptions()
    # Neither the collector, nor the last reference, nor the C library may run the destructors of Ray's objects.
    gc.freeze()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_find("_private.worker", "global_worker")))
    if sys.platform == "linux":  # Exit handlers run last first, so this one ends the process before any other runs.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc["_exit"], None)
