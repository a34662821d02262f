"""Follows the fleet's members: greets the new ones, and replaces or drops those that fail."""

import itertools
import logging
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.members import ActiveMembers
from headrace.aggregator.serving import calls
from headrace.aggregator.serving.session import Progress
from headrace.aggregator.sources.links import Endpoint
from headrace.aggregator.task_pool import Ref, ready
from headrace.cluster.actors import this_node
from headrace.cluster.ray_internals import is_current
from headrace.cluster.ray_session import RayShutDownError, current_session
from headrace.cluster.supervisor import Supervisor
from headrace.cluster.waiting import call_result
from headrace.core.errors import WorkerError
from headrace.core.interfaces import Member, OwnMember
from headrace.core.process.stages import Span
from headrace.core.report import Failure, Report
from headrace.weights.broadcaster import Broadcaster

logger = logging.getLogger("headrace")

_LOOK_EVERY_S = 5.0
_RESTARTS_BEFORE_ANY_FRAGMENT = 2
# A worker that works on has its own queue of calls, and needs only the next request at hand.
_IN_FLIGHT_WORKING_ON = 2


@dataclass(eq=False)
class _Contract:
    """This aggregator's dealings with one member, for the life of that member's present actor."""

    name: str
    token: str
    supervisor: Supervisor[Member]
    """It lasts from one actor to the next."""
    reply: Ref | None
    """To its greeting. It is None once the actor is at work, or has failed."""
    looked_at: float = field(default_factory=time.monotonic)
    shortage: str | None = None
    """What it cannot start without."""

    @property
    def member(self) -> Member:
        return self.supervisor.actor

    @property
    def is_at_work(self) -> bool:
        return self.reply is None and not self.supervisor.stopped


def _stop(member: Member, alive: bool) -> None:
    assert isinstance(member, OwnMember)
    member.stop(alive)


def _restart(member: Member) -> Member | None:
    assert isinstance(member, OwnMember)
    return member if member.restart() else None


