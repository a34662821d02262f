"""Keeps requests in flight to a set of actors, reads the answers in order, and notices lost actors."""

import logging
import selectors
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import ray

from headrace.aggregator import wire
from headrace.aggregator.serving.credit import UNBOUNDED, Ask
from headrace.aggregator.sources.links import Endpoint, LocalLink, RayCall, Ticket, call_through_ray, wait_for_any
from headrace.aggregator.sources.source import Demand, Waker
from headrace.aggregator.sources.worker_pacing import WorkerPacer, usual_seconds
from headrace.aggregator.task_pool import TaskPool
from headrace.cluster.channel import connect
from headrace.cluster.ray_session import current_session
from headrace.core.codec.items import NEVER_STALE
from headrace.core.interfaces import Snapshot, WeightsReader
from headrace.core.report import Failure, Outstanding, Report
from headrace.weights.shared import SharedWriter

logger = logging.getLogger("headrace")

_CHECK_EVERY_S = 0.05


@dataclass(frozen=True)
class RequestOptions:
    timeout_s: float
    steps_per_permit: float
    """A first guess at the steps in one episode, group, call or request: whatever an actor begins as a unit."""
    in_turn: bool
    """Whether answers are read one at a time in the order of the requests, whichever is ready first."""
    clock: Callable[[], float]
    """Times the answers, to find stragglers."""
    waits_for_all: bool = False
    """Whether slow answers are to be expected, so that nobody counts as a straggler."""


@dataclass(eq=False)
class _Peer:
    """The state of the connection to one actor."""

    endpoint: Endpoint
    pacer: WorkerPacer
    local: LocalLink | None = None
    version_sent: int = -1
    deadline: float = 0.0
    """When its oldest request times out."""
    broken_channel: tuple[str, int] | None = None
    """Why its channel broke, and how many requests were on it, until Ray says whether the actor is dead."""
    gauges: Mapping[str, int] = field(default_factory=dict)
    """From its last answer. Only an aggregation actor sends any, about its own workers."""


