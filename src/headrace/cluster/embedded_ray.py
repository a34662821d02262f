"""Uses the Ray that is running, joins a cluster, or starts a Ray that sends nothing off the machine."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services

from headrace.core.errors import ResourceError

_MATH_LIBRARIES = ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM", "NUMEXPR_NUM")
# By default glibc gives a fragment's buffers back to the system, and faults them in again for the next one.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Nobody can read these without a dashboard, and they cost CPU on every call.
_QUIET = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
# Above Ray's 100 KiB a result goes through the object store, which costs more than copying a fragment does.
_INLINE_RESULTS = {"max_direct_call_object_size": 2 << 20}

_lock = threading.RLock()
_leases = 0
_embedded = False


def actor_environment(math_threads: int = 1) -> dict[str, str]:
    """The variables that Headrace's actors start with."""
    allocator = {name: os.environ.get(name, value) for name, value in _KEEP_FREED_MEMORY.items()}
    return allocator | {f"{library}_THREADS": str(math_threads) for library in _MATH_LIBRARIES}


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray processes started in this block bind loopback alone, and look nothing up outside.

    This is the one place that touches Ray's private names. Even when told to stay off, the dashboard's process asks
    cloud metadata addresses who the provider is, so it is not started at all. If a name goes, patching it raises.
    """
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        _environment(variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(services, "start_api_server", lambda *args, **kwargs: ("", None)),
    ):
        yield


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it keeps what Ray itself sets meanwhile, such as its authentication mode."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def start_embedded(num_cpus: int, **options: Any) -> None:
    with loopback_only(), _environment(actor_environment()):
        ray.init(
            address="local",
            num_cpus=num_cpus,
            include_dashboard=False,
            logging_level=logging.WARNING,
            _system_config=_QUIET | _INLINE_RESULTS,
            **options,
        )


@contextmanager
def lease(address: str | None, num_cpus: int) -> Iterator[bool]:
    """Ray runs during the block. Yields whether it is the embedded one. The last lease stops what the first began."""
    global _leases, _embedded
    with _lock:
        theirs = ray.is_initialized() and not _leases
        if not ray.is_initialized():
            _connect(address, num_cpus)
            _embedded = address is None
        elif address not in (None, "auto") and _port(address) != _port(ray.get_runtime_context().gcs_address):
            raise ResourceError(
                f"address={address!r}, but this process is connected to the Ray at "
                f"{ray.get_runtime_context().gcs_address}. Shut that down first, or leave address out."
            )
        _leases += not theirs
    try:
        yield _embedded and not theirs
    finally:
        with _lock:
            _leases -= not theirs
            if not theirs and not _leases:
                ray.shutdown()


def _port(address: str) -> str:
    return address.rpartition(":")[2]


def _connect(address: str | None, num_cpus: int) -> None:
    try:
        if address is None:
            start_embedded(num_cpus)
        else:
            ray.init(address=address, logging_level=logging.WARNING)
    except BaseException as error:
        ray.shutdown()
        if address is not None and isinstance(error, Exception):
            raise ResourceError(f"Could not join the Ray cluster at address={address!r}: {error}") from error
        raise
