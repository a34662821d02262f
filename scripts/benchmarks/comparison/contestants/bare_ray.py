"""Ray's own start-up: the import, and the same `ray.init` as Headrace's. It starts no actor."""

import ray

from comparison.workloads import NUM_WORKERS, Workload
from headrace.cluster.embedded_ray import start_embedded


class BareRay:
    def __init__(self, workload: Workload) -> None:
        start_embedded(NUM_WORKERS)

    def first_batch(self) -> None:
        """There is none to wait for."""

    def close(self) -> None:
        ray.shutdown()
