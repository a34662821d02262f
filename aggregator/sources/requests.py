"""Keeps requests in flight to a set of actors, reads the answers in order, and notices who is lost."""

import logging
import math
import selectors
import statistics
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.sources.links import Endpoint, LocalLink, Ticket, call_through_ray
from headrace.aggregator.task_pool import Ref, TaskPool, ready
from headrace.core import wire
from headrace.core.fragment import fresh_steps
from headrace.core.interfaces import Demand, Snapshot, WeightsReader
from headrace.core.report import Failure, Report
from headrace.weights.shared import SharedWriter

logger = logging.getLogger("headrace")

_CHECK_EVERY_S = 0.05
# No call waits on sockets and on Ray at once, so with both kinds of actor they are looked at in turn.
_MIXED_WAIT_S = 0.002
# An actor is late once its request has taken this many times as long as most do, and some more.
_LATE_FACTOR, _LATE_MARGIN_S = 4, 0.02
_FIRST_GUESS_S = 0.25


@dataclass(eq=False)
class _Peer:
    endpoint: Endpoint
    expected_steps: int
    """As many as its last answer held."""
    local: LocalLink | None = None
    version_sent: int = -1
    deadline: float = 0.0
    """For its oldest request."""
    busy_since: float | None = None
    """Since when its next steps are awaited. An answer without any does not end that."""
    took_s: float | None = None
    broken_channel: tuple[str, int] | None = None
    """Why its channel broke, and how many requests were on it, until Ray says whether it is dead."""


