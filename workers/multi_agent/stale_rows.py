"""Takes the rows that a lag bound would refuse out of a turn-based game's unrolls, evenly among the seats."""

from bisect import bisect_left
from collections import Counter

from headrace.workers.envs import Agent
from headrace.workers.multi_agent.matches import Match
from headrace.workers.multi_agent.padding import Row
from headrace.workers.multi_agent.players import Player
from headrace.workers.multi_agent.stretches import Cutter, Sequences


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

    def is_unfair_to_stop(self, match: Match[Cutter]) -> bool:
        """Whether an agent that waits has lost a greater share of its rows than the one whose turn it is."""
        spared = max(map(self._share_lost, match.to_act))
        return any(self._share_lost(player) > spared for player in match.players.values() if player.row)

    def _share_lost(self, player: Player) -> float:
        stale = self._num_stale[player.agent]
        return stale / self._num_rows[player.agent] if stale and player.member.is_trained else 0.0
