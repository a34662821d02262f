"""Runs evaluations one after another, on an actor of their own, beside the learner."""

import logging
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import ray

from headrace.cluster.actors import Actors, Needs, kill, launcher, stop
from headrace.cluster.health import check_ray, confirm_ray
from headrace.cluster.supervisor import Supervisor
from headrace.cluster.waiting import call_result
from headrace.core.batch.episodes import Episode
from headrace.core.codec.blobs import portable
from headrace.core.errors import (
    ClosedError,
    OptionError,
    OptionTypeError,
    ResourceError,
    SampleTimeoutError,
    WorkerError,
)
from headrace.core.interfaces import Actor, Batch, EvaluationRequest, FaultLimits
from headrace.core.process.pickling import Pickled
from headrace.core.report import Failure
from headrace.workers.actors import arguments
from headrace.workers.actors.evaluation import EvaluationActor, EvaluationInputs, OtherEnv
from headrace.workers.envs.filming import check_film_bytes
from headrace.workers.envs.wrapper_statistics import Statistics
from headrace.workers.fleet.local_worker import LocalWorker
from headrace.workers.fleet.recipe import FleetRecipe
from headrace.workers.policy_set import NewPolicy, Serials

logger = logging.getLogger("headrace")

T = TypeVar("T")

_MOST_WAITING = 32
_TICK_S = 0.1
_CLOSE_S = 10.0


class PendingStatistics(NamedTuple):
    """The statistics of the workers' normalising wrappers, by worker index."""

    known: Mapping[int, Statistics]
    asked: "Mapping[int, ray.ObjectRef[Statistics]]"
    """Calls for newer statistics. The known ones serve for a worker that does not answer."""


class _Envs(NamedTuple):
    """Which envs an evaluation plays. The actor keeps its envs for as long as this stays the same."""

    pickled_env: bytes | None
    """None for the stream's own env."""
    render: bool


class _Job(NamedTuple):
    request: EvaluationRequest
    envs: _Envs
    inputs: Pickled
    statistics: PendingStatistics
    limits: FaultLimits
    future: Future[list[Episode]]
    league: dict[str, Serials]
    """The league's policies at the time of the request."""
    kept: dict[str, NewPolicy]
    """The policies of `league` that have since been removed, frozen or unfrozen, as they were before."""


def _notify_if_cancelled(future: Future[list[Episode]]) -> None:
    """`concurrent.futures.wait` counts a cancelled future as done only after this call."""
    if future.cancelled():
        future.set_running_or_notify_cancel()


