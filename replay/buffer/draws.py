"""What a replay buffer draws: single steps with their n-step returns, or sequences."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from headrace.core import nest
from headrace.core.batch import SampleBatch
from headrace.core.columns import BOOTSTRAP_OBS, COLUMNS, END_FLAGS, FINAL_OBS, INITIAL_STATE, NEW_STATE, STATE
from headrace.core.dtypes import with_rows
from headrace.core.nest import Array, Nest
from headrace.replay.buffer.packing import NONE
from headrace.replay.buffer.step_store import StepStore


class Draw(Protocol):
    """One draw reads a *window* of linked steps, from the chosen one on."""

    @property
    def window(self) -> int:
        """The steps in a whole one."""

    def may_start(self, store: StepStore, slots: Array, lengths: Array) -> Array:
        """Marks the steps that may be chosen, given how many steps follow from each on."""

    def gather(self, store: StepStore, slots: Array, optional: list[str]) -> SampleBatch:
        """A batch with the same number of rows for each slot, and those of the optional columns."""


class NStepDraw(NamedTuple):
    window: int
    gamma: float

    def may_start(self, store: StepStore, slots: Array, lengths: Array) -> Array:
        return np.ones(len(slots), bool)

    def gather(self, store: StepStore, slots: Array, optional: list[str]) -> SampleBatch:
        steps, first = store.steps, store.steps.records.take(slots)
        lasts, last, rewards, discounts = slots, first, first["rewards"], self.gamma
        if self.window > 1:
            path, real = store.walk(slots, self.window)
            powers = self.gamma ** np.arange(self.window + 1)
            rewards = powers[:-1] @ np.where(real, steps["rewards"][path], 0)
            lasts, last, discounts = path[-1], steps.records.take(path[-1]), powers.take(real.sum(axis=0))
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
            columns["new_action_mask"] = _masks_after(store, lasts)
        return SampleBatch.from_parts({COLUMNS: columns}, len(slots), None)


class SequenceDraw(NamedTuple):
    burn_in: int
    sequence_length: int
    gamma: float

    @property
    def window(self) -> int:
        return self.burn_in + self.sequence_length

    def may_start(self, store: StepStore, slots: Array, lengths: Array) -> Array:
        stateless = store.steps["stateless"][slots]
        if store.states is not None:  # Or a recording would have far more sequences for its steps than a stream.
            stateless &= np.maximum(store.steps["t"][slots], 0) % self.sequence_length == 0
        starts: Array = (stateless | (store.steps["state"][slots] != NONE)) & (lengths > self.burn_in)
        return starts

    def gather(self, store: StepStore, slots: Array, optional: list[str]) -> SampleBatch:
        steps, (path, real) = store.steps, store.walk(slots, self.window)
        rows, valid = path.T.ravel(), real.T.ravel()
        columns = steps.take(rows) | {name: steps[name][rows] for name in ("rewards", *END_FLAGS, *optional)}
        # Padding is as in a multi-agent batch: it repeats the last step, and shows that step's successor.
        for name, value in {"rewards": 0, "terminateds": False, "truncateds": False, "eps_id": -1, "t": 0}.items():
            if name in columns:
                columns[name][~valid] = value
        if "action_mask" in columns:
            columns["new_action_mask"] = _masks_after(store, rows)
            for leaf in nest.leaves([columns["action_mask"], columns["new_action_mask"]]):
                leaf[~valid] = True
        columns["discounts"] = np.where(valid & ~columns["terminateds"], self.gamma, 0).astype(np.float32)
        successors = steps["new_obs"][rows]
        obs, bootstrap_obs, final_obs = _observations(
            store,
            np.where(valid, steps["obs"][rows], successors),
            successors[self.window - 1 :: self.window],
            successors[columns["terminateds"] | columns["truncateds"]],
        )
        parts = {BOOTSTRAP_OBS: bootstrap_obs, FINAL_OBS: final_obs, INITIAL_STATE: _states_before(store, slots)}
        return SampleBatch.from_parts(
            parts | {COLUMNS: {"obs": obs, "valid": valid, **columns}}, len(rows), self.window
        )


def _observations(store: StepStore, *groups: Array) -> list[Nest]:
    """The observations in each group of rows. A frame that several of them have is decoded once."""
    if not store.observations.form.pooled:
        return [store.observations.take(rows)["obs"] for rows in groups]
    together, stops = store.observations.take(np.concatenate(groups))["obs"], np.cumsum(list(map(len, groups)))
    return [nest.take(together, slice(stop - len(rows), stop)) for rows, stop in zip(groups, stops, strict=True)]


def _states_before(store: StepStore, slots: Array) -> Nest:
    if store.states is None:
        return ()
    rows, form = store.steps["state"][slots], store.states.form
    states = [np.zeros((len(rows), *leaf.shape), leaf.dtype) for leaf in form.leaves.values()]
    stored = nest.flatten(store.states.take(rows[rows != NONE]), sorted_levels=0)[0]
    states = [with_rows(rows != NONE, zeros, known) for zeros, known in zip(states, stored, strict=True)]
    return nest.unflatten(form.structure, states)[INITIAL_STATE]


def _masks_after(store: StepStore, slots: Array) -> Nest:
    """The next step's mask. Where there is no next step it is the successor's own, if it has one, or else open."""
    steps = store.steps
    following = steps["next"][slots]
    lacking = (following < 0) | steps["terminateds"][slots] | steps["truncateds"][slots]
    masks = steps.take(np.where(lacking, slots, following))["action_mask"]
    if lacking.any():
        for leaf in nest.leaves(masks):
            leaf[lacking] = True
        if store.observations.form.has("obs", "action_mask"):
            _read_masks(store.observations.take(steps["new_obs"][slots[lacking]])["obs"]["action_mask"], masks, lacking)
    return masks


def _read_masks(given: Nest, masks: Nest, rows: Array) -> None:
    """Writes masks in Gymnasium's forms to those rows of flags, wherever the two correspond."""
    if isinstance(masks, Mapping) and isinstance(given, Mapping):
        for key in masks.keys() & given.keys():
            _read_masks(given[key], masks[key], rows)
    elif isinstance(masks, tuple) and isinstance(given, tuple):
        for part, flags in zip(given, masks, strict=False):
            _read_masks(part, flags, rows)
    elif isinstance(masks, np.ndarray):
        values = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in nest.leaves(given)], axis=1)
        if 2 * values[0].size == masks[0].size:  # A MultiBinary's: 0 and 1 fix an entry, and 2 leaves it free.
            values = np.stack([values != 1, values != 0], axis=-1)
        if values[0].size == masks[0].size:
            masks[rows] = values.reshape(-1, *masks.shape[1:])
