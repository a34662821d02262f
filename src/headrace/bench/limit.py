"""The no-transport limit: what the workers' processes do when they store and send nothing."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from headrace.workers import building, envs
from headrace.workers.policies.calling import PolicyCaller
from headrace.workers.policies.spaces import clipper


def step_only(worker: Any, seconds: float, env: Any, num_envs: int | None, policy: Any) -> float:
    """Real steps a second of a bare loop of policy and env. The steps that only reset an env don't count."""
    vector = envs.make(envs.resolve(env), num_envs)
    try:
        caller, clip = PolicyCaller(building.copy(policy, 0)), clipper(vector.single_action_space)
        fillers = envs.autoreset_mode(vector) is AutoresetMode.NEXT_STEP
        (obs, _), state = vector.reset(seed=0), caller.initial_state(vector.num_envs)
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            actions, state, _ = caller.act(obs, state, explore=True)
            obs, _, terminateds, truncateds, _ = vector.step(clip(actions) if clip else actions)
            steps += vector.num_envs - (int(np.count_nonzero(terminateds | truncateds)) if fillers else 0)
        return steps / elapsed
    finally:
        vector.close()


def compress_only(worker: Any, seconds: float) -> float:
    """Ready-made fragments cost nothing to make, so their limit is how fast a worker packs them."""
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        steps += worker.sample().compress().count
    return steps / elapsed


def measure_limit(actors: Sequence[Any], loop: Callable[..., float], seconds: float, *args: Any) -> float:
    """Runs `loop` on all the actors at once, or here if there are none."""
    if not actors:
        return loop(None, seconds, *args)
    import ray

    ray.get([actor.__ray_call__.remote(loop, 0.01, *args) for actor in actors], timeout=300)
    return sum(ray.get([actor.__ray_call__.remote(loop, seconds, *args) for actor in actors], timeout=300 + seconds))
