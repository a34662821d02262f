"""The one place that touches Ray's private names."""

import atexit
import ctypes
import gc
import importlib
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ray

from headrace.core.errors import ResourceError

OLDEST_RAY, NEWEST_RAY = "2.53", "2.61"


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"ray.{module}"), name)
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


@contextmanager
def without_network() -> Iterator[None]:
    """Even when told to stay off, the dashboard's process asks cloud metadata addresses who the provider is."""
    with (
        _replaced("_private.ray_constants", "ENABLE_RAY_CLUSTER", False),
        _replaced("_private.services", "start_api_server", lambda *args, **kwargs: ("", None)),
    ):
        yield


@contextmanager
def as_a_guest(ship_uv_project: bool) -> Iterator[None]:
    """Ray read both settings from the environment when it was imported.

    Its failure handler aborts the process 3 s after a SIGTERM. Under `uv run` it zips the project, data and all, and
    builds a second venv.
    """
    with (
        _replaced("_private.ray_constants", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        _replaced("_private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", ship_uv_project),
    ):
        yield


def own_processes() -> list[Any]:
    """The `Popen` of each process of a Ray that this process started; none if it joined a cluster."""
    node = _find("_private.worker", "_global_node")
    return [info.process for infos in list(node.all_processes.values()) for info in infos] if node else []


def raylet_pid() -> int:
    """Of the Ray that this process has just started."""
    pid: int = _find("_private.worker", "_global_node").all_processes["raylet"][0].process.pid
    return pid


def has_crashed() -> bool:
    """Whether the GCS or the raylet that this process started has ended, and not because it was told to."""
    node = _find("_private.worker", "_global_node")
    infos = [info for kind in ("gcs_server", "raylet") for info in node.all_processes.get(kind, [])] if node else []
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
    """Leaves in its place only the method that `ray.shutdown()` is about to call.

    Ray destroys the core worker's C++ side before it forgets the Python side. An ObjectRef that is freed in between, on
    any thread, would call the C++ side, which then ends the process. A missing method, the ObjectRef ignores.
    """
    worker = _find("_private.worker", "global_worker")
    if worker.mode == ray.SCRIPT_MODE and hasattr(worker, "core_worker"):
        worker.core_worker = SimpleNamespace(shutdown_driver=worker.core_worker.shutdown_driver)


def reread_environment() -> None:
    """Ray keeps its settings and its token for the life of the process, from one `ray.init` to the next."""
    # In this order, since Ray aborts a process whose settings ask for a token that is not there.
    _find("_raylet", "Config").initialize("")
    _find("_raylet", "AuthenticationTokenLoader").instance().reset_cache()


def is_current(actor: Any) -> bool:
    """Whether the handle is of the Ray that runs now. Ray aborts a process that kills one of an earlier Ray."""
    worker = _find("_private.worker", "global_worker")
    return bool(ray.is_initialized() and actor._ray_cluster_and_job == worker.current_cluster_and_job)  # noqa: SLF001


def gcs_client() -> Any:
    """Unlike Ray's public calls, its own take a timeout."""
    return _find("experimental.internal_kv", "internal_kv_get_gcs_client")()


def renew_gcs_client() -> None:
    """The one that `ray.init` makes is older than its `_system_config`, and so has Ray's default patience."""
    worker = _find("_private.worker", "global_worker")
    worker.gcs_client = _find("_raylet", "GcsClient")(worker.gcs_client.address, worker.gcs_client.cluster_id.hex())
    _find("experimental.internal_kv", "_initialize_internal_kv")(worker.gcs_client)


def unhook_exceptions() -> None:
    """Ray's hook reports an uncaught exception to the GCS before it prints it, and waits for one that is gone."""
    if sys.excepthook is _find("_private.worker", "custom_excepthook"):
        sys.excepthook = _find("_private.worker", "normal_excepthook")


def disown() -> None:
    """In a forked child. Its exit would else shut down its parent's Ray, and crash on threads that it does not have."""
    atexit.unregister(ray.shutdown)
    unhook_exceptions()
    # Neither the collector, nor the last reference, nor the C library may run the destructors of Ray's objects.
    gc.freeze()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_find("_private.worker", "global_worker")))
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.on_exit(libc["_exit"], None)
