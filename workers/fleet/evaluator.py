"""Runs evaluations one after another, on an actor of their own, beside the learner."""

import logging
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

import ray

from headrace.cluster.actors import Actors, Needs, kill, launcher, stop
from headrace.cluster.health import check_ray, confirm_ray
from headrace.core.batch.episodes import Episode
from headrace.core.codec.blobs import portable
from headrace.core.errors import ClosedError, ResourceError, SampleTimeoutError, WorkerError
from headrace.core.interfaces import Actor, Batch, EvaluationRequest
from headrace.core.process.pickling import Pickled
from headrace.workers.actors import arguments
from headrace.workers.actors.evaluation import EvaluationInputs, EvaluationWorker
from headrace.workers.envs.wrapper_statistics import Statistics
from headrace.workers.fleet.local_worker import LocalWorker
from headrace.workers.fleet.recipe import FleetRecipe
from headrace.workers.policy_set import NewPolicy, Serials

logger = logging.getLogger("headrace")

T = TypeVar("T")

_MOST_WAITING = 32
_ATTEMPTS = 3
_TICK_S = 0.1
_CLOSE_S = _JOIN_S = 10.0


class StatisticsToCome(NamedTuple):
    """Those of the workers' normalising wrappers, by worker index."""

    known: Mapping[int, Statistics]
    asked: "Mapping[int, ray.ObjectRef[Statistics]]"
    """Newer ones. The known ones stand for a worker that does not answer."""


class _Job(NamedTuple):
    evaluation: EvaluationRequest
    inputs: Pickled
    statistics: StatisticsToCome
    sample_timeout_s: float
    future: Future[list[Episode]]
    league: dict[str, Serials]
    kept: dict[str, NewPolicy]
    """Those of its league's policies that have been removed, frozen or unfrozen since."""


def _notify_if_cancelled(future: Future[list[Episode]]) -> None:
    """`concurrent.futures.wait` knows of a cancellation only through this."""
    if future.cancelled():
        future.set_running_or_notify_cancel()


