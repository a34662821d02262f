"""The no-transport limit: Headrace's env and policy in two plain processes that store and send nothing."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from comparison.contestants.ours import policy_factory
from comparison.workloads import NUM_WORKERS, Workload
from headrace.bench.limit import BareLoop
from headrace.workers import envs

_TIMEOUT_S = 300
_loops: list[BareLoop] = []


def _run(seconds: float, *arguments: Any) -> float:
    """A process keeps its env between runs, as the other contestants do, so that it too meets the ends of episodes."""
    if not _loops:
        _loops.append(BareLoop(*arguments))
    return _loops[0].run(seconds)


class Limit:
    def __init__(self, workload: Workload) -> None:
        env = envs.make(envs.resolve(workload.env), 1)
        policy = policy_factory(workload)(env.single_observation_space, env.single_action_space, {})
        env.close()
        self._arguments = workload.env, workload.num_envs, policy
        self._pools = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(NUM_WORKERS)]

    def first_batch(self) -> None:
        self.run(0.1)

    def run(self, seconds: float) -> dict[str, float | None]:
        rates = [pool.submit(_run, seconds, *self._arguments) for pool in self._pools]
        return {"value": sum(rate.result(_TIMEOUT_S + seconds) for rate in rates), "policy_lag": None}

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown()
