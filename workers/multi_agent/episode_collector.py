"""Turns the play of PettingZoo envs into groups of whole episodes, by policy."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from headrace.core.interfaces import ActingMode, Collected, Order, UnderWay
from headrace.core.items import NEVER_STALE
from headrace.workers.collect.groups import Groups, check_held
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.env_info import Agent
from headrace.workers.identity import Identity
from headrace.workers.multi_agent.matches import Match, MatchRunner
from headrace.workers.multi_agent.padding import Row
from headrace.workers.multi_agent.results import Results, Tally
from headrace.workers.multi_agent.stretches import WholeEpisode


class _Ended(NamedTuple):
    eps_id: int
    tallies: dict[Agent, Tally]
    sequences: list[list[Row]]


class MultiAgentEpisodeCollector:
    """Episodes go on from one call to the next, and are handed over once their whole group has ended."""

    def __init__(self, runner: MatchRunner, identity: Identity, config: WorkerConfig) -> None:
        self._runner = runner
        self._groups = Groups(identity, config.group_size)
        self._in_teams = config.keep_agents_together
        self._deliver_frozen = config.deliver_frozen
        self._mode = ActingMode()
        self._playing: list[Match[WholeEpisode]] = []
        self._idle = deque(runner.games)
        """The one that has waited longest begins the next episode, so that the envs take turns."""
        self._ended: dict[int, list[_Ended]] = {}
        """By group, the episodes that have not been handed over."""
        self._whole_groups: list[int] = []
        """Those of them that were completed in this call."""

    def under_way(self) -> UnderWay:
        running = []
        for match in self._playing:
            sequences = match.cutter.sequences
            first_rows = [rows[0] for rows in sequences] + match.pending_rows()
            running.append((match.eps_id, _count(self._wanted(sequences)), _oldest_version(first_rows)))
        return self._groups.under_way(running)

    def abandon(self) -> None:
        for match in self._playing:
            self._runner.dismiss(match)
        self._playing = []
        self._idle = deque(self._runner.games)
        self._ended = {}
        self._whole_groups = []
        self._groups.abandon()

    def collect(self, order: Order) -> Collected:
        if order.mode != self._mode:
            self.abandon()
        self._mode = order.mode
        self._runner.set_mode(order.mode)
        self._groups.allow(order.allowance.may_begin)
        for _ in range(order.length):
            while self._idle and self._groups.can_begin:
                self._begin()
            if not self._playing:
                break
            self._runner.tick(list(self._playing), order.version, self._end)
        collected = self._hand_over()
        self._check_held()
        return collected

    def _begin(self) -> None:
        eps_id = self._groups.begin()
        cutter = WholeEpisode(self._groups.group_of(eps_id), eps_id if self._in_teams else None)
        match = Match(self._idle.popleft(), eps_id, cutter)
        self._playing.append(match)
        self._runner.reset(match, self._groups.seed_of(eps_id))

    def _end(self, match: Match[WholeEpisode]) -> None:
        group, sequences = match.cutter.group, match.cutter.cut()
        self._ended.setdefault(group, []).append(_Ended(match.eps_id, match.tallies, sequences))
        oldest = _oldest_version(rows[0] for rows in sequences)
        if self._groups.finish(match.eps_id, _count(self._wanted(sequences)), oldest):
            self._whole_groups.append(group)
        self._runner.dismiss(match)
        self._playing.remove(match)
        self._idle.append(match.game)

    def _wanted(self, sequences: list[list[Row]]) -> list[list[Row]]:
        """A frozen policy's rows are kept until their group is whole, since it may be unfrozen before that."""
        return [rows for rows in sequences if self._deliver_frozen or rows[0].member.is_trained]

    def _hand_over(self) -> Collected:
        """The rows of a removed policy are dropped, and take their group with them."""
        sequences: list[list[Row]] = []
        with_rows: list[_Ended] = []
        without_rows: list[_Ended] = []
        num_dropped = 0
        for group in sorted(self._whole_groups):
            episodes = sorted(self._ended.pop(group), key=lambda episode: episode.eps_id)
            wanted = [self._wanted(episode.sequences) for episode in episodes]
            if any(rows[0].member.is_removed for own in wanted for rows in own):
                num_dropped += sum(map(_count, wanted))
                without_rows += episodes
                continue
            for episode, own in zip(episodes, wanted, strict=True):
                sequences += own
                (with_rows if own else without_rows).append(episode)
        self._whole_groups = []
        results = Results()
        # Results must be in the order of their items, and one without rows goes with the fragment's last.
        for episode in with_rows + without_rows:
            results.add(episode.eps_id, episode.tallies)
        batch = self._runner.batch_of(sequences, None)
        return Collected(batch, results.episodes(), self._runner.league_facts(batch, num_dropped))

    def _check_held(self) -> None:
        running = [match.cutter.sequences for match in self._playing]
        ended = [episode.sequences for episodes in self._ended.values() for episode in episodes]
        held = [rows for sequences in running + ended for rows in sequences]
        # One policy's rows are all alike, so a single one of each is measured.
        examples = {rows[0].member: rows[0] for rows in held}
        row_bytes = {member: row.nbytes() for member, row in examples.items()}
        check_held(max(map(_count, running), default=0), sum(len(rows) * row_bytes[rows[0].member] for rows in held))


def _count(sequences: list[list[Row]]) -> int:
    return sum(map(len, sequences))


def _oldest_version(rows: Iterable[Row]) -> int:
    """Among those that count toward the policy lag."""
    return min((row.version for row in rows if row.member.is_trained), default=NEVER_STALE)
