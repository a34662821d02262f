"""A WorkerSet's checked options: a FleetPlan before its env has been seen, and a FleetRecipe after."""

import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from headrace.core import limits
from headrace.core.errors import HeadraceError, OptionError, WorkerError
from headrace.core.interfaces import FleetSpec
from headrace.core.process.context import entered
from headrace.core.process.deadline import run_within
from headrace.core.redaction import redact_error
from headrace.workers.config import WorkerConfig, WorkerInfo
from headrace.workers.envs import making
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.rollout_worker import RecorderFactory
from headrace.workers.set_config import SetConfig


class Recording(RecorderFactory, Protocol):
    """A stream's `output`. Calling it makes one worker's recorder."""

    def claim_run(self, rank: int, first: int) -> int:
        """Takes the first run number from `first` on that no other resumed run has recorded under."""

    def check_shared(self, hosts_without: Callable[[str], Sequence[str]]) -> None:
        """Raises if the recording would be scattered. `hosts_without` names the workers' hosts that lack a file."""


def check_total_envs(num_workers: int, envs_per_worker: int) -> None:
    total = num_workers * envs_per_worker
    if total > limits.ENVS:
        raise OptionError(
            f"num_workers={num_workers:,} with {envs_per_worker:,} envs each makes {total:,} envs, and the limit is "
            f"{limits.ENVS:,}. Lower num_workers or num_envs_per_worker."
        )


@dataclass(frozen=True)
class FleetPlan:
    num_workers: int
    worker: WorkerConfig
    settings: SetConfig
    recorder: Recording | None
    learner_info: WorkerInfo
    """Each worker's WorkerInfo is made from this one."""

    @property
    def num_cpus(self) -> float:
        """What the workers and the inference servers reserve in all."""
        settings = self.settings
        num_servers = settings.num_inference_servers if settings.inference == "central" else 0
        return self.num_workers * settings.num_cpus + num_servers * settings.inference_num_cpus

    def recipe_for(self, env_info: EnvInfo) -> "FleetRecipe":
        """Raises if an option cannot work with such envs."""
        self.worker.check_against(env_info)
        check_total_envs(self.num_workers, env_info.num_envs)
        return FleetRecipe(self.num_workers, self.worker, self.settings, self.recorder, self.learner_info, env_info)

    def probe_env(self) -> EnvInfo:
        """Makes one env to learn its spaces, and closes it again."""
        config = self.worker
        timeout_s = self.settings.worker_start_timeout_s
        answer: Future[EnvInfo] = Future()

        def inspect() -> None:
            try:
                with entered(self.learner_info.context(config.seed, config.num_envs)):
                    info = making.inspect_env(config.env, config.num_envs, config.include_state, config.env_stepping)
                answer.set_result(info)
            except Exception as error:
                answer.set_exception(error)

        if self.num_workers and callable(config.env):
            run_within(inspect, timeout_s)  # The user's constructor may never return.
        else:
            inspect()
        if not answer.done():
            raise WorkerError(f"The local worker's env was not made in {timeout_s:g} s (worker_start_timeout_s).")
        error = answer.exception()
        if error and not isinstance(error, HeadraceError):
            redact_error(error)
            trace = "".join(traceback.format_exception(error))
            raise WorkerError(f"The local worker could not make its env:\n{trace}") from error
        return answer.result()


@dataclass(frozen=True)
class FleetRecipe(FleetPlan):
    env_info: EnvInfo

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
