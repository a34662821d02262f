"""Turns the play of PettingZoo envs into unrolls, by policy."""

from headrace.core.columns import TEAM_STEP
from headrace.core.errors import OptionError
from headrace.core.interfaces import ActingMode, Collected, Order, Produced, UnderWay
from headrace.workers.config import WorkerConfig
from headrace.workers.identity import Identity
from headrace.workers.multi_agent.matches import Match, MatchRunner
from headrace.workers.multi_agent.padding import Row
from headrace.workers.multi_agent.results import Results
from headrace.workers.multi_agent.stale_rows import StaleRows
from headrace.workers.multi_agent.stretches import AgentStretch, Sequences, Stretch, TeamStretch

_MOST_EPISODES_WITHOUT_STEPS = 1000


class MultiAgentCollector:
    """Each env plays one stretch for a fragment. The unrolls of agents that had fewer steps in it are padded."""

    def __init__(self, runner: MatchRunner, identity: Identity, config: WorkerConfig) -> None:
        self._runner = runner
        self._identity = identity
        self._in_teams = config.keep_agents_together
        self._deliver_frozen = config.deliver_frozen
        self._mode = ActingMode()
        self._matches: list[Match[Stretch]] = []
        self._stale_rows = StaleRows()
        self._results = Results()
        self._num_dropped = 0

    def under_way(self) -> UnderWay | None:
        return None

    def abandon(self) -> None:
        for match in self._matches:
            self._identity.next_episode_id = max(self._identity.next_episode_id, match.eps_id + 1)
            self._runner.dismiss(match)
        self._matches = []

    def collect(self, order: Order) -> Collected:
        length, mode, version, allowance, steps = order
        if mode != self._mode and self._held_rows():
            self.abandon()
        self._mode = mode
        self._runner.set_mode(mode)
        self._results, self._num_dropped = Results(), 0
        if not self._matches:
            self._start()
        unrolls: list[list[Row]] = []
        expired: list[list[Row]] = []
        collected = 0
        while True:
            self._play_stretches(length, version)
            for match in self._matches:
                sequences = self._to_deliver(match.cutter.cut(length))
                stale, fresh = self._stale_rows.split(sequences, allowance.oldest_useful)
                expired += stale
                for rows in fresh:
                    # The steps that were played on for fairness may have given an agent more than an unroll.
                    unrolls += [rows[start : start + length] for start in range(0, len(rows), length)]
                    collected += len(rows)
            if collected >= (steps or 0):
                break
            if not collected and len(self._results) >= _MOST_EPISODES_WITHOUT_STEPS:
                raise OptionError(
                    f"{len(self._results)} episodes gave no step toward num_timesteps. With deliver_frozen=False, "
                    "policy_mapping_fn must choose one of policies_to_train for some agent."
                )
        batch = self._runner.batch_of(unrolls, length)
        league = self._runner.league_facts(batch, self._num_dropped)
        return Collected(batch, self._results.episodes(), league, self._as_dropped(expired), self._first_open_id())

    def _play_stretches(self, length: int, version: int) -> None:
        while playing := [match for match in self._matches if not match.cutter.is_full(length)]:
            self._runner.tick(playing, version, self._begin_next)
        # At most until each agent has had the turn, where they take turns in order.
        for _ in range(max(len(match.players) for match in self._matches) - 1):
            playing = [match for match in self._matches if self._stale_rows.is_unfair_to_stop(match, length)]
            if not playing:
                break
            self._runner.tick(playing, version, self._begin_next)

    def _to_deliver(self, sequences: Sequences) -> Sequences:
        """The rows of a removed policy are dropped, and take their team with them."""
        wanted = {key: rows for key, rows in sequences.items() if self._deliver_frozen or key[1].is_trained}
        kept = {key: rows for key, rows in wanted.items() if not key[1].is_removed}
        if self._in_teams and len(kept) < len(wanted):
            kept = {}
        self._num_dropped += sum(len(rows) for key, rows in wanted.items() if key not in kept)
        return kept

    def _as_dropped(self, expired: list[list[Row]]) -> Produced | None:
        """As the shortest unrolls that hold them, and their teams' rounds."""
        if not expired:
            return None
        length = max(rows[-1].columns[TEAM_STEP] + 1 if self._in_teams else len(rows) for rows in expired)
        return Produced(self._runner.batch_of(expired, length), is_dropped=True)

    def _held_rows(self) -> list[Row]:
        """Between two fragments, those that belong to a later one."""
        return [row for match in self._matches for row in (*match.pending_rows(), *match.cutter.left_over(0))]

    def _first_open_id(self) -> int:
        held_ids = [int(row.columns["eps_id"]) for row in self._held_rows()]
        return min(held_ids + [match.eps_id for match in self._matches])

    def _start(self) -> None:
        for eps_id, game in enumerate(self._runner.games, self._identity.next_episode_id):
            stretch = TeamStretch(self._identity.next_team) if self._in_teams else AgentStretch(self._deliver_frozen)
            self._matches.append(Match(game, eps_id, stretch))
        for match in self._matches:
            self._runner.reset(match, self._identity.next_seed())

    def _begin_next(self, match: Match[Stretch]) -> None:
        self._results.add(match.eps_id, match.tallies)
        self._runner.dismiss(match)
        match.eps_id += len(self._matches)
        self._runner.reset(match, self._identity.next_seed())
