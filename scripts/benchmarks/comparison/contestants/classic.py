"""The classic IMPALA loop, on RLlib's SampleBatch. Its Ray is started as Headrace's is: quiet, and on loopback."""

from collections import deque
from itertools import cycle
from typing import Any

import numpy as np
import ray
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

from comparison import fragments
from comparison.fragments import Arrays
from comparison.timing import Sampler, Tally, Totals
from comparison.workloads import NUM_WORKERS, REQUESTS_IN_FLIGHT, Workload
from headrace.cluster.embedded_ray import start_embedded


@ray.remote(num_cpus=1, enable_task_events=False)
class Worker:
    """As Headrace's worker, it takes its fragments in turn, compresses each anew, and copies the weights in."""

    def __init__(self, samples: list[Arrays], weights: Arrays) -> None:
        self._samples = cycle([{name: np.array(column) for name, column in x.items()} for x in samples])
        self._weights = {name: np.array(array) for name, array in weights.items()}

    def sample(self) -> SampleBatch:
        return SampleBatch(next(self._samples)).compress(bulk=True)

    def set_weights(self, weights: Arrays) -> None:
        for name, array in weights.items():
            self._weights[name][...] = array


class ClassicLoop(Sampler):
    """Stores the weights once a version, but sends them ahead of every request: that is part of the classic loop."""

    def __init__(self, workload: Workload) -> None:
        start_embedded(NUM_WORKERS)
        samples, self._weights = fragments.load()
        self._size = workload.train_batch_size
        self._stored = ray.put(self._weights)
        self._tally = Tally()
        self._in_flight: dict[Any, tuple[Any, int]] = {}
        self._ready: deque[Any] = deque()
        for worker in [Worker.remote(samples, self._weights) for _ in range(NUM_WORKERS)] * REQUESTS_IN_FLIGHT:
            self._request(worker)

    def _request(self, worker: Any) -> None:
        worker.set_weights.remote(self._stored)
        self._in_flight[worker.sample.remote()] = worker, self._tally.version

    def _next_ready(self) -> Any:
        if not self._ready:
            refs = list(self._in_flight)
            self._ready.extend(ray.wait(refs, num_returns=len(refs), timeout=0)[0] or ray.wait(refs)[0])
        return self._ready.popleft()

    def next_batch(self) -> SampleBatch:
        if self._tally.advance_if_due():
            self._stored = ray.put(self._weights)
        taken, steps = [], 0
        while steps < self._size:
            ref = self._next_ready()
            worker, version = self._in_flight.pop(ref)
            fragment = ray.get(ref).decompress_if_needed()
            self._request(worker)
            self._tally.take(fragment.count, version)
            taken.append(fragment)
            steps += fragment.count
        return concat_samples(taken)

    def totals(self) -> Totals:
        return self._tally.totals()

    def close(self) -> None:
        ray.shutdown()
