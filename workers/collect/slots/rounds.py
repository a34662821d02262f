"""Numbers the rounds of each env, so that its agents' rows can be lined up as a team."""

import numpy as np

from headrace.core.nest import Array
from headrace.workers.collect.slots.columns import NO_ROW
from headrace.workers.collect.slots.loop import Progress, SlotLoop


class Rounds:
    """A round holds at most one row of each agent, and of one episode only. In a parallel env it is one step.

    In a turn-based one it ends when no other agent has a row to come, or when one of its agents finishes a second row.
    """

    def __init__(self, loop: SlotLoop, takes_turns: bool) -> None:
        self._loop = loop
        self._takes_turns = takes_turns
        self.counts = np.zeros(loop.num_envs, np.int64)
        """By env, the rounds that have ended. It is also the number of the one under way."""
        self._open: list[set[int]] = [set() for _ in range(loop.num_envs)]
        """By env, the slots that have a row in the round under way."""

    def restart(self, env: int) -> None:
        self.counts[env] = 0
        self._open[env] = set()

    def note(self, progress: Progress) -> None:
        """Gives the finished rows their round."""
        envs = self._loop.table.envs[progress.slots]
        if self._takes_turns:
            self._note_turns(progress, envs)
        else:
            self._loop.rows.round[progress.rows] = self.counts[envs]
            self.counts[envs] += 1  # NumPy adds once to an env that is named several times.
        for env in progress.lost:
            self._close(env)

    def _note_turns(self, progress: Progress, envs: Array) -> None:
        loop = self._loop
        # As an episode ends, the env tells its agents in any order.
        order = loop.rows.open_order[progress.rows].argsort(kind="stable")
        for row, slot, env in zip(
            *[array[order].tolist() for array in (progress.rows, progress.slots, envs)], strict=True
        ):
            if slot in self._open[env]:
                self._close(env)
            self._open[env].add(slot)
            loop.rows.round[row] = self.counts[env]
        for env in set(envs.tolist()):
            if all(slot in self._open[env] or loop.current[slot] == NO_ROW for slot in loop.seating.slots_of[env]):
                self._close(env)

    def _close(self, env: int) -> None:
        if self._open[env]:
            self.counts[env] += 1
            self._open[env] = set()
