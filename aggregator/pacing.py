"""Under a lag bound, how much may be sampled ahead. No Ray, no threads, no clock."""

from collections import deque
from itertools import pairwise

from headrace.core.interfaces import Demand

_SPANS_REMEMBERED = 8
_LONGEST_SPAN = 64


class Pacer:
    """A step that is sampled now must be delivered within `bound` more broadcasts.

    The caller decides when those come, so this goes by how many fresh steps it took between the last few. A wrong
    guess costs dropped steps or a wait, but never a stall: what a waiting caller needs may always be sampled.
    """

    def __init__(self, bound: int, expected_per_version: int, delivered: int = 0) -> None:
        self._span = bound + 1
        self._marks = deque([delivered], maxlen=min(self._span, _LONGEST_SPAN) + _SPANS_REMEMBERED)
        """The steps that had been delivered at each broadcast."""
        self._per_version: float = expected_per_version
        self._longest = expected_per_version
        self._horizon: float = self._span * expected_per_version
        """The steps that a version's rows have time for, from its broadcast on."""

    def note_broadcast(self, delivered: int) -> None:
        self._marks.append(delivered)
        marks = list(self._marks)
        self._per_version = (marks[-1] - marks[0]) / (len(marks) - 1)
        self._longest = max(later - earlier for earlier, later in pairwise(marks))
        spans = [later - earlier for earlier, later in zip(marks, marks[self._span :], strict=False)]
        self._horizon = min(spans, default=self._span * self._per_version)

    def demand(self, version: int, delivered: int, buffered: int, needed: int) -> Demand:
        """`buffered` steps are on their way to the caller, who waits for `needed` more."""
        taken = delivered - self._marks[-1]
        # A caller that is overdue with its broadcast is expected to go on for as long again.
        allowance = max(self._horizon - taken, taken - self._longest)
        return Demand(allowance - buffered, needed, version, self._per_version)
