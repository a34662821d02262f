"""Gathers rows that are cut into batches of sequences."""

from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import (
    BOOTSTRAP_OBS,
    COLUMNS,
    FINAL_OBS,
    GROUP,
    INFO,
    INITIAL_STATE,
    NEW_STATE,
    STATE,
    TEAM,
    TEAM_STEP,
    WEIGHTS_VERSION,
)
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.next_masks import NEW_ACTION_MASK
from headrace.core.batch.sample_batch import SampleBatch, offsets_of
from headrace.core.interfaces import Batch
from headrace.core.nest import Array, Nest
from headrace.workers.collect.env_obs import UNCONNECTED
from headrace.workers.collect.slots.columns import by_value
from headrace.workers.collect.slots.cutter import Cutter
from headrace.workers.collect.slots.loop import SlotLoop
from headrace.workers.collect.slots.policy_columns import PolicyColumns
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.env_info import EnvInfo


class _Sequences(NamedTuple):
    rows: Array
    """Sequence after sequence, each in the order of its steps."""
    starts: Array
    """Where each sequence starts in `rows`."""
    lengths: Array


class BatchBuilder:
    """A sequence is one slot's rows with one policy in one stretch: up to an unroll of them, or else one life."""

    def __init__(self, loop: SlotLoop, cutter: Cutter, info: EnvInfo, config: WorkerConfig) -> None:
        self._loop = loop
        self._cutter = cutter
        self._is_multi_agent = info.multi_agent
        self._in_teams = config.keep_agents_together
        self._is_numbered = all(isinstance(agent, int | np.integer) for agent in info.spaces)
        self._agent_ids = self._name_agents()

    def batch_of(self, rows: Array, unroll_length: int | None) -> Batch:
        """Each sequence is padded to `unroll_length`, if there is one."""
        if not len(rows):
            return MultiAgentBatch({}) if self._is_multi_agent else SampleBatch({})
        if self._loop.table.unlisted:
            self._agent_ids = self._name_agents()
        every = self._sequences(rows, unroll_length)
        batches = {}
        for number, own in by_value(self._loop.rows.policy[every.rows[every.starts]]):
            policy = self._loop.seating.policies[number]
            sequences = _Sequences(every.rows, every.starts[own], every.lengths[own])
            batches[policy.member.policy_id] = self._gather(policy, sequences, unroll_length)
        return MultiAgentBatch(batches) if self._is_multi_agent else batches.popitem()[1]

    def stale_length(self, rows: Array) -> int:
        """The shortest unroll length that fits these stale rows, each in its own round if there are teams."""
        if self._in_teams:
            return int(self._loop.rows.round[rows].max()) + 1
        return int(np.bincount(self._loop.rows.slot[rows]).max()) if self._is_multi_agent else 1

    def _name_agents(self) -> Array:
        agents = self._loop.table.agents
        return np.array(agents, np.int64) if self._is_numbered else np.array(list(map(str, agents)))

    def _sequences(self, rows: Array, unroll_length: int | None) -> _Sequences:
        """Sequences are ordered by stretch, and within a stretch by when their first row was opened."""
        trajectories = self._loop.rows
        rows = rows[trajectories.open_order[rows].argsort()]
        keys = [trajectories.policy[rows], trajectories.slot[rows], trajectories.stretch[rows]]
        order = np.lexsort(keys)
        rows = rows[order]
        is_first = np.zeros(len(rows), bool)
        is_first[0] = True
        for key in keys:
            is_first[1:] |= np.diff(key[order]) != 0
        if unroll_length is None:
            is_first[1:] |= trajectories.ends(rows[:-1])
        run_starts = is_first.nonzero()[0]
        run_start_of = run_starts[is_first.cumsum() - 1]
        starts = run_starts
        # A run may exceed an unroll, since a turn-based env plays extra turns to be fair to its seats.
        if unroll_length is not None:
            starts = ((np.arange(len(rows)) - run_start_of) % unroll_length == 0).nonzero()[0]
        lengths = np.diff(starts, append=len(rows))
        firsts = rows[run_start_of[starts]]
        order = np.lexsort([trajectories.open_order[firsts], trajectories.stretch[firsts]])
        return _Sequences(rows, starts[order], lengths[order])

    def _gather(self, policy: PolicyColumns, sequences: _Sequences, unroll_length: int | None) -> SampleBatch:
        trajectories = self._loop.rows
        starts, lengths = sequences.starts, sequences.lengths
        sizes = lengths if unroll_length is None else np.full(len(lengths), unroll_length)
        offsets = offsets_of(sizes)
        steps = np.arange(offsets[-1]) - offsets[:-1].repeat(sizes)
        last_steps = (lengths - 1).repeat(sizes)
        # Padding starts as a copy of its sequence's last row. Some columns are overwritten below.
        rows = sequences.rows[starts.repeat(sizes) + np.minimum(steps, last_steps)]
        is_padding = steps > last_steps
        own_rows = trajectories.policy_row[rows]
        own_successors = trajectories.policy_row[trajectories.successor[rows]]

        columns = self._shared_columns(rows, is_padding)
        # Padding shows the last row's successor, so that `next_obs()` holds, and a policy can be run on it harmlessly.
        obs = policy.columns["obs"]
        columns["obs"] = obs.take(np.where(is_padding, own_successors, own_rows))
        columns["actions"] = policy.columns["actions"].take(own_rows)
        columns |= {name: column.take(own_rows) for name, column in policy.extras.items()}
        if masks := policy.columns.get("action_mask"):
            columns["action_mask"] = _filled(masks.take(own_rows), is_padding, True)
            columns[NEW_ACTION_MASK] = _filled(masks.take(own_successors), is_padding, True)
        if env_obs := policy.columns.get("env_obs"):
            columns[UNCONNECTED] = env_obs.take(own_rows), env_obs.take(own_successors)
        states = policy.columns.get("initial_state")
        parts = {
            COLUMNS: {"obs": columns.pop("obs"), "actions": columns.pop("actions")} | columns,
            BOOTSTRAP_OBS: obs.take(own_successors[offsets[1:] - 1]),
            FINAL_OBS: obs.take(own_successors[columns["terminateds"] | columns["truncateds"]]),
            INITIAL_STATE: states.take(own_rows[offsets[:-1]]) if states else policy.empty_state,
        }
        return SampleBatch.from_parts(parts, len(rows), unroll_length, offsets)

    def _shared_columns(self, rows: Array, is_padding: Array) -> dict[str, Nest]:
        """The columns whose dtypes and shapes are the same for every policy."""
        trajectories, info_columns = self._loop.rows, self._loop.info_columns
        columns: dict[str, Nest] = {
            "rewards": _filled(trajectories.reward[rows], is_padding, 0),
            "terminateds": _filled(trajectories.terminated[rows], is_padding, False),
            "truncateds": _filled(trajectories.truncated[rows], is_padding, False),
            "eps_id": _filled(trajectories.eps_id[rows], is_padding, -1),
            "t": _filled(trajectories.t[rows], is_padding, 0),
            WEIGHTS_VERSION: trajectories.version[rows],
        }
        if self._is_multi_agent:
            columns["agent_id"] = self._agent_ids[trajectories.slot[rows]]
            columns["valid"] = ~is_padding
        if info_columns.keys:
            own = [
                _filled(trajectories.optional[key.name].take(rows), is_padding, key.fill) for key in info_columns.keys
            ]
            columns[INFO] = info_columns.nested(own)
        if states := trajectories.optional.get(STATE):
            columns[STATE] = states.take(rows)
            columns[NEW_STATE] = states.take(trajectories.successor[rows])
        if self._in_teams:
            columns[TEAM] = trajectories.stretch[rows]
            columns[TEAM_STEP] = trajectories.round[rows]
        if (groups := self._cutter.groups_of(rows)) is not None:
            columns[GROUP] = groups
        return columns


def _filled(column: Nest, rows: Array, value: Nest) -> Nest:
    for leaf in nest.leaves(column):
        leaf[rows] = value
    return column
