"""Starts a Ray that sends nothing off the machine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from headrace.cluster import ray_internals
from headrace.cluster.environment import actor_environment, setting

# Nobody can read these without a dashboard, and they cost CPU on every call.
_QUIET = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
# Above Ray's 100 KiB a result goes through the object store, which costs more than copying a fragment does.
_INLINE_RESULTS = {"max_direct_call_object_size": 2 << 20}
# By default Ray ends this process, with no exception, a minute after the GCS.
_OUTLIVE_THE_GCS = {"gcs_rpc_server_reconnect_timeout_s": 7 * 24 * 3600}


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray processes started in this block bind loopback alone, and look nothing up outside."""
    with (
        setting({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}),
        ray_internals.without_network(),
    ):
        yield


def start_embedded(num_cpus: int, **options: Any) -> None:
    """Its processes end with the calling thread."""
    with loopback_only(), setting(actor_environment()):
        ray.init(
            address="local",
            num_cpus=num_cpus,
            include_dashboard=False,
            logging_level=logging.WARNING,
            _system_config=_QUIET | _INLINE_RESULTS | _OUTLIVE_THE_GCS,
            **options,
        )
        ray_internals.renew_gcs_client()
