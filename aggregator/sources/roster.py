"""Follows the fleet's members: greets the new ones, and replaces or drops those that fail."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.members import ActiveMembers
from headrace.aggregator.serving import calls
from headrace.aggregator.serving.session import StreamPosition
from headrace.aggregator.sources.links import Endpoint
from headrace.aggregator.task_pool import Ref
from headrace.cluster.actors import this_node
from headrace.cluster.ray_internals import is_current
from headrace.cluster.ray_session import RayShutDownError, current_session
from headrace.cluster.supervisor import Supervisor
from headrace.cluster.waiting import call_result, wait_for_calls
from headrace.core.errors import WorkerError
from headrace.core.interfaces import Member, OwnMember
from headrace.core.process.stages import Span
from headrace.core.report import Failure, Report
from headrace.weights.broadcaster import Broadcaster

logger = logging.getLogger("headrace")

_LOOK_EVERY_S = 5.0
_RESTARTS_BEFORE_ANY_FRAGMENT = 2
# A worker that takes credit keeps sampling between requests, so it needs only the next request at hand.
_IN_FLIGHT_WITH_CREDIT = 2


@dataclass(eq=False)
class _Worker:
    """How far a member's present actor has got with this aggregator: starting, sampling or failed."""

    name: str
    token: str
    """Names the session on the actor."""
    supervisor: Supervisor[Member]
    """It is handed on to the member's next actor."""
    reply: Ref | None
    """The awaited reply to the greeting. It is None once the actor is sampling, or has failed."""
    looked_at: float = field(default_factory=time.monotonic)
    shortage: str | None = None
    """The resources that the actor lacks to start."""

    @property
    def member(self) -> Member:
        return self.supervisor.actor

    @property
    def is_sampling(self) -> bool:
        return self.reply is None and not self.supervisor.stopped


def _stop(member: Member, alive: bool) -> None:
    assert isinstance(member, OwnMember)
    member.stop(alive)


def _restart(member: Member) -> Member | None:
    assert isinstance(member, OwnMember)
    return member if member.restart() else None


