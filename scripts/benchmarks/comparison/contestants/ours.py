"""Headrace. Every option but the train batch's size is at its default, unless the contestant names it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import headrace
from comparison.policies import make_policy
from comparison.timing import Sampler, Totals
from comparison.workloads import FRAGMENT_LENGTH, NUM_WORKERS, Workload


def _ready_made_workers(users_ray: bool) -> Any:
    # These import Ray, which a live stream does in its own time.
    from comparison import fragments
    from comparison.contestants.users_ray import UsersWorkers
    from headrace.bench.ready_made import ReadyMadeWorkers

    samples, weights = fragments.load()
    return (UsersWorkers if users_ray else ReadyMadeWorkers)(samples, FRAGMENT_LENGTH, weights, NUM_WORKERS)


class Stream(Sampler):
    def __init__(self, workload: Workload, compiled: bool = False, users_ray: bool = False, **options: Any) -> None:
        options["train_batch_size"] = workload.train_batch_size
        with ExitStack() as cleanup:
            if workload.ready_made:
                stream = headrace.SimpleAggregator(cleanup.enter_context(_ready_made_workers(users_ray)), **options)
            else:
                options |= {"num_workers": NUM_WORKERS, "num_envs_per_worker": workload.num_envs}
                stream = headrace.sample_stream(workload.env, make_policy(workload, compiled), **options)
            self._stream = cleanup.enter_context(stream)
            self._cleanup = cleanup.pop_all()

    def next_batch(self) -> object:
        return self._stream.next_batch()

    def totals(self) -> Totals:
        stats = self._stream.stats()
        steps = stats["num_steps_delivered"]
        return Totals(steps, stats["policy_lag_mean"] * steps, stats["weights_version"])

    def close(self) -> None:
        self._cleanup.close()


def numpy_policy(workload: Workload) -> Stream:
    return Stream(replace(workload, policy="numpy"))