class Evaluator:
    """Hold `league_lock` while the league changes. The actor reserves no CPU, so that it fits on a full cluster."""

    def __init__(
        self, recipe: FleetRecipe, local: LocalWorker[Batch], league_lock: AbstractContextManager[object]
    ) -> None:
        settings = recipe.settings
        self._local, self._league_lock, self._start_timeout_s = local, league_lock, settings.worker_start_timeout_s
        self._worker_info = local.worker_info._replace(settings=())
        # An evaluation delivers no rows, and each of its episodes is to have a start of its own.
        config = replace(local.worker_config, batch_mode="unrolls", group_size=1, postprocess=None)
        self._config = arguments.pickled_now(arguments.config_for_actor(arguments.ImportContext.here(), config))
        self._needs = Needs(0, settings.num_gpus, settings.resources or {})
        self._actors = Actors(settings.address, 1, settings.wait_for_resources)
        self._actor: Actor | None = None
        self._known: dict[str, Serials] = {}
        self._jobs: deque[_Job] = deque()
        """The first is being played."""
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="headrace-evaluate", daemon=True)
        self._thread.start()

    def submit(
        self, evaluation: EvaluationRequest, sample_timeout_s: float, statistics: StatisticsToCome
    ) -> Future[list[Episode]]:
        with self._changed:
            if sum(not job.future.done() for job in self._jobs) >= _MOST_WAITING:
                raise ResourceError(
                    f"{_MOST_WAITING} evaluations are waiting, so they are asked for faster than they are played. "
                    "Ask for the next once the last is done(), or cancel some."
                )
        local = self._local
        with self._league_lock:
            league = local.serials()
            inputs = EvaluationInputs(
                evaluation,
                portable(local.current_parts()),
                local.packed_mapping(),
                local.worker_info.settings,
                local.worker_info.num_workers,
            )
            job = _Job(evaluation, arguments.pickled_now(inputs), statistics, sample_timeout_s, Future(), league, {})
            job.future.add_done_callback(_notify_if_cancelled)
            with self._changed:
                self._jobs = deque([*(other for other in self._jobs if not other.future.done()), job])
                self._changed.notify()
        return job.future

    def keep(self, policy_ids: Collection[str]) -> None:
        """Call it before these policies change, so that the evaluations that are waiting still get them as they are."""
        with self._changed:
            jobs = [job for job in self._jobs if not job.future.done()]
        for policy_id in policy_ids:
            if lacking := [job for job in jobs if policy_id in job.league and policy_id not in job.kept]:
                new = self._local.new_policy(policy_id)
                for job in lacking:
                    job.kept[policy_id] = new

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                job = self._jobs[0]
            with suppress(InvalidStateError):  # It stays pending meanwhile, so it may have been cancelled.
                try:
                    episodes = self._attempt(job)
                except Exception as error:
                    job.future.set_exception(error)
                else:
                    job.future.set_result(episodes)
            with self._changed:
                self._jobs = deque(other for other in self._jobs if other is not job)

    def _attempt(self, job: _Job, attempts_left: int = _ATTEMPTS) -> list[Episode]:
        try:
            with self._actors.session:
                return self._play(job)
        except ray.exceptions.RayError as error:
            self._discard()
            if attempts_left == 1 or isinstance(error, ray.exceptions.RayTaskError):
                raise WorkerError(f"The evaluation's worker failed: {error}") from None
            logger.warning("An evaluation starts again, since its worker was lost: %s", error)
        return self._attempt(job, attempts_left - 1)

    def _play(self, job: _Job) -> list[Episode]:
        confirm_ray()
        if (actor := self._actor) is None:
            self._actors.check(1, self._needs, "evaluation workers")
            launch = launcher(EvaluationWorker, **self._actors.options(self._needs))
            actor = self._actor = launch(self._config, self._worker_info, None)
        with self._league_lock:
            if job.future.done():  # Then nothing was kept for it.
                raise CancelledError
            local = self._local
            for change in local.changes(
                self._known, lambda key: job.kept.get(key) or local.new_policy(key), job.league
            ):
                actor.apply_league_change.remote(arguments.writable_argument(change))
        normalises: bool = self._get(actor.begin_evaluation.remote(job.inputs), job, self._start_timeout_s)
        if normalises:
            self._get(actor.use_statistics.remote(self._statistics(job)), job, job.sample_timeout_s)
        episodes: list[Episode] = []
        wanted, deadline = job.evaluation.num_episodes, time.monotonic() + job.evaluation.timeout_s
        while len(episodes) < wanted:
            if time.monotonic() > deadline:
                raise SampleTimeoutError(
                    f"Only {len(episodes)} of the evaluation's {wanted} episodes ended in {job.evaluation.timeout_s:g} "
                    "s. Raise its timeout, or give the env a time limit: a greedy policy may go in circles."
                )
            episodes += self._get(actor.play.remote(), job, job.sample_timeout_s).as_objects()
        return sorted(episodes, key=lambda episode: episode.eps_id)

    def _statistics(self, job: _Job) -> dict[int, Statistics]:
        statistics = dict(job.statistics.known)
        deadline = time.monotonic() + job.sample_timeout_s
        for index, ref in job.statistics.asked.items():
            with suppress(ray.exceptions.RayError):  # The aggregator tells of a worker's fault.
                statistics[index] = self._get(ref, job, deadline - time.monotonic())
        if job.statistics.asked and not statistics:
            raise WorkerError("No worker gave the statistics of its normalising wrappers, which the evaluation needs.")
        return statistics

    def _get(self, ref: "ray.ObjectRef[T]", job: _Job, timeout_s: float) -> T:
        deadline = time.monotonic() + timeout_s
        while not job.future.done():
            check_ray()
            if ray.wait([ref], timeout=_TICK_S)[0]:
                return ray.get(ref)
            if time.monotonic() > deadline:
                raise ray.exceptions.GetTimeoutError(f"It gave no answer in {timeout_s:g} s.")
        raise CancelledError

    def _discard(self, grace_s: float = 0) -> None:
        actor, self._actor, self._known = self._actor, None, {}
        self._worker_info = self._worker_info._replace(num_restarts=self._worker_info.num_restarts + 1)
        if actor and grace_s and stop([actor], grace_s):
            logger.warning("The evaluation's worker did not close in %g s, so env.close() may not have run.", grace_s)
        elif actor:
            kill([actor])

    def close(self) -> None:
        with self._changed:
            self._closed, jobs = True, list(self._jobs)
            self._changed.notify()
        for job in jobs:
            with suppress(InvalidStateError):
                job.future.set_exception(ClosedError("The workers were closed before this evaluation was done."))
        if self._thread is not threading.current_thread():  # A future's callback may close the stream.
            self._thread.join(_JOIN_S)
        try:
            self._discard(_CLOSE_S)
        finally:
            self._actors.close()
