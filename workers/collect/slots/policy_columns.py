"""What one policy sees and does for the slots that play it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from headrace.core import nest
from headrace.core.columns import WEIGHTS_VERSION
from headrace.core.errors import BatchError
from headrace.core.interfaces import ActingMode
from headrace.core.nest import Array, Nest
from headrace.policies.calling import PolicyCaller
from headrace.policies.connectors.chain import Connectors, connectors_of
from headrace.policies.infos import batch_infos
from headrace.workers.collect.acting import Act, check_extras
from headrace.workers.collect.column_form import Form
from headrace.workers.collect.slots.columns import Column, Columns, RowPool


class SeatedPolicy(Protocol):
    """A policy as the slots that play it see it: a league's `Member`, or a single-agent env's one policy."""

    policy_id: str
    is_trained: bool
    is_removed: bool
    in_play: PolicyCaller | None
    """It is there for as long as any slot plays it."""


@dataclass
class PolicyForms:
    """The forms of a policy's columns. They outlast its rows, so that all its batches have the same dtypes."""

    columns: dict[str, Form] = field(default_factory=dict)
    extras: dict[str, Form] = field(default_factory=dict)
    open_mask: Nest = None
    """A row that allows everything. Once a policy has been given a mask it always gets one."""


class Observations(NamedTuple):
    """For slots that play one policy."""

    slots: Array
    obs: Nest
    masks: Sequence[Nest] | Nest
    infos: Sequence[Nest] | None
    """None unless the policy wants them."""
    previous: Array | None
    """The policy's rows of their last actions. None for slots that enter, perhaps not for the first time."""
    rewards: Array


class PolicyColumns:
    """A policy's part of each row, and the recurrent and connector state of each slot that plays it.

    `taken` are the names of the optional columns that are in use, which no extra may have.
    """

    def __init__(self, member: SeatedPolicy, forms: PolicyForms, taken: Collection[str], keep_env_obs: bool) -> None:
        self.member = member
        self.forms = forms
        self.pool = RowPool()
        self.columns = Columns(forms.columns)
        self.extras = Columns(forms.extras)
        self.num_seated = 0
        self.empty_state: Nest = ()
        """What a policy without a recurrent state gives in its place."""
        self._taken = taken
        self._keeps_env_obs = keep_env_obs
        self._extra_names: Collection[str] | None = None
        self._state: Column | None = None
        self._connector_state = Columns({})
        self._infos: dict[int, Nest] = {}
        """By slot."""

    @property
    def caller(self) -> PolicyCaller:
        assert self.member.in_play is not None
        return self.member.in_play

    @property
    def nbytes(self) -> int:
        """Of the rows in use."""
        return self.pool.num_used * (self.columns.row_bytes + self.extras.row_bytes)

    def forget_extras(self) -> None:
        """For a policy that is about to act in another way, and so may give other extras."""
        self.extras.clear()
        self._extra_names = None

    def observe(self, seen: Observations, num_slots: int, learn: bool) -> Array:
        """Passes the observations through the connectors, and returns a new row for each."""
        rows = self.pool.allocate(len(seen.slots))
        obs = seen.obs
        connectors = connectors_of(self.caller.policy)
        if seen.previous is None:
            self._begin_state(seen.slots, num_slots)
        if connectors:
            if self._keeps_env_obs:
                self.columns.put("env_obs", rows, obs, self.pool.capacity)
            obs = self._connect(connectors, seen, num_slots, learn and self.member.is_trained)
        self.columns.put("obs", rows, obs, self.pool.capacity)
        if seen.masks is not None or self.forms.open_mask is not None:
            self._put_masks(rows, seen.masks)
        if seen.infos is not None:
            self._infos.update(zip(seen.slots.tolist(), seen.infos, strict=True))
        return rows

    def _begin_state(self, slots: Array, num_slots: int) -> None:
        state = self.caller.initial_state(len(slots))
        if not nest.leaves(state):
            self.empty_state = state
            return
        if self._state is None:
            if "initial_state" not in self.forms.columns:
                self.forms.columns["initial_state"] = Form("initial_state", state, len(slots))
            self._state = Column(self.forms.columns["initial_state"])
        self._state.put(slots, state, num_slots)

    def _connect(self, connectors: Connectors, seen: Observations, num_slots: int, learn: bool) -> Nest:
        if seen.previous is None:
            obs, state = connectors.observe(seen.obs, connectors.initial_state(len(seen.slots)), learn=learn)
        else:
            state = self._connector_state["connector state"].take(seen.slots)
            actions = self.columns["actions"].take(seen.previous)
            obs, state = connectors.observe(seen.obs, state, actions, seen.rewards.astype(np.float32), learn=learn)
        self._connector_state.put("connector state", seen.slots, state, num_slots)
        return obs

    def _put_masks(self, rows: Array, masks: Sequence[Nest] | Nest) -> None:
        if self.forms.open_mask is None:
            given = [mask for mask in masks if mask is not None] if isinstance(masks, list) else [nest.take(masks, 0)]
            if not given:
                return
            self.forms.open_mask = nest.map_leaves(np.ones_like, given[0])
        if "action_mask" not in self.columns:  # The rows that it has already get a mask too.
            every_row = np.arange(self.pool.capacity)
            self.columns.put("action_mask", every_row, self.open_masks(len(every_row)), self.pool.capacity)
        if masks is None:
            masks = self.open_masks(len(rows))
        elif isinstance(masks, list):
            anything = self.forms.open_mask
            masks = [anything if mask is None else mask for mask in masks]
            masks = np.array(masks) if type(anything) is np.ndarray else nest.stack(masks)
        self.columns.put("action_mask", rows, masks, self.pool.capacity)

    def open_masks(self, count: int) -> Nest:
        return nest.map_leaves(lambda leaf: np.ones((count, *leaf.shape), bool), self.forms.open_mask)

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
            self._check_extras(extras)
        for name, value in extras.items():
            if name != WEIGHTS_VERSION:
                self.extras.put(name, rows, value, capacity)
        return actions, extras.get(WEIGHTS_VERSION)

    def _check_extras(self, extras: Mapping[str, Nest]) -> None:
        check_extras(extras, self._taken)
        if self._extra_names is not None and extras.keys() != self._extra_names:
            raise BatchError(f"The policy's extras changed from {sorted(self._extra_names)} to {sorted(extras)}.")
        self._extra_names = set(extras)
