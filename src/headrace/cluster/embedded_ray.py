"""Starts a Ray that sends nothing off the machine, and that no other user of the machine can reach."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import ray

from headrace.cluster import ray_internals
from headrace.cluster.environment import actor_environment, setting
from headrace.cluster.reaper import AgentReaper
from headrace.cluster.session_folder import SessionFolder

# Metrics and task events cost CPU on every call, and nobody can read them without a dashboard.
_QUIET = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
# Above Ray's 100 KiB a result goes through the object store, which costs more than copying a fragment does.
_INLINE_RESULTS = {"max_direct_call_object_size": 2 << 20}
# If the raylet is up before its object store, it retries after 20 ms instead of a second, for the same 10 s in all.
_RETRY_SOON = {"raylet_client_connect_timeout_milliseconds": 20, "raylet_client_num_connect_attempts": 500}
# By default Ray ends this process, with no exception, a minute after the GCS has died.
_OUTLIVE_THE_GCS = {"gcs_rpc_server_reconnect_timeout_s": 7 * 24 * 3600}


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray processes started in this block bind loopback alone, and look nothing up outside."""
    with (
        setting({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}),
        ray_internals.without_network(),
    ):
        yield


@contextmanager
def _shielded_from_sigterm() -> Iterator[None]:
    """Ray processes started in this block inherit a blocked SIGTERM, and so end only when this process ends them.

    A scheduler sends SIGTERM to the whole job. A raylet that got it would kill its workers at once, before they could
    finish their recordings.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
        # `ray.shutdown()` calls `terminate`, whose SIGTERM is now blocked. It would wait a second for each process, and
        # then kill the raylet without its children.
        for process in ray_internals.own_processes():
            process.terminate = partial(ray_internals.kill_with_descendants, process.pid)


class EmbeddedRay:
    """A Ray that any `ray.shutdown()` ends. Its folder is removed then, and this process forgets its token.

    Attributes:
        froze: Set it if Ray has stopped answering, so that its logs are kept.
        launched: Is set once Ray's processes exist, or the start has failed. Most of the start is then still to come.
    """

    def __init__(self) -> None:
        self.froze = False
        self.launched = threading.Event()
        self._cancelled = threading.Event()
        self._pid = os.getpid()

    def start(self, num_cpus: int, **options: Any) -> None:
        """Ray's processes end with the calling thread."""
        try:
            with ray_internals.other_threads_waiting():
                self._start(num_cpus, **options)
        finally:
            self.launched.set()

    def cancel_start(self) -> None:
        """Makes `start` end Ray's processes and raise, unless it is too near its end for that."""
        self._cancelled.set()

    def _start(self, num_cpus: int, **options: Any) -> None:
        self._folder = SessionFolder()
        try:
            with (
                _shielded_from_sigterm(),
                loopback_only(),
                ray_internals.starting_quickly(self.launched, self._cancelled),
                ray_internals.passing_to_processes(actor_environment()),
                setting(self._auth_variables()),
            ):
                ray_internals.reread_environment()
                ray.init(
                    address="local",
                    num_cpus=num_cpus,
                    include_dashboard=False,
                    logging_level=logging.WARNING,
                    job_config=ray_internals.job_config_of_this_directory(),
                    _temp_dir=str(self._folder.ray_root),
                    _system_config=_QUIET | _INLINE_RESULTS | _RETRY_SOON | _OUTLIVE_THE_GCS,
                    **options,
                )
                ray_internals.renew_gcs_client()
                self._reaper = AgentReaper(ray_internals.raylet_pid())
        except BaseException as error:
            ray.shutdown()
            self._clean_up(keep_logs=isinstance(error, Exception) and not self._cancelled.is_set())
            raise
        ray_internals.around_shutdown(self._ending)

    def _auth_variables(self) -> dict[str, str | None]:
        """Without a token, any user of this machine could run code through Ray's ports."""
        return {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self._folder.token_file),
            # These two are unset, since Ray would prefer either to that file.
            "RAY_AUTH_TOKEN": None,
            "RAY_ENABLE_K8S_TOKEN_AUTH": None,
        }

    @contextmanager
    def _ending(self) -> Iterator[None]:
        if os.getpid() != self._pid:  # A forked child, whose parent still uses the folder.
            yield
            return
        failed = self.froze or ray_internals.has_crashed()
        try:
            yield
        finally:
            with closing(self._reaper):
                self._clean_up(keep_logs=failed)

    def _clean_up(self, keep_logs: bool) -> None:
        try:
            ray_internals.reread_environment()
        finally:
            self._folder.close(keep_logs)


def start_embedded(num_cpus: int, **options: Any) -> None:
    """Starts the embedded Ray for a test or benchmark, which calls `ray.shutdown()` itself."""
    EmbeddedRay().start(num_cpus, **options)
