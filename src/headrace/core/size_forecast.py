"""Foretells how many steps an episode or a rollout will have, from those that finished lately."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate

_REMEMBERED = 200


class SizeForecast:
    """An age is whatever grows while one is under way, such as its steps so far or its seconds.

    Short ones finish first, so those that are still under way must not be taken for average ones.
    """

    def __init__(self) -> None:
        self._finished: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED)

    def note(self, finished: Iterable[tuple[float, int]]) -> None:
        """Takes the last age and the steps of each. Leave out any that gave no step."""
        self._finished.extend(finished)

    def mean(self) -> float | None:
        """None until one has finished."""
        return sum([steps for _, steps in self._finished]) / len(self._finished) if self._finished else None

    def expected(self, ages: Sequence[float]) -> float:
        """The steps that those of these ages will have in all. It is 0 until one has finished."""
        if not (ages and self._finished):
            return 0.0
        known_ages, sizes = zip(*sorted(self._finished), strict=True)
        totals = list(accumulate(sizes, initial=0))
        expected = 0.0
        for age in ages:
            # One that is older than all is taken to be like the oldest.
            first_older = min(bisect_right(known_ages, age), len(sizes) - 1)
            expected += (totals[-1] - totals[first_older]) / (len(sizes) - first_older)
        return expected
