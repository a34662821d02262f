"""Gathers one env's finished rows until they make a stretch of play: unrolls, or a whole episode."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Protocol

from headrace.core.columns import GROUP, TEAM, TEAM_STEP
from headrace.workers.envs.env_info import Agent
from headrace.workers.league.league import Member
from headrace.workers.multi_agent.padding import Row

Sequences = dict[tuple[Agent, Member], list[Row]]
"""The rows of each agent with each policy that it played."""

# A worker must come back for new weights and changes to its league, even if only frozen policies play.
_MOST_UNROLLS_WITHHELD = 4


class Cutter(Protocol):
    def add(self, rows: list[Row], waiting: Callable[[], Collection[Agent]]) -> None:
        """Takes the rows that one step of the env finished. `waiting` gives the agents that have more to come."""


class Stretch(Cutter, Protocol):
    def is_full(self, length: int) -> bool: ...

    def cut(self, length: int) -> Sequences:
        """Hands over a stretch. If it has only just become full, no agent has more than `length` rows in it."""

    def left_over(self, length: int) -> Iterable[Row]:
        """The rows that it would still hold after a cut of `length`."""


class AgentStretch:
    """A stretch that ends once an agent has a whole unroll, or several unrolls' worth of rows that are withheld."""

    def __init__(self, deliver_frozen: bool) -> None:
        self._deliver_frozen = deliver_frozen
        self._sequences: Sequences = {}
        self._rows, self._withheld = Counter[Agent](), Counter[Agent]()

    def add(self, rows: list[Row], waiting: Callable[[], Collection[Agent]]) -> None:
        for row in rows:
            if self._deliver_frozen or row.member.is_trained:
                self._sequences.setdefault((row.agent, row.member), []).append(row)
                self._rows[row.agent] += 1
            else:
                self._withheld[row.agent] += 1

    def is_full(self, length: int) -> bool:
        if max(self._rows.values(), default=0) >= length:
            return True
        return bool(self._withheld) and max(self._withheld.values()) >= _MOST_UNROLLS_WITHHELD * length

    def cut(self, length: int) -> Sequences:
        sequences, self._sequences, self._rows, self._withheld = self._sequences, {}, Counter(), Counter()
        return sequences

    def left_over(self, length: int) -> Iterable[Row]:
        return ()


class TeamStretch:
    """A stretch that ends after a number of rounds, so that the agents' rows can be lined up.

    A round holds at most one row of each agent, and of one episode only. In a parallel env it is one step. In a
    turn-based one it ends when no other agent has a row to come, or when one of its agents finishes a second row.
    """

    def __init__(self, next_team: Callable[[], int]) -> None:
        self._next_team = next_team
        self._rounds: list[dict[Agent, Row]] = []
        self._open: dict[Agent, Row] = {}

    def add(self, rows: list[Row], waiting: Callable[[], Collection[Agent]]) -> None:
        # As an episode ends, the env tells its agents in any order.
        for row in sorted(rows, key=lambda row: row.timestep):
            if row.agent in self._open:
                self._close_round()
            self._open[row.agent] = row
        if self._open and all(agent in self._open for agent in waiting()):
            self._close_round()

    def _close_round(self) -> None:
        self._rounds.append(self._open)
        self._open = {}

    def is_full(self, length: int) -> bool:
        return len(self._rounds) >= length

    def cut(self, length: int) -> Sequences:
        sequences: Sequences = {}
        team, rounds, self._rounds = self._next_team(), self._rounds[:length], self._rounds[length:]
        for step, rows in enumerate(rounds):
            for row in rows.values():
                row.columns |= {TEAM: team, TEAM_STEP: step}
                sequences.setdefault((row.agent, row.member), []).append(row)
        return sequences

    def left_over(self, length: int) -> Iterable[Row]:
        return [row for rows in (*self._rounds[length:], self._open) for row in rows.values()]


class WholeEpisode:
    """One episode, with a sequence for each life of each agent. With a `team`, its rounds are numbered too."""

    def __init__(self, group: int, team: int | None) -> None:
        self.group = group
        self.sequences: list[list[Row]] = []
        self._lives: dict[Agent, list[Row]] = {}
        """The sequences that have not ended."""
        self._rounds = None if team is None else TeamStretch(lambda: team)

    def add(self, rows: list[Row], waiting: Callable[[], Collection[Agent]]) -> None:
        for row in rows:
            row.columns[GROUP] = self.group
            if row.agent not in self._lives:
                self._lives[row.agent] = []
                self.sequences.append(self._lives[row.agent])
            self._lives[row.agent].append(row)
            if row.ends:
                del self._lives[row.agent]
        if self._rounds:
            self._rounds.add(rows, waiting)

    def cut(self) -> list[list[Row]]:
        """Call it once the episode is over."""
        if self._rounds:
            self._rounds.cut(sys.maxsize)  # It gives each row its team and round.
        return self.sequences
