"""A rollout worker that has a process to itself."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from headrace.cluster.sigterm import hear_sigterm
from headrace.core.errors import HeadraceError, OptionError, OptionTypeError, StorageError
from headrace.core.interfaces import Producer
from headrace.core.process.context import set_for_process
from headrace.core.process.pickling import PickledError
from headrace.core.process.seeds import seed_global_generators, seed_of_rank
from headrace.workers.actors import arguments
from headrace.workers.config import WorkerConfig, WorkerInfo
from headrace.workers.envs.access import EnvRequest, Setting
from headrace.workers.envs.wrapper_statistics import Statistics
from headrace.workers.policy_set import LeagueChange
from headrace.workers.rollout_worker import RecorderFactory, RolloutWorker

EnvAnswer: TypeAlias = bytes | PickledError
"""The pickled list of the envs' results, or their exception."""


class RemoteRolloutWorker(RolloutWorker[Any]):
    """A RolloutWorker as a Ray actor. It also seeds the global generators, which many envs and policies draw from."""

    def __init__(self, config: WorkerConfig, worker_info: WorkerInfo, recorder: RecorderFactory | None) -> None:
        hear_sigterm()
        seed = seed_of_rank(config.seed, worker_info.rank)
        self._entropy = None if seed is None else (seed, worker_info.launch_number)
        self._seed_process()
        set_for_process(worker_info.context(config.seed, config.num_envs))
        self._refusal: HeadraceError | None = None
        try:
            super().__init__(**vars(config), recorder=recorder, worker_info=worker_info)
        except (OptionError, OptionTypeError) as error:
            self._refusal = error  # From a constructor, the error would count as a death and cause restarts.
            return
        except Exception:
            logging.disable()  # Ray gives the caller this traceback, and would print it too.
            raise
        set_for_process(self._context)

    def check_started(self) -> None:
        """Raises the error with which the constructor refused its options, if it did."""
        if self._refusal:
            raise self._refusal

    def as_producer(self) -> Producer:
        self.check_started()
        return super().as_producer()

    def apply_league_change(self, change: LeagueChange) -> None:
        self.check_started()
        super().apply_league_change(change)

    def answer(self, request: EnvRequest) -> EnvAnswer:
        try:
            self.check_started()
            return arguments.dumps(self.ask_envs(request))
        except Exception as error:
            return PickledError.of(error, arguments.dumps)

    def take_resumed(self, settings: Sequence[Setting], statistics: Statistics) -> None:
        """Takes a saved state's settings. Nobody waits for this call, so an error is kept until sampling begins."""
        self.check_started()
        try:
            for setting in settings:
                self.ask_envs(setting)
            self.load_wrapper_statistics(statistics)
        except OptionError as error:
            self._failed_change = error

    def wrapper_statistics(self) -> Statistics:
        return {} if self._refusal else super().wrapper_statistics()

    def try_to_flush_recording(self) -> str | None:
        """Why the files could not be written, if they could not. Ray would log an exception as a fault."""
        try:
            if not self._refusal:
                self.flush_recording()
        except StorageError as error:
            return str(error)
        return None

    def note_num_workers(self, num_workers: int) -> None:
        self.check_started()
        self._context = replace(self._context, num_workers=num_workers)
        set_for_process(self._context)
        self._envs.set_context(self._context)

    def close(self) -> None:
        if not self._refusal:
            super().close()

    def _begin(self, run: int, timestep: int) -> None:
        super()._begin(run, timestep)
        self._seed_process(run + 1)  # By now the policy may have imported torch.

    def _seed_process(self, stage: int = 0) -> None:
        seed_global_generators(self._entropy, stage)
