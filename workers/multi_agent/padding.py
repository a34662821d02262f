"""One agent's rows, and how they become padded unrolls or whole sequences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.core import nest
from headrace.core.batch import SampleBatch
from headrace.core.columns import WEIGHTS_VERSION
from headrace.core.errors import BatchError
from headrace.core.nest import DType, Nest
from headrace.workers.envs.env_info import Agent
from headrace.workers.league.league import Member

_BYTES_PER_OBJECT = 100


@dataclass(slots=True)
class Row:
    """One step of one agent. `state` is the recurrent state before it."""

    agent: Agent
    member: Member
    timestep: int
    """The worker's, when the action was chosen."""
    columns: dict[str, Nest]
    state: Nest
    next_obs: Nest = None
    next_mask: Nest = None

    @property
    def ends(self) -> bool:
        return bool(self.columns["terminateds"] or self.columns["truncateds"])

    @property
    def version(self) -> int:
        return int(self.columns[WEIGHTS_VERSION])

    def nbytes(self) -> int:
        """Roughly what it takes in memory."""
        return sum(np.asarray(leaf).nbytes + _BYTES_PER_OBJECT for leaf in nest.leaves((self.columns, self.state)))


def _padding(last: Row, gaps: Mapping[str, Nest]) -> dict[str, Nest]:
    """It shows the last row's successor, so that `next_obs()` holds, and a policy can be run on it harmlessly."""
    columns = {**last.columns, **gaps, "obs": last.next_obs, "rewards": np.float32(0), "valid": False}
    columns |= {"terminateds": False, "truncateds": False, "eps_id": -1, "t": 0}
    if "action_mask" in columns:
        columns["action_mask"] = nest.map_leaves(np.ones_like, columns["action_mask"])
    return columns


def _stacked(values: Sequence[Nest]) -> Nest:
    if not isinstance(values[0], Mapping | tuple | list):
        return np.array(values)
    flat = [nest.flatten(value) for value in values]
    stacked = nest.unflatten(flat[0][1], [np.array(x) for x in zip(*(leaves for leaves, _ in flat), strict=True)])
    return nest.in_order(stacked, nest.flatten(values[0], sorted_levels=0)[1])


def _next_masks(sequences: Sequence[Sequence[Row]], lengths: Sequence[int], anything: Nest) -> list[Nest]:
    """One for each row and its padding. Where the env gave none, it allows anything."""
    masks = []
    for sequence, length in zip(sequences, lengths, strict=True):
        masks += [anything if row.next_mask is None else row.next_mask for row in sequence]
        masks += [anything] * (length - len(sequence))
    return masks


def as_batch(
    sequences: Sequence[Sequence[Row]], unroll_length: int | None, agent_dtype: DType, gaps: Mapping[str, Nest]
) -> SampleBatch:
    """Each sequence is padded to `unroll_length`, if there is one. Padding takes some of its columns from `gaps`."""
    lengths = [unroll_length or len(sequence) for sequence in sequences]
    rows: list[dict[str, Nest]] = []
    for sequence, length in zip(sequences, lengths, strict=True):
        rows += [row.columns for row in sequence]
        if len(sequence) < length:
            rows += [_padding(sequence[-1], gaps)] * (length - len(sequence))
    if (mask := next((row["action_mask"] for row in rows if "action_mask" in row), None)) is not None:
        anything = nest.map_leaves(np.ones_like, mask)
        next_masks = _next_masks(sequences, lengths, anything)
        rows = [
            {"action_mask": anything, **row, "new_action_mask": next_mask}
            for row, next_mask in zip(rows, next_masks, strict=True)
        ]
    if other := next((row for row in rows if row.keys() != rows[0].keys()), None):
        raise BatchError(f"The policy's extras changed: only some steps have {sorted(other.keys() ^ rows[0].keys())}.")
    columns = {name: _stacked([row[name] for row in rows]) for name in rows[0]}
    columns["agent_id"] = columns["agent_id"].astype(agent_dtype)
    finals = [row.next_obs for sequence in sequences for row in sequence if row.ends]
    return SampleBatch(
        columns,
        unroll_length=unroll_length,
        lengths=None if unroll_length else lengths,
        bootstrap_obs=_stacked([sequence[-1].next_obs for sequence in sequences]),
        final_obs=_stacked(finals) if finals else nest.take(columns["obs"], np.zeros(0, int)),
        initial_state=_stacked([sequence[0].state for sequence in sequences]),
    )
