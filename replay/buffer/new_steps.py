"""Reads what `ReplayBuffer.add` is given: checks it, and picks out the real, fresh steps."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import (
    END_FLAGS,
    NEW_MASK_KNOWN,
    POSITION,
    REPLAYED,
    WEIGHTS_VERSION,
    check_end_flag_names,
)
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.next_masks import NEW_ACTION_MASK
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import BatchError, OptionTypeError
from headrace.core.nest import Array, Nest

UNKNOWN = -1
OPTIONAL = (*POSITION, WEIGHTS_VERSION)
"""Some recordings lack these, so a buffer takes batches with and without them."""
_TREATED_APART = {"obs", "new_obs", "rewards", "valid", REPLAYED, "module_id", *END_FLAGS, *OPTIONAL}
_TREATED_APART |= {NEW_ACTION_MASK, NEW_MASK_KNOWN}
"""All other columns are stored as they come."""
_DRAWN_ONLY = ("discounts", "replay_key", "replay_weight")


class NewSteps(NamedTuple):
    """Every array has a row for each step."""

    places: Array
    """Each step's row in the batch."""
    scalars: dict[str, Array]
    """The rewards, the end flags, and the `OPTIONAL` columns, which hold `UNKNOWN` where the batch had none."""
    obs: Nest
    new_obs: Nest
    others: dict[str, Nest]

    def take(self, rows: Array | slice) -> "NewSteps":
        return NewSteps(*(nest.take(part, rows) for part in self))

    @property
    def ends(self) -> Array:
        ends: Array = self.scalars["terminateds"] | self.scalars["truncateds"]
        return ends

    @property
    def ids(self) -> list[Array]:
        """The columns that tell one agent's episode from another."""
        return [self.scalars["eps_id"], *nest.leaves(self.others.get("agent_id", ()))]

    def follow(self, earlier: Array, later: Array) -> Array:
        """Marks the pairs of rows where, by their ids and `t`, the later is the step after the earlier."""
        t = self.scalars["t"]
        marks: Array = ~self.ends[earlier] & ((t[later] == t[earlier] + 1) | (t[earlier] == UNKNOWN))
        for column in self.ids:
            marks &= column[earlier] == column[later]
        return marks


def digest(parts: Iterable[bytes]) -> int:
    """A whole number below 2**63 that stands for the bytes."""
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little") >> 1


def as_batch(batch: object) -> SampleBatch:
    if isinstance(batch, MultiAgentBatch):
        raise BatchError(
            f"A buffer holds the steps of one policy, so add batch[policy_id]. This batch has {sorted(batch)}."
        )
    if isinstance(batch, SampleBatch):
        # Reading the caller's batch would decompress it in place.
        return batch.copy() if batch.is_compressed else batch
    if not isinstance(batch, Mapping):
        raise OptionTypeError(f"add() takes a SampleBatch or a mapping of columns, not a {type(batch).__name__}.")
    return SampleBatch(batch)


def new_steps(batch: SampleBatch) -> NewSteps:
    """The batch's steps, without padding and replayed rows. They may share memory with it."""
    for name in ("obs", "rewards"):
        if name not in batch or not nest.leaves(batch[name]):
            raise BatchError(f"A buffer needs the column {name!r}. This batch has {sorted(batch, key=str)}.")
    if taken := [name for name in _DRAWN_ONLY if name in batch]:
        raise BatchError(f"The batch has a column {taken[0]!r}, but sample() makes that one. Delete or rename it.")
    check_end_flag_names(batch)
    scalars = {"rewards": _scalars(batch, "rewards", "biuf", 0).astype(np.float32, copy=False)}
    scalars |= {name: _scalars(batch, name, "biuf", False).astype(bool, copy=False) for name in END_FLAGS}
    scalars |= {name: _whole_numbers(batch, name) for name in OPTIONAL}
    real = np.logical_and(_scalars(batch, "valid", "biuf", True), _scalars(batch, REPLAYED, "biuf", False) == 0)
    if NEW_MASK_KNOWN in batch:
        _scalars(batch, NEW_MASK_KNOWN, "biuf", True)
    if "agent_id" in batch:
        _scalars(batch, "agent_id", "biuSU", UNKNOWN)
    try:
        new_obs = batch["new_obs"] if "new_obs" in batch else batch.next_obs()
    except BatchError as error:
        raise BatchError(f"The batch has no 'new_obs' column, and {error}") from error
    others = {name: value for name, value in batch.items() if name not in _TREATED_APART}
    steps = NewSteps(np.arange(batch.count), scalars, batch["obs"], new_obs, others)
    if "new_obs" not in batch:
        _check_rows_follow(steps, real, sequence_starts(batch))
    return steps if real.all() else steps.take(real)


def sequence_starts(batch: SampleBatch) -> Array:
    """Marks the first row of each sequence. A flat batch has none."""
    starts = np.zeros(batch.count, bool)
    if (offsets := batch.offsets) is not None:
        starts[offsets[:-1]] = True
    return starts


def _scalars(batch: SampleBatch, name: str, kinds: str, default: int) -> Array:
    column = batch[name] if name in batch else np.full(batch.count, default)
    if not isinstance(column, np.ndarray) or column.ndim != 1 or column.dtype.kind not in kinds:
        found = f"rows of {column.dtype}{list(column.shape[1:])}" if isinstance(column, np.ndarray) else "a nest"
        wanted = "number" if "f" in kinds else "whole number"
        raise BatchError(f"Column {name!r} has {found}, but needs one {wanted} a row.")
    return column


def _whole_numbers(batch: SampleBatch, name: str) -> Array:
    column = _scalars(batch, name, "iuSU" if name == "eps_id" else "iu", UNKNOWN)
    if column.dtype.kind in "iu":
        return column.astype(np.int64, copy=False)
    names, which = np.unique(column, return_inverse=True)  # RLlib names its episodes.
    return np.array([digest([repr(name).encode()]) for name in names.tolist()], np.int64).take(which)


def _check_rows_follow(steps: NewSteps, real: Array, starts: Array) -> None:
    """Each successor was taken from the next row, which must therefore be the next step."""
    rows = np.flatnonzero(real[:-1] & real[1:] & ~steps.ends[:-1] & ~starts[1:])
    strays = rows[~steps.follow(rows, rows + 1)]
    if len(strays):
        raise BatchError(
            f"Row {strays[0]} ends no episode, yet by eps_id and t the next row is not its next step, so its "
            "successor is unknown. Give the batch a 'new_obs' column."
        )