class Requests:
    """Samples from actors that come and go: workers, or the aggregation actors of a tree.

    An actor that does not fetch the weights itself gets them with a request.
    """

    def __init__(
        self,
        weights: WeightsReader,
        options: RequestOptions,
        waker: Waker,
        submit: Callable[[Endpoint, Snapshot | None, Ask], RayCall] = call_through_ray,
        shared: SharedWriter | None = None,
    ) -> None:
        self._weights = weights
        self._options = options
        self._waker = waker
        self._submit = submit
        self._shared = shared
        self._pool: TaskPool[str, Ticket] = TaskPool()
        self._peers: dict[str, _Peer] = {}
        """By name. Under a lag bound, the peer that was granted steps longest ago is first."""
        self._selector = selectors.DefaultSelector()
        self._selector.register(waker, selectors.EVENT_READ)
        self._is_unattended = options.in_turn or shared is None
        """Whether the next `poll` may be long in coming, as it is without the engine's thread working ahead."""
        self._is_paced = False
        """Whether there is a lag bound."""
        self._waits_for_all = options.in_turn or options.waits_for_all
        """Whether nobody counts as a straggler. Where sequences differ in length, a slow answer may be a long one."""
        self._num_local = 0
        self._checked_at = 0.0

    @property
    def names(self) -> Collection[str]:
        return self._peers

    def count_of(self, name: str) -> int:
        return self._pool.count_of(name)

    def gauges(self) -> dict[str, int]:
        return {"num_requests_in_flight": self._pool.count, "num_local_channels": self._num_local}

    def gauges_of(self, name: str) -> Mapping[str, int]:
        """What an aggregation actor last reported about its workers. It is empty once the actor is removed."""
        return self._peers[name].gauges if name in self._peers else {}

    def add(self, endpoint: Endpoint) -> None:
        peer = _Peer(endpoint, WorkerPacer(self._options.steps_per_permit, endpoint.takes_credit))
        self._peers[endpoint.name] = peer
        if connection := connect(endpoint.channel):
            peer.local = LocalLink(endpoint, connection, self._shared, partial(self._pool.count_of, endpoint.name))
            self._selector.register(connection, selectors.EVENT_READ, peer.local)
            self._num_local += 1

    def remove(self, name: str, report: Report) -> None:
        """Counts the requests to the actor as lost, and those from it to its own workers."""
        if peer := self._peers.pop(name, None):
            report.count("num_requests_lost", self._pool.count_of(name) + peer.gauges.get("num_requests_in_flight", 0))
            for ticket in self._pool.requests_of(name):
                self._pool.remove(ticket)
                if ticket.answer and peer.endpoint.answers_later:
                    ticket.answer.watch(self._waker).cancel()
            self._disconnect(peer)

    def _disconnect(self, peer: _Peer) -> None:
        if peer.local:
            self._selector.unregister(peer.local.connection)
            peer.local.connection.close()
            peer.local = None
            self._num_local -= 1

    # Asking

    def request(self, demand: Demand | None = None, skip: Collection[str] = ()) -> None:
        """Gives every actor its first request before any gets its second."""
        free = [
            peer
            for name, peer in self._peers.items()
            if self._pool.count_of(name) < peer.endpoint.max_in_flight and name not in skip
        ]
        if not free:
            return
        if demand:
            self._request_within(demand, free)
        else:
            for depth in range(max([peer.endpoint.max_in_flight for peer in free])):
                for peer in free:
                    if self._pool.count_of(peer.endpoint.name) == depth < peer.endpoint.max_in_flight:
                        self._send(peer, UNBOUNDED)
        for peer in free:
            if peer.local:
                peer.local.flush()
        if self._is_unattended and self._num_local:
            self._receive(0)

    def _request_within(self, demand: Demand, free: list[_Peer]) -> None:
        self._is_paced = True
        counted = self._counted_on()
        coming = sum([peer.pacer.coming(self._asks(peer)) for peer in counted])
        num_busy = sum([not peer.pacer.rest.is_idle for peer in counted])
        free = [peer for peer in free if not self._rest_left(peer)]
        for depth in range(max([peer.endpoint.max_in_flight for peer in free], default=0)):
            for peer in free:
                asks = self._asks(peer)
                # A second request waits until the first has shown how large the actor's answers are.
                is_known = peer in counted and peer.pacer.took_s is not None and not peer.pacer.rest.is_idle
                max_in_flight = peer.endpoint.max_in_flight if is_known else 1
                if len(asks) != depth or depth >= max_in_flight:
                    continue
                if ask := peer.pacer.next_ask(demand, asks, coming, max(num_busy, 1)):
                    if peer in counted:
                        coming += peer.pacer.coming([*asks, ask]) - peer.pacer.coming(asks)
                    self._send(peer, ask)
                    peer.pacer.note_request(self._options.clock())
                    if ask.grant and ask.grant > 0:
                        self._peers[peer.endpoint.name] = self._peers.pop(peer.endpoint.name)

    def _rest_left(self, peer: _Peer) -> float:
        """The seconds until an idle actor may be asked again. In a deterministic run the clock must not decide."""
        return 0.0 if self._options.in_turn else peer.pacer.rest.seconds_left(self._options.clock())

    def _asks(self, peer: _Peer) -> list[Ask]:
        return [ticket.ask for ticket in self._pool.requests_of(peer.endpoint.name)]

    def _counted_on(self) -> Collection[_Peer]:
        """The peers that are not stragglers, in order."""
        peers = list(self._peers.values())
        if not self._waits_for_all:
            usual_s = usual_seconds([peer.pacer for peer in peers])
            now = self._options.clock()
            peers = [peer for peer in peers if not peer.pacer.straggles(usual_s, now)]
        return dict.fromkeys(peers)

    def outstanding(self) -> Outstanding:
        """What is expected of all the actors together, stragglers apart."""
        loads = [(peer.pacer, self._asks(peer)) for peer in self._counted_on()]
        sizes = [pacer.steps_per_permit for pacer, _ in loads] or [self._options.steps_per_permit]
        steps = sum([pacer.coming(asks) for pacer, asks in loads])
        oldest = min([pacer.oldest(asks) for pacer, asks in loads], default=NEVER_STALE)
        return Outstanding(steps, oldest, sum(sizes) / len(sizes))

    def awaited(self) -> dict[str, int]:
        counted = self._counted_on() if self._is_paced else ()
        awaited = {}
        for name, peer in list(self._peers.items()):
            asks = self._asks(peer)
            if asks or peer.pacer.coming(asks):
                awaited[name] = peer.pacer.oldest(asks) if peer in counted else NEVER_STALE
        return awaited

    def _send(self, peer: _Peer, ask: Ask) -> None:
        endpoint = peer.endpoint
        if not self._pool.count_of(endpoint.name):
            peer.deadline = time.monotonic() + self._options.timeout_s
        newer = None if endpoint.fetches_weights else self._weights.newer_than(peer.version_sent)
        ticket = Ticket(ask, newer)
        if peer.local:
            peer.local.ask(newer, ask)
        else:
            ticket.answer = self._submit(endpoint, newer, ask)
        self._pool.add(endpoint.name, ticket)
        if newer:
            peer.version_sent = newer.version

    # Reading answers

    def _receive(self, timeout: float) -> bool:
        """Reads what has come over the local channels. Returns whether the waker is set."""
        was_woken = False
        for key, _ in self._selector.select(timeout):
            if key.data:
                key.data.receive()
            else:
                was_woken = True
        return was_woken

    def _has_news(self, peer: _Peer) -> bool:
        """Whether the peer's oldest request has an answer, or has failed. The peer must have a request in flight."""
        if peer.local:
            return bool(peer.local.answers or peer.local.broken)
        answer = self._pool.oldest(peer.endpoint.name).answer
        return answer is not None and answer.done()

    def _wait_for(self, awaited: list[_Peer], timeout: float) -> None:
        calls = [call for peer in awaited if not peer.local and (call := self._pool.oldest(peer.endpoint.name).answer)]
        # `ray.wait` is cheaper than watching each call, but deaf to the waker. Only a lag bound makes a wake urgent.
        if calls and not (self._is_paced or self._num_local) and all(call.is_plain for call in calls):
            wait_for_any(calls, timeout)
            return
        for call in calls:
            call.watch(self._waker)
        if self._is_paced:
            timeout = min([timeout, *filter(None, map(self._rest_left, self._peers.values()))])
        if self._receive(0 if any(map(self._has_news, awaited)) else timeout):
            self._waker.clear()

    def poll(self, timeout: float) -> Report:
        """Takes the answers that have come. An actor that fails is removed, and named in the report's failures."""
        report = Report()
        in_turn = self._options.in_turn
        awaited = [self._peers[name] for name in self._pool.workers()[: 1 if in_turn else None]]
        self._wait_for(awaited, timeout)
        for peer in awaited:
            while self._take_next(peer, report):
                if in_turn:
                    return report
        for peer in list(self._peers.values()):
            if peer.local and peer.local.broken and not peer.local.answers:
                self._fall_back(peer, peer.local.broken)
        now = time.monotonic()
        if now - self._checked_at > _CHECK_EVERY_S:
            self._checked_at = now
            for peer in awaited:
                self._check(peer, now, report)
        return report

    def _take_next(self, peer: _Peer, report: Report) -> bool:
        """Takes the peer's next answer, and returns whether there was one."""
        name = peer.endpoint.name
        if peer.local:
            if not peer.local.answers:
                return False
            answer = peer.local.answers.popleft()
            self._take(peer, answer, len(answer.heard_from), report)
            return True
        call = self._pool.oldest(name).answer if self._pool.count_of(name) else None
        if call is None or not call.done():
            return False
        try:
            answer = wire.loads(call.result())
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            self._fail(Failure(name, f"{'failed' if fatal else 'died'}: {error}", fatal), report)
            return True
        if peer.broken_channel and not answer.failures:
            logger.warning("%s goes on through Ray. %s", name, peer.broken_channel[0])
            report.count("num_requests_lost", peer.broken_channel[1])
            peer.broken_channel = None
        self._take(peer, answer, 1, report)
        return True

    def _take(self, peer: _Peer, answer: Report, num_requests: int, report: Report) -> None:
        name = peer.endpoint.name
        report.extend(answer)
        peer.gauges = answer.gauges
        failed = bool(answer.failures) and any(failure.name == name for failure in answer.failures)
        num_answered = num_requests - 1 if failed else num_requests  # The request that failed counts as lost.
        for _ in range(num_answered):
            self._pool.remove(self._pool.oldest(name))
        if failed:
            self.remove(name, report)
            return
        peer.deadline = time.monotonic() + self._options.timeout_s
        if self._is_paced:
            peer.pacer.note_answer(answer, num_requests, self._pool.count_of(name) > 0, self._options.clock())
            self._waits_for_all |= not all(fragment.has_unrolls for fragment in answer.fragments)

    # Faults

    def _fall_back(self, peer: _Peer, why: str) -> None:
        """Sends the peer's requests again through Ray, which tells whether the actor has died, and why."""
        self._disconnect(peer)
        tickets = self._pool.requests_of(peer.endpoint.name)
        peer.broken_channel = why, len(tickets)
        peer.version_sent = -1
        for ticket in tickets:
            self._pool.remove(ticket)
        for ticket in tickets:
            self._send(peer, ticket.ask)

    def _check(self, peer: _Peer, now: float, report: Report) -> None:
        name = peer.endpoint.name
        timeout_s = self._options.timeout_s
        if not self._pool.count_of(name):
            return
        waiting_since = peer.deadline - timeout_s
        if peer.local and now - waiting_since > _CHECK_EVERY_S:
            peer.local.check_lease()
        # The answer may have come in time and be unread, because nobody has polled since.
        if now > peer.deadline and not (peer.local.answering if peer.local else self._has_news(peer)):
            self._fail(Failure(name, f"gave no answer in {timeout_s:g} s (sample_timeout_s)."), report)

    def _fail(self, failure: Failure, report: Report) -> None:
        report.failures.append(failure)
        self.remove(failure.name, report)

    def settle(self) -> None:
        """Waits until each request has been served or is overdue."""
        longest_queue = max([self._pool.count_of(name) for name in self._peers], default=0)
        deadline = time.monotonic() + self._options.timeout_s * longest_queue
        links = [peer.local for peer in self._peers.values() if peer.local]
        answers = [ticket.answer.watch(self._waker) for ticket in self._pool.requests() if ticket.answer]
        session = current_session()
        while time.monotonic() < deadline:
            awaited = [link for link in links if link.awaited]
            if not awaited and all(answer.done() for answer in answers):
                return
            session.check()
            if self._receive(_CHECK_EVERY_S):
                self._waker.clear()
            for link in awaited:
                link.check_lease()

    def close(self) -> None:
        for name in list(self._peers):
            self.remove(name, Report())
        self._selector.close()
