"""Workers as a user makes them: on a Ray with its default settings, and with none of Headrace's options for actors."""

from typing import Any

import ray

from comparison.fragments import Arrays
from headrace import SampleBatch
from headrace.bench.ready_made import ReadyMadeWorker
from headrace.cluster.embedded_ray import loopback_only
from headrace.core.closing import Closing


@ray.remote
class CompressingWorker(ReadyMadeWorker):
    def sample(self) -> SampleBatch:
        return super().sample().compress()


class UsersWorkers(Closing):
    def __init__(self, fragments: list[Arrays], length: int, weights: Arrays, num_workers: int) -> None:
        with loopback_only():
            ray.init(address="local", include_dashboard=False)
        self._local = ReadyMadeWorker(fragments, length, weights)
        self._remote = [CompressingWorker.remote(fragments, length, weights) for _ in range(num_workers)]

    def local_worker(self) -> ReadyMadeWorker:
        return self._local

    def remote_workers(self) -> list[Any]:
        return self._remote

    def close(self) -> None:
        ray.shutdown()
