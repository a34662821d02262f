"""Takes the rows that a lag bound would refuse out of a turn-based game's unrolls, evenly among the seats."""

from bisect import bisect_left
from collections import Counter

from headrace.workers.envs.env_info import Agent
from headrace.workers.league.league import Member
from headrace.workers.multi_agent.matches import Match
from headrace.workers.multi_agent.padding import Row
from headrace.workers.multi_agent.stretches import Sequences, Stretch


class StaleRows:
    """When a fragment ends, each agent that waits for its turn has an action whose outcome is not yet known.

    That row comes with the next fragment, and may be too old by then. Only the agent whose turn it is has no such row,
    so this keeps count, and has a fragment end on the turn of the agent that has lost most.
    """

    def __init__(self) -> None:
        self._num_rows = Counter[Agent]()
        self._num_stale = Counter[Agent]()

    def split(self, sequences: Sequences, oldest_useful: int) -> tuple[list[list[Row]], list[list[Row]]]:
        """The beginnings of the sequences that are too old, and what is left. A frozen policy's rows never are."""
        stale, fresh = [], []
        for (agent, member), rows in sequences.items():
            first_fresh = 0
            if oldest_useful and member.is_trained:
                first_fresh = bisect_left(rows, oldest_useful, key=lambda row: row.version)
                self._num_rows[agent] += len(rows)
                self._num_stale[agent] += first_fresh
            if first_fresh:
                stale.append(rows[:first_fresh])
            if first_fresh < len(rows):
                fresh.append(rows[first_fresh:])
        return stale, fresh

    def is_unfair_to_stop(self, match: Match[Stretch], length: int) -> bool:
        """Whether an agent that would be left with a row has lost a greater share than one that would be spared."""
        if not self._num_stale.total():
            return False
        left_over = [*match.pending_rows(), *match.cutter.left_over(length)]
        at_risk = {row.agent: self._share_lost(row.agent, row.member) for row in left_over}
        spared = [self._share_lost(one.agent, one.member) for one in match.to_act if one.agent not in at_risk]
        return bool(at_risk and spared) and max(at_risk.values()) > max(spared)

    def _share_lost(self, agent: Agent, member: Member) -> float:
        stale = self._num_stale[agent]
        return stale / self._num_rows[agent] if stale and member.is_trained else 0.0
