"""Turns the play of PettingZoo envs into unrolls, by policy."""

from dataclasses import dataclass, field

import numpy as np

from headrace.core.columns import INFO, NEW_STATE, STATE, STATES, TEAM_COLUMNS
from headrace.core.errors import BatchError, OptionError
from headrace.core.interfaces import ActingMode, Batch, Collected, LeagueFacts, Order, UnderWay
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.rewards import one_reward
from headrace.policies.connectors.chain import connectors_of
from headrace.workers.config import WorkerConfig
from headrace.workers.env_obs import UNCONNECTED
from headrace.workers.envs import Agent, EnvInfo, MultiAgentEnv
from headrace.workers.identity import Identity
from headrace.workers.info_keys import InfoColumns
from headrace.workers.multi_agent.env_state import StateReader
from headrace.workers.multi_agent.games import ParallelGame, Turn, TurnBasedGame, as_game
from headrace.workers.multi_agent.league import League, Member
from headrace.workers.multi_agent.padding import Row, as_batch
from headrace.workers.multi_agent.players import Player, PolicyRunner, take
from headrace.workers.multi_agent.results import Results, Tally
from headrace.workers.multi_agent.stretches import AgentStretch, Sequences, Stretch, TeamStretch

_MOST_EPISODES_WITHOUT_STEPS = 1000


@dataclass(eq=False)
class _Match:
    """One env, and the episode that is being played in it."""

    game: ParallelGame | TurnBasedGame
    eps_id: int
    stretch: Stretch
    members: dict[Agent, Member] = field(default_factory=dict)
    shared_draws: dict[str, Member] = field(default_factory=dict)
    players: dict[Agent, Player] = field(default_factory=dict)
    to_act: list[Player] = field(default_factory=list)
    tallies: dict[Agent, Tally] = field(default_factory=dict)

    def waiting(self) -> list[Agent]:
        """Those whose next row may belong to the present round: all who wait for a turn, or are about to take it."""
        to_act = self.to_act if isinstance(self.game, TurnBasedGame) else ()
        return [agent for agent, player in self.players.items() if player.row or player in to_act]

    def holds_rows(self) -> bool:
        return any(player.row for player in self.players.values()) or any(self.stretch.held())


