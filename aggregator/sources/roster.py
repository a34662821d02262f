"""Follows the fleet's members: greets the new ones, and replaces or drops those that fail."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.members import ActiveMembers
from headrace.aggregator.serving import calls
from headrace.aggregator.serving.session import StreamPosition
from headrace.aggregator.sources.links import Endpoint
from headrace.aggregator.sources.source import Demand
from headrace.aggregator.task_pool import Ref
from headrace.cluster.health import confirm_ray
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

Link = TypeVar("Link")


class Route(Protocol[Link]):
    """How the workers are asked: directly (`Requests`), or through aggregation actors (`Tree`).

    A route keeps no list of the workers. The roster holds each one's link, and passes them all to each call.
    """

    def connect(self, worker: Endpoint, links: Sequence[Link], /) -> Link: ...

    def disconnect(self, link: Link, report: Report, /) -> None:
        """Adds to `report` the requests that are lost."""

    def request(self, links: Sequence[Link], demand: Demand | None, /) -> None: ...

    def poll(self, links: Sequence[Link], timeout: float, /) -> Report: ...

    def awaited(self, links: Sequence[Link], /) -> dict[str, int]: ...

    def gauges(self) -> dict[str, int]: ...

    def settle(self) -> None: ...

    def close(self, links: Sequence[Link], /) -> None: ...


@dataclass(eq=False)
class _Worker(Generic[Link]):
    """A member's present actor, which is starting, sampling or has failed, and all that the aggregator knows of it."""

    name: str
    token: str
    """Names the session on the actor."""
    supervisor: Supervisor[Member]
    """It is handed on to the member's next actor."""
    reply: Ref | None
    """The awaited reply to the greeting. It is None once the actor is sampling, or has failed."""
    link: Link | None = None
    """Its connection, while it is sampling."""
    looked_at: float = field(default_factory=time.monotonic)
    shortage: str | None = None
    """The resources that the actor lacks to start."""

    @property
    def member(self) -> Member:
        return self.supervisor.actor

    @property
    def is_sampling(self) -> bool:
        return self.link is not None


def _stop(member: Member, alive: bool) -> None:
    assert isinstance(member, OwnMember)
    member.stop(alive)


def _restart(member: Member) -> Member | None:
    assert isinstance(member, OwnMember)
    return member if member.restart() else None


class Roster(Generic[Link]):
    """The aggregator's one table of workers. It takes each new or restarted actor from its greeting to a link."""

    def __init__(
        self,
        active: ActiveMembers,
        config: AggregatorConfig,
        position: StreamPosition,
        weights: Broadcaster,
        route: Route[Link],
    ) -> None:
        self.has_starting = False
        """Whether any worker is yet to reply to its greeting, or to be replaced."""
        self._active = active
        self._config = replace(config, resume_from=None)
        self._position = position
        self._weights = weights
        self._route = route
        self._followed: tuple[Member, ...] = ()
        self._workers: dict[str, _Worker[Link]] = {}
        self._times_greeted = Counter[str]()
        self._any_delivered = False

    def links(self) -> list[Link]:
        """Those of the workers that are sampling. Any thread may call it."""
        links = [worker.link for worker in list(self._workers.values())]
        return [link for link in links if link is not None]

    @property
    def is_behind(self) -> bool:
        """Whether members have come or left since the last `follow`."""
        return self._active.members() is not self._followed

    def follow(self, report: Report) -> None:
        """Greets the members that have come, and dismisses those that have left."""
        members = self._active.members()
        self._followed = members
        wanted = set(members)
        left = [worker for worker in self._workers.values() if worker.member not in wanted]
        for worker in left:
            del self._workers[worker.name]
            self._disconnect(worker, report)
            report.recording[worker.name] = 0
        self._dismiss(left)
        known = {worker.member for worker in self._workers.values()}
        config = self._config
        for member in members:
            if member not in known:
                self._greet(
                    Supervisor(member, _stop, _restart, config.max_worker_restarts, config.worker_start_timeout_s)
                )

    def _disconnect(self, worker: _Worker[Link], report: Report) -> None:
        link = worker.link
        worker.link = None
        if link is not None:
            self._route.disconnect(link, report)

    def _greet(self, supervisor: Supervisor[Member]) -> None:
        member = supervisor.actor
        member.found_dead = None
        name = self._new_name(member)
        token = uuid.uuid4().hex
        start = self._position.start_of(member.index)
        greeting = calls.Greeting(name, token, self._config, start, self._weights.address())
        reply: Ref = member.actor.__ray_call__.remote(calls.greet, greeting)
        self._workers[name] = _Worker(name, token, supervisor, reply)
        self.has_starting = True

    def _new_name(self, member: Member) -> str:
        """An actor that is added again gets a new name, since answers from its earlier session may still come."""
        name = f"worker {member.index} ({member.actor!r})"
        self._times_greeted[name] += 1
        times = self._times_greeted[name]
        return name if times == 1 else f"{name}, added {times} times,"

    def advance(self, report: Report) -> None:
        """Connects the workers that have become ready, and adds to `report` those that never will."""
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
            return  # They join together, so that their order does not depend on who started first.
        for reply, worker in greeted.items():
            if reply in replied:
                self._admit(worker, reply, report)
        self.has_starting = not all(worker.is_sampling for worker in self._workers.values())

    def _late_start(self, worker: _Worker[Link]) -> Failure | None:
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

    def _admit(self, worker: _Worker[Link], ref: Ref, report: Report) -> None:
        actor = worker.member.actor
        try:
            reply: calls.Reply = call_result(ref, 0)
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            report.failures.append(Failure(worker.name, f"could not start: {error}", fatal))
            return
        if reply.needs_remote_weights:
            self._weights.serve_remote_readers()
        worker.reply = None
        worker.supervisor.note_ready()
        max_in_flight = self._config.max_sample_requests_in_flight_per_worker
        if not reply.runs_calls_in_order:  # Two calls at once could swap the fragments' order, and their weights.
            max_in_flight = 1
        elif reply.takes_credit:
            max_in_flight = min(max_in_flight, _IN_FLIGHT_WITH_CREDIT)
        endpoint = Endpoint(
            worker.name,
            actor,
            worker.token,
            reply.fetches_weights,
            max_in_flight,
            reply.takes_credit,
            reply.answers_later,
            reply.channel,
        )
        worker.link = self._route.connect(endpoint, self.links())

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
        if worker:
            self._disconnect(worker, report)
        confirm_ray()  # If Ray itself is lost, that is the error to raise.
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

    def _replace(self, worker: _Worker[Link], failure: Failure) -> None:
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

    def _give_up(self, worker: _Worker[Link]) -> None:
        del self._workers[worker.name]
        self._active.drop(worker.member)

    def _dismiss(self, workers: Iterable[_Worker[Link]]) -> None:
        """Ends the workers' sessions. It need not wait, since Ray runs this process's later calls after these."""
        for worker in workers:
            if not worker.supervisor.stopped and is_current(worker.member.actor):
                worker.member.actor.__ray_call__.remote(calls.dismiss, worker.token)

    def spans(self, start: float, end: float) -> dict[int, list[Span]]:
        """Any thread may call it. A worker answers once it has served the requests that it has."""
        asked: dict[_Worker[Link], ray.ObjectRef[list[Span]]] = {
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
        """Closes the route too."""
        try:
            self._route.close(self.links())
        finally:
            with suppress(RayShutDownError), current_session():
                self._dismiss(list(self._workers.values()))
