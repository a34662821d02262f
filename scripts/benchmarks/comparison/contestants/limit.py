"""The no-transport limit: the env and the policy in two plain processes that store and send nothing."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import numpy as np

from comparison.envs import own_rate, vector_env
from comparison.policies import make_policy
from comparison.workloads import NUM_WORKERS, Workload

_TIMEOUT_S = 300


class _Loop:
    """None of Headrace's code stands between the policy and the env."""

    def __init__(self, workload: Workload) -> None:
        self._env, self._policy = vector_env(workload.env, workload.num_envs), make_policy(workload)
        self._obs = self._env.reset(seed=0)[0]

    def run(self, seconds: float) -> float:
        """Real steps a second. The filler that follows each episode's end does not count."""
        env, policy, obs = self._env, self._policy, self._obs
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            obs, _, terminateds, truncateds, _ = env.step(policy.compute_actions(obs, ())[0])
            steps += env.num_envs - int(np.count_nonzero(terminateds | truncateds))
        self._obs = obs
        return steps / elapsed


class _ParallelLoop:
    def __init__(self, workload: Workload) -> None:
        from comparison.parallel_envs import PARALLEL_ENVS, PlainParallelLoop  # It imports PettingZoo.

        self._loop = PlainParallelLoop(PARALLEL_ENVS[workload.env], workload.num_envs, make_policy(workload))

    def run(self, seconds: float) -> float:
        steps = 0
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            steps += self._loop.step()
        return steps / elapsed


@cache
def _loop_for(workload: Workload) -> _Loop | _ParallelLoop:
    """A process keeps its env between runs, as the other contestants do, so that it too meets the ends of episodes."""
    return _Loop(workload) if workload.num_agents == 1 else _ParallelLoop(workload)


def _run(workload: Workload, seconds: float) -> float:
    return _loop_for(workload).run(seconds)


class Limit:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._pools = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(NUM_WORKERS)]

    def first_batch(self) -> None:
        self.run(0.1, 0)

    def run(self, seconds: float, warm_up_s: float) -> dict[str, float | None]:
        rates = [pool.submit(_run, self._workload, seconds) for pool in self._pools]
        return {"value": sum(rate.result(_TIMEOUT_S + seconds) for rate in rates), "policy_lag": None}

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown()


class OwnRates:
    """The limit on uneven envs: no env waits for another, or for a policy."""

    def __init__(self, workload: Workload) -> None:
        self._num_envs = NUM_WORKERS * workload.num_envs

    def first_batch(self) -> None:
        """There is none to wait for."""

    def run(self, seconds: float, warm_up_s: float) -> dict[str, float | None]:
        return {"value": self._num_envs * own_rate(seconds), "policy_lag": None}

    def close(self) -> None:
        """Nothing outlasts a run."""
