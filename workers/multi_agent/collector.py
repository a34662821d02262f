"""Turns the play of PettingZoo envs into unrolls, by policy."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.columns import INFO
from headrace.core.episodes import NO_EPISODES, Episodes
from headrace.core.errors import BatchError
from headrace.core.interfaces import ActingMode
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.nest import Nest
from headrace.core.rewards import one_reward
from headrace.policies.calling import PolicyCaller
from headrace.policies.conform import Conform, conformer
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.fit import spaces_for
from headrace.policies.infos import batch_infos
from headrace.policies.masks import mask_of_one
from headrace.policies.spaces import clipper
from headrace.workers.acting import acting, check_extras
from headrace.workers.env_obs import UNCONNECTED
from headrace.workers.envs import Agent, EnvInfo, MultiAgentEnv
from headrace.workers.forms import Form
from headrace.workers.identity import Identity
from headrace.workers.info_keys import InfoColumns
from headrace.workers.multi_agent.games import ParallelGame, Turn, TurnBasedGame, as_game
from headrace.workers.multi_agent.league import League
from headrace.workers.multi_agent.padding import Row, as_batch
from headrace.workers.multi_agent.results import Results, Tally


def _take(value: Nest, index: int | slice) -> Nest:
    """`nest.take` without dm-tree's checks, since it runs several times a row."""
    if isinstance(value, dict):
        return {key: _take(item, index) for key, item in value.items()}
    if type(value) is tuple:
        return tuple([_take(item, index) for item in value])
    return nest.take(value, index)


class _Conformers(NamedTuple):
    """For one agent with one policy."""

    obs: Conform
    actions: Conform


@dataclass(eq=False)
class _Player:
    """An agent in one episode. Its obs and states have a leading axis of one."""

    agent: Agent
    policy_id: str
    caller: PolicyCaller
    conform: _Conformers
    t: int = 0
    obs: Nest = None
    env_obs: Nest = None
    mask: Nest = None
    info: Nest = None
    state: Nest = ()
    connector_state: Nest = ()
    last_actions: Nest = None
    row: Row | None = None
    """Its last action, which waits for the reward and what is seen next."""


@dataclass(eq=False)
class _Match:
    """One env, and the episode that is being played in it."""

    game: ParallelGame | TurnBasedGame
    eps_id: int
    players: dict[Agent, _Player] = field(default_factory=dict)
    to_act: list[_Player] = field(default_factory=list)
    sequences: dict[tuple[Agent, str], list[Row]] = field(default_factory=dict)
    rows: Counter[Agent] = field(default_factory=Counter)
    tallies: dict[Agent, Tally] = field(default_factory=dict)


