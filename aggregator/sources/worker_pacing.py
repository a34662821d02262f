"""Shares out what a lag bound allows among the workers. No Ray, no threads, no clock."""

import math
import statistics
from collections.abc import Collection, Sequence

from headrace.aggregator.serving.credit import TAKE_BACK, Ask
from headrace.aggregator.sources.source import Demand
from headrace.core.codec.items import NEVER_STALE
from headrace.core.report import Outstanding, Report
from headrace.core.user_worker import Rest

# A worker straggles once a request takes this many times as long as most do, and some more.
_STRAGGLER_FACTOR = 4
_STRAGGLER_MARGIN_S = 0.02
_FIRST_GUESS_S = 0.25
# A healthy worker that takes credit may wait for an episode or call to end before it answers.
_SHORTEST_STRAGGLE_WITH_CREDIT_S = 1.0
_ROUNDING = 1e-6
_ANSWERS_REMEMBERED = 20


class WorkerPacer:
    """Forecasts the steps that one actor will send, and decides what its next request asks for.

    An ordinary worker answers a request with all that it began for it. One that `takes_credit` keeps sampling between
    requests, and must be asked again for as long as any of its credit is outstanding. serving/credit.py explains that.

    The TaskPool holds the requests in flight, so the methods are given their `asks`.
    """

    def __init__(self, steps_per_permit: float, takes_credit: bool) -> None:
        self.took_s: float | None = None
        """How long the actor's last answer took."""
        self.rest = Rest()
        """An idle actor pauses between requests. A pause within a request would hold up the batch that awaits it."""
        self._takes_credit = takes_credit
        self._was_granted = False
        self._outstanding = Outstanding(0.0, NEVER_STALE, steps_per_permit)
        self._steps_per_request = steps_per_permit
        self._num_answers = 0
        self._busy_since: float | None = None

    @property
    def steps_per_permit(self) -> float:
        """The usual steps in one episode, group, call or request: whatever the actor begins as a unit."""
        return self._outstanding.steps_per_permit if self._takes_credit else self._steps_per_request

    def coming(self, asks: Sequence[Ask]) -> float:
        """The steps that the actor is expected to send."""
        if not self._takes_credit:
            return len(asks) * self._steps_per_request
        return self._outstanding.steps + sum([max(ask.grant or 0, 0) for ask in asks])

    def oldest(self, asks: Sequence[Ask]) -> int:
        """The lowest version that the actor may send."""
        return min([self._outstanding.oldest, *[ask.version for ask in asks]])

    def next_ask(self, demand: Demand, asks: Sequence[Ask], coming: float, num_actors: int) -> Ask | None:
        """`coming` counts the steps expected from all `num_actors`. None if this actor is not to be asked now."""
        size = self.steps_per_permit
        affordable = math.floor((demand.allowed - coming + _ROUNDING) / size)
        needed = math.ceil((demand.needed - coming - _ROUNDING) / size)
        permits = max(affordable, needed, 0)
        if self._takes_credit and not self.rest.is_idle:
            # A slow actor must not gather credit that the others could use.
            share = max(demand.allowed, demand.needed) / num_actors
            permits = min(permits, math.ceil((share - self.coming(asks) - _ROUNDING) / size))
        else:
            permits = min(permits, 1)
        if permits > 0:
            self._was_granted = True
            return Ask(permits * size, demand.version, demand.oldest_useful(coming + permits * size))
        if self._outstanding.steps and not asks:
            grant = 0 if demand.allowed or demand.needed else TAKE_BACK
            return Ask(grant, demand.version, demand.oldest_useful(coming))
        return None

    def note_request(self, now: float) -> None:
        if self._busy_since is None:
            self._busy_since = now

    def note_answer(self, answer: Report, num_requests: int, has_more: bool, now: float) -> None:
        """The answer is to `num_requests` requests. `has_more` says whether others are still in flight."""
        if answer.outstanding:
            self._outstanding = answer.outstanding
        steps = sum([fragment.steps for fragment in answer.fragments])
        if steps:
            self._num_answers = min(self._num_answers, _ANSWERS_REMEMBERED) + num_requests
            self._steps_per_request += (steps - num_requests * self._steps_per_request) / self._num_answers
        if steps or self._outstanding.steps:
            self.rest.note(False, now)
        elif self._was_granted:
            self.rest.note(True, now)
        self._was_granted &= has_more
        if self._busy_since is not None:
            self.took_s = now - self._busy_since
        self._busy_since = now if has_more else None

    def straggles(self, usual_s: float, now: float) -> bool:
        """Whether the actor is, or last was, far slower than usual. No batch then counts on or waits for its steps."""
        limit_s = _STRAGGLER_FACTOR * usual_s + _STRAGGLER_MARGIN_S
        busy_s = 0 if self._busy_since is None else now - self._busy_since
        if self._takes_credit:
            return busy_s > max(limit_s, _SHORTEST_STRAGGLE_WITH_CREDIT_S)
        return max(busy_s, self.took_s or 0) > limit_s


def usual_seconds(pacers: Collection[WorkerPacer]) -> float:
    """How long most requests take."""
    times = [pacer.took_s for pacer in pacers if pacer.took_s is not None]
    return statistics.median_low(times or [_FIRST_GUESS_S])
