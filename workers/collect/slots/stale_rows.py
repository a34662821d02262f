"""Takes the rows that a lag bound would refuse out of unrolls, and spreads that loss evenly among a game's seats."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from headrace.core.nest import Array
from headrace.workers.collect.slots.columns import NO_ROW
from headrace.workers.collect.slots.loop import SlotLoop
from headrace.workers.collect.slots.trajectories import OBSERVED
from headrace.workers.envs.env_info import Agent


class StaleRows:
    """When an env stops, each agent that waits for its turn has an action whose outcome is not yet known.

    Such a row is finished in the env's next stretch, and may be too old by then. Only the agent whose turn it is has
    none. So this class counts each seat's losses, and lets a stretch end on the turn of the seat that has lost most.
    """

    def __init__(self, loop: SlotLoop, takes_turns: bool) -> None:
        self._loop = loop
        self._takes_turns = takes_turns
        self._num_rows = Counter[Agent]()
        self._num_stale = Counter[Agent]()

    def find(self, rows: Array, oldest_useful: Array) -> Array:
        """Marks those of the finished rows that are too old. `oldest_useful` is by row. A frozen policy's never are."""
        trajectories = self._loop.rows
        slots = trajectories.slot[rows]
        open_order = trajectories.open_order[rows]
        has_lag = self._loop.seating.are_trained(trajectories.policy[rows]) & (oldest_useful > 0)
        stale: Array = has_lag & (trajectories.version[rows] < oldest_useful)
        if stale.any():
            # A replaced inference server may answer with an older version, so a stale row can follow fresh ones.
            # Drop those too. Otherwise the unroll would have a hole.
            last_stale = np.full(len(self._loop.current), -1)
            np.maximum.at(last_stale, slots[stale], open_order[stale])
            stale = has_lag & (open_order <= last_stale[slots])
        if self._takes_turns:
            self._num_rows.update(map(self._seat_of, slots[has_lag].tolist()))
            self._num_stale.update(map(self._seat_of, slots[stale].tolist()))
        return stale

    @property
    def any_lost(self) -> bool:
        return bool(self._num_stale)

    def is_unfair_to_stop(self, env: int, left_over: Collection[int]) -> bool:
        """Whether an agent that would be left with a row has lost a greater share than one that would be spared.

        `left_over` are the env's finished rows that would not be cut.
        """
        loop, trajectories = self._loop, self._loop.rows
        at_risk = {row: trajectories.slot.item(row) for row in left_over}
        to_act: dict[int, int] = {}
        for slot in loop.seating.slots_of[env]:
            row = loop.current.item(slot)
            if trajectories.status[row] == OBSERVED:
                to_act[row] = slot
            elif row != NO_ROW:
                at_risk[row] = slot
        spared = [self._share_lost(row) for row, slot in to_act.items() if slot not in at_risk.values()]
        return bool(at_risk and spared) and max(map(self._share_lost, at_risk)) > max(spared)

    def _share_lost(self, row: int) -> float:
        trajectories = self._loop.rows
        seat = self._seat_of(trajectories.slot.item(row))
        is_trained = self._loop.seating.policies[trajectories.policy.item(row)].member.is_trained
        return self._num_stale[seat] / self._num_rows[seat] if is_trained and self._num_stale[seat] else 0.0

    def _seat_of(self, slot: int) -> Agent:
        """The agents that come and go under ever new names count as one."""
        return None if slot in self._loop.table.unlisted else self._loop.table.agents[slot]
