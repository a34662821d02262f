"""The workers of a WorkerSet as Ray actors: it starts, calls, replaces and stops them."""

import itertools
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import ray

from headrace.cluster.actor_group import ActorGroup, GroupMember
from headrace.cluster.actors import Actors, Needs, launcher, silent_among
from headrace.cluster.health import check_ray, confirm_ray, in_background, without_rays_errors
from headrace.cluster.ray_session import RayShutDownError
from headrace.cluster.sigterm import FlushOnSigterm
from headrace.cluster.waiting import call_result, wait_for_calls
from headrace.core.errors import ResourceError, SampleTimeoutError, StorageError, WorkerError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Actor, Batch, FaultLimits, FleetListener
from headrace.core.process.interrupts import deferred_signals
from headrace.core.process.pickling import PickledError
from headrace.policies import building, cloning
from headrace.workers.actors.arguments import ImportContext, config_for_actor, pickled_now, writable_argument
from headrace.workers.actors.rollout import EnvAnswer, RemoteRolloutWorker
from headrace.workers.envs.access import Call, EnvRequest, Setting
from headrace.workers.envs.wrapper_statistics import Statistics
from headrace.workers.fleet.evaluator import PendingStatistics
from headrace.workers.fleet.fleet import BaseFleet
from headrace.workers.fleet.local_worker import LocalWorker
from headrace.workers.fleet.recipe import FleetRecipe
from headrace.workers.fleet.statistics_poll import StatisticsPoll
from headrace.workers.inference.central import CentralInference
from headrace.workers.league.checked_mapping import CheckedMapping
from headrace.workers.policy_set import LeagueChange, NewPolicy

logger = logging.getLogger("headrace")

_TICK_S = 0.05
_CLOSE_S = 10.0
_CLOSE_WHILE_RECORDING_S = 60.0
_FLUSH_WITHOUT_RAY_S = 5.0
_STATISTICS_S = 10.0


def _check_while_waiting() -> None:
    deferred_signals.deliver()
    check_ray()


def _flush_problem(ref: "ray.ObjectRef[str | None]") -> str | None:
    """Why the worker could not flush its recording, or None."""
    try:
        return ray.get(ref, timeout=_CLOSE_S)
    except ray.exceptions.RayTaskError as error:
        return str(error)
    except ray.exceptions.RayError:
        return None  # The worker is dead, and the aggregator reports the steps that went with it.


