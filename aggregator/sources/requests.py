"""Keeps requests in flight to a set of actors, reads the answers in order, and notices lost actors."""

import itertools
import logging
import selectors
import time
from collections.abc import Callable, Collection, Mapping, Sequence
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
from headrace.weights.remote import by_value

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
    polls_seldom: bool = False
    """Whether the next `poll` may be long in coming, so that `request` must itself see that the actors have begun."""


@dataclass(eq=False)
class Peer:
    """The state of the connection to one actor."""

    endpoint: Endpoint
    pacer: WorkerPacer
    turn: int
    """Under a lag bound, the peer that was granted steps longest ago has the lowest, and is asked first."""
    fetches_weights: bool
    """If not, each request brings the weights that the actor lacks."""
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

    It keeps no list of them. Its owner holds the Peer that `connect` returns, passes it to each call, and
    calls `disconnect` when the actor leaves or a report names its failure.

    Args:
        weights: What goes with a request to an actor that does not fetch the weights itself.
        options: Time limits and the order of answers.
        waker: Ends the wait of a `poll`.
        submit: Makes a request by a Ray call.
        for_channel: Gives the form in which weights cross a local channel.
    """

    def __init__(
        self,
        weights: WeightsReader,
        options: RequestOptions,
        waker: Waker,
        submit: Callable[[Endpoint, Snapshot | None, Ask], RayCall] = call_through_ray,
        for_channel: Callable[[Snapshot], Snapshot | bytes] = by_value,
    ) -> None:
        self._weights = weights
        self._options = options
        self._waker = waker
        self._submit = submit
        self._for_channel = for_channel
        self._pool: TaskPool[Peer, Ticket] = TaskPool()
        self._turns = itertools.count()
        self._selector = selectors.DefaultSelector()
        self._selector.register(waker, selectors.EVENT_READ)
        self._is_paced = False
        """Whether there is a lag bound."""
        self._waits_for_all = options.in_turn or options.waits_for_all
        """Whether nobody counts as a straggler. Where sequences differ in length, a slow answer may be a long one."""
        self._num_local = 0
        self._checked_at = 0.0

    def count_of(self, peer: Peer) -> int:
        return self._pool.count_of(peer)

    def gauges(self) -> dict[str, int]:
        return {"num_requests_in_flight": self._pool.count, "num_local_channels": self._num_local}

    def connect(self, endpoint: Endpoint, others: Sequence[Peer] = ()) -> Peer:
        """The `others` matter only to a tree, which has this method too."""
        pacer = WorkerPacer(self._options.steps_per_permit, endpoint.takes_credit)
        peer = Peer(endpoint, pacer, next(self._turns), endpoint.fetches_weights)
        if connection := connect(endpoint.channel):
            peer.local = LocalLink(endpoint, connection, partial(self._pool.count_of, peer))
            self._selector.register(connection, selectors.EVENT_READ, peer.local)
            self._num_local += 1
        return peer

    def disconnect(self, peer: Peer, report: Report) -> None:
        """Counts the requests to the actor as lost, and those from it to its own workers. It may be repeated."""
        report.count("num_requests_lost", self._pool.count_of(peer) + peer.gauges.get("num_requests_in_flight", 0))
        peer.gauges = {}
        for ticket in self._pool.requests_of(peer):
            self._pool.remove(ticket)
            if ticket.answer and peer.endpoint.answers_later:
                ticket.answer.watch(self._waker).cancel()
        self._close_channel(peer)

    def _close_channel(self, peer: Peer) -> None:
        if peer.local:
            self._selector.unregister(peer.local.connection)
            peer.local.connection.close()
            peer.local = None
            self._num_local -= 1

    # Asking

    def request(self, peers: Sequence[Peer], demand: Demand | None, skip: Collection[Peer] = ()) -> None:
        """Gives every actor its first request before any gets its second."""
        free = [peer for peer in peers if self._pool.count_of(peer) < peer.endpoint.max_in_flight and peer not in skip]
        if not free:
            return
        if demand:
            self._request_within(demand, peers, free)
        else:
            for depth in range(max([peer.endpoint.max_in_flight for peer in free])):
                for peer in free:
                    if self._pool.count_of(peer) == depth < peer.endpoint.max_in_flight:
                        self._send(peer, UNBOUNDED)
        for peer in free:
            if peer.local:
                peer.local.flush()
        if self._options.polls_seldom and self._num_local:
            self._receive(0)

    def _request_within(self, demand: Demand, peers: Sequence[Peer], free: list[Peer]) -> None:
        self._is_paced = True
        counted = self._counted_on(peers)
        coming = sum([peer.pacer.coming(self._asks(peer)) for peer in counted])
        num_busy = sum([not peer.pacer.rest.is_idle for peer in counted])
        free = [peer for peer in free if not self._rest_left(peer)]
        free.sort(key=lambda peer: peer.turn)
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
                        peer.turn = next(self._turns)

    def _rest_left(self, peer: Peer) -> float:
        """The seconds until an idle actor may be asked again. In a deterministic run the clock must not decide."""
        return 0.0 if self._options.in_turn else peer.pacer.rest.seconds_left(self._options.clock())

    def _asks(self, peer: Peer) -> list[Ask]:
        return [ticket.ask for ticket in self._pool.requests_of(peer)]

    def _counted_on(self, peers: Sequence[Peer]) -> Collection[Peer]:
        """The peers that are not stragglers, in order."""
        if not self._waits_for_all:
            usual_s = usual_seconds([peer.pacer for peer in peers])
            now = self._options.clock()
            peers = [peer for peer in peers if not peer.pacer.straggles(usual_s, now)]
        return dict.fromkeys(peers)

    def outstanding(self, peers: Sequence[Peer]) -> Outstanding:
        """What is expected of all the actors together, stragglers apart."""
        loads = [(peer.pacer, self._asks(peer)) for peer in self._counted_on(peers)]
        sizes = [pacer.steps_per_permit for pacer, _ in loads] or [self._options.steps_per_permit]
        steps = sum([pacer.coming(asks) for pacer, asks in loads])
        oldest = min([pacer.oldest(asks) for pacer, asks in loads], default=NEVER_STALE)
        return Outstanding(steps, oldest, sum(sizes) / len(sizes))

    def awaited(self, peers: Sequence[Peer]) -> dict[str, int]:
        counted = self._counted_on(peers) if self._is_paced else ()
        awaited = {}
        for peer in peers:
            asks = self._asks(peer)
            if asks or peer.pacer.coming(asks):
                awaited[peer.endpoint.name] = peer.pacer.oldest(asks) if peer in counted else NEVER_STALE
        return awaited

    def _send(self, peer: Peer, ask: Ask) -> None:
        endpoint = peer.endpoint
        if not self._pool.count_of(peer):
            peer.deadline = time.monotonic() + self._options.timeout_s
        newer = None if peer.fetches_weights else self._weights.newer_than(peer.version_sent)
        ticket = Ticket(ask, newer)
        if peer.local:
            peer.local.ask(newer and self._for_channel(newer), ask)
        else:
            ticket.answer = self._submit(endpoint, newer, ask)
        self._pool.add(peer, ticket)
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

    def _has_news(self, peer: Peer) -> bool:
        """Whether the peer's oldest request has an answer, or has failed. The peer must have a request in flight."""
        if peer.local:
            return bool(peer.local.answers or peer.local.broken)
        answer = self._pool.oldest(peer).answer
        return answer is not None and answer.done()

    def _wait_for(self, awaited: list[Peer], peers: Sequence[Peer], timeout: float) -> None:
        calls = [call for peer in awaited if not peer.local and (call := self._pool.oldest(peer).answer)]
        # `ray.wait` is cheaper than watching each call, but deaf to the waker. Only a lag bound makes a wake urgent.
        if calls and not (self._is_paced or self._num_local) and all(call.is_plain for call in calls):
            wait_for_any(calls, timeout)
            return
        for call in calls:
            call.watch(self._waker)
        if self._is_paced:
            timeout = min([timeout, *filter(None, map(self._rest_left, peers))])
        if self._receive(0 if any(map(self._has_news, awaited)) else timeout):
            self._waker.clear()

    def poll(self, peers: Sequence[Peer], timeout: float) -> Report:
        """Takes the answers that have come. An actor that fails is disconnected, and named in the report's failures."""
        report = Report()
        in_turn = self._options.in_turn
        awaited = self._pool.workers()[: 1 if in_turn else None]
        self._wait_for(awaited, peers, timeout)
        for peer in awaited:
            while self._take_next(peer, report):
                if in_turn:
                    return report
        for peer in peers:
            if peer.local and peer.local.broken and not peer.local.answers:
                self._fall_back(peer, peer.local.broken)
        now = time.monotonic()
        if now - self._checked_at > _CHECK_EVERY_S:
            self._checked_at = now
            for peer in awaited:
                self._check(peer, now, report)
        return report

    def _take_next(self, peer: Peer, report: Report) -> bool:
        """Takes the peer's next answer, and returns whether there was one."""
        name = peer.endpoint.name
        if peer.local:
            if not peer.local.answers:
                return False
            answer = peer.local.answers.popleft()
            self._take(peer, answer, len(answer.heard_from), report)
            return True
        call = self._pool.oldest(peer).answer if self._pool.count_of(peer) else None
        if call is None or not call.done():
            return False
        try:
            answer = wire.loads(call.result())
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            self._fail(peer, Failure(name, f"{'failed' if fatal else 'died'}: {error}", fatal), report)
            return True
        if peer.broken_channel and not answer.failures:
            logger.warning("%s goes on through Ray. %s", name, peer.broken_channel[0])
            report.count("num_requests_lost", peer.broken_channel[1])
            peer.broken_channel = None
        self._take(peer, answer, 1, report)
        return True

    def _take(self, peer: Peer, answer: Report, num_requests: int, report: Report) -> None:
        name = peer.endpoint.name
        report.extend(answer)
        peer.gauges = answer.gauges
        failed = bool(answer.failures) and any(failure.name == name for failure in answer.failures)
        num_answered = num_requests - 1 if failed else num_requests  # The request that failed counts as lost.
        for _ in range(num_answered):
            self._pool.remove(self._pool.oldest(peer))
        if failed:
            self.disconnect(peer, report)
            return
        peer.deadline = time.monotonic() + self._options.timeout_s
        if self._is_paced:
            peer.pacer.note_answer(answer, num_requests, self._pool.count_of(peer) > 0, self._options.clock())
            self._waits_for_all |= not all(fragment.has_unrolls for fragment in answer.fragments)

    # Faults

    def _fall_back(self, peer: Peer, why: str) -> None:
        """Sends the peer's requests again through Ray, which tells whether the actor has died, and why."""
        self._close_channel(peer)
        tickets = self._pool.requests_of(peer)
        peer.broken_channel = why, len(tickets)
        peer.version_sent = -1
        for ticket in tickets:
            self._pool.remove(ticket)
        for ticket in tickets:
            self._send(peer, ticket.ask)

    def _check(self, peer: Peer, now: float, report: Report) -> None:
        timeout_s = self._options.timeout_s
        if not self._pool.count_of(peer):
            return
        waiting_since = peer.deadline - timeout_s
        if peer.local and now - waiting_since > _CHECK_EVERY_S:
            peer.local.check_lease()
        # The answer may have come in time and be unread, because nobody has polled since.
        if now > peer.deadline and not (peer.local.answering if peer.local else self._has_news(peer)):
            self._fail(
                peer, Failure(peer.endpoint.name, f"gave no answer in {timeout_s:g} s (sample_timeout_s)."), report
            )

    def _fail(self, peer: Peer, failure: Failure, report: Report) -> None:
        report.failures.append(failure)
        self.disconnect(peer, report)

    def settle(self) -> None:
        """Waits until each request has been served or is overdue."""
        peers = self._pool.workers()
        longest_queue = max([self._pool.count_of(peer) for peer in peers], default=0)
        deadline = time.monotonic() + self._options.timeout_s * longest_queue
        links = [peer.local for peer in peers if peer.local]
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

    def close(self, peers: Sequence[Peer]) -> None:
        for peer in peers:
            self.disconnect(peer, Report())
        self._selector.close()
