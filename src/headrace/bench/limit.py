"""The no-transport limit: the steps a second that the workers' processes reach when they send nothing."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from headrace.bench.ready_made import ReadyMadeWorker
from headrace.core.interfaces import Actor
from headrace.core.process.stages import CpuReading
from headrace.policies.calling import PolicyCaller
from headrace.policies.pipeline import Pipeline
from headrace.workers.config import WorkerConfig
from headrace.workers.envs import making
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.vector.layers import EnvCopies
from headrace.workers.envs.vector.stack import EnvStack
from headrace.workers.envs.vector.step_infos import StepInfos
from headrace.workers.envs.vector.stepper import Stepper
from headrace.workers.policy_set import SinglePolicy
from headrace.workers.rollout_worker import RolloutWorker

# A loop that sleeps for more than this share of its time may be faster with each env at its own pace.
_SLEEPS = 0.2
_PATIENCE_S = 600.0


class Limit(NamedTuple):
    steps_per_s: float
    method: str


class _Run(NamedTuple):
    steps_per_s: float
    has_slept: bool


def _repeat(work: Callable[[], int], seconds: float) -> _Run:
    """`work` returns the steps that it took. Its first call is a warm-up."""
    work()
    steps = 0
    began = CpuReading.now()
    while time.perf_counter() - began.wall_s < seconds or not steps:
        steps += work()
    ended = CpuReading.now()
    asleep, _ = ended.shares_off_core(began)
    return _Run(steps / (ended.wall_s - began.wall_s), asleep > _SLEEPS)


def _bare_loop(made: making.MadeEnvs, config: WorkerConfig, seconds: float) -> _Run:
    """The policy and a vector env, storing nothing."""
    assert made.vector is not None
    spaces = made.describe().spaces[None]
    with SinglePolicy(config, spaces, 1, 0) as policies:
        policy = policies.policy(policies.ids[0])
        caller = PolicyCaller(policy)
        stack = EnvStack(made.vector, caller.wants_info)
        pipeline = Pipeline(policy, spaces)
        stepper = Stepper(stack, pipeline, StepInfos(stack, InfoColumns(None)), use_masks=True)
        stepper.reset(0)
        state = caller.initial_state(stepper.num_envs)
        ticks = count()

        def step() -> int:
            nonlocal state
            actions, state, _ = caller.act(stepper.obs, state, True, stepper.mask, 0, stepper.info)
            _, terminateds, truncateds, _ = stepper.step(actions, next(ticks))
            # In next-step mode each end is followed by a step that only resets, and does not count.
            return stepper.num_envs - (int(np.count_nonzero(terminateds | truncateds)) if stepper.fillers else 0)

        return _repeat(step, seconds)


def _lone_worker(config: WorkerConfig, seconds: float) -> _Run:
    """For the envs that no simple loop can step: those of many agents, and those that keep their own pace."""
    with RolloutWorker(**vars(config)) as worker:
        return _repeat(lambda: worker.sample().count, seconds)


def makes_vector_env(env: making.EnvLike) -> bool:
    with closing(making.make_all(env, None)) as made:
        return _is_vector_env(made)


def _is_vector_env(made: making.MadeEnvs) -> bool:
    return made.vector is not None and not isinstance(made.vector, EnvCopies)


def of_live_envs(_worker: object, seconds: float, config: WorkerConfig) -> Limit:
    """Envs that wait are also tried in a process each. Lockstep would else pass for all that they can give."""
    if config.env_stepping != "lockstep":
        return Limit(_lone_worker(config, seconds).steps_per_s, "with each env at its own pace")
    with closing(making.make_all(config.env, config.num_envs)) as made:
        is_one_batch = callable(config.env) and _is_vector_env(made)
        is_simple = made.vector is not None and not made.describe().steps_as_ready
        bare = _bare_loop(made, config, seconds) if is_simple else None
    run = bare or _lone_worker(config, seconds)
    limit = Limit(run.steps_per_s, "in a bare loop" if bare else "from workers that send nothing")
    if run.has_slept and not is_one_batch:
        return max(limit, of_live_envs(None, seconds, replace(config, env_stepping="processes")))
    return limit


def of_ready_made(worker: ReadyMadeWorker, seconds: float) -> Limit:
    """Ready-made fragments cost nothing to make, so their limit is how fast a worker packs them."""
    return Limit(_repeat(lambda: worker.sample().compress().count, seconds).steps_per_s, "when only compressed")


def measure_limit(actors: Sequence[Actor], function: Callable[..., Limit], seconds: float) -> Limit:
    """Runs `function` on all the actors at once, or here if there are none."""
    if not actors:
        return function(None, seconds)
    from headrace.cluster.waiting import call_result, wait_for_calls  # Only now is Ray needed.

    # An actor that ran alone, before the others had started, would have more than its share of the cores.
    wait_for_calls([actor.__ray_ready__.remote() for actor in actors], _PATIENCE_S)
    calls: list[Any] = [actor.__ray_call__.remote(function, seconds) for actor in actors]
    limits: list[Limit] = [call_result(call, _PATIENCE_S) for call in calls]
    return Limit(sum(limit.steps_per_s for limit in limits), max(limits).method)
