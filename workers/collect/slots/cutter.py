"""What a cutter is: it says which envs may go on, and where their rows are cut."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from headrace.core.interfaces import UnderWay
from headrace.core.nest import Array
from headrace.workers.collect.interfaces import Order
from headrace.workers.collect.slots.loop import Progress


class Cut(NamedTuple):
    """The finished rows of a fragment, in any order. Each has its `stretch`."""

    rows: Array
    stale: Array
    """More rows, which were too old to be delivered."""
    num_dropped: int
    """The rows that were freed instead, because a policy was removed."""


class Cutter(Protocol):
    """`stalled` are envs that have been silent for so long that nothing should wait for them."""

    def begin(self, order: Order) -> None:
        """Starts a call of the collector. It resets the envs that are to play."""

    def wants_more(self) -> bool:
        """Whether the call is to go on."""

    def may_act(self, envs: Array) -> Array | None:
        """Takes the env of each slot that waits, and marks those that get an action now. None is all."""

    def note(self, progress: Progress) -> None:
        """It resets the envs that are to play another episode."""

    def cut(self, stalled: Collection[int]) -> Cut:
        """Ends a call, perhaps before `wants_more` has said so. It may keep all its rows for a later one."""

    def groups_of(self, rows: Array) -> Array | None:
        """The column `group` of cut rows, if there is one."""

    def first_open_id(self) -> int:
        """No lower episode is still being played."""

    def under_way(self, stalled: Collection[int]) -> UnderWay | None: ...

    def abandon(self) -> None: ...