class Roster:
    """Takes each member from its greeting to an Endpoint that can be asked, and again after each restart."""

    def __init__(
        self, active: ActiveMembers, config: AggregatorConfig, position: StreamPosition, weights: Broadcaster
    ) -> None:
        self.has_starting = False
        """Whether any worker is yet to reply to its greeting, or to be replaced."""
        self._active = active
        self._config = replace(config, resume_from=None)
        self._position = position
        self._weights = weights
        self._followed: tuple[Member, ...] = ()
        self._workers: dict[str, _Worker] = {}
        self._times_greeted = Counter[str]()
        self._any_delivered = False

    def follow(self) -> list[str]:
        """Greets the members that have come. Returns the names of those that have left."""
        members = self._active.members()
        if members is self._followed:
            return []
        self._followed = members
        wanted = set(members)
        left = [name for name, worker in self._workers.items() if worker.member not in wanted]
        self._dismiss(self._workers.pop(name) for name in left)
        known = {worker.member for worker in self._workers.values()}
        config = self._config
        for member in members:
            if member not in known:
                self._greet(
                    Supervisor(member, _stop, _restart, config.max_worker_restarts, config.worker_start_timeout_s)
                )
        return left

    def _greet(self, supervisor: Supervisor[Member]) -> None:
        member = supervisor.actor
        member.found_dead = None
        name = self._new_name(member)
        token = uuid.uuid4().hex
        start = self._position.start_of(member.index)
        greeting = calls.Greeting(name, token, self._config, start, this_node(), self._weights.shared.address)
        reply: Ref = member.actor.__ray_call__.remote(calls.greet, greeting)
        self._workers[name] = _Worker(name, token, supervisor, reply)
        self.has_starting = True

    def _new_name(self, member: Member) -> str:
        """An actor that is added again gets a new name, since answers from its earlier session may still come."""
        name = f"worker {member.index} ({member.actor!r})"
        self._times_greeted[name] += 1
        times = self._times_greeted[name]
        return name if times == 1 else f"{name}, added {times} times,"

    def advance(self, report: Report) -> list[Endpoint]:
        """Returns the workers that have become ready, and adds to `report` those that never will."""
        for worker in list(self._workers.values()):
            if worker.supervisor.restart_if_due():
                del self._workers[worker.name]
                if not worker.supervisor.stopped:
                    self._greet(worker.supervisor)
        greeted = {worker.reply: worker for worker in self._workers.values() if worker.reply}
        replied = wait_for_calls(greeted, 0)
        for reply, worker in greeted.items():
            if reply not in replied and (late := self._late_start(worker)):
                report.failures.append(late)
        if self._config.deterministic and len(replied) < len(greeted):
            return []  # They join together, so that their order does not depend on who started first.
        admitted = [self._admit(worker, reply, report) for reply, worker in greeted.items() if reply in replied]
        self.has_starting = not all(worker.is_sampling for worker in self._workers.values())
        return [endpoint for endpoint in admitted if endpoint]

    def _late_start(self, worker: _Worker) -> Failure | None:
        """While other workers sample, a worker that the cluster has no room for is restarted without limit."""
        late = worker.supervisor.late_start(worker.name)
        if not late and time.monotonic() - worker.looked_at < _LOOK_EVERY_S:
            return None
        member = worker.member
        shortage = member.shortage(late is not None) if isinstance(member, OwnMember) else None
        num_sampling = sum(other.is_sampling for other in self._workers.values())
        if shortage and not (late or worker.shortage):
            logger.warning("Going on with %d workers, while %s cannot start: %s.", num_sampling, worker.name, shortage)
        worker.looked_at = time.monotonic()
        worker.shortage = shortage
        if not (late and shortage):
            return late
        if num_sampling:
            worker.supervisor.in_a_row = 0
        return late._replace(reason=f"{late.reason} Resources are short: {shortage}.")

    def _admit(self, worker: _Worker, ref: Ref, report: Report) -> Endpoint | None:
        actor = worker.member.actor
        try:
            reply: calls.Reply = call_result(ref, 0)
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            report.failures.append(Failure(worker.name, f"could not start: {error}", fatal))
            return None
        if reply.needs_remote_weights:
            # A request's waits for weights must not add up to `sample_timeout_s`.
            weights = self._weights.remote(self._config.sample_timeout_s / 2 / self._config.fragments_per_request)
            worker.reply = actor.__ray_call__.remote(calls.use_remote_weights, worker.token, weights, reply)
            return None
        worker.reply = None
        worker.supervisor.note_ready()
        max_in_flight = self._config.max_sample_requests_in_flight_per_worker
        if not reply.runs_calls_in_order:  # Two calls at once could swap the fragments' order, and their weights.
            max_in_flight = 1
        elif reply.takes_credit:
            max_in_flight = min(max_in_flight, _IN_FLIGHT_WITH_CREDIT)
        return Endpoint(
            worker.name,
            actor,
            worker.token,
            reply.fetches_weights,
            max_in_flight,
            reply.takes_credit,
            reply.answers_later,
            reply.channel,
        )

    def starting(self) -> list[str]:
        return [
            f"{worker.name}, which is starting" + (f": {worker.shortage}" if worker.shortage else "")
            for worker in list(self._workers.values())
            if not worker.is_sampling
        ]

    def found_dead(self) -> list[Failure]:
        """The sampling workers that a call of the user's, such as `set_attr`, has found dead."""
        return [
            Failure(worker.name, f"died: {worker.member.found_dead}")
            for worker in self._workers.values()
            if worker.member.found_dead and worker.is_sampling
        ]

    def note_deliveries(self, report: Report) -> None:
        """Only steps count as a delivery. Else a worker whose envs always hang would be restarted for ever."""
        for fragment in report.fragments:
            if worker := self._workers.get(fragment.source):
                self._any_delivered = True
                worker.supervisor.note_delivery()

    def fail(self, failure: Failure, report: Report) -> None:
        """Replaces the worker, or drops it, or raises WorkerError."""
        worker = self._workers.get(failure.name)
        if worker is None or worker.supervisor.stopped or worker.member not in self._active.members():
            return  # The worker has failed already, or has been removed.
        message = f"{failure.name} {failure.reason.rstrip()}"
        if isinstance(worker.member, OwnMember) and not (failure.fatal or self._config.deterministic):
            self._replace(worker, failure)
            report.count("num_worker_restarts")
            return
        self._give_up(worker)
        if failure.fatal:
            raise WorkerError(message)
        if self._config.deterministic:
            raise WorkerError(f"{message}\nWith deterministic=True a lost worker is not replaced.")
        if not self._workers:
            raise WorkerError(f"{message}\nIt was the last worker, and Headrace rebuilds only those that it has made.")
        logger.warning("Going on with %d workers, without %s", len(self._workers), message)

    def _replace(self, worker: _Worker, failure: Failure) -> None:
        is_hopeless = not (self._any_delivered or self._config.restarts_were_chosen or worker.shortage)
        restarts = worker.supervisor.in_a_row
        if is_hopeless and restarts >= _RESTARTS_BEFORE_ANY_FRAGMENT:
            advice = "Set max_worker_restarts to try for longer."
            reason = f"{failure.reason.rstrip()}\nIt failed {restarts + 1} times before any fragment came. {advice}"
            failure = failure._replace(reason=reason, fatal=True)
        worker.reply = None
        self.has_starting = True
        try:
            worker.supervisor.fail(failure)
        except WorkerError:
            self._give_up(worker)
            raise

    def _give_up(self, worker: _Worker) -> None:
        del self._workers[worker.name]
        self._active.drop(worker.member)

    def _dismiss(self, workers: Iterable[_Worker]) -> None:
        """Ends the workers' sessions. It need not wait, since Ray runs this process's later calls after these."""
        for worker in workers:
            if not worker.supervisor.stopped and is_current(worker.member.actor):
                worker.member.actor.__ray_call__.remote(calls.dismiss, worker.token)

    def spans(self, start: float, end: float) -> dict[int, list[Span]]:
        """Any thread may call it. A worker answers once it has served the requests that it has."""
        asked: dict[_Worker, ray.ObjectRef[list[Span]]] = {
            worker: worker.member.actor.__ray_call__.remote(calls.spans, worker.token, start, end)
            for worker in list(self._workers.values())
            if worker.is_sampling
        }
        deadline = time.monotonic() + self._config.sample_timeout_s
        spans = {}
        for worker, call in asked.items():
            try:
                spans[worker.member.index] = call_result(call, deadline - time.monotonic(), current_session().check)
            except ray.exceptions.RayError as error:
                logger.warning("The trace lacks %s. %s", worker.name, error)
        return spans

    def close(self) -> None:
        with suppress(RayShutDownError), current_session():
            self._dismiss(list(self._workers.values()))
