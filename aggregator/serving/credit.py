"""How a lag bound reaches a worker whose episodes or calls last longer than a request.

The aggregator grants it credit, in steps. The worker begins as many episodes as that is expected to pay for, and tells
with each answer what it still owes. So nothing is begun that could not be delivered, and nothing begun is cut short.

Outward, the engine's `Demand` is shared into an `Ask` for each request, whose grant adds to the worker's `Credit`. That
pays for permits, which the producer gets in its `Allowance`. Back come the producer's `UnderWay`, and from that and the
unspent credit, the answer's `Outstanding`.
"""

import math
from typing import NamedTuple

from headrace.core.interfaces import UnderWay
from headrace.core.report import Outstanding

TAKE_BACK = -math.inf
"""As a grant, it takes back the credit that is not yet spent."""


class Ask(NamedTuple):
    """What one request asks for, under a lag bound."""

    grant: float | None = None
    """The steps that it adds. With 0, the worker only goes on with what it has. None is for no bound."""
    version: int = 0
    """The current one when it was sent. What it begins will be no older."""
    oldest_useful: int = 0


UNBOUNDED = Ask()


class Credit:
    """A worker's account. `first_guess` stands for the size of an episode, group or call until one has finished."""

    def __init__(self, first_guess: float, under_way: UnderWay) -> None:
        self._steps = 0.0
        self._mean_steps = under_way.mean_steps or first_guess
        self._num_begun = under_way.num_begun

    def add(self, grant: float) -> None:
        self._steps = max(self._steps + grant, 0.0)

    @property
    def permits(self) -> int:
        """How many episodes, groups or calls may begin."""
        return max(round(self._steps / self._mean_steps), 1) if self._steps else 0

    def settle(self, now: UnderWay, has_finished_any: bool) -> Outstanding:
        """Call it after each piece of work. One that began and finished nothing hands the unspent credit back.

        The worker's envs are then all busy or waiting, maybe for minutes, and another worker could use the credit.
        """
        begun = now.num_begun - self._num_begun
        self._num_begun = now.num_begun
        is_stuck = not (begun or has_finished_any)
        self._steps = 0.0 if is_stuck or begun >= self.permits else self._steps - begun * self._mean_steps
        self._mean_steps = now.mean_steps or self._mean_steps
        expected = now.expected_steps if now.mean_steps else now.num_open * self._mean_steps
        return Outstanding(self._steps + expected, now.oldest, self._mean_steps)
