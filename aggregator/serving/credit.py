"""How a lag bound reaches a worker whose episodes or calls last longer than a request.

The aggregator grants it credit, in steps. The worker begins as many episodes as that is expected to pay for, and tells
with each answer what it still owes. So nothing is begun that could not be delivered, and nothing begun is cut short.

From the learner to the worker:

1. The engine's `Demand` is shared out as one `Ask` for each request.
2. The Ask's grant is added to the worker's `Credit`.
3. The credit pays for permits. Each lets the producer begin one episode, group or call; its `Allowance` has the number.

And back:

4. The producer tells what it has `UnderWay`.
5. The answer's `Outstanding` is that work plus the unspent credit.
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
    """The steps of credit that it adds. With 0, the worker only goes on with what it has. None is for no bound."""
    version: int = 0
    """The version that was current when the request was sent. What the worker begins for it will be no older."""
    oldest_useful: int = 0
    """Rows from before this version can no longer be delivered."""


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
        """Call it after each `produce`. If that began and finished nothing, the unspent credit is handed back.

        The worker's envs are then all busy or waiting, maybe for minutes, and another worker could use the credit.
        """
        begun = now.num_begun - self._num_begun
        self._num_begun = now.num_begun
        is_stuck = not (begun or has_finished_any)
        if is_stuck or begun >= self.permits:
            self._steps = 0.0
        else:
            self._steps -= begun * self._mean_steps
        self._mean_steps = now.mean_steps or self._mean_steps
        expected = now.expected_steps if now.mean_steps else now.num_open * self._mean_steps
        return Outstanding(self._steps + expected, now.oldest, self._mean_steps)
