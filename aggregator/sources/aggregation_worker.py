"""An aggregation actor: it samples from its share of the workers, and joins their fragments into one answer."""

import math
import time
from dataclasses import replace

from headrace.aggregator import wire
from headrace.aggregator.serving.credit import TAKE_BACK, Ask
from headrace.aggregator.sources.links import Endpoint
from headrace.aggregator.sources.requests import Peer, RequestOptions, Requests
from headrace.aggregator.sources.source import Demand, Waker
from headrace.core.codec.items import fresh_steps
from headrace.core.interfaces import Snapshot
from headrace.core.report import Report
from headrace.weights.snapshot import MemoryChannel

_PATIENCE_S = 0.25
"""How long it gathers before it answers with less than a batch."""
# Under a lag bound a batch may be waiting for the very fragment that this actor holds.
_PACED_PATIENCE_S = 0.02
_TICK_S = 0.02


class AggregationWorker:
    """Holds no step between two answers, so its death loses no step that was counted.

    The fragments stay compressed: decoding into place costs the learner no more than copying them would. Under a lag
    bound it takes credit as a worker does, and shares that credit among its workers.
    """

    def __init__(self, options: RequestOptions, steps_per_answer: int) -> None:
        self._in_turn = options.in_turn
        self._steps_per_answer = steps_per_answer
        self._weights = MemoryChannel()
        self._requests = Requests(self._weights, replace(options, polls_seldom=True), Waker())
        self._peers: list[Peer] = []
        self._report = Report()
        self._credit = 0.0

    def add(self, worker: Endpoint) -> None:
        self._peers.append(self._requests.connect(worker))

    def remove(self, name: str) -> None:
        self._remove(name, self._report)

    def _remove(self, name: str, report: Report) -> None:
        for peer in [peer for peer in self._peers if peer.endpoint.name == name]:
            self._requests.disconnect(peer, report)
            self._peers.remove(peer)

    def _poll(self, timeout: float, report: Report) -> None:
        answers = self._requests.poll(self._peers, timeout)
        for failure in answers.failures:
            self._remove(failure.name, answers)
        report.extend(answers)

    def settle(self) -> None:
        self._requests.settle()

    def gather(self, ask: Ask, weights: Snapshot | None = None) -> bytes:
        """A report with a batch's worth of fragments; or fewer, if there is a failure or the workers are slow."""
        if weights:
            self._weights.publish(weights)
        if ask.grant is not None:
            self._credit = max(self._credit + ask.grant, 0.0)
        report = self._report
        self._report = Report()
        began_at = time.monotonic()
        while self._request(ask) and not self._is_enough(report, ask, time.monotonic() - began_at):
            self._poll(_TICK_S, report)
        if ask.grant is not None:
            has_sampled = bool(report.fragments)
            if not (report.heard_from or self._requests.outstanding(self._peers).steps):
                # All the workers are stragglers. Take what they have sent, but don't wait for more.
                self._poll(_TICK_S if ask.grant > 0 and not self._in_turn else 0, report)
            if not has_sampled:  # Hand the credit back: another actor's workers may be able to use it.
                self._credit = 0.0
            outstanding = self._requests.outstanding(self._peers)
            report.outstanding = outstanding._replace(steps=outstanding.steps + self._credit)
        report.heard_from = list(set(report.heard_from))
        report.gauges = self._requests.gauges()
        return wire.dumps(report)

    def _is_enough(self, report: Report, ask: Ask, waited_s: float) -> bool:
        if report.failures or fresh_steps(report.fragments) >= self._steps_per_answer:
            return True
        if self._in_turn:  # Timing must not decide what an answer holds in a deterministic run.
            return False
        is_urgent = report.fragments and ask.grant is not None
        return waited_s > (_PACED_PATIENCE_S if is_urgent else _PATIENCE_S)

    def _request(self, ask: Ask) -> bool:
        """Asks the workers for what the credit pays for. Returns whether any answer is expected."""
        if ask.grant is None:
            self._requests.request(self._peers, None)
            return bool(self._peers)
        before = self._requests.outstanding(self._peers).steps
        wanted = 0 if ask.grant == TAKE_BACK else before + self._credit
        slack = ask.version - ask.oldest_useful
        self._requests.request(self._peers, Demand(wanted, wanted, ask.version, math.inf, slack))
        after = self._requests.outstanding(self._peers).steps
        spent = max(after - before, 0.0)
        self._credit = max(self._credit - spent, 0.0)
        return after > 0
