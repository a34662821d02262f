"""Predicts how many steps an episode or a rollout will have, from those that finished lately."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate

_REMEMBERED = 200


class SizeForecast:
    """Predicts a rollout's size from its age, which is anything that grows while it runs: its steps, or its seconds.

    Short rollouts finish first, so those that are still under way are longer than average.
    """

    def __init__(self) -> None:
        self._finished: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED)

    def note(self, finished: Iterable[tuple[float, int]]) -> None:
        """Takes each finished rollout's last age and its steps. Leave out any that gave no step."""
        self._finished.extend(finished)

    def mean(self) -> float | None:
        """The mean steps of a rollout. None until one has finished."""
        return sum([steps for _, steps in self._finished]) / len(self._finished) if self._finished else None

    def expected(self, ages: Sequence[float]) -> float:
        """The steps that rollouts of these ages will have in all. It is 0 until one has finished."""
        if not (ages and self._finished):
            return 0.0
        known_ages, sizes = zip(*sorted(self._finished), strict=True)
        totals = list(accumulate(sizes, initial=0))
        expected = 0.0
        for age in ages:
            # A rollout that is older than all finished ones is taken to be like the oldest.
            first_older = min(bisect_right(known_ages, age), len(sizes) - 1)
            expected += (totals[-1] - totals[first_older]) / (len(sizes) - first_older)
        return expected
