"""What one policy sees and does for the slots that play it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import WEIGHTS_VERSION
from headrace.core.nest import Array, Nest
from headrace.core.spaces.infos import batch_infos
from headrace.policies.calling import PolicyCaller
from headrace.policies.connectors.chain import Connectors
from headrace.workers.collect.acting import Act, check_extras
from headrace.workers.collect.column_type import ColumnType
from headrace.workers.collect.interfaces import ActingMode
from headrace.workers.collect.slots.columns import Column, Columns, RowPool


class SeatedPolicy(Protocol):
    """A policy as the slots that play it see it: a league's `Member`, or a single-agent env's one policy."""

    policy_id: str
    is_trained: bool
    is_removed: bool
    in_play: PolicyCaller | None
    """The policy's caller, which is set for as long as any slot plays the policy."""


@dataclass
class PolicyColumnTypes:
    """The types of a policy's columns. They outlast its rows, so that all its batches have the same dtypes."""

    columns: dict[str, ColumnType] = field(default_factory=dict)
    extras: dict[str, ColumnType] = field(default_factory=dict)
    open_mask: Nest = None
    """A row that allows everything. Once a policy has been given a mask it always gets one."""


class PolicyColumns:
    """A policy's part of each row, and the recurrent and connector state of each slot that plays it.

    `taken` are the names of the optional columns that are in use, which no extra may have.
    """

    def __init__(
        self, member: SeatedPolicy, column_types: PolicyColumnTypes, taken: Collection[str], keep_env_obs: bool
    ) -> None:
        self.member = member
        self.column_types = column_types
        self.pool = RowPool()
        self.columns = Columns(column_types.columns)
        self.extras = Columns(column_types.extras)
        self.num_seated = 0
        self.empty_state: Nest = ()
        """What a policy without a recurrent state gives in its place."""
        self._taken = taken
        self._keeps_env_obs = keep_env_obs
        self._extra_names: Collection[str] | None = None
        self._state: Column | None = None
        self._connector_state = Columns({})
        self._num_slots = 0
        self._infos: dict[int, Nest] = {}
        """By slot."""

    @property
    def caller(self) -> PolicyCaller:
        assert self.member.in_play is not None
        return self.member.in_play

    @property
    def connectors(self) -> Connectors | None:
        return self.caller.connectors

    @property
    def nbytes(self) -> int:
        """Of the rows in use."""
        return self.pool.num_used * (self.columns.row_bytes + self.extras.row_bytes)

    def forget_extras(self) -> None:
        """For a policy that is about to act in another way, and so may give other extras."""
        self.extras.clear()
        self._extra_names = None

    def observe(self, obs: Nest, count: int) -> Array:
        """Returns a new row for each observation, which is as the policy is to see it."""
        rows = self.pool.allocate(count)
        self.columns.put("obs", rows, obs, self.pool.capacity)
        return rows

    def enter(self, slots: Array, obs: Nest, num_slots: int, learn: bool) -> Array:
        """As `observe`, for the env's observations of slots that enter, perhaps not for the first time."""
        self._num_slots = num_slots
        self._begin_state(slots, num_slots)
        if not self.connectors:
            return self.observe(obs, len(slots))
        connected = self.connectors.begin(obs, len(slots), learn=learn and self.member.is_trained)
        return self._note_connected(slots, obs, *connected)

    def connect(self, slots: Array, obs: Nest, last_rows: Array, rewards: Array, learn: bool) -> Array:
        """As `observe`, for the env's observations of slots that go on, if there are connectors."""
        assert self.connectors
        state = self._connector_state["connector state"].take(slots)
        actions = self.columns["actions"].take(last_rows)
        learn = learn and self.member.is_trained
        connected = self.connectors.advance(obs, state, actions, rewards, learn=learn)
        return self._note_connected(slots, obs, *connected)

    def _note_connected(self, slots: Array, env_obs: Nest, obs: Nest, state: Nest) -> Array:
        rows = self.observe(obs, len(slots))
        self._connector_state.put("connector state", slots, state, self._num_slots)
        if self._keeps_env_obs:
            self.columns.put("env_obs", rows, env_obs, self.pool.capacity)
        return rows

    def note_infos(self, slots: Array, infos: Sequence[Nest]) -> None:
        self._infos.update(zip(slots.tolist(), infos, strict=True))

    def _begin_state(self, slots: Array, num_slots: int) -> None:
        state = self.caller.initial_state(len(slots))
        if not nest.leaves(state):
            self.empty_state = state
            return
        if self._state is None:
            if "initial_state" not in self.column_types.columns:
                self.column_types.columns["initial_state"] = ColumnType("initial_state", state, len(slots))
            self._state = Column(self.column_types.columns["initial_state"])
        self._state.put(slots, state, num_slots)

    def note_masks(self, rows: Array, masks: Sequence[Nest] | Nest) -> None:
        if self.column_types.open_mask is None:
            given = [mask for mask in masks if mask is not None] if isinstance(masks, list) else [nest.take(masks, 0)]
            if not given:
                return
            self.column_types.open_mask = nest.map_leaves(np.ones_like, given[0])
        if "action_mask" not in self.columns:  # The policy's earlier rows get a mask too.
            every_row = np.arange(self.pool.capacity)
            self.columns.put("action_mask", every_row, self.open_masks(len(every_row)), self.pool.capacity)
        if masks is None:
            masks = self.open_masks(len(rows))
        elif isinstance(masks, list):
            anything = self.column_types.open_mask
            masks = [anything if mask is None else mask for mask in masks]
            masks = np.array(masks) if type(anything) is np.ndarray else nest.stack(masks)
        self.columns.put("action_mask", rows, masks, self.pool.capacity)

    def open_masks(self, count: int) -> Nest:
        return nest.map_leaves(lambda leaf: np.ones((count, *leaf.shape), bool), self.column_types.open_mask)

    def ask(self, act: Act, slots: Array, rows: Array, mode: ActingMode, timestep: int) -> tuple[Nest, Array | None]:
        """One forward pass. Returns the actions as the policy gave them, and their versions if a server tells them."""
        columns, capacity = self.columns, self.pool.capacity
        state = self.empty_state
        if self._state:
            state = self._state.take(slots)
            columns.put("initial_state", rows, state, capacity)
        masks = columns["action_mask"].take(rows) if "action_mask" in columns else None
        info = batch_infos([self._infos.pop(slot, None) for slot in slots.tolist()]) if self.caller.wants_info else None
        actions, state, extras = act(columns["obs"].take(rows), state, mode.explore, masks, timestep, info)
        if self._state:
            self._state.put(slots, state, 0)
        if type(extras) is not dict or extras.keys() != self._extra_names:
            check_extras(extras, self._taken, self._extra_names)
            self._extra_names = set(extras)
        for name, value in extras.items():
            if name != WEIGHTS_VERSION:
                self.extras.put(name, rows, value, capacity)
        return actions, extras.get(WEIGHTS_VERSION)
