"""The agents of running episodes, and how their policies see and act for them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from headrace.core import nest
from headrace.core.interfaces import ActingMode
from headrace.core.nest import Nest
from headrace.policies.calling import PolicyCaller
from headrace.policies.conform import Conform, conformer
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.fit import spaces_for
from headrace.policies.infos import batch_infos
from headrace.policies.masks import mask_of_one
from headrace.policies.spaces import clipper
from headrace.workers.collect.acting import acting, check_extras
from headrace.workers.collect.column_form import Form
from headrace.workers.envs.env_info import Agent, EnvInfo
from headrace.workers.identity import Identity
from headrace.workers.league.league import League, Member
from headrace.workers.multi_agent.games import Turn
from headrace.workers.multi_agent.padding import Row


def take(value: Nest, index: int | slice) -> Nest:
    """`nest.take` without dm-tree's checks, since it runs several times a row."""
    if isinstance(value, dict):
        return {key: take(item, index) for key, item in value.items()}
    if type(value) is tuple:
        return tuple([take(item, index) for item in value])
    return nest.take(value, index)


class _Conformers(NamedTuple):
    """For one agent with one policy."""

    obs: Conform
    actions: Conform


@dataclass
class _Shapes:
    """What is known of one policy's columns. A later policy with its id starts afresh."""

    conformers: dict[Agent, _Conformers] = field(default_factory=dict)
    forms: dict[str, Form] = field(default_factory=dict)
    open_mask: Nest = None

    def form(self, name: str, example: Nest, rows: int) -> Form:
        if name not in self.forms:
            self.forms[name] = Form(name, example, rows)
        return self.forms[name]


@dataclass(eq=False)
class Player:
    """An agent in one episode. Its obs and states have a leading axis of one."""

    agent: Agent
    eps_id: int
    member: Member
    conform: _Conformers
    t: int = 0
    obs: Nest = None
    env_obs: Nest = None
    mask: Nest = None
    info: Nest = None
    env_state: Nest = None
    state: Nest = ()
    connector_state: Nest = ()
    last_actions: Nest = None
    row: Row | None = None
    """Its last action, which waits for the reward and what is seen next."""

    @property
    def caller(self) -> PolicyCaller:
        assert self.member.in_play is not None
        return self.member.in_play


class PolicyRunner:
    """Passes the players' observations through their connectors and policies, and opens a row for each action.

    `taken` are the names of the optional columns that are in use, which no extra may have.
    """

    def __init__(
        self, info: EnvInfo, league: League, identity: Identity, use_masks: bool, taken: Collection[str]
    ) -> None:
        self._league, self._identity, self._use_masks, self._taken = league, identity, use_masks, taken
        self._shapes = WeakKeyDictionary[Member, _Shapes]()
        self._mode = ActingMode()
        self._spaces = info.spaces
        self._clippers = {agent: clipper(spaces[1]) for agent, spaces in self._spaces.items()}
        self.numbered = all(isinstance(agent, int | np.integer) for agent in self._spaces)

    def set_mode(self, mode: ActingMode) -> None:
        if mode != self._mode:
            for shapes in self._shapes.values():
                shapes.forms = {}
        self._mode = mode

    def new_player(self, agent: Agent, eps_id: int, member: Member) -> Player:
        conformers = self._shapes.setdefault(member, _Shapes()).conformers
        assert member.in_play is not None
        if agent not in conformers:
            self._league.check_fit(agent, member)
            observations, actions = spaces_for(member.in_play.policy, self._spaces[agent])
            conformers[agent] = _Conformers(
                conformer(observations, f"{agent}'s obs", single=True), conformer(actions, "actions")
            )
        return Player(agent, eps_id, member, conformers[agent])

    def observe(self, player: Player, turn: Turn, reward: float) -> None:
        connectors = connectors_of(player.caller.policy)
        if player.row is None:  # It enters the game, perhaps not for the first time.
            player.state, player.last_actions, player.t = player.caller.initial_state(1), None, 0
            player.connector_state = connectors.initial_state(1) if connectors else ()
        player.obs = player.env_obs = player.conform.obs(turn.obs, (1,))
        player.env_state = turn.state
        player.info = turn.info if isinstance(turn.info, Mapping) else {}
        player.mask = mask_of_one(self._spaces[turn.agent][1], turn.obs, turn.info) if self._use_masks else None
        if connectors:
            rewards = np.array([reward], np.float32) if player.row else None
            learn = self._mode.learns and player.member.is_trained
            player.obs, player.connector_state = connectors.observe(
                player.obs, player.connector_state, player.last_actions, rewards, learn=learn
            )

    def decide(self, players: list[Player], version: int) -> None:
        """One forward pass for all who share a policy. It opens a row for each."""
        first, timestep = players[0], self._identity.timestep
        shapes = self._shapes[first.member]
        masks = _masks(players, shapes)
        act = acting(first.caller, self._mode, self._spaces[first.agent][1], self._identity.next_seed)
        states = [player.state for player in players]
        actions, state, extras = act(
            nest.concatenate([player.obs for player in players]),
            nest.concatenate(states),
            explore=self._mode.explore,
            action_mask=masks,
            timestep=timestep,
            info=batch_infos([player.info for player in players]) if first.caller.wants_info else None,
        )
        self._identity.timestep += len(players)
        check_extras(extras, self._taken)
        # All are copies, since the policy may write to its arrays again.
        outputs, rows = {"actions": first.conform.actions(actions, (len(players),))}, len(players)
        outputs |= {name: shapes.form(name, value, rows).conform(value, rows) for name, value in extras.items()}
        state = nest.map_leaves(np.array, state)
        if nest.leaves(first.state):
            form = shapes.form("initial_state", first.state, 1)
            form.admit(state, rows)
            states = [form.conform(before, 1) for before in states]
        for index, player in enumerate(players):
            columns = {"obs": take(player.obs, 0), "eps_id": player.eps_id, "t": player.t, "valid": True}
            columns |= {"agent_id": player.agent if self.numbered else str(player.agent), "weights_version": version}
            if masks is not None:
                columns["action_mask"] = masks[index] if type(masks) is np.ndarray else take(masks, index)
            player.row = Row(
                player.agent, player.member, timestep, columns | take(outputs, index), take(states[index], 0)
            )
            player.last_actions, player.state = take((outputs["actions"], state), slice(index, index + 1))
            player.t += 1

    def action_for_env(self, player: Player) -> Nest:
        connectors, clip = connectors_of(player.caller.policy), self._clippers[player.agent]
        actions = connectors.act(player.last_actions) if connectors else player.last_actions
        return nest.copy(take(clip(actions) if clip else actions, 0))  # The env may write to it.


def _masks(players: list[Player], shapes: _Shapes) -> Nest:
    """Once a policy has been given a mask it always gets one, so that its batches keep their columns."""
    if (anything := shapes.open_mask) is None:
        if (mask := next((player.mask for player in players if player.mask is not None), None)) is None:
            return None
        anything = shapes.open_mask = nest.map_leaves(np.ones_like, mask)
    masks = [anything if player.mask is None else player.mask for player in players]
    return np.array(masks) if type(anything) is np.ndarray else nest.stack(masks)