class Roster:
    def __init__(
        self, active: ActiveMembers, config: AggregatorConfig, progress: Progress, weights: Broadcaster
    ) -> None:
        self.has_starting = False
        """Whether any worker is yet to reply to its greeting, or to be replaced."""
        self._active = active
        self._config = replace(config, resume_from=None)
        self._progress = progress
        self._weights = weights
        self._followed: tuple[Member, ...] = ()
        self._contracts: dict[str, _Contract] = {}
        self._names_used: set[str] = set()
        self._any_delivered = False

    def follow(self) -> list[str]:
        """Greets the members that have come. Returns the names of those that have left."""
        members = self._active.members()
        if members is self._followed:
            return []
        self._followed = members
        wanted = set(members)
        left = [name for name, contract in self._contracts.items() if contract.member not in wanted]
        self._dismiss(self._contracts.pop(name) for name in left)
        known = {contract.member for contract in self._contracts.values()}
        limits = self._config.max_worker_restarts, self._config.worker_start_timeout_s
        for member in members:
            if member not in known:
                self._greet(Supervisor(member, _stop, _restart, *limits))
        return left

    def _greet(self, supervisor: Supervisor[Member]) -> None:
        member = supervisor.actor
        member.found_dead = None
        name = self._new_name(member)
        token = uuid.uuid4().hex
        start = self._progress.start_of(member.index)
        greeting = calls.Greeting(name, token, self._config, start, this_node(), self._weights.shared.address)
        reply: Ref = member.actor.__ray_call__.remote(calls.greet, greeting)
        self._contracts[name] = _Contract(name, token, supervisor, reply)
        self.has_starting = True

    def _new_name(self, member: Member) -> str:
        """An actor that is added again gets another, since word from its earlier session may still be on the way."""
        plain = f"worker {member.index} ({member.actor!r})"
        names = itertools.chain([plain], (f"{plain}, added {count} times," for count in itertools.count(2)))
        name = next(name for name in names if name not in self._names_used)
        self._names_used.add(name)
        return name

    def advance(self, report: Report) -> list[Endpoint]:
        """Returns the workers that have become ready, and adds to `report` those that never will."""
        for contract in list(self._contracts.values()):
            if contract.supervisor.restart_if_due():
                del self._contracts[contract.name]
                if not contract.supervisor.stopped:
                    self._greet(contract.supervisor)
        greeted = {contract.reply: contract for contract in self._contracts.values() if contract.reply}
        replied = set(ready(greeted))
        for reply, contract in greeted.items():
            if reply not in replied and (late := self._late_start(contract)):
                report.failures.append(late)
        if self._config.deterministic and len(replied) < len(greeted):
            return []  # They join together, so that their order does not depend on who started first.
        admitted = [self._admit(contract, reply, report) for reply, contract in greeted.items() if reply in replied]
        self.has_starting = not all(contract.is_at_work for contract in self._contracts.values())
        return [endpoint for endpoint in admitted if endpoint]

    def _late_start(self, contract: _Contract) -> Failure | None:
        """While others sample, one that the cluster has no room for is tried again and again."""
        late = contract.supervisor.late_start(contract.name)
        if not late and time.monotonic() - contract.looked_at < _LOOK_EVERY_S:
            return None
        member = contract.member
        shortage = member.shortage(late is not None) if isinstance(member, OwnMember) else None
        at_work = sum(other.is_at_work for other in self._contracts.values())
        if shortage and not (late or contract.shortage):
            logger.warning("Going on with %d workers, while %s cannot start: %s.", at_work, contract.name, shortage)
        contract.looked_at = time.monotonic()
        contract.shortage = shortage
        if not (late and shortage):
            return late
        if at_work:
            contract.supervisor.in_a_row = 0
        return late._replace(reason=f"{late.reason} Resources are short: {shortage}.")

    def _admit(self, contract: _Contract, ref: Ref, report: Report) -> Endpoint | None:
        actor = contract.member.actor
        try:
            reply: calls.Reply = ray.get(ref)
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            report.failures.append(Failure(contract.name, f"could not start: {error}", fatal))
            return None
        if reply.needs_remote_weights:
            weights = self._weights.remote()
            contract.reply = actor.__ray_call__.remote(calls.use_remote_weights, contract.token, weights, reply)
            return None
        contract.reply = None
        contract.supervisor.note_ready()
        max_in_flight = self._config.max_sample_requests_in_flight_per_worker
        if not reply.runs_calls_in_order:  # It would mix up both the fragments' order and their weights.
            max_in_flight = 1
        elif reply.takes_credit:
            max_in_flight = min(max_in_flight, _IN_FLIGHT_WORKING_ON)
        return Endpoint(
            contract.name,
            actor,
            contract.token,
            reply.fetches_weights,
            max_in_flight,
            reply.takes_credit,
            reply.answers_later,
            reply.channel,
        )

    def starting(self) -> list[str]:
        return [
            f"{contract.name}, which is starting" + (f": {contract.shortage}" if contract.shortage else "")
            for contract in list(self._contracts.values())
            if not contract.is_at_work
        ]

    def found_dead(self) -> list[Failure]:
        """Those at work that a call of the user's has found dead."""
        return [
            Failure(contract.name, f"died: {contract.member.found_dead}")
            for contract in self._contracts.values()
            if contract.member.found_dead and contract.is_at_work
        ]

    def note_deliveries(self, report: Report) -> None:
        """An answer without steps is none, or a worker whose envs hang in every life would be restarted for ever."""
        for fragment in report.fragments:
            if contract := self._contracts.get(fragment.source):
                self._any_delivered = True
                contract.supervisor.note_delivery()

    def fail(self, failure: Failure, report: Report) -> None:
        """Replaces the worker, or drops it, or raises WorkerError."""
        contract = self._contracts.get(failure.name)
        if contract is None or contract.supervisor.stopped or contract.member not in self._active.members():
            return  # It has failed before, or has been sent away.
        message = f"{failure.name} {failure.reason.rstrip()}"
        if isinstance(contract.member, OwnMember) and not (failure.fatal or self._config.deterministic):
            self._replace(contract, failure)
            report.count("num_worker_restarts")
            return
        self._give_up(contract)
        if failure.fatal:
            raise WorkerError(message)
        if self._config.deterministic:
            raise WorkerError(f"{message}\nWith deterministic=True a lost worker is not replaced.")
        if not self._contracts:
            raise WorkerError(f"{message}\nIt was the last worker, and Headrace rebuilds only those that it has made.")
        logger.warning("Going on with %d workers, without %s", len(self._contracts), message)

    def _replace(self, contract: _Contract, failure: Failure) -> None:
        is_hopeless = not (self._any_delivered or self._config.restarts_were_chosen or contract.shortage)
        if is_hopeless and (restarts := contract.supervisor.in_a_row) >= _RESTARTS_BEFORE_ANY_FRAGMENT:
            advice = "Set max_worker_restarts to try for longer."
            reason = f"{failure.reason.rstrip()}\nIt failed {restarts + 1} times before any fragment came. {advice}"
            failure = failure._replace(reason=reason, fatal=True)
        contract.reply = None
        self.has_starting = True
        try:
            contract.supervisor.fail(failure)
        except WorkerError:
            self._give_up(contract)
            raise

    def _give_up(self, contract: _Contract) -> None:
        del self._contracts[contract.name]
        self._active.drop(contract.member)

    def _dismiss(self, contracts: Iterable[_Contract]) -> None:
        """Waits for nobody: a worker gets this ahead of any later call from this process."""
        for contract in contracts:
            if not contract.supervisor.stopped and is_current(contract.member.actor):
                contract.member.actor.__ray_call__.remote(calls.dismiss, contract.token)

    def spans(self, start: float, end: float) -> dict[int, list[Span]]:
        """Any thread may call it. A worker answers once it has served the requests that it has."""
        asked = {
            contract: contract.member.actor.__ray_call__.remote(calls.spans, contract.token, start, end)
            for contract in list(self._contracts.values())
            if contract.is_at_work
        }
        deadline = time.monotonic() + self._config.sample_timeout_s
        spans = {}
        for contract, call in asked.items():
            try:
                spans[contract.member.index] = call_result(call, deadline - time.monotonic(), current_session().check)
            except ray.exceptions.RayError as error:
                logger.warning("The trace lacks %s. %s", contract.name, error)
        return spans

    def close(self) -> None:
        with suppress(RayShutDownError), current_session():
            self._dismiss(list(self._contracts.values()))