class MultiAgentCollector:
    """Each env plays until one of its agents has a whole unroll; the others' unrolls are padded."""

    def __init__(
        self,
        envs: list[MultiAgentEnv],
        info: EnvInfo,
        league: League,
        identity: Identity,
        columns: InfoColumns,
        use_masks: bool,
    ) -> None:
        self._results, self._finished = Results(), NO_EPISODES
        self._info_columns, self._use_masks = columns, use_masks
        self._envs, self._keeps_env_obs = envs, False
        self._league = league
        self._identity = identity
        self._matches: list[_Match] = []
        self._conformers: dict[tuple[Agent, str], _Conformers] = {}
        self._forms: dict[tuple[str, str], Form] = {}
        self._mode = ActingMode()
        self._open_masks: dict[str, Nest] = {}
        agents = envs[0].possible_agents
        self._numbered = all(isinstance(agent, int | np.integer) for agent in agents)
        self._agent_dtype = np.dtype(np.int64) if self._numbered else np.array(list(map(str, agents))).dtype
        self._spaces = info.spaces
        self._clippers = {agent: clipper(spaces[1]) for agent, spaces in self._spaces.items()}

    @property
    def holds_rows(self) -> bool:
        return any(player.row for match in self._matches for player in match.players.values())

    def abandon(self) -> None:
        for match in self._matches:
            self._identity.next_episode_id = max(self._identity.next_episode_id, match.eps_id + 1)
            self._dismiss(match)
        self._matches = []

    def keep_env_obs(self) -> None:
        self._keeps_env_obs = True

    def is_over(self, eps_id: int) -> bool:
        return any(match.eps_id > eps_id and (match.eps_id - eps_id) % len(self._envs) == 0 for match in self._matches)

    def release_older_than(self, version: int) -> None:
        """A row that is held is an action whose outcome is not yet known."""

    def finished_episodes(self) -> Episodes:
        return self._finished

    def collect(self, length: int, mode: ActingMode, version: int, steps: int | None = None) -> MultiAgentBatch:
        if mode != self._mode:
            self._forms = {}
        self._mode, self._results = mode, Results()
        if not self._matches:
            first = self._identity.next_episode_id
            self._matches = [_Match(as_game(env), first + index) for index, env in enumerate(self._envs)]
            for match in self._matches:
                self._begin(match)
        sequences: dict[str, list[list[Row]]] = {}
        collected = 0
        while collected < (steps or 1):
            while playing := [match for match in self._matches if max(match.rows.values(), default=0) < length]:
                self._tick(playing, version)
            for match in self._matches:
                for (_, policy_id), sequence in match.sequences.items():
                    sequences.setdefault(policy_id, []).append(sequence)
                collected += match.rows.total()
                match.sequences, match.rows = {}, Counter()
        self._finished = self._results.episodes()
        gaps = {INFO: self._info_columns.row({})} if self._info_columns.keys else {}
        return MultiAgentBatch(
            {key: as_batch(group, length, self._agent_dtype, gaps) for key, group in sequences.items()}
        )

    def _begin(self, match: _Match) -> None:
        self._take_turns(match, match.game.reset(self._identity.next_seed()))
        if not match.to_act:
            raise BatchError("The env has no agent that can act after reset().")

    def _dismiss(self, match: _Match) -> None:
        for player in match.players.values():
            self._league.policy_map.unpin(player.policy_id)
        match.players, match.tallies = {}, {}

    def _tick(self, matches: list[_Match], version: int) -> None:
        groups: dict[str, list[tuple[_Match, _Player]]] = {}
        for match in matches:
            for player in match.to_act:
                groups.setdefault(player.policy_id, []).append((match, player))
        for group in groups.values():
            self._decide(group, version)
        for match in matches:
            self._take_turns(match, match.game.step({player.agent: self._for_env(player) for player in match.to_act}))
            if not match.to_act:
                self._results.add(match.eps_id, match.tallies)
                self._dismiss(match)
                match.eps_id += len(self._matches)
                self._begin(match)

    def _decide(self, group: list[tuple[_Match, _Player]], version: int) -> None:
        """One forward pass for all who share a policy."""
        players = [player for _, player in group]
        first = players[0]
        masks = self._masks(players)
        act = acting(first.caller, self._mode, self._spaces[first.agent][1], self._identity.next_seed)
        states = [player.state for player in players]
        actions, state, extras = act(
            nest.concatenate([player.obs for player in players]),
            nest.concatenate(states),
            explore=self._mode.explore,
            action_mask=masks,
            timestep=self._identity.timestep,
            info=batch_infos([player.info for player in players]) if first.caller.wants_info else None,
        )
        self._identity.timestep += len(players)
        check_extras(extras, bool(self._info_columns.keys))
        # All are copies, since the policy may write to its arrays again.
        outputs, rows = {"actions": first.conform.actions(actions, (len(players),))}, len(players)
        outputs |= {name: self._form(first, name, value, rows).conform(value, rows) for name, value in extras.items()}
        state = nest.map_leaves(np.array, state)
        if nest.leaves(first.state):
            form = self._form(first, "initial_state", first.state, 1)
            form.admit(state, rows)
            states = [form.conform(before, 1) for before in states]
        for index, (match, player) in enumerate(group):
            columns = {"obs": _take(player.obs, 0), "eps_id": match.eps_id, "t": player.t, "valid": True}
            columns |= {"agent_id": player.agent if self._numbered else str(player.agent), "weights_version": version}
            if masks is not None:
                columns["action_mask"] = masks[index] if type(masks) is np.ndarray else _take(masks, index)
            player.row = Row(columns | _take(outputs, index), _take(states[index], 0))
            player.last_actions, player.state = _take((outputs["actions"], state), slice(index, index + 1))
            player.t += 1

    def _form(self, player: _Player, name: str, example: Nest, rows: int) -> Form:
        if (key := (player.policy_id, name)) not in self._forms:
            self._forms[key] = Form(name, example, rows)
        return self._forms[key]

    def _masks(self, players: list[_Player]) -> Nest:
        """Once a policy has been given a mask it always gets one, so that its batches keep their columns."""
        policy_id = players[0].policy_id
        if (anything := self._open_masks.get(policy_id)) is None:
            if (mask := next((player.mask for player in players if player.mask is not None), None)) is None:
                return None
            anything = self._open_masks[policy_id] = nest.map_leaves(np.ones_like, mask)
        masks = [anything if player.mask is None else player.mask for player in players]
        return np.array(masks) if type(anything) is np.ndarray else nest.stack(masks)

    def _for_env(self, player: _Player) -> Nest:
        connectors, clip = connectors_of(player.caller.policy), self._clippers[player.agent]
        actions = connectors.act(player.last_actions) if connectors else player.last_actions
        return nest.copy(_take(clip(actions) if clip else actions, 0))  # The env may write to it.

    def _tally(self, match: _Match, agent: Agent) -> Tally:
        if agent not in match.tallies:
            if agent not in self._spaces:
                raise BatchError(f"Agent {agent!r} joined, but the env's possible_agents does not list it.")
            match.tallies[agent] = Tally(self._league.choose(agent, match.eps_id))
        return match.tallies[agent]

    def _new_player(self, match: _Match, agent: Agent, policy_id: str) -> _Player:
        if is_new := (key := (agent, policy_id)) not in self._conformers:
            self._league.check_fit(agent, policy_id)
        policy = self._league.policy_map.pin(policy_id)
        if is_new:
            observations, actions = spaces_for(policy, self._spaces[agent])
            self._conformers[key] = _Conformers(
                conformer(observations, f"{agent}'s obs", single=True), conformer(actions, "actions")
            )
        player = match.players[agent] = _Player(agent, policy_id, PolicyCaller(policy), self._conformers[key])
        return player

    def _take_turns(self, match: _Match, turns: list[Turn]) -> None:
        match.to_act = []
        for turn in turns:
            done = turn.terminated or turn.truncated
            player, tally = match.players.get(turn.agent), self._tally(match, turn.agent)
            # Before an agent's first move, some envs give it None.
            reward = one_reward(turn.reward) if (player and player.row) or turn.reward is not None else 0.0
            tally.episode_return += reward
            if done and not tally.is_out:
                tally.leave(turn.terminated, turn.info)
            if done and not (player and player.row):
                continue  # It never got to act, or has left already.
            player, tally.is_out = player or self._new_player(match, turn.agent, tally.policy_id), bool(done)
            env_obs_before = player.env_obs
            self._observe(player, turn, reward)
            if row := player.row:
                row.columns |= {"rewards": np.float32(reward)}
                row.columns |= {"terminateds": bool(turn.terminated), "truncateds": bool(turn.truncated)}
                row.next_obs, player.row = _take(player.obs, 0), None
                match.sequences.setdefault((turn.agent, player.policy_id), []).append(row)
                match.rows[turn.agent] += 1
                tally.length += 1
                if self._info_columns.keys:
                    row.columns[INFO] = self._info_columns.row(turn.info)
                if self._keeps_env_obs:
                    row.columns[UNCONNECTED] = _take((env_obs_before, player.env_obs), 0)
            if not done:
                match.to_act.append(player)

    def _observe(self, player: _Player, turn: Turn, reward: float) -> None:
        connectors = connectors_of(player.caller.policy)
        if player.row is None:  # It enters the game, perhaps not for the first time.
            player.state, player.last_actions, player.t = player.caller.initial_state(1), None, 0
            player.connector_state = connectors.initial_state(1) if connectors else ()
        player.obs = player.env_obs = player.conform.obs(turn.obs, (1,))
        player.info = turn.info if isinstance(turn.info, Mapping) else {}
        player.mask = mask_of_one(self._spaces[turn.agent][1], turn.obs, turn.info) if self._use_masks else None
        if connectors:
            rewards = np.array([reward], np.float32) if player.row else None
            learn = self._mode.learns and player.policy_id in self._league.trained
            player.obs, player.connector_state = connectors.observe(
                player.obs, player.connector_state, player.last_actions, rewards, learn=learn
            )
