"""Headrace. Every option but the train batch's size is at its default."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import headrace
from comparison.timing import Sampler, Totals
from comparison.workloads import FRAGMENT_LENGTH, NUM_WORKERS, Workload


def policy_factory(workload: Workload) -> Any:
    if workload.policy == "numpy":
        return lambda observations, actions, config: headrace.MLPPolicy(observations, actions, {"seed": 0})
    from comparison.models import network  # It imports torch.

    env = workload.env
    return lambda observations, actions, config: headrace.TorchPolicy(observations, actions, module=network(env))


class Stream(Sampler):
    def __init__(self, workload: Workload, **options: Any) -> None:
        options["train_batch_size"] = workload.train_batch_size
        with ExitStack() as cleanup:
            if workload.ready_made:
                from comparison import fragments
                from headrace.bench.ready_made import ReadyMadeWorkers

                columns, weights = fragments.load()
                workers = cleanup.enter_context(ReadyMadeWorkers(columns, FRAGMENT_LENGTH, weights, NUM_WORKERS))
                stream = headrace.SimpleAggregator(workers, **options)
            else:
                options |= {"num_workers": NUM_WORKERS, "num_envs_per_worker": workload.num_envs}
                stream = headrace.sample_stream(workload.env, policy_factory(workload), **options)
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


def ten_a_request(workload: Workload) -> Stream:
    return Stream(workload, fragments_per_request=10)


def numpy_policy(workload: Workload) -> Stream:
    return Stream(replace(workload, policy="numpy"))
