"""What a cutter is: it says which envs may go on, and where their rows are cut."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import numpy as np

from headrace.core.interfaces import UnderWay
from headrace.core.nest import Array
from headrace.workers.collect.interfaces import Order
from headrace.workers.collect.slots.loop import Progress, SlotLoop


class Cut(NamedTuple):
    """The finished rows of a fragment, in any order. The cutter has set `Trajectories.stretch` for each."""

    rows: Array
    stale: Array
    """Further rows that are too old for the lag bound. They are recorded and counted, but not delivered."""
    num_dropped: int
    """How many rows were discarded because a policy was removed."""


class Cutter(Protocol):
    """`stalled` are envs that have been silent for so long that nothing should wait for them."""

    def begin(self, order: Order) -> None:
        """Starts a call of the collector. It resets the envs that are to play."""

    def wants_more(self) -> bool:
        """Whether the collector should keep stepping in this call."""

    def may_act(self, envs: Array) -> Array | None:
        """Takes the env of each slot that waits, and marks those that get an action now. None is all."""

    def note(self, progress: Progress) -> None:
        """Takes one round of news, and resets the envs that are to play another episode."""

    def cut(self, stalled: Collection[int]) -> Cut:
        """Ends a call, even if `wants_more` is still true. The cutter may then keep all rows for a later call."""

    def groups_of(self, rows: Array) -> Array | None:
        """The column `group` of cut rows, if there is one."""

    def first_open_id(self) -> int:
        """Every episode with a lower id has ended."""

    def under_way(self, stalled: Collection[int]) -> UnderWay | None: ...

    def abandon(self) -> None: ...


def deliverable(loop: SlotLoop, rows: Array, units: Array | None, deliver_frozen: bool) -> tuple[Array, int]:
    """Returns a mask of the rows to deliver, and the number of rows dropped. Frees every row outside the mask.

    A removed policy's rows are dropped. So is the rest of their team or group, which `units` gives for each row.
    A frozen policy's rows that nobody asked for do not count as dropped.
    """
    policies = loop.rows.policy[rows]
    is_wanted = np.ones(len(rows), bool) if deliver_frozen else loop.seating.are_trained(policies)
    removed = [number for number, policy in loop.seating.policies.items() if policy.member.is_removed]
    is_kept = is_wanted
    if removed:
        is_dropped = is_wanted & np.isin(policies, removed)
        is_kept = is_wanted & ~(is_dropped if units is None else np.isin(units, units[is_dropped]))
    loop.free(rows[~is_kept])
    return is_kept, int(np.count_nonzero(is_wanted) - np.count_nonzero(is_kept))