class Requests:
    """A Source whose actors come and go. One that does not fetch its weights gets those it lacks with a request.

    With `in_turn`, answers are read one at a time in the order of the requests, whichever is ready first.
    """

    def __init__(
        self,
        weights: WeightsReader,
        max_in_flight: int,
        timeout_s: float,
        in_turn: bool,
        expected_steps: int,
        submit: Callable[[Endpoint, Snapshot | None, int], Ref] = call_through_ray,
        shared: SharedWriter | None = None,
    ) -> None:
        self.pool: TaskPool[str, Ref | Ticket] = TaskPool(max_in_flight)
        self.spare = math.inf
        """While a request is being submitted, the steps that the lag bound allows it and later ones."""
        self._weights, self._submit, self._shared = weights, submit, shared
        self._max_in_flight, self._timeout_s, self._in_turn = max_in_flight, timeout_s, in_turn
        self._expected_steps = expected_steps
        self._unattended = in_turn or shared is None
        """Whether the next `poll` may be long in coming, as it is without the learner's prefetching thread."""
        self._peers: dict[str, _Peer] = {}
        """Under a lag bound, the one that was asked longest ago is first."""
        self._sockets = selectors.DefaultSelector()
        self._paced = False
        self._num_local = 0
        self._checked = 0.0

    @classmethod
    def to_workers(
        cls, weights: WeightsReader, config: AggregatorConfig, fragment_steps: int, shared: SharedWriter | None = None
    ) -> "Requests":
        limits = config.max_sample_requests_in_flight_per_worker, config.sample_timeout_s
        return cls(weights, *limits, config.deterministic, fragment_steps * config.fragments_per_request, shared=shared)

    @property
    def names(self) -> Collection[str]:
        return self._peers

    def gauges(self) -> dict[str, int]:
        return {"num_requests_in_flight": self.pool.count, "num_local_channels": self._num_local}

    def add(self, endpoint: Endpoint) -> None:
        peer = self._peers[endpoint.name] = _Peer(endpoint, self._expected_steps)
        if endpoint.channel:
            with suppress(OSError):  # Then Ray carries the bytes.
                peer.local = LocalLink(endpoint, endpoint.channel, self._shared)
                self._sockets.register(peer.local.connection, selectors.EVENT_READ, peer.local)
                self._num_local += 1

    def remove(self, name: str, report: Report) -> None:
        """Counts the requests that are given up."""
        if peer := self._peers.pop(name, None):
            report.count("num_requests_lost", self.pool.count_of(name))
            self.pool.reset_workers(self._peers)
            self._disconnect(peer)

    def _disconnect(self, peer: _Peer) -> None:
        if peer.local:
            self._sockets.unregister(peer.local.connection)
            peer.local.connection.close()
            peer.local, self._num_local = None, self._num_local - 1

    def request(self, demand: Demand | None = None, skip: Collection[str] = ()) -> None:
        """Gives every actor its first request before any gets its second."""
        pool, now = self.pool, time.monotonic()
        free = [peer for name, peer in self._peers.items() if pool.count_of(name) < self._max_in_flight]
        late, coming = self._late(now) if demand else (), 0
        if demand:
            self._paced = True
            coming = sum([pool.count_of(n) * peer.expected_steps for n, peer in self._peers.items() if n not in late])
        for depth in range(self._max_in_flight):
            for peer in free:
                name = peer.endpoint.name
                # An actor that runs calls side by side would mix up both the fragments' order and their weights.
                waits = depth and (name in late or not peer.endpoint.runs_calls_in_order)
                if waits or pool.count_of(name) > depth or name in skip:
                    continue
                if demand is None:
                    self._send(peer, 0, now)
                elif demand.admits(coming, peer.expected_steps) or (not depth and peer.busy_since is not None):
                    self.spare = demand.allowed - coming
                    coming += peer.expected_steps * (name not in late)
                    self._send(peer, demand.oldest_useful(coming), now)
                    self._peers[name] = self._peers.pop(name)
        for peer in free:
            if peer.local:
                peer.local.flush()
        if self._unattended:
            self._receive(0)

    def _late(self, now: float) -> set[str]:
        """Their steps are not counted on, so that they hold up nobody."""
        if self._in_turn:
            return set()
        times = [peer.took_s for peer in self._peers.values() if peer.took_s is not None]
        cutoff = now - _LATE_FACTOR * statistics.median_low(times or [_FIRST_GUESS_S]) - _LATE_MARGIN_S
        return {name for name, peer in self._peers.items() if peer.busy_since is not None and peer.busy_since < cutoff}

    def _send(self, peer: _Peer, oldest_useful: int, now: float) -> None:
        endpoint = peer.endpoint
        if not self.pool.count_of(endpoint.name):
            peer.deadline, peer.busy_since = now + self._timeout_s, peer.busy_since or now
        newer = None if endpoint.fetches_weights else self._weights.newer_than(peer.version_sent)
        request = peer.local.ask(newer, oldest_useful) if peer.local else self._submit(endpoint, newer, oldest_useful)
        self.pool.add(endpoint.name, request)
        peer.version_sent = newer.version if newer else peer.version_sent

    def _receive(self, timeout: float) -> None:
        if self._num_local:
            for key, _ in self._sockets.select(timeout):
                key.data.receive()
        elif timeout:
            time.sleep(timeout)

    def poll(self, timeout: float) -> Report:
        """An actor that fails is removed."""
        report, pool = Report(), self.pool
        awaited = [self._peers[name] for name in pool.workers()[: 1 if self._in_turn else None]]
        links = [peer.local for peer in awaited if peer.local]
        refs = {ref: peer for peer in awaited if not isinstance(ref := pool.oldest(peer.endpoint.name), Ticket)}
        if not any(link.answers or link.broken for link in links):
            self._receive(timeout if not refs else min(timeout, _MIXED_WAIT_S) if links and not ready(refs) else 0)
        for peer in awaited:
            while peer.local and peer.local.answers:
                answer = peer.local.answers.popleft()
                self._take(peer, answer, len(answer.heard_from), report)
                if self._in_turn:
                    return report
        for ref in ready(refs, 0 if links else timeout) if refs else ():
            self._get(refs[ref], ref, report)
        for peer in list(self._peers.values()):
            if peer.local and peer.local.broken and not peer.local.answers:
                self._fall_back(peer, peer.local.broken)
        if (now := time.monotonic()) - self._checked > _CHECK_EVERY_S:
            self._checked = now
            for peer in awaited:
                self._check(peer, now, report)
        return report

    def _get(self, peer: _Peer, ref: Ref, report: Report) -> None:
        try:
            answer = wire.loads(ray.get(ref, timeout=self._timeout_s))
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            self._fail(Failure(peer.endpoint.name, f"{'failed' if fatal else 'died'}: {error}", fatal), report)
            return
        if peer.broken_channel and not answer.failures:
            logger.warning("%s goes on through Ray. %s", peer.endpoint.name, peer.broken_channel[0])
            report.count("num_requests_lost", peer.broken_channel[1])
            peer.broken_channel = None
        self._take(peer, answer, 1, report)

    def _take(self, peer: _Peer, answer: Report, num_requests: int, report: Report) -> None:
        name, now = peer.endpoint.name, time.monotonic()
        report.extend(answer)
        failed = bool(answer.failures) and any(failure.name == name for failure in answer.failures)
        for _ in range(num_requests - failed):
            self.pool.remove(self.pool.oldest(name))
        if failed:
            self.remove(name, report)
            return
        peer.deadline = now + self._timeout_s
        # Only pacing needs these.
        if self._paced and (steps := sum([fresh_steps(fragment.selections) for fragment in answer.fragments])):
            peer.expected_steps, peer.took_s = steps // num_requests, now - (peer.busy_since or now)
            peer.busy_since = now if self.pool.count_of(name) else None

    def _fall_back(self, peer: _Peer, why: str) -> None:
        """Its requests go again through Ray, which tells whether it has died, and why."""
        name = peer.endpoint.name
        self._disconnect(peer)
        peer.broken_channel, peer.version_sent = (why, count := self.pool.count_of(name)), -1
        for _ in range(count):
            self.pool.remove(self.pool.oldest(name))
        for _ in range(count):
            self._send(peer, 0, time.monotonic())

    def _check(self, peer: _Peer, now: float, report: Report) -> None:
        name = peer.endpoint.name
        if not self.pool.count_of(name):
            return
        if peer.local and now > peer.deadline - self._timeout_s + _CHECK_EVERY_S:
            peer.local.check_lease()
        if now > peer.deadline:
            # The answer may be there unread, because nobody asked for it.
            oldest = self.pool.oldest(name)
            if not (peer.local and peer.local.answering if isinstance(oldest, Ticket) else ready([oldest])):
                self._fail(Failure(name, f"gave no answer in {self._timeout_s:g} s (sample_timeout_s)."), report)

    def _fail(self, failure: Failure, report: Report) -> None:
        report.failures.append(failure)
        self.remove(failure.name, report)

    def wait_for_answers(self) -> None:
        """Until each request in flight has been served or is overdue. It takes no answer, so nothing else changes."""
        deadline = time.monotonic() + self._timeout_s * self._max_in_flight
        links = [peer.local for peer in self._peers.values() if peer.local]
        while (awaited := [link for link in links if link.awaited]) and time.monotonic() < deadline:
            self._receive(_CHECK_EVERY_S)
            for link in awaited:
                link.check_lease()
        if refs := [request for request in self.pool.requests() if not isinstance(request, Ticket)]:
            ray.wait(refs, num_returns=len(refs), timeout=max(deadline - time.monotonic(), 0), fetch_local=False)

    def is_idle(self) -> bool:
        return not self.pool.count

    def waiting_for(self) -> list[str]:
        return [name for name in list(self._peers) if self.pool.count_of(name)]

    def close(self) -> None:
        for name in list(self._peers):
            self.remove(name, Report())
        self._sockets.close()