class Evaluator:
    """Plays the waiting evaluations from a thread. Its actor reserves no CPU, so that it fits on a full cluster."""

    def __init__(self, recipe: FleetRecipe, local: LocalWorker[Batch]) -> None:
        settings = recipe.settings
        self._local = local
        self._env_info = recipe.env_info
        self._start_timeout_s = settings.worker_start_timeout_s
        self._worker_info = local.worker_info._replace(settings=())
        # An evaluation delivers no rows to postprocess, and groups would give several of its episodes the same seed.
        config = replace(local.worker_config, batch_mode="unrolls", group_size=1, postprocess=None)
        import_context = arguments.ImportContext.here()
        self._config = arguments.pickled_now(arguments.config_for_actor(import_context, config))
        self._needs = Needs(0, settings.num_gpus, settings.resources or {})
        self._actors = Actors(settings.address, 1, settings.wait_for_resources)
        self._actor: Actor | None = None
        self._actors_envs: _Envs | None = None
        self._known: dict[str, Serials] = {}
        """The league's policies that the actor has."""
        self._jobs: deque[_Job] = deque()
        """The first is being played."""
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="headrace-evaluate", daemon=True)
        self._thread.start()

    def submit(
        self, request: EvaluationRequest, limits: FaultLimits, statistics: PendingStatistics
    ) -> Future[list[Episode]]:
        with self._changed:
            if sum(not job.future.done() for job in self._jobs) >= _MOST_WAITING:
                raise ResourceError(
                    f"{_MOST_WAITING} evaluations are waiting, so they are asked for faster than they are played. "
                    "Ask for the next once the last is done(), or cancel some."
                )
        is_own_env = request.env is None
        envs = _Envs(None if is_own_env else arguments.dumps_or_refuse(request.env), request.render)
        request = request._replace(env=None)
        local = self._local
        with local.lock:
            league = local.serials()
            inputs = EvaluationInputs(
                request,
                portable(local.current_parts()),
                local.packed_mapping(),
                # The settings of `set_attr` would replace a held-out env's own values.
                local.worker_info.settings if is_own_env else (),
                local.worker_info.num_workers,
            )
            job = _Job(request, envs, arguments.pickled_now(inputs), statistics, limits, Future(), league, {})
            job.future.add_done_callback(_notify_if_cancelled)
            with self._changed:
                self._jobs = deque(other for other in self._jobs if not other.future.done())
                self._jobs.append(job)
                self._changed.notify()
        return job.future

    def keep(self, policy_ids: Collection[str]) -> None:
        """Call it before these policies change, so that the evaluations that are waiting still get them as they are."""
        with self._changed:
            jobs = [job for job in self._jobs if not job.future.done()]
        for policy_id in policy_ids:
            lacking = [job for job in jobs if policy_id in job.league and policy_id not in job.kept]
            if lacking:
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
            with suppress(InvalidStateError):  # The user may cancel the future while its job is played.
                try:
                    episodes = self._play_with_restarts(job)
                except Exception as error:
                    job.future.set_exception(error)
                else:
                    job.future.set_result(episodes)
            with self._changed:
                self._jobs = deque(other for other in self._jobs if other is not job)

    def _play_with_restarts(self, job: _Job) -> list[Episode]:
        # `_play` starts an actor if there is none, so a restart only has to play the job again.
        supervisor = Supervisor(
            job,
            stop=lambda job, is_alive: self._discard(is_alive),
            replace=lambda job: job,
            max_restarts=job.limits.max_restarts,
        )
        while not job.future.done():
            if supervisor.stopped and not supervisor.restart_if_due():
                time.sleep(_TICK_S)
                continue
            try:
                with self._actors.session:
                    return self._play(job)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, OptionError | OptionTypeError):
                    self._actors_envs = None
                    raise error.cause from None
                failure = Failure("The evaluation's worker", f"failed: {error}", fatal=True, alive=True)
            except ray.exceptions.RayError as error:
                failure = Failure("The evaluation's worker", f"was lost: {error}")
            supervisor.fail(failure)
        raise CancelledError

    def _play(self, job: _Job) -> list[Episode]:
        confirm_ray()
        actor = self._actor_for(job)
        with self._local.lock:
            if job.future.done():  # The job was cancelled, so `keep` has kept nothing for it.
                raise CancelledError

            def policy_as_asked_for(policy_id: str) -> NewPolicy:
                return job.kept.get(policy_id) or self._local.new_policy(policy_id)

            for change in self._local.changes(self._known, policy_as_asked_for, job.league):
                actor.apply_league_change.remote(arguments.writable_argument(change))
        timeout_s = job.limits.sample_timeout_s
        needs_statistics: bool = self._get(actor.begin.remote(job.inputs), job, self._start_timeout_s)
        if needs_statistics:
            self._get(actor.use_statistics.remote(self._statistics(job)), job, timeout_s)
        request = job.request
        deadline = time.monotonic() + request.timeout_s
        numbered: list[tuple[int, Episode]] = []
        while len(numbered) < request.num_episodes:
            if time.monotonic() > deadline:
                raise SampleTimeoutError(
                    f"Only {len(numbered)} of the evaluation's {request.num_episodes} episodes ended in "
                    f"{request.timeout_s:g} s. Raise its timeout, or give the env a time limit: a greedy policy may go "
                    "in circles."
                )
            numbered += self._get(actor.play.remote(), job, timeout_s)
            if request.render:
                films = [episode.frames for _, episode in numbered if episode.frames is not None]
                check_film_bytes(sum(film.nbytes for film in films))
        numbered.sort(key=lambda pair: pair[0])
        return [episode for _, episode in numbered]

    def _actor_for(self, job: _Job) -> Actor:
        """The actor, with the envs that the job plays."""
        if self._actor is None:
            self._actors.check(1, self._needs, "evaluation workers")
            self._actor = launcher(EvaluationActor, **self._actors.options(self._needs))()
        actor = self._actor
        if self._actors_envs == job.envs:
            return actor
        self._actors_envs = None
        self._known = {}
        pickled_env = job.envs.pickled_env
        other = None
        if pickled_env is not None:
            env: Any = Pickled(lambda: pickled_env)
            # A new context, since the env may have been registered after the first evaluation.
            other = arguments.LoadedAfterImports(arguments.ImportContext.here(), OtherEnv(env, self._env_info))
        worker_info = self._worker_info
        self._worker_info = worker_info._replace(run=worker_info.run + 1)  # The next envs get other seeds and ids.
        self._get(actor.open.remote(self._config, worker_info, other, job.envs.render), job, self._start_timeout_s)
        self._actors_envs = job.envs
        return actor

    def _statistics(self, job: _Job) -> dict[int, Statistics]:
        statistics = dict(job.statistics.known)
        deadline = time.monotonic() + job.limits.sample_timeout_s
        for index, ref in job.statistics.asked.items():
            with suppress(ray.exceptions.RayError):  # The aggregator reports a worker's fault.
                statistics[index] = self._get(ref, job, deadline - time.monotonic())
        if job.statistics.asked and not statistics:
            raise WorkerError("No worker gave the statistics of its normalising wrappers, which the evaluation needs.")
        return statistics

    def _get(self, ref: "ray.ObjectRef[T]", job: _Job, timeout_s: float) -> T:
        def check() -> None:
            if job.future.done():
                raise CancelledError
            check_ray()

        return call_result(ref, timeout_s, check)

    def _discard(self, is_alive: bool) -> None:
        """Ends the actor. One that is alive may first close its envs."""
        actor = self._actor
        self._actor = None
        self._actors_envs = None
        self._worker_info = self._worker_info._replace(num_restarts=self._worker_info.num_restarts + 1)
        if actor is None:
            return
        if not is_alive:
            kill([actor])
        elif stop([actor], _CLOSE_S):
            logger.warning("The evaluation's worker did not close in %g s, so env.close() may not have run.", _CLOSE_S)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            jobs = list(self._jobs)
            self._changed.notify()
        for job in jobs:
            with suppress(InvalidStateError):
                job.future.set_exception(ClosedError("The workers were closed before this evaluation was done."))
        if self._thread is not threading.current_thread():  # A future's callback may close the stream.
            self._thread.join(_CLOSE_S)
        try:
            self._discard(is_alive=True)
        finally:
            self._actors.close()
