"""Plays PettingZoo envs with a league, and makes a row of each step. Where the rows are cut is up to a collector."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from headrace.core.columns import GROUP, INFO, NEW_STATE, STATE, STATES, TEAM_COLUMNS
from headrace.core.errors import BatchError
from headrace.core.interfaces import ActingMode, LeagueFacts
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.rewards import one_reward
from headrace.policies.connectors.chain import connectors_of
from headrace.workers.collect.env_obs import UNCONNECTED
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.env_info import Agent, EnvInfo, MultiAgentEnv
from headrace.workers.envs.global_state import StateReader
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.identity import Identity
from headrace.workers.league.league import League, Member
from headrace.workers.multi_agent.games import ParallelGame, Turn, TurnBasedGame, as_game
from headrace.workers.multi_agent.padding import Row, as_batch
from headrace.workers.multi_agent.players import Player, PolicyRunner, take
from headrace.workers.multi_agent.results import Tally
from headrace.workers.multi_agent.stretches import Cutter

CutterT = TypeVar("CutterT", bound=Cutter, covariant=True)


@dataclass(eq=False)
class Match(Generic[CutterT]):
    """One env, and the episode that is being played in it."""

    game: ParallelGame | TurnBasedGame
    eps_id: int
    cutter: CutterT
    members: dict[Agent, Member] = field(default_factory=dict)
    shared_draws: dict[str, Member] = field(default_factory=dict)
    players: dict[Agent, Player] = field(default_factory=dict)
    to_act: list[Player] = field(default_factory=list)
    tallies: dict[Agent, Tally] = field(default_factory=dict)

    def waiting(self) -> list[Agent]:
        """Those whose next row may belong to the present round: all who wait for a turn, or are about to take it."""
        to_act = self.to_act if isinstance(self.game, TurnBasedGame) else ()
        return [agent for agent, player in self.players.items() if player.row or player in to_act]

    def pending_rows(self) -> list[Row]:
        """The actions whose outcome is not yet known."""
        return [player.row for player in self.players.values() if player.row]


class MatchRunner:
    """Steps matches, gives each one's finished rows to its cutter, and makes a batch of what is cut."""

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
        self._league = league
        self._info_columns = columns
        self._in_teams = config.keep_agents_together
        self._keeps_env_obs = keep_env_obs
        self._read_state = StateReader(envs[0]) if config.include_state else None
        self.games = [as_game(env, self._read_state) for env in envs]
        taken = (INFO,) * bool(columns.keys) + STATES * config.include_state + TEAM_COLUMNS * self._in_teams
        taken += (GROUP,) * config.whole_episodes
        self._runner = PolicyRunner(info, league, identity, config.use_action_mask, taken)
        self._agents = info.spaces.keys()
        names = np.array(list(map(str, self._agents)))
        self._agent_dtype = np.dtype(np.int64) if self._runner.numbered else names.dtype

    def set_mode(self, mode: ActingMode) -> None:
        self._runner.set_mode(mode)

    def reset(self, match: Match[Cutter], seed: int) -> None:
        self._take_turns(match, match.game.reset(seed))
        if not match.to_act:
            raise BatchError("The env has no agent that can act after reset().")

    def dismiss(self, match: Match[Cutter]) -> None:
        """Lets go of the policies of its episode."""
        while match.members:
            self._league.leave(match.members.popitem()[1])
        match.players, match.tallies, match.shared_draws = {}, {}, {}

    def tick(self, matches: Sequence[Match[CutterT]], version: int, on_end: Callable[[Match[CutterT]], None]) -> None:
        """Steps each env once, with one forward pass for each policy. `on_end` gets a match whose episode is over."""
        by_member: dict[Member, list[Player]] = {}
        for match in matches:
            for player in match.to_act:
                by_member.setdefault(player.member, []).append(player)
        for players in by_member.values():
            self._runner.decide(players, version)
        for match in matches:
            actions = {player.agent: self._runner.action_for_env(player) for player in match.to_act}
            self._take_turns(match, match.game.step(actions))
            if not match.to_act:
                on_end(match)

    def batch_of(self, sequences: Iterable[list[Row]], unroll_length: int | None) -> MultiAgentBatch:
        """Each sequence is padded to `unroll_length`, if there is one."""
        by_policy: dict[str, list[list[Row]]] = {}
        for sequence in sequences:
            by_policy.setdefault(sequence[0].member.policy_id, []).append(sequence)
        gaps = {INFO: self._info_columns.row({})} if self._info_columns.keys else {}
        return MultiAgentBatch(
            {key: as_batch(own, unroll_length, self._agent_dtype, gaps) for key, own in by_policy.items()}
        )

    def league_facts(self, batch: MultiAgentBatch, num_dropped: int) -> LeagueFacts:
        members = [member for key in batch if (member := self._league.members.get(key))]
        serials = {member.policy_id: member.serials.latest for member in members}
        return LeagueFacts(serials, batch.keys() - self._league.trained.keys(), self._in_teams, num_dropped)

    def _tally(self, match: Match[Cutter], agent: Agent) -> Tally:
        if agent not in match.tallies:
            if agent not in self._agents:
                raise BatchError(f"Agent {agent!r} joined, but the env's possible_agents does not list it.")
            member = match.members[agent] = self._league.join(agent, match.eps_id, match.shared_draws)
            match.tallies[agent] = Tally(member.policy_id)
        return match.tallies[agent]

    def _take_turns(self, match: Match[Cutter], turns: list[Turn]) -> None:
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
        match.cutter.add(finished, match.waiting)
