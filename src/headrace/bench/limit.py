"""The no-transport limit: what the workers' processes do when they store and send nothing."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium.vector import AutoresetMode

from headrace.bench.ready_made import ReadyMadeWorker
from headrace.core.closing import Closing
from headrace.core.interfaces import Actor, Policy
from headrace.core.spaces.values import clipper
from headrace.policies import cloning
from headrace.policies.calling import PolicyCaller
from headrace.workers.envs import making
from headrace.workers.envs.vector.stack import EnvStack


class BareLoop(Closing):
    """A policy and an env, and nothing else."""

    def __init__(self, env: making.SingleAgentEnvLike, num_envs: int | None, policy: Policy) -> None:
        self._caller = PolicyCaller(cloning.clone(policy, 0))
        made = making.make_all(env, num_envs).vector
        assert made is not None
        self._vector = made
        self._stack = EnvStack(made)
        self._at = self._stack.top.reset(seed=0)[0], self._caller.initial_state(self._vector.num_envs)

    def run(self, seconds: float) -> float:
        """Real steps a second, from where the last run stopped. The steps that only reset an env don't count."""
        vector, caller, (obs, state) = self._vector, self._caller, self._at
        clip, fillers = clipper(vector.single_action_space), self._stack.mode is AutoresetMode.NEXT_STEP
        step = self._stack.top.step
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            actions, state, _ = caller.act(obs, state, explore=True)
            obs, _, terminateds, truncateds, _ = step(clip(actions) if clip else actions)
            steps += vector.num_envs - (int(np.count_nonzero(terminateds | truncateds)) if fillers else 0)
        self._at = obs, state
        return steps / elapsed

    def close(self) -> None:
        self._vector.close()


def step_only(
    worker: object, seconds: float, env: making.SingleAgentEnvLike, num_envs: int | None, policy: Policy
) -> float:
    with BareLoop(env, num_envs, policy) as loop:
        return loop.run(seconds)


def compress_only(worker: ReadyMadeWorker, seconds: float) -> float:
    """Ready-made fragments cost nothing to make, so their limit is how fast a worker packs them."""
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        steps += worker.sample().compress().count
    return steps / elapsed


def measure_limit(actors: Sequence[Actor], loop: Callable[..., float], seconds: float, *args: object) -> float:
    """Runs `loop` on all the actors at once, or here if there are none."""
    if not actors:
        return loop(None, seconds, *args)
    import ray

    ray.get([actor.__ray_call__.remote(loop, 0.01, *args) for actor in actors], timeout=300)
    return sum(ray.get([actor.__ray_call__.remote(loop, seconds, *args) for actor in actors], timeout=300 + seconds))