class MultiAgentCollector:
    """Each env plays one stretch for a fragment. The unrolls of agents that had fewer steps in it are padded."""

    def __init__(
        self,
        envs: list[MultiAgentEnv],
        info: EnvInfo,
        league: League,
        identity: Identity,
        columns: InfoColumns,
        config: WorkerConfig,
        keep_env_obs: bool,
    ) -> None:
        self._results = Results()
        self._mode = ActingMode()
        self._envs, self._league, self._identity, self._info_columns = envs, league, identity, columns
        self._in_teams, self._deliver_frozen = config.keep_agents_together, config.deliver_frozen
        self._read_state = StateReader(envs[0]) if config.include_state else None
        taken = (INFO,) * bool(columns.keys) + STATES * config.include_state + TEAM_COLUMNS * self._in_teams
        self._runner = PolicyRunner(info, league, identity, config.use_action_mask, taken)
        self._matches: list[_Match] = []
        self._num_dropped, self._keeps_env_obs = 0, keep_env_obs
        self._agents = info.spaces.keys()
        names = np.array(list(map(str, self._agents)))
        self._agent_dtype = np.dtype(np.int64) if self._runner.numbered else names.dtype

    def under_way(self) -> UnderWay | None:
        return None

    def abandon(self) -> None:
        for match in self._matches:
            self._identity.next_episode_id = max(self._identity.next_episode_id, match.eps_id + 1)
            self._dismiss(match)
        self._matches = []

    def _first_open_id(self) -> int:
        held_ids = [int(row.columns["eps_id"]) for match in self._matches for row in match.stretch.held()]
        return min(held_ids + [match.eps_id for match in self._matches])

    def _league_facts(self, batch: Batch) -> LeagueFacts:
        members = [member for key in batch if (member := self._league.members.get(key))]
        serials = {member.policy_id: member.serials.latest for member in members}
        return LeagueFacts(serials, batch.keys() - self._league.trained.keys(), self._in_teams, self._num_dropped)

    def collect(self, order: Order) -> Collected:
        length, mode, version, _, steps = order
        if mode != self._mode and any(match.holds_rows() for match in self._matches):
            self.abandon()
        self._mode = mode
        self._runner.set_mode(mode)
        self._results, self._num_dropped = Results(), 0
        if not self._matches:
            self._start()
        sequences: dict[str, list[list[Row]]] = {}
        collected = 0
        while True:
            while playing := [match for match in self._matches if not match.stretch.is_full(length)]:
                self._tick(playing, version)
            for match in self._matches:
                for (_, member), sequence in self._to_deliver(match.stretch.cut(length)).items():
                    sequences.setdefault(member.policy_id, []).append(sequence)
                    collected += len(sequence)
            if collected >= (steps or 0):
                break
            if not collected and len(self._results) >= _MOST_EPISODES_WITHOUT_STEPS:
                raise OptionError(
                    f"{len(self._results)} episodes gave no step toward num_timesteps. With deliver_frozen=False, "
                    "policy_mapping_fn must choose one of policies_to_train for some agent."
                )
        gaps = {INFO: self._info_columns.row({})} if self._info_columns.keys else {}
        batch = MultiAgentBatch(
            {key: as_batch(group, length, self._agent_dtype, gaps) for key, group in sequences.items()}
        )
        return Collected(batch, self._results.episodes(), self._league_facts(batch), None, self._first_open_id())

    def _to_deliver(self, sequences: Sequences) -> Sequences:
        """The rows of a removed policy are dropped, and take their team with them."""
        wanted = {key: rows for key, rows in sequences.items() if self._deliver_frozen or key[1].is_trained}
        kept = {key: rows for key, rows in wanted.items() if not key[1].is_removed}
        if self._in_teams and len(kept) < len(wanted):
            kept = {}
        self._num_dropped += sum(len(rows) for key, rows in wanted.items() if key not in kept)
        return kept

    def _start(self) -> None:
        for eps_id, env in enumerate(self._envs, self._identity.next_episode_id):
            stretch = TeamStretch(self._identity.next_team) if self._in_teams else AgentStretch(self._deliver_frozen)
            self._matches.append(_Match(as_game(env, self._read_state), eps_id, stretch))
        for match in self._matches:
            self._begin(match)

    def _begin(self, match: _Match) -> None:
        self._take_turns(match, match.game.reset(self._identity.next_seed()))
        if not match.to_act:
            raise BatchError("The env has no agent that can act after reset().")

    def _dismiss(self, match: _Match) -> None:
        while match.members:
            self._league.leave(match.members.popitem()[1])
        match.players, match.tallies, match.shared_draws = {}, {}, {}

    def _tick(self, matches: list[_Match], version: int) -> None:
        groups: dict[Member, list[Player]] = {}
        for match in matches:
            for player in match.to_act:
                groups.setdefault(player.member, []).append(player)
        for group in groups.values():
            self._runner.decide(group, version)
        for match in matches:
            actions = {player.agent: self._runner.action_for_env(player) for player in match.to_act}
            self._take_turns(match, match.game.step(actions))
            if not match.to_act:
                self._results.add(match.eps_id, match.tallies)
                self._dismiss(match)
                match.eps_id += len(self._matches)
                self._begin(match)

    def _tally(self, match: _Match, agent: Agent) -> Tally:
        if agent not in match.tallies:
            if agent not in self._agents:
                raise BatchError(f"Agent {agent!r} joined, but the env's possible_agents does not list it.")
            member = match.members[agent] = self._league.join(agent, match.eps_id, match.shared_draws)
            match.tallies[agent] = Tally(member.policy_id)
        return match.tallies[agent]

    def _take_turns(self, match: _Match, turns: list[Turn]) -> None:
        match.to_act, finished = [], []
        for turn in turns:
            agent, done = turn.agent, turn.terminated or turn.truncated
            player, tally = match.players.get(agent), self._tally(match, agent)
            # Before an agent's first move, some envs give it None.
            reward = one_reward(turn.reward) if (player and player.row) or turn.reward is not None else 0.0
            tally.episode_return += reward
            if done and not tally.is_out:
                tally.leave(turn.terminated, turn.info)
            if done and not (player and player.row):
                continue  # It never got to act, or has left already.
            if player is None:
                player = match.players[agent] = self._runner.new_player(agent, match.eps_id, match.members[agent])
            tally.is_out, state_before, env_obs_before = bool(done), player.env_state, player.env_obs
            self._runner.observe(player, turn, reward)
            if row := player.row:
                row.columns |= {"rewards": np.float32(reward)}
                row.columns |= {"terminateds": bool(turn.terminated), "truncateds": bool(turn.truncated)}
                row.next_obs, player.row = take(player.obs, 0), None
                row.next_mask = player.mask
                finished.append(row)
                tally.length += 1
                if self._info_columns.keys:
                    row.columns[INFO] = self._info_columns.row(turn.info)
                if self._read_state:
                    row.columns |= {STATE: state_before, NEW_STATE: turn.state}
                if self._keeps_env_obs and connectors_of(player.caller.policy):
                    row.columns[UNCONNECTED] = take((env_obs_before, player.env_obs), 0)
            if not done:
                match.to_act.append(player)
        match.stretch.add(finished, match.waiting)
