"""What a replay buffer draws: single steps with their n-step returns, or sequences."""

from typing import NamedTuple, Protocol

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import BOOTSTRAP_OBS, COLUMNS, END_FLAGS, FINAL_OBS, INITIAL_STATE, NEW_STATE, STATE
from headrace.core.batch.dtypes import with_rows
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.nest import Array, Nest
from headrace.replay.buffer.packing import NONE
from headrace.replay.buffer.step_store import StepStore


class Draw(Protocol):
    """One draw reads a *window* of linked steps around the chosen one, which gives it its key and its priority."""

    @property
    def window(self) -> int:
        """The number of steps in a whole window."""

    @property
    def burn_in(self) -> int:
        """How many of a window's steps come before the chosen step."""

    def may_choose(self, store: StepStore, slots: Array) -> Array:
        """Marks the steps that may be chosen, once the rest of their window has come."""

    def gather(self, store: StepStore, slots: Array, optional: list[str]) -> SampleBatch:
        """A batch with the same number of rows for each slot, and the `optional` columns."""


class NStepDraw(NamedTuple):
    window: int
    gamma: float
    burn_in: int = 0

    def may_choose(self, store: StepStore, slots: Array) -> Array:
        return np.ones(len(slots), bool)

    def gather(self, store: StepStore, slots: Array, optional: list[str]) -> SampleBatch:
        steps = store.steps
        first = steps.records.take(slots)
        if self.window == 1:
            last_slots = slots
            last = first
            rewards = first["rewards"]
            discounts: Array | float = self.gamma
        else:
            path, real = store.windows(slots, self.window)
            powers = self.gamma ** np.arange(self.window + 1)
            rewards = powers[:-1] @ np.where(real, steps["rewards"][path], 0)
            last_slots = path[-1]
            last = steps.records.take(last_slots)
            discounts = powers.take(real.sum(axis=0))
        flags = {name: last[name].copy() for name in END_FLAGS}
        obs, new_obs = _observations(store, first["obs"], last["new_obs"])
        columns = {
            "obs": obs,
            "new_obs": new_obs,
            "rewards": rewards.astype(np.float32),
            **flags,
            **steps.decode(first),
        }
        if self.window > 1 and STATE in columns and NEW_STATE in columns:
            columns[NEW_STATE] = steps.decode(last)[NEW_STATE]
        columns["discounts"] = np.multiply(~flags["terminateds"], discounts, dtype=np.float32)
        columns |= {name: first[name].copy() for name in optional}
        if "action_mask" in columns:
            columns["new_action_mask"] = _masks_after(store, last_slots)
        return SampleBatch.from_parts({COLUMNS: columns}, len(slots), None)


class SequenceDraw(NamedTuple):
    """The chosen step is the first after the burn-in. Where fewer steps lead up to it, padding comes before them."""

    burn_in: int
    sequence_length: int
    gamma: float

    @property
    def window(self) -> int:
        return self.burn_in + self.sequence_length

    def may_choose(self, store: StepStore, slots: Array) -> Array:
        if store.states is None:
            return np.ones(len(slots), bool)
        steps = store.steps
        earlier, real = store.walk(slots, self.burn_in + 1, "previous")
        firsts = earlier[-1]
        num_earlier = real.sum(axis=0) - 1
        # A learner's state starts afresh after padding, which is right only where an episode starts.
        opens_episode = (steps["t"][firsts] == 0) & (num_earlier % self.sequence_length == 0)
        from_state = (steps["state"][firsts] != NONE) & ((num_earlier == self.burn_in) | opens_episode)
        # Steps without a state, as from a recording, start a sequence only every `sequence_length` steps. Otherwise
        # they would be drawn far more often than a stream's, which start one only where an unroll does.
        spaced = (np.maximum(steps["t"][slots], 0) % self.sequence_length == 0) | (steps["previous"][slots] == NONE)
        marks: Array = np.where(steps["stateless"][firsts], spaced, from_state)
        return marks

    def gather(self, store: StepStore, slots: Array, optional: list[str]) -> SampleBatch:
        steps = store.steps
        earlier, real_earlier = store.walk(slots, self.burn_in + 1, "previous")
        later, real_later = store.windows(slots, self.sequence_length)
        rows = np.concatenate([earlier[:0:-1], later]).T.ravel()
        valid = np.concatenate([real_earlier[:0:-1], real_later]).T.ravel()
        leading = ~valid & np.tile(np.arange(self.window) < self.burn_in, len(slots))
        columns = steps.take(rows) | {name: steps[name][rows] for name in ("rewards", *END_FLAGS, *optional)}
        for name, value in {"rewards": 0, "terminateds": False, "truncateds": False, "eps_id": -1, "t": 0}.items():
            if name in columns:
                columns[name][~valid] = value
        # Mark the last row of leading padding as terminated, so that a learner resets its state after that row.
        columns["terminateds"][:-1] |= leading[:-1] & valid[1:]
        if "action_mask" in columns:
            columns["new_action_mask"] = _masks_after(store, rows)
            for leaf in nest.leaves([columns["action_mask"], columns["new_action_mask"]]):
                leaf[~valid] = True
        columns["discounts"] = np.where(valid & ~columns["terminateds"], self.gamma, 0).astype(np.float32)
        # Leading padding shows the first step's observation. Trailing padding shows the last step's successor, as in a
        # multi-agent batch.
        successors = np.where(leading, steps["obs"][rows], steps["new_obs"][rows])
        obs, bootstrap_obs, final_obs = _observations(
            store,
            np.where(valid, steps["obs"][rows], successors),
            successors[self.window - 1 :: self.window],
            successors[columns["terminateds"] | columns["truncateds"]],
        )
        initial_state = _states_before(store, earlier[-1])
        parts = {BOOTSTRAP_OBS: bootstrap_obs, FINAL_OBS: final_obs, INITIAL_STATE: initial_state}
        return SampleBatch.from_parts(
            parts | {COLUMNS: {"obs": obs, "valid": valid, **columns}}, len(rows), self.window
        )


def _observations(store: StepStore, *groups: Array) -> list[Nest]:
    """The observations in each group of rows. A frame that several of them have is decoded once."""
    if not store.observations.codec.pooled:
        return [store.observations.take(rows)["obs"] for rows in groups]
    together = store.observations.take(np.concatenate(groups))["obs"]
    stops = np.cumsum(list(map(len, groups)))
    return [nest.take(together, slice(stop - len(rows), stop)) for rows, stop in zip(groups, stops, strict=True)]


def _states_before(store: StepStore, slots: Array) -> Nest:
    if store.states is None:
        return ()
    rows = store.steps["state"][slots]
    spec = store.states.codec.spec
    states = spec.zeros(len(rows))
    stored = nest.flatten(store.states.take(rows[rows != NONE]), sorted_levels=0)[0]
    states = [with_rows(rows != NONE, zeros, known) for zeros, known in zip(states, stored, strict=True)]
    return nest.unflatten(spec.structure, states)[INITIAL_STATE]


def _masks_after(store: StepStore, slots: Array) -> Nest:
    """The mask of each step's successor. An unknown one allows every action, and no target reads it."""
    are_last = store.are_last(slots)
    masks = store.steps.take(np.where(are_last, slots, store.steps["next"][slots]))["action_mask"]
    rows = np.flatnonzero(are_last)
    known = store.last_masks.holds(slots[rows])
    store.last_masks.write(slots[rows[known]], masks, rows[known])
    for leaf in nest.leaves(masks):
        leaf[rows[~known]] = True
    return masks