class ActorFleet(BaseFleet):
    """A Fleet of Ray actors. With central inference it also owns the servers."""

    def __init__(self, recipe: FleetRecipe, local: LocalWorker[Batch]) -> None:
        super().__init__(recipe, local)
        settings = recipe.settings
        self._config = local.worker_config
        self._recorder = recipe.recorder
        self._start_timeout_s = settings.worker_start_timeout_s
        self._mapping = local.editor.mapping.packed if local.editor else None
        """The mapping as last sent. A worker that starts later must not get a strategy ahead of its policies."""
        self._unsent: deque[tuple[list[Actor], object]] = deque()
        """League changes, each with the actors that lack it. They build on each other, so they are sent in order."""
        self._known = local.serials()
        """The league's policies as the workers have been told of them."""
        if building.is_instance(self._config.policy):
            cloning.clone_factory(self._config.policy)  # Refuses a policy that cannot be pickled more clearly than Ray.
        self._import_context = ImportContext.here()
        needs = Needs(settings.num_cpus, settings.num_gpus, settings.resources or {})
        self._launch_numbers = itertools.count(1)
        self._grace_s = _CLOSE_WHILE_RECORDING_S if self._recorder else _CLOSE_S
        loss = "env.close() may not have run there"
        if self._recorder:
            loss += ", and the rows that were not yet written are lost"
        self._central: CentralInference | None = None
        self._poll = StatisticsPoll()
        with ExitStack() as cleanup, without_rays_errors():
            actors = Actors(settings.address, recipe.num_cpus, settings.wait_for_resources)
            cleanup.callback(actors.close)
            self._session = actors.session
            if self._recorder:
                with self._session:
                    self._recorder.check_shared(partial(actors.hosts_without, needs))
            self._launch = launcher(RemoteRolloutWorker, **actors.options(needs))
            self._group = ActorGroup(actors, needs, self._start, self.lock, self._grace_s, loss)
            if self.spec.central_inference:
                self._start_inference_servers(actors, needs, cleanup)
            if self._recorder:
                cleanup.enter_context(closing(FlushOnSigterm(self._flush_in_background)))
            cleanup.callback(self._group.close)
            self.resize(recipe.num_workers)
            with self._session:
                # If the first worker's envs have no normalising wrapper, no worker is asked for statistics again.
                self._poll.ask({1: self._group.members[0].actor})
            self._cleanup = cleanup.pop_all()

    def _start_inference_servers(self, actors: Actors, needs: Needs, cleanup: ExitStack) -> None:
        make_room = partial(self._make_room_for_servers, actors, needs)
        self._central = CentralInference(actors, self._recipe, self._local.policy_set, needs, make_room)
        self._local.central_inference = self._central
        cleanup.callback(self._central.close)
        self._central.register_policies()
        if not self._recipe.env_info.multi_agent:
            client = self._central.client(DEFAULT_POLICY_ID)
            self._config = replace(self._config, policy=client.spec, policy_config=None)

    def _answering_actors(self) -> list[Actor]:
        return [member.actor for member in self.members() if member.can_answer]

    def members(self) -> tuple[GroupMember, ...]:
        return self._group.members

    def subscribe(self, listener: FleetListener, limits: FaultLimits) -> Callable[[], None]:
        if self._central:
            self._central.set_limits(limits.max_restarts, limits.sample_timeout_s)
        return super().subscribe(listener, limits)

    def announce(self, policy_ids: Collection[str], mapping: CheckedMapping | None) -> Callable[[float | None], object]:
        """Sends the policies and the mapping as one change, so that no fragment is sampled with half of it."""
        before = {policy_id: self._known[policy_id] for policy_id in policy_ids if policy_id in self._known}
        after = dict(before)
        changes = list(self._local.changes(after, self._new_policy, among=policy_ids))
        removed = sorted(before.keys() - after.keys())
        for policy_id in removed:
            del self._known[policy_id]
        self._known |= after
        if self._central:
            added_before = {serials.added for serials in before.values()}
            added_after = {serials.added for serials in after.values()}
            self._central.note_removed(added_before - added_after)
        packed = mapping.packed if mapping else None
        if packed:
            self._mapping = packed.completed_from(self._mapping)
        new_policies = [policy for change in changes for policy in change.policies]
        whole_change = writable_argument(LeagueChange(new_policies, packed, removed))
        actors = [member.actor for member in self.members()]
        self._unsent.append((actors, whole_change))
        return self._send_league_changes

    def _send_league_changes(self, timeout_s: float | None) -> None:
        """Sends the unsent league changes, and waits for the workers to apply them.

        A worker that gives no answer is no error. If it is slow it still gets them, and a replacement starts with them.
        """
        self._before_call()
        with self._session, without_rays_errors():
            refs: dict[Actor, ray.ObjectRef[None]] = {}
            with self.lock:
                while self._unsent:
                    actors, change = self._unsent.popleft()
                    refs |= {actor: actor.apply_league_change.remote(change) for actor in actors}
                answering = self._answering_actors()
            awaited = {actor: refs[actor] for actor in answering if actor in refs}
            timeout_s = self._start_timeout_s if timeout_s is None else timeout_s
            silent_among(awaited, "apply_league_change", timeout_s, _check_while_waiting)

    def follow_league(self, timeout_s: float | None) -> None:
        super().follow_league(timeout_s)
        if self._poll.is_due and not self._is_ray_lost():
            with suppress(RayShutDownError), self._session, without_rays_errors():
                self._poll.poll(self._group.running())
        if self._central and self._central.has_removed:
            confirm_ray()
            with self.lock, self._session, without_rays_errors():
                self._central.release_unused(self._answering_actors())

    def _make_room_for_servers(self, actors: Actors, needs: Needs) -> str | None:
        """Has the aggregator stop the newest workers if they leave no room for the inference servers, which all need.

        It spares the last worker, and workers that record and would lose steps. It then returns what is missing.
        """
        running = self._group.started_among([member for member in self.members() if not member.is_stopped])
        capacity = actors.capacity(needs)
        if len(running) <= capacity:
            return None
        shortage = actors.shortage(len(running), needs, free=False)
        if capacity < 1 or self._recorder or not self._has_running_aggregator():
            return f"the workers leave it no room. For a worker, {shortage}"
        for member in running[int(capacity) :]:
            member.found_dead = f"It gave up its place to an inference server: {shortage}."
        return None

    def _has_running_aggregator(self) -> bool:
        """Only a running aggregator notices a dead worker, and has it replaced."""
        listener = self._listener
        return listener is not None and listener.is_running

    def _is_ray_lost(self) -> bool:
        try:
            self._session.check()
            check_ray()
        except ResourceError:
            return True
        return False

    def _before_call(self) -> None:
        """Raises if Ray is lost, and in a deterministic run waits until a call can overtake no request."""
        self._session.check()
        confirm_ray()
        listener = self._listener
        if listener:
            listener.settle()

    def ask_envs(self, request: EnvRequest) -> list[object]:
        """A worker that dies meanwhile is waited for, and its replacement is asked."""
        self._before_call()
        with self._session, without_rays_errors():
            return self._ask_envs(request)

    def _ask_envs(self, request: EnvRequest) -> list[object]:
        sent = pickled_now(request)
        timeout_s = self._sample_timeout_s
        refs: dict[Actor, ray.ObjectRef[EnvAnswer]] = {}
        answers: dict[Actor, list[object]] = {}
        deadline = time.monotonic() + timeout_s
        last_deadline = deadline + self._start_timeout_s
        while True:
            check_ray()
            with self.lock:
                awaited = {member: member.actor for member in self.members() if member.actor not in answers}
                late = time.monotonic() > deadline
                # A setting is kept for later workers even after a timeout, since the slow worker will still get it.
                if not isinstance(request, Call) and (late or not awaited):
                    self._local.note_setting(request)
                if not awaited:
                    return [answer for member in self.members() for answer in answers[member.actor]]
            if late:
                raise SampleTimeoutError(
                    f"The envs of workers {[member.index for member in awaited]} gave no answer for {request.name!r} "
                    f"in {timeout_s:g} s (sample_timeout_s)."
                )
            for actor in awaited.values():
                if actor not in refs:
                    refs[actor] = actor.answer.remote(sent)
            member, actor = next(iter(awaited.items()))
            if not member.has_started:  # A worker's time to answer counts from when it has started.
                deadline = min(time.monotonic() + timeout_s, last_deadline)
            answer = self._answer(member, actor, refs[actor])
            if isinstance(answer, PickledError):
                raise answer.load(f"worker {member.index}")
            if answer:
                answers[actor] = pickle.loads(answer)

    def _answer(self, member: GroupMember, actor: Actor, ref: "ray.ObjectRef[EnvAnswer]") -> EnvAnswer | None:
        """None if there is no answer yet, or if the worker has died and its replacement must be asked."""
        try:
            if member.is_stopped:  # A failed worker could still answer, but its envs are closed.
                raise ray.exceptions.RayActorError(error_msg="It has failed.")
            return call_result(ref, _TICK_S)
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError as error:
            limits = self._limits
            will_be_replaced = self._has_running_aggregator() and limits and limits.replaces_workers
            if isinstance(error, ray.exceptions.RayTaskError) or not will_be_replaced:
                raise WorkerError(f"worker {member.index} could not be asked: {error}") from error
            with self.lock:
                if member.actor is actor and not member.is_stopped:
                    member.found_dead = str(error)
        time.sleep(_TICK_S)
        return None

    def _send_resumed(self, settings: Sequence[Setting], statistics: Mapping[int, Statistics]) -> None:
        """Waits for no worker, since one may be waiting for an autoscaler."""
        confirm_ray()
        sent = pickled_now(settings)
        with self._session, without_rays_errors():
            for member in self.members():
                member.actor.take_resumed.remote(sent, statistics.get(member.index, {}))
        if statistics:
            self._poll = StatisticsPoll(statistics)

    def _statistics(self) -> Mapping[int, Statistics]:
        """A worker that is dead, silent or out of Ray's reach is represented by the last statistics that it sent."""
        if self._poll.normalises and not self._is_ray_lost():
            with suppress(RayShutDownError), self._session:
                self._poll.ask(self._group.running())
                deadline = time.monotonic() + _STATISTICS_S
                while self._poll.is_waiting and time.monotonic() < deadline and not self._is_ray_lost():
                    self._poll.collect(_TICK_S)
        return self._poll.latest

    def _pending_statistics(self) -> PendingStatistics:
        if not self._poll.normalises:
            return PendingStatistics({}, {})
        self._before_call()
        with self._session, without_rays_errors():
            return PendingStatistics(self._poll.latest, self._poll.ask(self._group.running()))

    def flush_recording(self) -> None:
        """Each worker first serves its queued requests. One that is dead, or out of Ray's reach, is left out."""
        if not self._recorder:
            return
        problems = []
        with suppress(RayShutDownError), self._session:
            problems = self._flush_workers()
        if not self._group.wait_for_failed():
            problems.append(f"A worker that had failed did not close in {self._grace_s:g} s.")
        if problems:
            raise StorageError(f"Not every delivered step is in the recording yet. {' '.join(problems)}")

    def _flush_workers(self) -> list[str]:
        """Returns what went wrong."""
        names = {actor: f"worker {index}" for index, actor in self._group.running().items()}
        names |= dict.fromkeys(self._group.leaving, "a worker that is closing")
        calls: dict[ray.ObjectRef[str | None], str]
        calls = {actor.try_to_flush_recording.remote(): name for actor, name in names.items()}
        timeout_s = self._start_timeout_s + self._sample_timeout_s
        try:
            ended = wait_for_calls(calls, timeout_s)
        except ResourceError:  # Ray is lost. Actors outlive the GCS, so they may still answer.
            ended = wait_for_calls(calls, _FLUSH_WITHOUT_RAY_S, self._session.check)
        answers = [(name, _flush_problem(ref)) for ref, name in calls.items() if ref in ended]
        problems = [f"In {name}: {problem}" for name, problem in answers if problem]
        silent = ", ".join(name for ref, name in calls.items() if ref not in ended)
        if silent and self._is_ray_lost():
            logger.warning("Ray is lost, so the recording lacks what %s had not yet written.", silent)
        elif silent:
            problems.append(f"No answer came from {silent} in {timeout_s:g} s.")
        return problems

    def _flush_in_background(self) -> None:
        """Flushes on another thread, since SIGTERM's handler may have interrupted a call to Ray, and has a deadline."""
        in_background(self.flush_recording).result()

    def _new_policy(self, policy_id: str) -> NewPolicy:
        return self._local.new_policy(policy_id, self._central.client if self._central else None)

    def _start(self, worker_index: int, num_restarts: int) -> Actor:
        worker_info = self._local.worker_info._replace(
            worker_index=worker_index, launch_number=next(self._launch_numbers), num_restarts=num_restarts
        )
        config = config_for_actor(self._import_context, self._config)
        actor = self._launch(config, writable_argument(worker_info), self._recorder)
        statistics = self._poll.latest.get(worker_index)
        if statistics:
            actor.take_resumed.remote((), statistics)
        for change in self._local.changes({}, self._new_policy):
            actor.apply_league_change.remote(writable_argument(change))
        if self._mapping:
            actor.apply_league_change.remote(writable_argument(LeagueChange(mapping=self._mapping)))
        return actor

    def resize(self, num_workers: int) -> None:
        self._before_call()
        self._group.resize(num_workers, self._note_num_workers)

    def _note_num_workers(self, num_workers: int) -> None:
        self._local.worker_info = self._local.worker_info._replace(num_workers=num_workers)
        self._poll.keep_only(num_workers)

    def close(self) -> None:
        self._cleanup.close()
