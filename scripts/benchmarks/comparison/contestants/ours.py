"""Headrace. Every option but the train batch's size is at its default, unless the contestant names it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import headrace
from comparison.envs import Uneven
from comparison.policies import make_policy
from comparison.timing import Sampler, Totals
from comparison.workloads import FRAGMENT_LENGTH, NUM_WORKERS, UNEVEN, Workload


def _ready_made_workers(users_ray: bool) -> Any:
    # These import Ray, which a live stream does in its own time.
    from comparison import fragments
    from comparison.contestants.users_ray import UsersWorkers
    from headrace.bench.ready_made import ReadyMadeWorkers

    samples, weights = fragments.load()
    return (UsersWorkers if users_ray else ReadyMadeWorkers)(samples, FRAGMENT_LENGTH, weights, NUM_WORKERS)


def _env(workload: Workload) -> Any:
    """The env as a user has it, without the adapters that the peers get."""
    if workload.num_agents > 1:
        from comparison.parallel_envs import PARALLEL_ENVS  # It imports PettingZoo.

        return PARALLEL_ENVS[workload.env]
    return Uneven if workload.env == UNEVEN else workload.env


class Stream(Sampler):
    def __init__(self, workload: Workload, compiled: bool = False, users_ray: bool = False, **options: Any) -> None:
        options["train_batch_size"] = workload.train_batch_size
        with ExitStack() as cleanup:
            if workload.ready_made:
                stream = headrace.SimpleAggregator(cleanup.enter_context(_ready_made_workers(users_ray)), **options)
            else:
                options |= {"num_workers": NUM_WORKERS, "num_envs_per_worker": workload.num_envs}
                stream = headrace.sample_stream(_env(workload), make_policy(workload, compiled), **options)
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
