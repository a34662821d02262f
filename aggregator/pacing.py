"""Under a lag bound: when the caller will broadcast, and so how much may be sampled ahead. No Ray, threads or clock."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import pairwise

from headrace.aggregator.sources.source import Demand

_SPANS_REMEMBERED = 8
_LONGEST_SPAN = 64


class Pacer:
    """Says how many steps may be sampled now, given that each must be delivered within `bound` more broadcasts.

    The caller decides when to broadcast, so this goes by the fresh steps that it took between the last few. A wrong
    guess costs dropped steps or a wait, but never a stall: what a waiting caller needs may always be sampled.
    """

    def __init__(self, bound: int, expected_per_version: int, least_per_version: int | None = None) -> None:
        """Until the first broadcast, it assumes `least_per_version` steps a version, or else `expected_per_version`."""
        self._span = bound + 1
        """For how many versions a row may be delivered."""
        self._delivered = 0
        self._delivered_at = deque([0], maxlen=min(self._span, _LONGEST_SPAN) + _SPANS_REMEMBERED)
        """The steps that had been delivered at each broadcast."""
        self._per_version: float = expected_per_version
        self._longest = expected_per_version
        """The most steps between two recent broadcasts."""
        self._horizon: float = self._span * (least_per_version or expected_per_version)
        """The steps that a version's rows have time for, from its broadcast on."""

    def note_delivery(self, steps: int) -> None:
        """Give a batch's steps from before a lag bound made it grow. Else each growth would allow a larger one."""
        self._delivered += steps

    def note_broadcast(self) -> None:
        self._delivered_at.append(self._delivered)
        marks = list(self._delivered_at)
        self._per_version = (marks[-1] - marks[0]) / (len(marks) - 1)
        self._longest = max(later - earlier for earlier, later in pairwise(marks))
        spans = [later - earlier for earlier, later in zip(marks, marks[self._span :], strict=False)]
        self._horizon = min(spans, default=self._span * self._per_version)

    def demand(self, version: int, buffered: int, needed: int) -> Demand:
        """`buffered` steps are on their way to the caller, who waits for `needed` more."""
        taken = self._delivered - self._delivered_at[-1]
        # A caller that is overdue with its broadcast is expected to go on for as long again.
        allowance = max(self._horizon - taken, taken - self._longest)
        return Demand(allowance - buffered, needed, version, self._per_version)


class Schedule:
    """Tells when a broadcast is due, and foretells when the caller will make one.

    The caller is taken to broadcast when that is due. If it did otherwise lately, it is taken to broadcast after as few
    batches as it did then.
    """

    def __init__(self, broadcast_interval: int) -> None:
        """The interval and the deliveries are in fragments, or else both in steps."""
        self._interval = broadcast_interval
        self._batches = 0
        self._fragments = 0
        """Both are counted from the last broadcast."""
        self._is_overdue = False
        """Whether the caller has taken a batch although a broadcast was due."""
        self._gaps: deque[tuple[int, bool]] = deque(maxlen=_SPANS_REMEMBERED)
        """The batches before each of the last broadcasts, and whether it came just when it was due."""
        self._shortest_gap = math.inf
        self._is_punctual = True

    @property
    def is_due(self) -> bool:
        return self._fragments >= self._interval

    def note_delivery(self, num_fragments: int) -> None:
        self._is_overdue = self.is_due
        self._batches += 1
        self._fragments += num_fragments

    def note_broadcast(self) -> None:
        if self._batches:
            self._gaps.append((self._batches, self.is_due and not self._is_overdue))
            self._is_punctual = all(on_time for _, on_time in self._gaps)
            self._shortest_gap = min(batches for batches, _ in self._gaps)
        self._batches = 0
        self._fragments = 0
        self._is_overdue = False

    def predict(self, fragments_by_batch: Iterable[int]) -> tuple[int, bool]:
        """How many broadcasts will come before the last of these next batches, and whether one may follow it."""
        # A caller that has let a due broadcast pass, and has shown no habit yet, may never broadcast.
        gap: float | None = math.inf if self._is_overdue else None
        if not self._is_punctual:
            gap = self._shortest_gap

        def broadcasts_after(batches: int, fragments: int) -> bool:
            return fragments >= self._interval if gap is None else batches >= gap

        batches = self._batches
        fragments = self._fragments
        broadcasts = 0
        for num_fragments in fragments_by_batch:
            if broadcasts_after(batches, fragments):
                batches = fragments = 0
                broadcasts += 1
            batches += 1
            fragments += num_fragments
        # A caller that broadcasts after every batch looks punctual for as long as each batch makes a broadcast due.
        may_come_early = gap is None and batches >= self._shortest_gap
        return broadcasts, broadcasts_after(batches, fragments) or may_come_early
