"""All that is known of a WorkerSet before anything runs, checked."""

import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from headrace.core.errors import HeadraceError, WorkerError
from headrace.core.interfaces import FleetSpec
from headrace.core.process.context import WorkerContext, entered
from headrace.core.process.deadline import run_within
from headrace.core.redaction import redact_error
from headrace.workers.config import WorkerConfig, WorkerInfo
from headrace.workers.envs import making
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.rollout_worker import RecorderFactory
from headrace.workers.set_config import SetConfig


class FleetRecipe(NamedTuple):
    num_workers: int
    worker: WorkerConfig
    settings: SetConfig
    env_info: EnvInfo
    recorder: RecorderFactory | None
    learner_info: WorkerInfo
    """Each worker's WorkerInfo is made from this one."""
    claim_run: Callable[[int], int] = lambda run: run
    """Serves `Fleet.claim_run`. Without a recording, any run's number is free."""

    @property
    def num_cpus(self) -> float:
        """What the workers and the inference servers reserve in all."""
        settings = self.settings
        num_servers = settings.num_inference_servers if settings.inference == "central" else 0
        return self.num_workers * settings.num_cpus + num_servers * settings.inference_num_cpus

    @property
    def spec(self) -> FleetSpec:
        whole_episodes = self.worker.whole_episodes
        return FleetSpec(
            self.env_info.num_envs,
            None if whole_episodes else self.worker.rollout_fragment_length,
            seeded=self.worker.seed is not None,
            central_inference=self.settings.inference == "central",
            has_actors=self.num_workers > 0,
            sets_unroll_length=not whole_episodes,
            rank=self.learner_info.rank,
            whole_episodes=whole_episodes,
            step_bytes=min(self.env_info.step_bytes(), default=0),
            steps_as_ready=self.worker.env_stepping != "lockstep" or self.env_info.steps_as_ready,
        )


def probe(config: WorkerConfig, context: WorkerContext, timeout_s: float | None) -> EnvInfo:
    """Makes one env to learn its spaces, so that a bad one is refused before Ray starts."""
    answer: Future[EnvInfo] = Future()

    def look() -> None:
        try:
            with entered(context):
                answer.set_result(
                    making.inspect_env(config.env, config.num_envs, config.include_state, config.env_stepping)
                )
        except Exception as error:
            answer.set_exception(error)

    if timeout_s is None or not callable(config.env):
        look()
    else:  # The user's constructor may never return.
        run_within(look, timeout_s)
    if not answer.done():
        raise WorkerError(f"The local worker's env was not made in {timeout_s:g} s (worker_start_timeout_s).")
    error = answer.exception()
    if error and not isinstance(error, HeadraceError):
        redact_error(error)
        trace = "".join(traceback.format_exception(error))
        raise WorkerError(f"The local worker could not make its env:\n{trace}") from error
    return answer.result()
